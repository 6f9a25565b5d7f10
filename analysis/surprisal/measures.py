"""Garden-path costs, regions, accuracies and patch effects, with intervals over items."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import beyond, complete, disagreements, labelled
from ..patches import DIRECTIONS, norm_problems, recipient
from ..stats.intervals import bootstrap, percentiles, resampled_means
from . import layout, predictions
from .layout import OFFSETS

KINDS = ["cross", "identity", "random"]
METRICS: dict[str, Any] = {
    "sum": np.sum,
    "mean": np.mean,
    "median": np.median,
    "range": np.ptp,
    "max": np.max,
    "min": np.min,
}
_ENDS = {"mean": "mean over items", "low": "95% lower end", "high": "95% upper end"}
_RECOMPUTED = "the value recomputed from the raw scores"


def of_region(surprisal: np.ndarray, metric: str) -> float:
    """From its tokens'. An empty region sums to 0, and has no other metric."""
    return float(METRICS[metric](surprisal)) if len(surprisal) or metric == "sum" else np.nan


def summarise(dataset: xr.Dataset) -> xr.Dataset:
    """Of one model."""
    found = xr.Dataset()
    if "pair" in dataset.dims:
        found = found.assign(_costs(dataset))
    if "region_surprisal" in dataset:
        regions = dataset["region_surprisal"]
        may_lack = dataset.attrs["bos"] == "none" or dataset.attrs.get("metric", "sum") != "sum"
        found = found.assign(
            _over_items(
                "region",
                regions,
                regions.notnull() | (not may_lack),
                ["condition", "region"],
                "surprisal of the region",
            )
        )
    if "formula" in dataset:
        found = found.assign(_predictions(dataset))
    if "judged" in dataset.dims:
        found = found.assign(_judgements(dataset))
    return found


def _interval(values: Any) -> np.ndarray:
    """The mean and its bootstrap interval, along a new first axis, of values along the last. One has no interval."""
    ends = np.full((3, *values.shape[:-1]), np.nan)
    if values.shape[-1]:
        ends[0] = values.mean(axis=-1)
    if values.shape[-1] > 1:
        ends[1:] = percentiles(resampled_means(values.astype(float), 0, 10_000))
    return ends


def _with_ends(name: str, ends: Any, dims: Any, long_name: str, units: str) -> dict[str, xr.DataArray]:
    return {
        f"{name}_{end}": labelled(xr.DataArray(own, dims=dims), f"{long_name}: {words}", units)
        for (end, words), own in zip(_ENDS.items(), ends, strict=True)
    }


def _costs(dataset: xr.Dataset) -> xr.Dataset:
    text, after = dataset["row_text"].values, np.array(OFFSETS[1:])
    own = dataset["pair_text"].values[..., None]
    rows = layout.critical_rows(dataset).values[..., None] + after  # (pair, ambiguity, offset)
    inside = (rows < len(text)) & (text[rows := rows.clip(max=len(text) - 1)] == own)
    words = dataset["row_word"].values[rows]
    # The sentences may part ways after the disambiguating word, and different words have no cost.
    comparable = np.insert(inside.all(axis=1) & (words[:, 0] == words[:, 1]), 0, True, axis=1)
    both = [np.dstack([dataset[f"pair_{name}"].values, dataset[name].values[rows]]) for name in layout.WORD_VALUES[:2]]
    costs = np.where(comparable, np.array(both)[:, :, 0] - np.array(both)[:, :, 1], np.nan)
    by_item, constructions = np.argsort(dataset["pair_item"].values), dataset["construction"].values
    members = pd.Series(by_item).groupby(dataset["pair_construction"].values[by_item]).agg(list)
    ends, counts = np.empty((2, 3, len(constructions), len(OFFSETS))), np.empty((len(constructions), len(OFFSETS)), int)
    for index, offset in np.ndindex(counts.shape):
        used = [pair for pair in members[constructions[index]] if comparable[pair, offset]]
        ends[..., index, offset], counts[index, offset] = _interval(costs[:, used, offset]).T, len(used)
    dims, found = ("construction", "offset"), {}
    for prefix, cost, interval in zip(("", "corrected_"), costs, ends, strict=True):
        long_name = f"{prefix.replace('_', ' ')}garden-path cost"
        found[f"pair_{prefix}cost"] = labelled(xr.DataArray(cost, dims=("pair", "offset")), long_name, "nats")
        found |= _with_ends(f"{prefix}cost", interval, dims, long_name, "nats")
    found["cost_items"] = labelled(xr.DataArray(counts, dims=dims), "items in the mean")
    return xr.Dataset(found, {"construction": constructions, "offset": OFFSETS})


def first_word_differences(dataset: xr.Dataset) -> pd.DataFrame:
    """Of one model and a suite of two conditions: the first's surprisal less the second's, at each region's first word.

    An item counts where both conditions have the same word there.
    """
    columns = dataset["row_column"].values.tolist() if "row_columns" in dataset else []
    regions = dataset["region"].values.tolist()
    owners = (
        dataset["row_columns"].sel(row_column=name).values for name in columns if name.lower().startswith("region")
    )
    owner = next((labels for labels in owners if {*labels} <= {*regions}), None)
    if owner is None:
        return pd.DataFrame()
    words = pd.DataFrame({"text": dataset["row_text"], "word": dataset["row_word"], "surprisal": dataset["surprisal"]})
    firsts = words.assign(region=owner).drop_duplicates(["text", "region"]).set_index(["region", "text"])
    texts = dataset["suite_text"].sortby("item").transpose("condition", "item").values
    rows = []
    for region in regions:
        one, other = (firsts.reindex([(region, text) for text in condition]) for condition in texts)
        differences = one["surprisal"].to_numpy() - other["surprisal"].to_numpy()
        usable = (one["word"].to_numpy() == other["word"].to_numpy()) & ~np.isnan(differences)
        if usable.any():
            rows.append((region, usable.sum(), *_interval(differences[usable])))
    return pd.DataFrame(rows, columns=["region", "items", "mean", "low", "high"])


def _predictions(dataset: xr.Dataset) -> xr.Dataset:
    holds = np.array([predictions.holds(formula, dataset["region_surprisal"]) for formula in dataset["formula"].values])
    found = {
        "prediction_holds": labelled(xr.DataArray(holds, dims=("prediction", "item")), "the prediction holds"),
        **_with_ends("prediction", _interval(holds), "prediction", "share of items where it holds", "1"),
        **_with_ends("accuracy", _interval(holds.all(axis=0)), (), "share of items where every prediction holds", "1"),
    }
    return xr.Dataset(found, {"item": dataset["item"].values})


def _judgements(dataset: xr.Dataset) -> xr.Dataset:
    """A pair is right if its good sentence is the likelier, so a tie is wrong."""
    if "judged_surprisal" in dataset:
        totals = dataset["judged_surprisal"].values
    else:
        totals = np.bincount(dataset["row_text"], dataset["surprisal"].fillna(0))[dataset["judged_text"].values]
    right, comparable = totals[:, 0] < totals[:, 1], ~np.isnan(totals[:, 0])
    paradigms = dataset["judged_paradigm"].values
    groups = {name: right[comparable & (paradigms == name)] for name in pd.unique(paradigms)}
    ends = np.transpose([*map(_interval, groups.values())])
    outcome = np.where(comparable, right, np.nan) if "judged_surprisal" in dataset else right
    found = {
        "judged_rightly": labelled(xr.DataArray(outcome, dims="judged"), "the good sentence is the likelier"),
        "paradigm_items": labelled(xr.DataArray([*map(len, groups.values())], dims="paradigm"), "minimal pairs"),
        **_with_ends("paradigm", ends, "paradigm", "share of pairs judged rightly", "1"),
        **_with_ends("accuracy", _interval(right[comparable]), (), "share of pairs judged rightly", "1"),
    }
    return xr.Dataset(found, {"paradigm": [*groups]})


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


def before_the_last_block(patches: xr.Dataset) -> xr.Dataset:
    """For picking a peak, since a swap at the last block is idle or else simply gives the donor's prediction."""
    is_earlier = patches["layer"] != patches.attrs.get("blocks", 0) - 1
    return patches.isel(layer=is_earlier.values) if is_earlier.any() else patches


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
    return {f"{name}_{end}": labelled(array, f"{long_name}: {_ENDS[end]}", "nats") for end, array in found.items()} | {
        f"{name}_items": labelled(use.sum("item"), "items in the mean")
    }


def verify_words(dataset: xr.Dataset) -> list[str]:
    return [problem for _, own in layout.each_model(dataset) for problem in _problems(own)]


def _problems(dataset: xr.Dataset) -> list[str]:
    is_scored = (dataset["row_position"] > 0) | (dataset.attrs["bos"] != "none")
    complete(dataset["surprisal"].where(is_scored, 0))
    problems = disagreements(dataset, summarise(dataset), _RECOMPUTED)
    if "pair" in dataset.dims:
        rows = layout.critical_rows(dataset)
        error = (dataset["pair_surprisal"] - dataset["surprisal"][rows]).where(
            dataset["pair_word"] == dataset["row_word"][rows], 0
        )
        problems += beyond(error, 1e-9, "pair_surprisal is not its word's surprisal")
        if layout.stores_grids(dataset):
            problems += disagreements(dataset, layout.grids(dataset).compute(), _RECOMPUTED)
    if "region_surprisal" in dataset and dataset.attrs["bos"] != "none" and dataset.attrs.get("metric", "sum") == "sum":
        totals = np.bincount(dataset["row_text"], dataset["surprisal"])[dataset["suite_text"].values]
        error = dataset["region_surprisal"].sum("region") - totals
        problems += beyond(error, 1e-9, "the regions and the words do not sum to the same surprisal")
    return problems


def verify_patches(dataset: xr.Dataset) -> list[str]:
    problems = disagreements(dataset, patch_effects(dataset), _RECOMPUTED)
    error = dataset["patched_surprisal"].sel(kind="identity") - recipient(dataset["baseline_surprisal"])
    tolerance = dataset.attrs["tolerance_identity"]
    problems += beyond(error.where(dataset["present"], 0), tolerance, "the identity patch moves the surprisal")
    return problems + norm_problems(dataset["patch_norm"].where(dataset["present"], 0), dataset.attrs)
