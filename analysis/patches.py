"""What patches between a clean prompt and its gapped twin have in common, in V4 and in surprisal."""

from __future__ import annotations

import xarray as xr

from .cells import beyond, complete

CONDITIONS = ["clean", "gap"]
RECIPIENT = {"clean_to_gap": "gap", "gap_to_clean": "clean"}
DIRECTIONS = list(RECIPIENT)


def recipient(baseline: xr.DataArray) -> xr.DataArray:
    """Each direction's baseline: that of the condition that receives the patch."""
    conditions = xr.DataArray(list(RECIPIENT.values()), {"direction": DIRECTIONS})
    return baseline.sel(condition=conditions).drop_vars("condition")


def norm_problems(norm: xr.DataArray, tolerance: float) -> list[str]:
    cross = complete(norm).sel(kind="cross", drop=True)
    error = norm - cross * (norm["kind"] != "identity")
    return beyond(error, tolerance * (1 + cross), "patch_norm is not matched to the cross patch's (0 for identity)")
