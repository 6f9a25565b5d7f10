"""Numbers, lists and sites, as a sentence gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

PEAK = "A peak picked from many cells overstates its effect, and its interval makes no allowance for the search."
SPACES = "· is a space, ↵ a line break and ⇥ a tab."


def listed(items: Sequence[str], most: int = 4) -> str:
    shown = [*items] if len(items) <= most else [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def with_spaces_shown(text: str) -> str:
    """As `SPACES` explains. Any other character that cannot be seen is spelt as Python spells it."""
    text = text.translate(str.maketrans(" \n\t", "·↵⇥"))
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def numbers(*values: float) -> list[str]:
    """To two decimals, or to three or four if all are small."""
    digits = 2 + sum(np.nanmax([*np.abs(values), 0]) < limit for limit in (0.1, 0.01))
    return [f"{value:z.{digits}f}".replace("-", "−") for value in values]


def amount(cell: xr.Dataset, name: str = "effect", first: bool = False) -> str:
    """A mean and its interval. The `first` in a finding says what they are."""
    mean, low, high = numbers(*(cell[f"{name}_{end}"].item() for end in ("mean", "low", "high")))
    if low == "nan":
        return f"{mean}{' nats' * first} (no interval)"
    return f"{mean} nats (95% interval {low} to {high})" if first else f"{mean} ({low} to {high})"


def weights_in_words(dataset: xr.Dataset, contrast: str) -> str:
    """As in “+1 a, −1 b”. Nothing for a contrast that is one construction, or all of them alike."""
    if "contrast_weight" not in dataset.variables:
        return ""
    weights = dataset["contrast_weight"].sel(contrast=contrast).to_series().dropna()
    terms = {"/".join(np.atleast_1d(name)): weight for name, weight in weights.items() if weight}
    if terms == {contrast: 1}:
        return ""
    positive_first = sorted(terms.items(), key=lambda term: term[1] < 0)
    return ", ".join(f"{weight:+.4g} {name}".replace("-", "−", weight < 0) for name, weight in positive_first)


def with_weights(dataset: xr.Dataset, contrast: str) -> str:
    """Its name and, among minimal pairs, its weights. V4's are too many for a label, and have a table of their own."""
    weights = weights_in_words(dataset, contrast) if "stratum" in dataset.dims else ""
    return f"{contrast} ({weights})" if weights else contrast


def peak(means: xr.DataArray) -> dict[Any, Any]:
    """The labels of the cell that lies furthest from zero."""
    at = np.unravel_index(np.nanargmax(abs(means.values)), means.shape)
    return {dim: means[dim].values.tolist()[index] for dim, index in zip(means.dims, at, strict=True)}


def too_narrow(families: int) -> list[str]:
    warning = f"With {families} families, bootstrap intervals are too narrow. The supplementary table has t intervals."
    return [warning] if 1 < families < 12 else []


def site_name(patch_map: xr.Dataset, region: str, *place: int) -> str:
    """As `--site` takes it, from a map's region, layer and any head."""
    part = {"attention": ".attention", "mlp": ".mlp"}.get(patch_map.attrs.get("patched", ""), "")
    return f"{region}@{'.'.join(map(str, place))}{part}"


def in_words(*sites: str) -> str:
    by_region: dict[str, list[str]] = {}
    for site in sites:
        region, _, place = site.rpartition("@")
        block, _, part = place.partition(".")
        words = f"head {place}" if part.isdigit() else f"block {block}'s {part.replace('mlp', 'MLP') or 'output'}"
        by_region.setdefault(region, []).append(words)
    return listed([f"{listed(parts)} at “{region}”" for region, parts in by_region.items()])
