"""The mean of a read over families, with its interval."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from ...cells import ResultError, beyond, complete, disagreements, labelled
from ...spec.reads import ATTENTION
from ...spec.tests import Read
from ...stats.intervals import Rule
from ...stored import read_of
from .. import families, values
from ..effects import with_ends
from ..tasks import ROLES, directions_of

BOTH = "both"
SUMMARY = ("read_mean", "read_low", "read_high")
_RECOMPUTED = "the value recomputed from the raw scores"


def test_of(result: xr.Dataset) -> Read:
    test = read_of(result)
    if not test:
        raise ResultError("This result is not of one read. Take one from run.tests, or make one with --read.")
    return test


def conditions_read(result: xr.Dataset) -> list[str]:
    """Those that are a recipient in its study. Any other's prompts are not looked at."""
    return [ROLES[direction][1] for direction in directions_of(result.attrs)]


def by_pair(result: xr.Dataset) -> xr.DataArray:
    """Each pair's read along `read_in`: the mean of its prompts' if it has two, and each one's."""
    conditions = conditions_read(result)
    read = result[str(test_of(result).read)].reset_coords(drop=True).sel(condition=conditions)
    each = read.rename(condition="read_in")
    if len(conditions) > 1:
        each = xr.concat([read.mean("condition", skipna=False).expand_dims(read_in=[BOTH]), each], "read_in")
    return each.transpose("pair", ..., "read_in")


def family_values(result: xr.Dataset, contrast: str, condition: str) -> pd.Series:
    """Each family's read in one contrast: in one condition, or else as the mean of all that were read."""
    read = by_pair(result)
    chosen = read.isel(read_in=0) if condition == BOTH else read.sel(read_in=condition)
    return families.in_contrast(result, complete(chosen), contrast)[0]


def contrasts(result: xr.Dataset) -> xr.Dataset:
    """`read_mean` and its interval, by `read_in` and contrast. A map's regions are each over the pairs that have it."""
    if "region" not in result.dims:
        return _contrasts(result, keep_families=True)
    by_region = []
    for region in result["region"].values:
        at_region = result.sel(region=region, drop=True)
        by_region.append(
            _contrasts(at_region.isel(pair=(at_region["site_position"] >= 0).all("condition").values), False)
        )
    return xr.concat(by_region, result["region"].reset_coords(drop=True), data_vars="all")


def _contrasts(result: xr.Dataset, keep_families: bool) -> xr.Dataset:
    quantity, read = test_of(result).read, complete(by_pair(result))
    cells = read.isel(pair=0, drop=True)
    names = np.unique(families.units_of(result)).tolist()
    parts = []
    for contrast in result["contrast"].values:
        by_family = families.in_contrast(result, read, contrast)
        summary = families.mean_effect(by_family.to_numpy().T, Rule.of(result.attrs))
        part = xr.Dataset(with_ends(SUMMARY, summary, cells.sizes, f"{quantity}, mean over families", quantity.units))
        part["families"] = labelled(xr.DataArray(len(by_family)), "families that have the contrast")
        if keep_families:
            each = xr.DataArray(by_family.reindex(names).to_numpy().T, {**cells.coords, "family_name": names})
            part["family_read"] = labelled(each, "contrast within one family", quantity.units)
        parts.append(part.assign_coords(cells.coords))
    found = xr.concat(parts, result["contrast"].reset_coords(drop=True), data_vars="all")
    return found.transpose(..., "contrast", "family_name", missing_dims="ignore")


def verify(result: xr.Dataset) -> list[str]:
    """Recompute the margins and the means, and hold any attention between 0 and 1."""
    problems = disagreements(result, contrasts(result).assign(margin=values.margin(result)), _RECOMPUTED)
    if test_of(result).read == ATTENTION:
        limit = 0.5 + result.attrs["tolerance_engines"]
        problems += beyond(result[ATTENTION].fillna(0) - 0.5, limit, "attention does not lie between 0 and 1")
    return problems
