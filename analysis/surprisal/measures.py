"""Garden-path costs and patch effects, with intervals over items.

A construction need not have every item. `present` says which it has, so that a lost score is still an error.
"""

from __future__ import annotations

import numpy as np
import xarray as xr

from ..cells import beyond, complete, disagreements, labelled
from ..intervals import bootstrap
from ..patches import DIRECTIONS, norm_problems, recipient

AMBIGUITY = ["ambiguous", "unambiguous"]
KINDS = ["cross", "identity", "random"]
OFFSETS = [0, 1, 2]


def summarise(dataset: xr.Dataset) -> xr.Dataset:
    found = xr.Dataset()
    if "word_surprisal" in dataset:
        found = found.assign(_costs(dataset))
    if "region_surprisal" in dataset:
        regions = dataset["region_surprisal"]
        known = regions.notnull() | (dataset.attrs["bos"] != "none")  # without a BOS the first word has no value
        found = found.assign(_over_items("region", regions, known, ["condition", "region"], "surprisal of the region"))
    return found


def _costs(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    at = dataset["critical_position"] + xr.DataArray(OFFSETS, {"offset": OFFSETS})
    last = dataset.sizes["position"] - 1
    words, surprisal = (
        dataset[name].isel(position=at.clip(0, last)).drop_vars("position") for name in ("word", "word_surprisal")
    )
    inside = dataset["present"] & (at <= last) & (words != "")
    # The sentences may part ways after the disambiguating word, and different words have no cost.
    same = (words.isel(ambiguity=0, drop=True) == words.isel(ambiguity=1, drop=True)) | (at["offset"] == 0)
    comparable = inside.all("ambiguity") & same
    cost = (surprisal.sel(ambiguity="ambiguous") - surprisal.sel(ambiguity="unambiguous")).where(comparable)
    critical = surprisal.where(inside).sel(offset=0, drop=True)
    return {
        "critical_surprisal": labelled(critical, "surprisal of the disambiguating word", "nats"),
        "cost": labelled(cost, "ambiguous less unambiguous surprisal, by words after the disambiguator", "nats"),
        **_over_items("cost", cost.rename("cost"), comparable, ["construction", "offset"], "garden-path cost"),
    }


def patch_effects(dataset: xr.Dataset) -> xr.Dataset:
    """The surprisal that the clean state saves, with gap-to-clean reversed and the directions averaged."""
    change = dataset["patched_surprisal"] - recipient(dataset["baseline_surprisal"])
    kinds = (
        (change * xr.DataArray([-1, 1], {"direction": DIRECTIONS})).mean("direction", skipna=False).to_dataset("kind")
    )
    effect = kinds.assign(cross_minus_random=kinds["cross"] - kinds["random"]).to_dataarray("estimate", "item_effect")
    name = "surprisal saved by the unambiguous sentence's state"
    means = _over_items("effect", effect, dataset["present"], ["construction"], name)
    return xr.Dataset({"item_effect": labelled(effect, name, "nats"), **means})


def _over_items(
    name: str, values: xr.DataArray, use: xr.DataArray, groups: list[str], long_name: str
) -> dict[str, xr.DataArray]:
    """Mean, interval and count for each group, over the items that it can use. One item has no interval."""
    found = {end: xr.full_like(values.isel(item=0, drop=True), np.nan) for end in ("mean", "low", "high")}
    for index in np.ndindex(*(values.sizes[dim] for dim in groups)):
        cell = dict(zip(groups, index, strict=True))
        own = values.isel(cell).isel(item=use.isel(cell).values)
        if own.sizes["item"] > 1:
            for end, estimate in bootstrap(own, dim="item").items():
                found[str(end)][cell] = estimate
        elif own.sizes["item"]:
            found["mean"][cell] = complete(own).mean("item")
    words = {"mean": "mean over items", "low": "95% lower end", "high": "95% upper end"}
    return {f"{name}_{end}": labelled(array, f"{long_name}: {words[end]}", "nats") for end, array in found.items()} | {
        f"{name}_items": labelled(use.sum("item"), "items in the mean")
    }


def verify_words(dataset: xr.Dataset) -> list[str]:
    problems = disagreements(dataset, summarise(dataset), "the value recomputed from the raw scores")
    if "region_surprisal" in dataset and dataset.attrs["bos"] != "none":
        error = dataset["region_surprisal"].sum("region") - dataset["suite_word_surprisal"].sum("suite_position")
        problems += beyond(error, 1e-9, "the regions and the words do not sum to the same surprisal")
    return problems


def verify_patches(dataset: xr.Dataset) -> list[str]:
    problems = disagreements(dataset, patch_effects(dataset), "the value recomputed from the raw scores")
    error = dataset["patched_surprisal"].sel(kind="identity") - recipient(dataset["baseline_surprisal"])
    tolerance = dataset.attrs["tolerance_identity"]
    problems += beyond(error.where(dataset["present"], 0), tolerance, "the identity patch moves the surprisal")
    return problems + norm_problems(dataset["patch_norm"].where(dataset["present"], 0), dataset.attrs["tolerance_norm"])
