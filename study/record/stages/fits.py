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
    """A subspace's settings as the history keeps them. A mean has no seed and no recipe, so those are left out."""
    return subspace.model_dump(include=None if subspace.method == "das" else {"method", "rank", "fit_on"})


def before(
    stage: Stage[D],
    subspace: Subspace,
    folds: Sequence[Fold],
    prepare: Callable[[D, Checkpoint], tuple[fitting.Fitting, Sequence[fitting.Oriented]]],
) -> Stage[D]:
    """Give a stage the fit that must come before it. Stages that ask for the same sites and folds share one fit.

    `prepare` gives the plan of the fit, and the pairs that it is fitted on.
    """

    def measure(design: D, scorer: Scorer) -> xr.Dataset:
        return fitting.fit(scorer, *prepare(design, scorer.checkpoint))

    def check(design: D, checkpoint: Checkpoint) -> None:
        planned, pairs = prepare(design, checkpoint)
        planned.check(pairs, checkpoint)

    asked = (stage.request or {}) | {"subspace": request(subspace)}
    fit_request = {key: value for key, value in asked.items() if key != "kinds"}  # the controls do not change a fit
    fit_request["folds"] = [fold.name for fold in folds]
    fit = Stage(
        "subspace", measure, "exploratory", request=fit_request, check=check, needs_gradients=subspace.method == "das"
    )
    return replace(stage, request=asked, fit=fit)
