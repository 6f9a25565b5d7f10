"""Recompute a result on minimal pairs from its raw scores, and name what does not hold."""

from __future__ import annotations

import xarray as xr

from ..cells import beyond, disagreements
from ..patches import norm_problems, recipient
from . import outcomes
from .effects import DIRECTIONS, contrasts, from_scores
from .gate import gate

_RECOMPUTED = "the value recomputed from the raw scores"


def development(dataset: xr.Dataset) -> list[str]:
    """Recompute the gate."""
    return disagreements(dataset, gate(dataset), "the gate on the raw scores")


def patching(dataset: xr.Dataset) -> list[str]:
    """Recompute the effects and their contrasts, and check the identity patch and the size of the random one."""
    recomputed = from_scores(dataset, outcomes.of(dataset)).assign(contrasts(dataset))
    problems = disagreements(dataset, recomputed, _RECOMPUTED)
    moved = dataset["patched_logp"].sel(kind="identity") - recipient(dataset["baseline_logp"], DIRECTIONS)
    # At a later site the recipient's state, and so the norm, depends on the kind of patch made before it.
    norm = dataset["patch_norm"].isel(site=0)
    return problems + _identity_problems(dataset, moved) + norm_problems(norm, dataset.attrs)


def patch_map(dataset: xr.Dataset) -> list[str]:
    """Recompute the contrasts from each patch's effect, and check any identity patches."""
    problems = disagreements(dataset, contrasts(dataset), _RECOMPUTED)
    if "identity" not in dataset["estimate"]:
        return problems
    controls = dataset[outcomes.of(dataset).variable("control")]
    moved = controls.sel(kind="identity").fillna(0)  # NaN where a pair lacks the region
    return problems + _identity_problems(dataset, moved)


def _identity_problems(dataset: xr.Dataset, moved: xr.DataArray) -> list[str]:
    tolerance = dataset.attrs["tolerance_identity"]
    if "identity_error_float64" in dataset.attrs:  # a larger error was shown to be rounding, and log odds hold two
        tolerance = 2 * dataset.attrs["identity_error"]
    return beyond(moved, tolerance, f"the identity patch moves a score by more than {tolerance:g}")
