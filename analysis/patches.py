"""What patches between two prompts have in common: a clean one and its gapped twin, or a minimal pair."""

from __future__ import annotations

from collections.abc import Sequence

import xarray as xr

from .cells import beyond, complete
from .spec.patch import OTHERS
from .stored import patch_of

CONDITIONS = ["clean", "gap"]
DIRECTIONS = ["clean_to_gap", "gap_to_clean"]


def recipient(baseline: xr.DataArray, directions: Sequence[str] = tuple(DIRECTIONS)) -> xr.DataArray:
    """Each direction's baseline: that of the condition that receives the patch."""
    conditions = xr.DataArray([each.split("_to_")[1] for each in directions], {"direction": [*directions]})
    return baseline.sel(condition=conditions).drop_vars("condition")


def norm_problems(norm: xr.DataArray, result: xr.Dataset) -> list[str]:
    """Name any patch of the wrong size: the identity must have norm 0, and a control the norm of the cross patch."""
    patch, tolerance = patch_of(result), result.attrs["tolerance_norm"]
    if patch.subspace or patch.control == OTHERS:  # those controls are matched in rank or in number, not in norm
        return beyond(complete(norm).sel(kind="identity"), tolerance, "patch_norm is not 0 for identity")
    cross = complete(norm).sel(kind=patch.edit.kind, drop=True)
    expected = cross * (norm["kind"] != "identity")  # 0 for the identity
    error = norm - expected
    return beyond(error, tolerance * (1 + cross), "patch_norm is not matched to the cross patch's (0 for identity)")
