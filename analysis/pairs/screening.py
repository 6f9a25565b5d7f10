"""A screened map: which sites its estimates choose, and how the estimates compare with the patches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import disagreements, labelled
from ..wording.parts import Notice, Part, Plot, map_size
from . import families, several
from .effects import OVERALL
from .tasks import outcome_of

MISSES = (
    "A gradient sees only small changes. It misses a site whose attention is saturated, and misjudges large changes, "
    "above all in early blocks. So a site that was not patched may still matter."
)


def choice(estimates: xr.DataArray, units: np.ndarray, count: int) -> dict[str, xr.DataArray]:
    """`estimated_mean`, and `measured`, which marks the `count` sites where that is largest in size, at any dose.

    `units` has each pair's family. As in the overall effect, each family counts once, over its pairs with the site.
    """
    by_pair = estimates.reset_coords(drop=True).mean("direction").transpose("pair", ...)
    cells = by_pair.isel(pair=0, drop=True)
    by_family = pd.DataFrame(by_pair.values.reshape(len(units), -1)).groupby(units).mean()
    means = cells.copy(data=by_family.mean().to_numpy().reshape(cells.shape))
    sizes = abs(means).max("dose") if several.doses_of(means) else abs(means)
    is_measured = np.zeros(sizes.shape, bool)
    is_measured.flat[np.argsort(-sizes.values, axis=None, kind="stable")[:count]] = True
    return {
        "estimated_mean": labelled(means, "first-order estimate of the overall effect", estimates.attrs["units"]),
        "measured": labelled(sizes.copy(data=is_measured), "the site was really patched"),
    }


def problems(patch_map: xr.Dataset) -> list[str]:
    """Recompute the choice of sites, and check that no other site has an effect."""
    outcome = outcome_of(patch_map)
    chosen = choice(patch_map[outcome.variable("estimated")], families.units_of(patch_map), patch_map.attrs["screen"])
    found = disagreements(patch_map, xr.Dataset(chosen), "the value recomputed from the estimates")
    if patch_map[outcome.name].where(~patch_map["measured"]).notnull().any():
        found.append(f"{outcome.name} has a value at a site that was not patched")
    return found


def side_by_side(patch_map: xr.Dataset) -> pd.DataFrame:
    """Each patched site's overall `estimated` effect, and its measured `effect_mean` with that one's interval."""
    cross = patch_map[["effect_mean", "effect_low", "effect_high"]].sel(contrast=OVERALL, estimate="cross", drop=True)
    cells = cross.assign(estimated=patch_map["estimated_mean"]).reset_coords(drop=True).to_dataframe()
    return cells.dropna(subset="effect_mean")


def sentence(patch_map: xr.Dataset) -> str:
    """What screening did."""
    count = patch_map["measured"].sum().item()
    return (
        f"A gradient estimated all {map_size(patch_map):,} sites, and only the {count:,} with the largest estimates "
        "were patched."
    )


def sections(patch_map: xr.Dataset, full: bool) -> Iterator[Part]:
    """How well the estimates foretold the patches, and what they can miss."""
    cells = side_by_side(patch_map)
    error = (cells["estimated"] - cells["effect_mean"]).abs().max()
    text = f"At the patched sites, the estimates were off by up to {error:.2g} {outcome_of(patch_map).units}."
    if not patch_map["measured"].all():
        largest = abs(patch_map["estimated_mean"]).where(~patch_map["measured"]).max().item()
        text += f" No other site's estimate was larger in size than {largest:.2g}."
    yield text
    yield Notice(MISSES)
    if full:
        caption = "Each patched site's estimate against its measured effect, with 95% intervals. The line is equality."
        yield Plot("estimates_and_patches", caption, patch_map)
