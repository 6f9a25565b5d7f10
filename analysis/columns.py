"""The columns of a user's table, kept apart from our own names.

While patchstudy works on a result, each of the user's columns is a coordinate whose name begins with `PREFIX`, as
none of ours does. The prefix comes off only as a result or a table is handed over, and only where the name is free.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable

import xarray as xr

from . import stamps

PREFIX = "column_"
_OURS = ("pair", "family", "family_unit", "construction")  # the other coordinates along `pair`


def users(dataset: xr.Dataset | xr.DataArray) -> list[str]:
    """The names of the coordinates that hold the user's columns."""
    return [str(name) for name, values in dataset.coords.items() if "pair" in values.dims and name not in _OURS]


def prefixed(dataset: xr.Dataset) -> xr.Dataset:
    """Put the prefix on each of the user's columns, which makes a stored result ready to work on."""
    names = users(dataset)
    return dataset.drop_vars(names).assign_coords({PREFIX + name: dataset[name].variable for name in names})


def unprefixed(dataset: xr.Dataset) -> xr.Dataset:
    """Take the prefix off each of the user's columns whose name is free, which makes a result ready to store."""
    names = users(dataset)
    ours = dataset.drop_vars(names)
    taken = {*ours.variables, *ours.dims, *_OURS, *stamps.SHOWN}
    free = free_names([name.removeprefix(PREFIX) for name in names], taken)
    return ours.assign_coords({new: dataset[old].variable for old, new in zip(names, free, strict=True)})


def free_names(names: Iterable[str], taken: Collection[Hashable]) -> list[str]:
    """Return each name as it is or, if that is taken, with the prefix added until it clashes with nothing."""
    wanted = list(names)
    chosen: list[str] = []
    for name in wanted:
        candidate = name
        while candidate in taken or candidate in chosen or (candidate != name and candidate in wanted):
            candidate = PREFIX + candidate
        chosen.append(candidate)
    return chosen
