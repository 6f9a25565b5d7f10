"""Recompute a result on minimal pairs from its raw scores, and name what does not hold."""

from __future__ import annotations

import xarray as xr

from ..cells import beyond, disagreements
from ..patches import norm_problems, recipient
from ..stored import circuit_of, patch_of, read_of, sweep_of
from . import screening, several
from .circuits import measures
from .effects import contrasts, from_scores, kinds_scored
from .gate import gate
from .reads import measures as read_measures
from .tasks import directions_of, outcome_of
from .values import margin, of_prompts, stores_values
from .words import has_patterns

_RECOMPUTED = "the value recomputed from the raw scores"


def development(dataset: xr.Dataset) -> list[str]:
    """Recompute the gate."""
    return disagreements(dataset, gate(dataset), "the gate on the raw scores")


def baseline(dataset: xr.Dataset) -> list[str]:
    """Recompute the margins."""
    return disagreements(dataset, xr.Dataset({"margin": margin(dataset)}), _RECOMPUTED)


def patching(dataset: xr.Dataset) -> list[str]:
    """Check each test."""
    by_test = several.split(dataset).items()
    return [f"in {name}, {problem}" if name else problem for name, result in by_test for problem in _one_test(result)]


def _one_test(dataset: xr.Dataset) -> list[str]:
    """Recompute the effects and their contrasts, and check the identity patch and the size of the random one."""
    if circuit_of(dataset):
        return measures.verify_test(dataset)
    if read_of(dataset):
        return read_measures.verify(dataset)
    recomputed = from_scores(dataset).assign(contrasts(dataset))
    problems = disagreements(dataset, recomputed, _RECOMPUTED)
    unpatched = recipient(dataset["baseline_logp"], directions_of(dataset.attrs))
    moved = dataset["patched_logp"].sel(kind="identity") - unpatched
    if not has_patterns(patch_of(dataset)):
        # At a later site the recipient's state, and so the norm, depends on the kind of patch made before it.
        problems += norm_problems(dataset["patch_norm"].isel(site=0).sel(kind=kinds_scored(dataset)), dataset)
    if stores_values(dataset) and outcome_of(dataset).is_of_logp:
        of_logp = xr.Dataset({"baseline_value": of_prompts(dataset, dataset["baseline_logp"])})
        problems += disagreements(dataset, of_logp, _RECOMPUTED)
    return problems + _identity_problems(dataset, moved)


def patch_map(dataset: xr.Dataset) -> list[str]:
    """Recompute the contrasts from each patch's effect, and check any identity patches."""
    problems = disagreements(dataset, contrasts(dataset), _RECOMPUTED)
    if sweep_of(dataset).screen:
        problems += screening.problems(dataset)
    # Another outcome's identity patch was held to its tolerance, which is in nats, as it was scored.
    if "identity" not in dataset["estimate"] or not outcome_of(dataset).is_of_logp:
        return problems
    controls = dataset[outcome_of(dataset).variable("control")]
    moved = controls.sel(kind="identity").fillna(0)  # NaN where nothing was patched
    return problems + _identity_problems(dataset, moved)


def _identity_problems(dataset: xr.Dataset, moved: xr.DataArray) -> list[str]:
    tolerance = dataset.attrs["tolerance_identity"]
    if "identity_error_float64" in dataset.attrs:  # a larger error was shown to be rounding, and log odds hold two
        tolerance = 2 * dataset.attrs["identity_error"]
    return beyond(moved, tolerance, f"the identity patch moves a score by more than {tolerance:g}")
