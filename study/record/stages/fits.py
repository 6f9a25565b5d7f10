"""The stage that fits a subspace, ahead of one that patches within it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import xarray as xr

from patchstudy.study.inputs.subspace import Subspace
from patchstudy.study.measure import fitting
from patchstudy.study.measure.folds import Fold
from patchstudy.study.measure.scorer import Scorer

from ..kind import D, Stage

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def request(subspace: Subspace) -> dict[str, Any]:
    """A mean has no seed and no recipe."""
    return subspace.model_dump(include=None if subspace.method == "das" else {"method", "rank", "fit_on"})


def before(
    stage: Stage[D],
    subspace: Subspace,
    folds: Sequence[Fold],
    prepare: Callable[[D, Checkpoint], tuple[fitting.Fitting, Sequence[fitting.Oriented]]],
) -> Stage[D]:
    """Stages that ask for the same sites and folds share one fit."""

    def measure(design: D, scorer: Scorer) -> xr.Dataset:
        return fitting.fit(scorer, *prepare(design, scorer.checkpoint))

    def check(design: D, checkpoint: Checkpoint) -> None:
        planned, pairs = prepare(design, checkpoint)
        planned.check(pairs, checkpoint)

    asked = (stage.request or {}) | {"subspace": request(subspace)}
    own = {key: value for key, value in asked.items() if key != "kinds"} | {"folds": [fold.name for fold in folds]}
    fit = Stage("subspace", measure, "exploratory", (), own, check, needs_gradients=subspace.method == "das")
    return replace(stage, request=asked, fit=fit)
