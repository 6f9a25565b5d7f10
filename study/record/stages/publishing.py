"""From a stage's analysed scores to its result file. Nothing is published that `audit` would reject."""

from __future__ import annotations

import xarray as xr

from patchstudy.analysis.results import result_type
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.measure.models import Model

from ..folder.opened import Opened
from ..kind import D
from .stamp import after_earlier_models


class FailedChecks(Refusal):
    """A result does not follow from its scores, or those are not as they must be."""


def publish(run: Opened[D], name: str, model: Model, dataset: xr.Dataset) -> None:
    """Verify one model's result and write it under this name, after those of any earlier models."""
    passed = bool(dataset["passed"].item()) if result_type(dataset).is_gate else None
    is_first_stage = name == run.kind.first.name
    if is_first_stage and len(run.ladder) == 1 and not run.kind.gated:
        dataset = of_one_model(dataset)
    if name in run.folder.results:
        dataset = after_earlier_models(run.folder[name], dataset)
    has_another_model = is_first_stage and not passed and model != run.ladder[-1]
    run.folder.publish(name, verified(dataset), model.name, final=not has_another_model, passed=passed)


def of_one_model(dataset: xr.Dataset) -> xr.Dataset:
    """Drop the `model` dimension from a result that has only one."""
    return dataset.drop_vars("revision").squeeze("model", drop=True) if "model" in dataset.dims else dataset


def verified(dataset: xr.Dataset) -> xr.Dataset:
    """Give the result back if it follows from its raw scores. Raises FailedChecks."""
    try:
        refuse_any("The scores failed their checks, so no result was written:", result_type(dataset).verify(dataset))
    except Refusal as refusal:
        raise FailedChecks(str(refusal)) from None
    return dataset
