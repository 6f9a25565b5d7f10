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
    """A stored result, made ready to work on."""
    names = users(dataset)
    return dataset.drop_vars(names).assign_coords({PREFIX + name: dataset[name].variable for name in names})


def unprefixed(dataset: xr.Dataset) -> xr.Dataset:
    """A result that has been worked on, made ready to store."""
    names = users(dataset)
    ours = dataset.drop_vars(names)
    free = free_names(
        [name.removeprefix(PREFIX) for name in names], {*ours.variables, *ours.dims, *_OURS, *stamps.SHOWN}
    )
    return ours.assign_coords({new: dataset[old].variable for old, new in zip(names, free, strict=True)})


def free_names(names: Iterable[str], taken: Collection[Hashable]) -> list[str]:
    """Each name as it is or, if that is taken, with the prefix as often as it takes."""
    names, found = list(names), []
    for name in names:
        free = name
        while free in taken or free in found or (free != name and free in names):
            free = PREFIX + free
        found.append(free)
    return found
