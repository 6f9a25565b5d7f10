"""A map's cells whose outcome is known before any model runs. They are marked, and are never its headline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import xarray as xr

from .cells import labelled
from .stored import patch_of, sweep_of

OPEN, IDLE, DONORS_ANSWER, ERASED, UNDONE = "open", "idle", "donor's answer", "erased", "undone"
MARKS = {IDLE: "×", DONORS_ANSWER: "=", ERASED: "=", UNDONE: "="}
MEANINGS = {
    IDLE: "cannot move the answer",
    DONORS_ANSWER: "simply gives the donor's answer",
    ERASED: "erases every difference between the prompts",
    UNDONE: "simply undoes the given edits",
}


def variable(regions: Sequence[str], layers: Sequence[int], outcome: Callable[[str, int], str]) -> xr.DataArray:
    """Build a map's variable `foregone`, where `outcome(region, layer)` is OPEN, or a key of MARKS."""
    outcomes = np.array([[outcome(region, layer) for layer in layers] for region in regions], object)
    cells = xr.DataArray(outcomes, {"region": [*regions], "layer": [*layers]})
    return labelled(cells, "idle, the donor's answer, erased or undone, where that is known beforehand; otherwise open")


def at_the_last_block(region: str, is_whole_output: bool) -> str:
    """The outcome of a swap at the model's last block, after which only the last token's state is read."""
    if region != "end":
        return IDLE
    return DONORS_ANSWER if is_whole_output else OPEN


def of(patch_map: xr.Dataset) -> xr.DataArray:
    """The outcome of each of a map's cells, by region and layer.

    Maps of formats 1 and 2 do not store it. In those, only the last block at the last token is known.
    """
    if "foregone" in patch_map.data_vars:
        return patch_map["foregone"].reset_coords(drop=True)
    layers = patch_map["layer"].values.tolist()
    is_whole_output = sweep_of(patch_map).component == "residual" and not patch_of(patch_map).subspace

    def outcome(region: str, layer: int) -> str:
        return DONORS_ANSWER if is_whole_output and region == "end" and layer == layers[-1] else OPEN

    return variable(patch_map["region"].values.tolist(), layers, outcome)


def open_cells(patch_map: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    """The values with NaN in each cell whose outcome is foregone, unless that would leave none."""
    at_open_cells = values.where(of(patch_map) == OPEN)
    return at_open_cells if at_open_cells.notnull().any() else values


def count(candidates: xr.DataArray) -> str:
    """Say how many sites a headline was picked from, given what `open_cells` gave."""
    sites = candidates.count().item()
    if sites == candidates.size:
        return f"{sites} sites"
    return f"the {sites} of {candidates.size} sites whose outcome is not foregone"


def legend(patch_map: xr.Dataset) -> Iterator[str]:
    """A line of explanation for each mark that the map has."""
    outcomes = {*of(patch_map).values.ravel()}
    edit = patch_of(patch_map).edit.noun
    yield from (f"{mark} {edit} {MEANINGS[outcome]}" for outcome, mark in MARKS.items() if outcome in outcomes)
    if sweep_of(patch_map).screen:
        yield "grey: not patched, since its estimate was small"
