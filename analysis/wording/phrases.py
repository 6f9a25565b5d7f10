"""Numbers, lists and sites, as a sentence gives them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..cells import NOISE, is_noisy
from ..spec.outcomes import LOG_ODDS
from ..spec.patch import OTHERS
from ..spec.sites import BLOCK_PATTERNS, BOS, EVERYWHERE
from ..spec.tests import Patch, Read
from ..stored import layout_of, sweep_of, tests_of

PEAK = "A peak picked from many cells overstates its effect, and its interval makes no allowance for the search."
_ESTIMATES = {  # as a figure has them, with {} for the edit
    "cross": "{}",
    "cost": "garden-path cost",
    "identity": "no change",
    "random": "random control",
    "lexical": "lexical control",
    "whole": "whole state",
    "arbitrary": "arbitrary answers",
    "placebo": "random change, as large",
    "selectivity": "{} − arbitrary answers",
    "cross_minus_random": "{} − random",
    "cross_minus_lexical": "{} − lexical",
}
SPACES = "· is a space, ↵ a line break and ⇥ a tab."


def listed(items: Sequence[str], most: int = 4) -> str:
    """Join items as in "a, b and c". If there are more than `most`, the list ends as in "and 5 more"."""
    shown = list(items)
    if len(shown) > most:
        shown = [*shown[: most - 1], f"{len(shown) - most + 1} more"]
    all_but_last = ", ".join(shown[:-1])
    return " and ".join(filter(None, [all_but_last, *shown[-1:]]))


def with_spaces_shown(text: str) -> str:
    """Make white space visible, as `SPACES` explains. Other unseen characters are spelt as Python does."""
    text = text.translate(str.maketrans(" \n\t", "·↵⇥"))
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def numbers(*values: float) -> list[str]:
    """Write numbers alike, with a true minus sign: to two decimals, or to three or four if all are small."""
    largest = np.nanmax([*np.abs(values), 0])
    if largest < 0.01:
        digits = 4
    elif largest < 0.1:
        digits = 3
    else:
        digits = 2
    return [f"{value:z.{digits}f}".replace("-", "−") for value in values]


def amount(cell: xr.Dataset, name: str = "effect", first: bool = False) -> str:
    """Write one cell's `name`_mean with its interval, as in "0.52 (0.31 to 0.70)".

    The `first` amount in a finding also gives the units, and says what the interval is.
    """
    mean, low, high = numbers(*(cell[f"{name}_{end}"].item() for end in ("mean", "low", "high")))
    units = " nats" if units_of(cell, name) == "nats" else ""  # any other's sentence names what it counts
    if low == "nan":
        return f"{mean}{units} (no interval)" if first else f"{mean} (no interval)"
    return f"{mean}{units} (95% interval {low} to {high})" if first else f"{mean} ({low} to {high})"


def units_of(result: xr.Dataset, name: str = "effect") -> str:
    """The units of a result's `name`_mean, which are its outcome's. Without any, they are nats."""
    return str(result[f"{name}_mean"].attrs.get("units", "nats")) if f"{name}_mean" in result else "nats"


def units_of_test(result: xr.Dataset, test: str) -> str:
    """The units of one of a result's tests, which may differ from the others'."""
    tests = tests_of(result)
    test = test or next(iter(tests))
    if isinstance(read := tests[test], Read):
        return read.read.units
    own = layout_of(result).get(test, {}).get("described", {})
    return str(own["effect_mean"]["units"]) if "effect_mean" in own else units_of(result)


def weights_in_words(dataset: xr.Dataset, contrast: str) -> str:
    """Write a contrast's weights, as in “+1 a, −1 b”. Empty if it is one construction, or all alike.

    V4's are too many, and have a table of their own.
    """
    if not {"contrast_weight", "stratum"} <= dataset.variables.keys():
        return ""
    weights = dataset["contrast_weight"].sel(contrast=contrast).to_series().dropna()
    terms = {name: weight for name, weight in weights.items() if weight}
    if terms == {contrast: 1}:
        return ""
    positive = [f"+{weight:.4g} {name}" for name, weight in terms.items() if weight > 0]
    negative = [f"−{-weight:.4g} {name}" for name, weight in terms.items() if weight < 0]
    return ", ".join(positive + negative)


def with_weights(dataset: xr.Dataset, contrast: str) -> str:
    """A contrast's name, and any `weights_in_words`."""
    weights = weights_in_words(dataset, contrast)
    return f"{contrast} ({weights})" if weights else contrast


def peak(means: xr.DataArray) -> dict[Any, Any]:
    """The labels of the cell that lies furthest from zero."""
    at = np.unravel_index(np.nanargmax(abs(means.values)), means.shape)
    return {dim: means[dim].values.tolist()[index] for dim, index in zip(means.dims, at, strict=True)}


def rounding_noise(dataset: xr.Dataset) -> list[str]:
    """A sentence on how far rounding moves an effect, in a study that is frozen below float32."""
    if not is_noisy(dataset):
        return []
    [noise] = numbers(dataset.attrs[NOISE])
    return [f"In {dataset.attrs['precision']}, rounding alone moves one pair's effect by about {noise} nats."]


def site_name(patch_map: xr.Dataset, region: str, *place: int) -> str:
    """Name a map's site as `--site` takes it, such as "end@4.mlp". `place` is its layer, and any head."""
    layer, *head = place
    sweep = sweep_of(patch_map)
    last = min(layer + sweep.window - 1, patch_map["layer"].values.max())
    parts = [f"{layer}-{last}" if last > layer else layer, *head]
    if sweep.component not in ("residual", "head"):
        parts.append("pattern" if sweep.component == BLOCK_PATTERNS else sweep.component)
    return f"{region}@{'.'.join(map(str, parts))}"


def in_words(*sites: str) -> str:
    """Describe sites, grouped by region: "end@4.mlp" is “block 4's MLP at “end””."""
    by_region: dict[str, list[str]] = {}
    for site in sites:
        region, _, place = site.rpartition("@")
        by_region.setdefault(region, []).append(_place_in_words(place))
    return listed([f"{listed(parts)} at {region_in_words(region)}" for region, parts in by_region.items()])


def _place_in_words(place: str) -> str:
    if place == "embedding":
        return "the embeddings"
    block, *parts = place.split(".")
    blocks = f"blocks {block.replace('-', ' to ')}"
    if parts and parts[0].isdigit():
        head = f"head {parts[0]} of {blocks}" if "-" in block else f"head {block}.{parts[0]}"
        projected = {"q": "query", "k": "key", "v": "value", "pattern": "pattern"}.get(parts[-1])
        return f"the {projected} of {head}" if projected else head
    if "neuron" in parts or "feature" in parts:
        units = parts.pop().split(",") if parts[-1][0].isdigit() else []
        owner = f"block {block}" + (f"'s {parts[0].replace('mlp', 'MLP')}" if len(parts) > 1 else "")
        return (
            f"{parts[-1]}{'s' * (len(units) != 1)} {listed(units)} of {owner}"
            if units
            else f"all {parts[-1]}s of {owner}"
        )
    if parts == ["pattern"]:
        return f"the patterns of {blocks if '-' in block else f'block {block}'}"
    component = parts[0].replace("mlp", "MLP") if parts else "output"
    return f"the {component}s of {blocks}" if "-" in block else f"block {block}'s {component}"


def region_in_words(region: str) -> str:
    name, _, extent = region.partition(".")
    if name.startswith("-"):
        return f"token {name}"
    if region in (EVERYWHERE, BOS):
        return "every token" if region == EVERYWHERE else "the BOS"
    return {"first": "the first token of ", "all": "every token of ", "": ""}[extent] + f"“{name}”"


def effect_label(dataset: xr.Dataset) -> str:
    """What an axis calls a result's effects, as in "effect on log odds (nats)"."""
    units = units_of(dataset)
    outcomes = {test.outcome for test in tests_of(dataset).values() if isinstance(test, Patch)} or {LOG_ODDS}
    if outcomes != {LOG_ODDS}:
        label = outcomes.pop().label if len(outcomes) == 1 else "each test's outcome"
        return f"effect on {label}" + (" (nats)" if units == "nats" else "")
    quantity = dataset.attrs.get("quantity") or "log odds"
    if (
        quantity == "log probability" and "only_condition" not in dataset.attrs
    ):  # which rises after one prompt and falls after the other
        return f"shift toward the other prompt's log p ({units})"
    return f"effect on {quantity} ({units})"


def estimate_label(dataset: xr.Dataset, estimate: str) -> str:
    """What a figure calls one of a result's estimates, or kinds of patch. `cross` is its test's own edit."""
    edits = {test.edit.label for test in tests_of(dataset).values() if isinstance(test, Patch)}
    edit = edits.pop() if len(edits) == 1 else "the test's edit"
    label = _ESTIMATES.get(estimate, estimate).format(edit)
    controls = {test.control for test in tests_of(dataset).values() if isinstance(test, Patch)}
    if OTHERS in controls:
        return re.sub("random( control)?$", "other heads" if len(controls) == 1 else "the test's control", label)
    return label


def first_few(dataset: xr.Dataset, dim: str, most: int) -> tuple[xr.Dataset, str]:
    """No more of a dimension than a figure can hold, and a sentence for its caption if that leaves any out."""
    count = dataset.sizes[dim]
    left_out = f" Only the first {most} of {count} {dim}s are drawn; the tables have all." if count > most else ""
    return dataset.isel({dim: slice(most)}), left_out


def of_unknown_origin(what: str) -> str:
    """The caveat on edges or directions that came in a file."""
    return f"We cannot know on which prompts {what} was fitted. If these were among them, the result is overstated."
