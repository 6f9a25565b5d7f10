"""Estimate what each of many edits would do by itself, from one gradient on the unpatched prompt.

An estimate is (new − t) · the gradient of the effect at the site. The kernel makes every edit of a query by a share of
0, so the forward is the unpatched one, and the gradient in an edit's share is that product.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from .. import kernel, logit_kernel
from ..engine import Engine
from ..errors import EngineError
from ..job.edits import Edit, Partway, Steer
from ..job.queries import Job
from ..job.screening import Screen
from ..plans.dictionaries import tokens_that_fit
from ..plans.packing import in_rows
from ..plans.plan import Answer, Output, Plan
from ..plans.tree import PACKED_TOKENS
from ..plans.wire import Forward, Layout, Memory, Point, Result
from .passes import Trunk

NOT_FINITE = "A gradient is not a finite number, so nothing was saved. Check that the weights are intact."
T = TypeVar("T")


def estimates(engine: Engine, method: str, screens: Sequence[Screen]) -> np.ndarray:
    """The estimate of each edit of each screen's query, end to end."""
    found = np.concatenate([each for of_a_pass in in_passes(engine, method, screens, _estimates) for each in of_a_pass])
    if not np.isfinite(found).all():
        raise EngineError(NOT_FINITE)
    return found


def in_passes(engine: Engine, method: str, screens: Sequence[Screen], run: Callable[..., T]) -> list[T]:
    """What `run` gives for each pass. It is given the model, its layout, a plan, that one's screens and any trunk."""
    found = _on_a_tree(engine, screens, run) if method == "tree" else None
    if found is not None:
        return found
    return [engine.call("literal", run, engine.plan(Job((each.query,)), "literal"), [each], None) for each in screens]


def patched(
    engine: Engine, method: str, edits: Sequence[tuple[Screen, Edit]], step: float, float64: bool
) -> np.ndarray:
    """What the estimates of these edits stand for, by patches that go a `step` along each change and against it.

    In steering the step is of the direction itself, so that the patch stays small at any dose.
    """
    shares = [step / (abs(edit.change.dose) or 1) if isinstance(edit.change, Steer) else step for _, edit in edits]
    queries = [
        replace(screen.query, edits=(replace(edit, change=Partway(edit.change, sign * share)),))
        for (screen, edit), share in zip(edits, shares, strict=True)
        for sign in (1, -1)
    ]
    [scores] = engine.score([Job(tuple(queries), packed=True)], method, float64)
    differences = [
        screen.value(along.totals | along.probes) - screen.value(against.totals | against.probes)
        for (screen, _), along, against in zip(edits, scores[::2], scores[1::2], strict=True)
    ]
    return np.array(differences) / (2 * np.array(shares))


def _on_a_tree(engine: Engine, screens: Sequence[Screen], run: Callable[..., T]) -> list[T] | None:
    """As `in_passes`, for passes that share one trunk, or None if those would pass the model's limits."""
    checkpoint = engine.checkpoint
    if not all(checkpoint.limits.fits_a_tree(screen.query) for screen in screens):
        return None
    trunk = Trunk([screen.query for screen in screens], checkpoint.width, checkpoint.windows)
    # The length of a row bounds the memory of its backward pass.
    tokens = tokens_that_fit(Job(tuple(screen.query for screen in screens)).dictionaries, PACKED_TOKENS)
    rows = in_rows(screens, lambda screen: len(trunk.branch(screen.query)), tokens)
    passes = [(some, trunk.plan([screen.query for screen in some])) for some in rows]
    if any(map(checkpoint.limits.is_too_wide, [trunk.step, *(step for _, plan in passes for step in plan.steps)])):
        return None
    memory = engine.call("tree", kernel.run_trunk, trunk.step.forward, trunk.step.how)
    return [engine.call("tree", run, plan, some, memory) for some, plan in passes]


def gradients(
    model: Any, layout: Layout, plan: Plan, screens: Sequence[Screen], trunk: Memory | None, by_unit: list[Point]
) -> dict[tuple[int, Point], torch.Tensor]:
    """Run a plan forward and backward, and give the gradients in `Memory.shares`. Without a trunk it is literal."""
    memory = trunk.copy() if trunk else kernel.empty_memory()
    memory["gradients"] = True
    shares: dict[tuple[int, Point], torch.Tensor] = {}
    memory["shares"], memory["by_unit"] = shares, by_unit
    targets: list[torch.Tensor] = []
    for step in plan.steps:
        kernel.trace(model, _forward, layout, step.forward, memory, step.how if trunk else None, targets)
    with torch.enable_grad():
        total = sum(screen.value(_reads(answer, targets)) for screen, answer in zip(screens, plan.answers, strict=True))
    return dict(zip(shares, torch.autograd.grad(total, list(shares.values()), materialize_grads=True), strict=True))


def _estimates(
    model: Any, layout: Layout, plan: Plan, screens: Sequence[Screen], trunk: Memory | None
) -> list[np.ndarray]:
    by_write: dict[Output, float] = defaultdict(float)
    for (number, point), gradient in gradients(model, layout, plan, screens, trunk, []).items():
        by_node = gradient[..., 0].tolist()
        # A literal query makes the same writes in each candidate's forward, and its answer names only the last.
        named = number if trunk else plan.steps[-1].number
        for index, write in enumerate(plan.steps[number].forward["taps"][point]["writes"]):
            by_write[named, "norms", point, index] += sum(by_node[node][write["head"]] for node in write["at"])
    estimate_of = dict(by_write)
    return [np.array([estimate_of[output] for output in answer.norms]) for answer in plan.answers]


def _forward(
    model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Any, targets: list
) -> None:
    kernel.through_blocks(model, layout, forward, memory, out, how)
    targets.append(logit_kernel.target_scores(model, layout, forward["reads"]))


def _reads(answer: Answer, targets: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """A query's candidates, sets and odds by name, from each forward's scores of its targets."""

    def total(*outputs: Output) -> torch.Tensor:
        return torch.stack([targets[number][index] for number, _, index in outputs]).sum()

    found = {name: total(*outputs) for name, outputs in answer.candidates.items()}
    for name, members in answer.sets.items():
        found[name] = torch.stack([total(*member) for member in members]).logsumexp(0)
    return found | {name: total(token) - total(rival) for name, (token, rival) in answer.odds.items()}
