"""From flat lists of scores to labelled arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr


def variable(grid: xr.Dataset, dims: Sequence[str], values: Any, long_name: str, units: str = "1") -> xr.DataArray:
    """`values` run over `dims` in row-major order. One dimension may be new to the grid."""
    array = np.asarray(values).reshape([grid.sizes.get(dim, -1) for dim in dims])
    coords = {dim: grid[dim].values for dim in dims if dim in grid.coords}
    return xr.DataArray(array, coords, dims, attrs={"long_name": long_name, "units": units})


def padded(rows: Sequence[Sequence[Any]], fill: Any) -> np.ndarray:
    longest = max(map(len, rows))
    return np.array([[*row, *[fill] * (longest - len(row))] for row in rows])


def scattered(
    keys: Sequence[tuple[str, Any]],
    values: Any,
    coords: dict[str, Any],
    long_name: str,
    units: str = "1",
    fill: Any = np.nan,
) -> xr.DataArray:
    """`values` run over (construction, item) keys and then `coords`. Pairs that no key names hold `fill`."""
    constructions, items = ({label: i for i, label in enumerate(dict.fromkeys(own))} for own in zip(*keys, strict=True))
    rows = np.asarray(values).reshape(len(keys), *map(len, coords.values()))
    array = np.full((len(constructions), len(items), *rows.shape[1:]), fill, rows.dtype)
    array[[constructions[name] for name, _ in keys], [items[item] for _, item in keys]] = rows
    every = {"construction": list(constructions), "item": list(items), **coords}
    return xr.DataArray(array, every, list(every), attrs={"long_name": long_name, "units": units})
