"""A loaded model, local or remote, that scores jobs by either method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from . import kernel, literal, tree
from .checkpoint import Checkpoint
from .job import Job, Score


class Backend(Protocol):
    @property
    def stems(self) -> dict[Any, Any]: ...
    def call(self, function: Any, *arguments: Any) -> Any: ...
    def hardware(self) -> dict[str, Any]: ...
    def checksum(self) -> str | None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Numerics:
    """As observed where the model runs."""

    dtype: str
    eager_attention: bool
    true_float32: bool  # its matrix products keep more bits than TF32 does
    device: str
    commit: str | None  # what the requested hub revision means in that machine's cache


class Engine:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.checkpoint, self.backend = checkpoint, backend
        source = checkpoint.source
        seen = backend.call(kernel.observe, checkpoint.layout, source.commit and source.location, source.requested)
        # The probe's gain is 1 in float32 and 0 where its perturbation is rounded away.
        exact = abs(seen["gain"] - 1) < 0.25
        self.numerics = Numerics(seen["dtype"], seen["eager"], exact, seen["device"], seen["commit"])

    def score(self, jobs: Sequence[Job], method: str) -> list[list[Score]]:
        """Score jobs in one call to the backend. `method` is "tree" or "literal"."""
        model, backend = self.checkpoint, self.backend
        layout = {**model.layout, "dtype": self.numerics.dtype}
        if method == "tree":
            plans = [tree.plan(job, model.width, model.windows) for job in jobs]
            results = backend.call(kernel.run_tree, layout, [plan.message() for plan in plans], backend.stems)
        else:
            plans = [literal.plan(job, model.width) for job in jobs]
            results = backend.call(kernel.run_literal, layout, [plan.message() for plan in plans])
        return [plan.scores(result) for plan, result in zip(plans, results, strict=True)]
