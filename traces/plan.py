"""The forwards that a job needs, and where in their outputs each query's answer will be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .job import EngineError, Patch, Score, Span

Slot = tuple[int, int]  # (step number, node): the name under which the kernel keeps a state or logits


@dataclass(eq=False)
class Step:
    """One forward. A node is an index into the flattened (row, token) grid."""

    number: int
    tokens: torch.Tensor
    positions: torch.Tensor
    real: torch.Tensor  # 0 at padding

    reads: list[int] = field(default_factory=list)  # nodes whose logits are needed
    target_rows: list[int] = field(default_factory=list)  # indices into reads ...
    target_tokens: list[int] = field(default_factory=list)  # ... and the token scored at each
    summaries: list[tuple[int, Slot]] = field(default_factory=list)  # (index into reads, its baseline)
    capture: dict[int, list[int]] = field(default_factory=dict)  # block -> nodes whose output is kept
    export: list[tuple[int, int]] = field(default_factory=list)  # (block, node) of states to send back
    layer: int | None = None  # the block whose output the edits change
    edits: list[dict[str, Any]] = field(default_factory=list)

    # Literal steps
    prefix: int = 0  # prompt length, over which the candidates' logits must agree
    first_candidate: bool = False

    # Tree steps
    visible: dict[str, torch.Tensor] | None = None  # layer type -> (row, 1, token, context + token)
    context: torch.Tensor | None = None  # (row, ancestor): indices into the keys and values so far
    extends_past: bool = False
    stem: tuple[int, ...] = ()  # set on the step that jobs with these leading tokens can share
    resume: list[int] = field(default_factory=list)  # blocks whose whole output later steps start from

    def _row(self, node: int) -> int:
        if node not in self.reads:
            self.reads.append(node)
        return self.reads.index(node)

    def target(self, node: int, token: int) -> Output:
        self.target_rows.append(self._row(node))
        self.target_tokens.append(token)
        return self, len(self.target_tokens) - 1

    def summary(self, node: int, baseline: Step) -> Output:
        """Summarise the distribution at a node, against that node in an unpatched step of this shape."""
        entry = (self._row(node), (baseline.number, node))
        if entry not in self.summaries:
            self.summaries.append(entry)
        if baseline is not self:
            baseline.summary(node, baseline)
        return self, self.summaries.index(entry)

    def keep(self, layer: int, node: int) -> Slot:
        self.capture.setdefault(layer, []).append(node)
        return self.number, node

    def send(self, layer: int, node: int) -> Output:
        self.keep(layer, node)
        self.export.append((layer, node))
        return self, len(self.export) - 1

    def edit(self, patch: Patch, at: list[int], slots: Callable[[Span], list[Slot]], width: int) -> Output:
        direction = None
        if isinstance(patch.toward, int):
            draw = np.random.default_rng(patch.toward).normal(size=width)
            direction = torch.from_numpy(draw.astype(np.float32))
        toward = slots(patch.toward) if isinstance(patch.toward, Span) else None
        self.layer = patch.layer
        self.edits.append({"at": at, "donor": slots(patch.donor), "toward": toward, "direction": direction})
        return self, len(self.edits) - 1


Output = tuple[Step, int]  # an index into one of a step's lists of results


@dataclass
class Answer:
    """Where the parts of one query's Score will be."""

    candidates: list[list[Output]] = field(default_factory=list)
    probes: list[Output] = field(default_factory=list)
    edit: Output | None = None
    summary: Output | None = None
    states: list[Output] = field(default_factory=list)
    prefixes: list[Step] = field(default_factory=list)


@dataclass
class Plan:
    steps: list[Step]
    answers: list[Answer]

    def message(self) -> list[dict[str, Any]]:
        """Plain containers only: a class sent to a server on another Python version can crash it."""
        return [dict(vars(step)) for step in self.steps]

    def scores(self, results: list[dict[str, Any]]) -> list[Score]:
        for result in results:
            for name in ("logp", "norms", "kl", "top_logp", "prefix_error", "states"):
                if not np.isfinite(np.asarray(result.get(name, 0.0))).all():
                    raise EngineError(
                        "The model gave a score that is not a finite number, so nothing was saved from it. "
                        "Check that its weights are intact, and that a lexical control changes the prompt "
                        "before the site."
                    )
        return [_score(answer, results) for answer in self.answers]


def _score(answer: Answer, results: list[dict[str, Any]]) -> Score:
    def get(name: str, output: Output) -> Any:
        return results[output[0].number][name][output[1]]

    summary = {}
    if answer.summary:
        summary = {name: get(name, answer.summary) for name in ("top_tokens", "top_logp", "kl", "logit_change")}
    return Score(
        candidates=[[get("logp", output) for output in tokens] for tokens in answer.candidates],
        probes=[get("logp", output) for output in answer.probes],
        norm=get("norms", answer.edit) if answer.edit else 0.0,
        prefix_error=max((results[step.number]["prefix_error"] for step in answer.prefixes), default=0.0),
        states=np.stack([get("states", output).numpy() for output in answer.states]) if answer.states else None,
        **summary,
    )
