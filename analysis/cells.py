"""Checks on the cells of a result: that none is missing, and that stored values agree with recomputed ones.

xarray skips missing cells and joins on shared labels, both silently. These checks do neither.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import xarray as xr

# Two float32 results may lie this many times further apart than the rounding that a small sample showed.
ROUNDING_MARGIN = 8
# Each check's attribute. Its tolerance is `tolerance_` and its name, and any test in float64 adds `_float64`.
CHECKS = {
    "identity": "identity_error",
    "causal_prefix": "causal_prefix_error",
    "engines": "engine_difference",
    "states": "state_difference",
}
# Those of a stage that runs on the graph, which only its result has.
GRAPH_CHECKS = {"graph": "graph_error", "gradients": "gradient_error"}
# The attribute, in a study frozen below float32, that says how far rounding moves one pair's effect, in nats.
NOISE = "rounding_noise"


class ResultError(ValueError):
    """Results are missing, damaged or unfit for what was asked."""


def is_noisy(result: xr.Dataset) -> bool:
    """Whether a result is of a study that is frozen below float32, and so has `NOISE`."""
    return NOISE in result.attrs


def labelled(values: xr.DataArray, long_name: str, units: str = "1") -> xr.DataArray:
    """The same values, with this `long_name` and these `units` as their only attributes."""
    return values.drop_attrs(deep=False).assign_attrs(long_name=long_name, units=units)


def required(count: int, fraction: float) -> int:
    """How many of `count` a gate needs, if it needs this fraction of them."""
    return math.ceil(round(fraction * count, 9))  # 0.7 × 10 must be 7, not 7.000000000000001


def first_cell(mask: xr.DataArray) -> str:
    """Name the first true cell, and count the rest."""
    cells = np.argwhere(np.atleast_1d(mask.values))
    where = ", ".join(f"{dim}={mask[dim].values[i]}" for dim, i in zip(mask.dims, cells[0], strict=False))
    where = where or "its one value"
    return f"{where} (and {len(cells) - 1} more)" if len(cells) > 1 else where


def complete(values: xr.DataArray, **labels: Collection[Any] | None) -> xr.DataArray:
    """Return `values` if it has a number in every cell, and otherwise raise ResultError.

    Each keyword names a dimension that it must have, and gives exactly its labels, or None for any.
    """
    name = values.name or "the array"
    for dim, expected in labels.items():
        if dim not in values.dims or not values.sizes[dim]:
            raise ResultError(f"{name} needs a {dim} dimension, and has {', '.join(map(str, values.dims))}.")
        found = values[dim].values.tolist()
        if len(set(found)) < len(found):
            raise ResultError(f"{name} repeats a {dim} label: {found}.")
        if expected is not None and set(found) != set(expected):
            raise ResultError(f"{name} has missing or unknown cells: {dim} is {found}, not {list(expected)}.")
    finite = xr.apply_ufunc(np.isfinite, values)
    if not finite.all():
        raise ResultError(f"{name} has a missing cell at {first_cell(~finite)}.")
    return values


def disagreements(dataset: xr.Dataset, recomputed: xr.Dataset, source: str) -> list[str]:
    """Name each variable of `recomputed` that `dataset` lacks or has other values for.

    `source` says, for the message, where the recomputed values come from.
    """
    problems = []
    for name, expected in recomputed.data_vars.items():
        if name not in dataset:
            problems.append(f"{name} is missing")
            continue
        if dataset[name].equals(expected):  # as nearly all are, and this is far quicker to tell
            continue
        stored, expected = xr.align(dataset[name], expected, join="outer")
        if expected.dtype.kind in "biuf":  # booleans, integers and floats
            agree = abs(stored.astype(float) - expected.astype(float)) <= 1e-9
        else:
            agree = stored == expected
        both_missing = stored.isnull() & expected.isnull()
        wrong = ~(agree | both_missing)
        if wrong.any():
            problems.append(f"{name} differs from {source} at {first_cell(wrong)}")
    return problems


def beyond(values: xr.DataArray, limit: Any, what: str) -> list[str]:
    """Report the problem `what`, and where, if any value is NaN or further than `limit` from zero."""
    wrong = ~(abs(values) <= limit)
    return [f"{what} at {first_cell(wrong)}"] if wrong.any() else []
