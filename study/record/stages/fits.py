"""The stage that fits a subspace or means, ahead of one that patches with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr

from patchstudy.study.measure.fits.fitting import Fitting
from patchstudy.study.measure.fits.folds import Fold
from patchstudy.study.measure.fits.means import Averaging
from patchstudy.study.measure.fits.states import Oriented
from patchstudy.study.measure.scorer import Scorer

from ..kind import D, Stage

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

# The keys of a request that do not change a fit.
_ONLY_FOR_SCORING = (
    "kinds",
    "edit",
    "dose",
    "vector",
    "window",
    "screen",
    "to",
    "control",
    "given",
    "outcome",
    "generate",
    "keys",
)
_DAS_ON_A_SERVER = (
    "DAS cannot be trained there. Use --subspace mean, or --local. A subspace from `confirm --local --fit-only` can be "
    "tested on the server."
)


def stage(
    name: str,
    asked: dict[str, Any],
    folds: Sequence[Fold],
    prepare: Callable[[D, Checkpoint], tuple[Fitting | Averaging, Sequence[Oriented]]],
) -> Stage[D]:
    """The fit, "subspace" or "means", for a stage that `asked` this. Stages with the same sites and folds share one.

    `prepare` gives the plan of the fit, and the pairs that it is fitted on.
    """

    def measure(design: D, scorer: Scorer) -> xr.Dataset:
        planned, pairs = prepare(design, scorer.checkpoint)
        return planned.fit(scorer, pairs)

    def check(design: D, checkpoint: Checkpoint) -> None:
        planned, pairs = prepare(design, checkpoint)
        planned.check(pairs, checkpoint)

    request = {key: value for key, value in asked.items() if key not in _ONLY_FOR_SCORING}
    if name == "means":
        request.pop("subspace", None)
    request["folds"] = [fold.name for fold in folds]
    is_das = request.get("subspace", {}).get("method") == "das"
    return Stage(
        name, measure, "exploratory", request=request, check=check, without_gradients=_DAS_ON_A_SERVER if is_das else ""
    )
