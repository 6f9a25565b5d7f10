"""Values that keep their labels, from a prompt through its query and score to a cell of a Dataset."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import xarray as xr

Labels = dict[str, Any]  # a label for each dimension, in the order of the dimensions
T = TypeVar("T")
U = TypeVar("U")


class Cells(Generic[T]):
    """A list of (labels, value). Each method gives new cells, and leaves these as they are."""

    def __init__(self, cells: Iterable[tuple[Labels, T]]) -> None:
        self._cells = list(cells)

    @classmethod
    def join(cls, groups: Iterable[Cells[T]]) -> Cells[T]:
        return cls(itertools.chain.from_iterable(groups))

    def __iter__(self) -> Iterator[tuple[Labels, T]]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    @property
    def values(self) -> list[T]:
        return [value for _, value in self]

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The labels along each dimension, in the order of their first use."""
        return {dim: list({labels[dim]: None for labels, _ in self}) for dim in self._cells[0][0]}

    def map(self, function: Callable[[T], U]) -> Cells[U]:
        return Cells((labels, function(value)) for labels, value in self)

    def spread(self, dim: str, function: Callable[[T], Mapping[Any, U]]) -> Cells[U]:
        """A cell for each entry of each value's mapping, whose key is its label along a new dimension."""
        return Cells((labels | {dim: key}, entry) for labels, value in self for key, entry in function(value).items())

    def having(self, dim: str) -> Cells[T]:
        """The cells that have any label along this dimension."""
        return Cells((labels, value) for labels, value in self if dim in labels)

    def where(self, dim: str, label: Any) -> Cells[T]:
        """The cells that have this label along this dimension."""
        return Cells((labels, value) for labels, value in self if dim in labels and labels[dim] == label)

    def at(self, others: Cells[Any]) -> Cells[Any]:
        """For each cell of `others`, the value here under the same labels. Its further dimensions are ignored."""
        by_labels = {frozenset(labels.items()): value for labels, value in self}
        dims = self._cells[0][0]
        return Cells((labels, by_labels[frozenset((dim, labels[dim]) for dim in dims)]) for labels, _ in others)

    def array(
        self, long_name: str, units: str = "1", *, along: Sequence[str] = (), fill: Any = np.nan, sparse: bool = False
    ) -> xr.DataArray:
        """Place each value by its labels, which stand in the order of their first use.

        `along` names the values' own dimensions; short values are padded with `fill`. Unless `sparse`,
        every combination of labels must have a cell.
        """
        dims = list(self._cells[0][0])
        places: dict[str, dict[Any, int]] = {}  # each label's index along its dimension
        index = []  # for each dimension, each cell's index along it
        for dim in dims:
            seen = places[dim] = {}
            index.append([seen.setdefault(labels[dim], len(seen)) for labels, _ in self])
        shape = [len(places[dim]) for dim in dims]
        has_other_dims = any(len(labels) != len(dims) for labels, _ in self)
        if has_other_dims or len(set(zip(*index, strict=True))) < len(self):
            raise ValueError(f"{long_name}: {', '.join(dims)} do not tell its cells apart")
        if len(self) < math.prod(shape) and not sparse:
            raise ValueError(f"{long_name}: {math.prod(shape) - len(self)} cells are missing")
        rows = _padded(self.values, fill) if len(along) == 1 else np.array(self.values)
        data = np.empty((*shape, *rows.shape[1:]), rows.dtype)
        if sparse:
            data[...] = fill
        data[tuple(index)] = rows
        coords = {dim: list(places[dim]) for dim in dims}
        return xr.DataArray(data, coords, [*dims, *along], attrs={"long_name": long_name, "units": units})


class Grid:
    """Numbers placed by their labels as they come, for a stage too large to hold as cells. Any other is NaN."""

    def __init__(self, **axes: Iterable[Any]) -> None:
        self.places: dict[str, dict[Any, int]] = {}  # each label's index along its dimension
        for dim, labels in axes.items():
            self.places[dim] = {label: index for index, label in enumerate(labels)}
        self.data = np.full([*map(len, self.places.values())], np.nan)

    def fill(self, cells: Cells[Any]) -> None:
        """Put each value where its labels say."""
        index = []
        for dim, places in self.places.items():
            index.append([places[labels[dim]] for labels, _ in cells])
        self.data[tuple(index)] = cells.values

    def set(self, value: float | np.ndarray, **labels: Iterable[Any]) -> None:
        """Put a value in every cell that has these labels, whatever its others are. An array is broadcast."""
        index = [np.array([at[label] for label in labels.get(dim, at)], int) for dim, at in self.places.items()]
        self.data[np.ix_(*index)] = value

    def keep_only(self, mask: xr.DataArray) -> None:
        """Empty each cell where the mask, which has some of these dimensions, is false."""
        self.data = self.array("").where(mask).values

    def array(self, long_name: str, units: str = "1") -> xr.DataArray:
        coords = {dim: [*places] for dim, places in self.places.items()}
        return xr.DataArray(self.data, coords, attrs={"long_name": long_name, "units": units})


def _padded(rows: Sequence[Any], fill: Any) -> np.ndarray:
    longest = max(map(len, rows))
    return np.array([row if len(row) == longest else [*row, *[fill] * (longest - len(row))] for row in rows])
