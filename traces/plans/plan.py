"""The forwards that a job needs, and where in their outputs each query's answer will be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..errors import EngineError
from ..job.edits import Basis, BasisInTraining, Edit, Formula, Operand, RandomDirection, RandomTokens, Vector
from ..job.functions import Function
from ..job.prompts import Span
from ..job.scores import Score, Summary
from ..job.sites import Site
from .dictionaries import coder
from .wire import FixedColumns, Forward, Point, Reads, Result, Slot, Tap, Term, TrainedColumns, Write

Output = tuple[Any, ...]  # the keys that lead to one value in the kernel's results
Width = Callable[[Site], int]  # gives the number of units in a site's state
Keep = Callable[[Site, Span], list[Slot]]  # has a span's unpatched states kept, in the site's part of the model


class Step:
    """Builds one forward. `how` is the part that only one engine reads, such as a `Prefix` or a `Branching`.

    Each method asks the forward for something, and gives the place where the kernel will put it.
    """

    def __init__(self, number: int, inputs: dict[str, torch.Tensor], how: Any) -> None:
        self.number = number
        self.how = how
        self.reads = Reads(
            nodes=[],
            targets=[],
            leads=[],
            likeliest=[],
            references=[],
            divergences=[],
            measures=[],
            summaries=[],
            surveyed=False,
            normalised=False,
        )
        self.forward = Forward(
            number=number, inputs=inputs, taps={}, reads=self.reads, patterns={}, lenses=[], attributions=[]
        )
        self.past: Sequence[int] = ()  # in a tree, the nodes that `Branching.context` has indices into
        self._rows: dict[int, int] = {}
        self._kept: set[tuple[Point, int]] = set()
        self._bases: dict[Basis, FixedColumns] = {}  # so that each travels once

    def _row(self, node: int) -> int:
        """A node's index among those whose logits are read, to which it is added if it is new."""
        if node not in self._rows:
            self._rows[node] = _append(self.reads["nodes"], node)
        return self._rows[node]

    def tap(self, site: Site) -> Tap:
        """Have the kernel visit a site's point."""
        tap = self.forward["taps"].setdefault(site.point, Tap(given=[], writes=[], keep=[], send=[]))
        if site.dictionary:
            tap["coder"] = coder(site.dictionary)
        return tap

    def target(self, node: int, token: int, normalised: bool = True) -> Output:
        """Score a token after a node. Unless `normalised`, its logit may stand in for its log-probability."""
        self.reads["normalised"] |= normalised
        return self.number, "logp", _append(self.reads["targets"], (self._row(node), token))

    def lead(self, node: int, token: int) -> Output:
        """Read how far a token leads all others after a node."""
        self.reads["normalised"] = True
        return self.number, "leads", _append(self.reads["leads"], (self._row(node), token))

    def likeliest(self, node: int) -> Output:
        self.reads["normalised"] = True
        return self.number, "likeliest", _append(self.reads["likeliest"], self._row(node))

    def reference(self, node: int) -> Slot:
        """Have the kernel keep the distribution after a node, for this forward or a later one to compare with."""
        self.reads["normalised"] = True
        if self._row(node) not in self.reads["references"]:
            self.reads["references"].append(self._row(node))
        return self.number, node

    def divergence(self, node: int, reference: Slot) -> Output:
        self.reads["normalised"] = True
        return self.number, "divergences", _append(self.reads["divergences"], (self._row(node), reference))

    def measure(self, node: int, function: Function) -> Output:
        self.reads["normalised"] = True
        return self.number, "measures", _append(self.reads["measures"], (self._row(node), function.call))

    def survey(self, node: int, token: int | None) -> tuple[Output | None, Output]:
        """Score the token that follows a node, if one does, and survey the distribution there."""
        self.reads["surveyed"] = True
        self.reads["normalised"] = True
        following = None if token is None else self.target(node, token)
        return following, (self.number, "surveys", self._row(node))

    def summary(self, node: int, baseline: Step) -> Output:
        """Summarise the distribution at a node, against that node in an unpatched step of this shape."""
        entry = (self._row(node), (baseline.number, node))
        self.reads["normalised"] = True
        if baseline is not self:
            baseline.summary(node, baseline)
        summaries = self.reads["summaries"]
        index = summaries.index(entry) if entry in summaries else _append(summaries, entry)
        return self.number, "summaries", index

    def keep(self, site: Site, node: int) -> Slot:
        """Have the kernel keep a node's unpatched state, for an edit to use."""
        if self.is_new(site, node):
            self.tap(site)["keep"].append(node)
        return self.number, node

    def is_new(self, site: Site, node: int) -> bool:
        """Note that a node is kept at a site's point, and say whether it was not yet."""
        count = len(self._kept)
        self._kept.add((site.point, node))
        return len(self._kept) > count

    def send(self, site: Site, node: int) -> Output:
        """Have the kernel send a node's state back."""
        whole = self.number, "states", site.point, _append(self.tap(site)["send"], node), site.head
        return (*whole, list(site.units)) if site.units else whole

    def write(self, edit: Edit, nodes: list[int], keep: Keep, width: Width) -> Output:
        """Make an edit at these nodes. The output is the norm of its change."""
        write = self._write(edit, nodes, keep, width)
        return self.number, "norms", edit.site.point, _append(self.tap(edit.site)["writes"], write)

    def give(self, edit: Edit, nodes: list[int], keep: Keep, width: Width) -> None:
        """Make one of a prompt's given edits at these nodes."""
        self.tap(edit.site)["given"].append(self._write(edit, nodes, keep, width))

    def _write(self, edit: Edit, nodes: list[int], keep: Keep, width: Width) -> Write:
        change = _term(edit.change, edit.site, keep, width)
        return Write(
            at=nodes, head=edit.site.head, units=edit.site.units, change=change, within=self._columns(edit.within)
        )

    def _columns(self, basis: Basis | BasisInTraining | None) -> FixedColumns | TrainedColumns | None:
        """A basis as the kernel takes it."""
        if basis is None:
            return None
        if isinstance(basis, BasisInTraining):
            return TrainedColumns(kind="trained", key=basis.number)
        if basis not in self._bases:
            self._bases[basis] = FixedColumns(kind="fixed", key=basis.digest, columns=torch.from_numpy(basis.columns))
        return self._bases[basis]


def _term(operand: Operand, site: Site, keep: Keep, width: Width) -> Term:
    """A change at a site, or one of its operands, as the kernel takes it."""
    match operand:
        case Formula():
            operands = {name: _term(each, site, keep, width) for name, each in operand.operands.items()}
            return {
                "kind": "formula",
                "compute": operand.compute,
                "operands": operands,
                "mixes_tokens": operand.mixes_tokens,
            }
        case Span():
            return {"kind": "states", "slots": keep(site, operand)}
        case RandomDirection():
            return {"kind": "vector", "vector": torch.from_numpy(operand.draw(width(site)))}
        case RandomTokens():
            return {"kind": "vector", "vector": torch.from_numpy(operand.draw(site.at, width(site)))}
        case Vector():
            return {"kind": "vector", "vector": torch.from_numpy(operand.values)}
        case Basis():
            return FixedColumns(kind="fixed", key=operand.digest, columns=torch.from_numpy(operand.columns))
        case Function():
            return {"kind": "constant", "value": operand.call}
        case _:
            return {"kind": "constant", "value": None if operand is None else float(operand)}


def _append(items: list[Any], item: Any) -> int:
    """Append an item, and give its index."""
    items.append(item)
    return len(items) - 1


def inputs(tokens: Any, positions: Any, real: Any) -> dict[str, torch.Tensor]:
    """The model's arguments, each (row, token). `real` is 0 at padding.

    A mask is always passed: without one, transformers reads a jump in positions as a new sequence.
    """
    named = {"input_ids": tokens, "position_ids": positions, "attention_mask": real}
    return {name: torch.as_tensor(rows) for name, rows in named.items()}


@dataclass
class Answer:
    """Where the parts of one query's Score will be."""

    candidates: dict[str, list[Output]] = field(default_factory=dict)
    sets: dict[str, list[list[Output]]] = field(default_factory=dict)  # each member's tokens
    probes: dict[str, Output] = field(default_factory=dict)
    odds: dict[str, tuple[Output, Output]] = field(default_factory=dict)
    leads: dict[str, list[list[Output]]] = field(default_factory=dict)  # each member's tokens
    likeliest: Output | None = None
    divergence: Output | None = None
    measured: Output | None = None
    readings: list[list[Output]] = field(default_factory=list)
    lens_tokens: list[Output] = field(default_factory=list)
    summary: Output | None = None
    states: dict[Site, list[Output]] = field(default_factory=dict)
    survey: list[tuple[Output | None, Output]] = field(default_factory=list)
    norms: list[Output] = field(default_factory=list)
    prefix_errors: list[Output] = field(default_factory=list)

    def score(self, results: list[Result]) -> Score:
        """Collect the parts from the results of the plan's forwards."""

        def get(output: Output) -> Any:
            found: Any = results
            for key in output:
                found = found[key]
            return found

        candidates = {name: [*map(get, outputs)] for name, outputs in self.candidates.items()}
        members = {name: [sum(map(get, member)) for member in each] for name, each in self.sets.items()}
        candidates |= {name: [float(np.logaddexp.reduce(logp))] for name, logp in members.items()}
        probes = {name: get(output) for name, output in self.probes.items()}
        odds = {name: get(token) - get(rival) for name, (token, rival) in self.odds.items()}
        return Score(
            candidates=candidates,
            members=members,
            probes=probes | odds,
            leads={name: [min(map(get, member)) for member in each] for name, each in self.leads.items()},
            likeliest=get(self.likeliest) if self.likeliest else None,
            divergence=get(self.divergence) if self.divergence else None,
            measured=get(self.measured) if self.measured else None,
            readings=[[list(get(row)) for row in rows] for rows in self.readings],
            lens_tokens=[*map(get, self.lens_tokens)],
            summary=Summary(*get(self.summary)) if self.summary else None,
            states={site: np.stack([*map(get, outputs)]) for site, outputs in self.states.items()},
            survey=[[get(target) if target else 0.0, *get(rest)] for target, rest in self.survey],
            norms=[*map(get, self.norms)],
            prefix_error=max(map(get, self.prefix_errors), default=0.0),
        )


@dataclass
class Plan:
    """A job's forwards, in order, and an answer for each of its queries."""

    steps: list[Step]
    answers: list[Answer]

    def message(self) -> list[tuple[Forward, Any]]:
        """What the kernel is sent."""
        return [(step.forward, step.how) for step in self.steps]

    def scores(self, results: list[Result]) -> list[Score]:
        """Each query's score, from what the kernel returned. Refuses any number that is not finite."""
        if not all(map(_finite, results)):
            raise EngineError(
                "The model gave a score that is not a finite number, so nothing was saved from it. "
                "Check that its weights are intact, and that a lexical control changes the prompt before the site."
            )
        return [answer.score(results) for answer in self.answers]


def _finite(result: Result) -> bool:
    summaries = [(*top_logp, kl) for _, top_logp, kl, _ in result["summaries"]]
    parts: list[Any] = [result["logp"], result["prefix_error"], summaries, result["surveys"]]
    parts += [result["leads"], result["likeliest"], result["divergences"], result["lenses"]]
    for by_block in (result["attention"].values(), result["patterns"].values(), result["direct"]):
        parts += [np.concatenate(rows) for rows in by_block if rows]
    parts += [*result["norms"].values(), *result["states"].values()]
    return all(np.isfinite(np.asarray(part)).all() for part in parts)
