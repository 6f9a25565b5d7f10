"""Garden-path costs, regions, accuracies and patch effects, with intervals over items."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import beyond, complete, disagreements, labelled
from ..patches import DIRECTIONS, norm_problems, recipient
from ..stats.intervals import Ends, Rule
from . import layout, predictions
from .layout import OFFSETS, Contents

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
    """A region's surprisal, from that of its tokens. An empty region sums to 0, and has no other metric."""
    return float(METRICS[metric](surprisal)) if len(surprisal) or metric == "sum" else np.nan


def summarise(dataset: xr.Dataset) -> xr.Dataset:
    """Every summary that one model's scores allow: garden-path costs, regions, predictions and judged pairs."""
    contents = Contents.of(dataset)
    summaries = xr.Dataset()
    if contents.has_pairs:
        summaries = summaries.assign(_costs(dataset))
    if "region_surprisal" in dataset:
        summaries = summaries.assign(_regions(dataset))
    if "formula" in dataset:
        summaries = summaries.assign(_predictions(dataset))
    if contents.has_judged:
        summaries = summaries.assign(_judgements(dataset))
    return summaries


def _regions(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """The mean surprisal of each region in each condition, with its interval over items."""
    surprisal = dataset["region_surprisal"]
    # With no BOS a first region has no value, nor has an empty one unless it is summed. Any other gap is an error.
    may_be_missing = dataset.attrs["bos"] == "none" or Contents.of(dataset).metric != "sum"
    use = surprisal.notnull() | (not may_be_missing)
    groups = ["condition", "region"]
    return _over_items("region", surprisal, use, groups, "surprisal of the region", Rule.of(dataset.attrs))


def _interval(values: Any, ends_of: Callable[[np.ndarray], Ends]) -> np.ndarray:
    """The mean over the last axis and its 95% interval, as (mean, low, high) along a new first axis.

    A single value has no interval, and no values have no mean either. Those are NaN.
    """
    ends = np.full((3, *values.shape[:-1]), np.nan)
    if values.shape[-1]:
        ends[0] = values.mean(axis=-1)
    if values.shape[-1] > 1:
        ends[1:] = ends_of(values.astype(float))
    return ends


def _with_ends(name: str, ends: Any, dims: Any, long_name: str, units: str) -> dict[str, xr.DataArray]:
    """The variables `name`_mean, `name`_low and `name`_high, from the three arrays in `ends`."""
    return {
        f"{name}_{end}": labelled(xr.DataArray(values, dims=dims), f"{long_name}: {words}", units)
        for (end, words), values in zip(_ENDS.items(), ends, strict=True)
    }


def _costs(dataset: xr.Dataset) -> xr.Dataset:
    """Each pair's garden-path cost, plain and corrected, and each construction's mean with its interval over items."""
    costs, comparable = _pair_costs(dataset)
    constructions = dataset["construction"].values
    by_item = np.argsort(dataset["pair_item"].values)
    pairs_of = pd.Series(by_item).groupby(dataset["pair_construction"].values[by_item]).agg(list)

    counts = np.empty((len(constructions), len(OFFSETS)), int)
    ends = np.empty((len(costs), len(_ENDS), *counts.shape))  # (plain or corrected, end, construction, offset)
    for index, offset in np.ndindex(counts.shape):
        used = [pair for pair in pairs_of[constructions[index]] if comparable[pair, offset]]
        ends[..., index, offset] = _interval(costs[:, used, offset], Rule.of(dataset.attrs).of_mean).T
        counts[index, offset] = len(used)

    dims = ("construction", "offset")
    variables = {}
    for prefix, cost, interval in zip(("", "corrected_"), costs, ends, strict=True):
        long_name = f"{prefix.replace('_', ' ')}garden-path cost"
        variables[f"pair_{prefix}cost"] = labelled(xr.DataArray(cost, dims=("pair", "offset")), long_name, "nats")
        variables |= _with_ends(f"{prefix}cost", interval, dims, long_name, "nats")
    variables["cost_items"] = labelled(xr.DataArray(counts, dims=dims), "items in the mean")
    return xr.Dataset(variables, {"construction": constructions, "offset": OFFSETS})


def _pair_costs(dataset: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The ambiguous sentence's surprisal less the unambiguous one's, at the disambiguating word and those after it.

    Returns the costs, as (plain or corrected, pair, offset), and whether each (pair, offset) can be compared. It cannot
    where a sentence has ended or the two have different words, and there the cost is NaN.
    """
    text_of_row = dataset["row_text"].values
    # The words after the disambiguating one, as (pair, ambiguity, offset).
    later_rows = layout.critical_rows(dataset).values[..., None] + np.array(OFFSETS[1:])
    exists = later_rows < len(text_of_row)
    later_rows = later_rows.clip(max=len(text_of_row) - 1)
    in_sentence = exists & (text_of_row[later_rows] == dataset["pair_text"].values[..., None])
    words = dataset["row_word"].values[later_rows]
    comparable = in_sentence.all(axis=1) & (words[:, 0] == words[:, 1])
    comparable = np.insert(comparable, 0, True, axis=1)  # the disambiguating word always is

    costs = []
    for name in ("surprisal", "corrected_surprisal"):
        surprisal = np.dstack([dataset[f"pair_{name}"].values, dataset[name].values[later_rows]])
        ambiguous, unambiguous = surprisal[:, 0], surprisal[:, 1]
        costs.append(np.where(comparable, ambiguous - unambiguous, np.nan))
    return np.array(costs), comparable


def first_word_differences(dataset: xr.Dataset) -> pd.DataFrame:
    """Tabulate the first condition's surprisal less the second's, at each region's first word.

    `dataset` is one model's scores on a suite of two conditions. An item counts where both have the same word there.
    """
    region_of_word = _region_of_each_word(dataset)
    if region_of_word is None:
        return pd.DataFrame()
    words = pd.DataFrame({"text": dataset["row_text"], "word": dataset["row_word"], "surprisal": dataset["surprisal"]})
    first_words = words.assign(region=region_of_word).drop_duplicates(["text", "region"]).set_index(["region", "text"])
    texts, other_texts = dataset["suite_text"].sortby("item").transpose("condition", "item").values
    rows = []
    for region in dataset["region"].values.tolist():
        one = first_words.reindex([(region, text) for text in texts])
        other = first_words.reindex([(region, text) for text in other_texts])
        differences = one["surprisal"].to_numpy() - other["surprisal"].to_numpy()
        usable = (one["word"].to_numpy() == other["word"].to_numpy()) & ~np.isnan(differences)
        if usable.any():
            rows.append((region, usable.sum(), *_interval(differences[usable], Rule.of(dataset.attrs).of_mean)))
    return pd.DataFrame(rows, columns=["region", "items", "mean", "low", "high"])


def _region_of_each_word(dataset: xr.Dataset) -> np.ndarray | None:
    """The first of the input's columns that is named “region…” and holds only the suite's regions, if there is one."""
    if "row_columns" not in dataset:
        return None
    regions = set(dataset["region"].values.tolist())
    for name in dataset["row_column"].values.tolist():
        if name.lower().startswith("region"):
            labels = dataset["row_columns"].sel(row_column=name).values
            if set(labels) <= regions:
                return labels
    return None


def _predictions(dataset: xr.Dataset) -> xr.Dataset:
    """Whether each of a suite's predictions holds for each item, and the share of items where each, and all, hold."""
    holds = np.array([predictions.holds(formula, dataset["region_surprisal"]) for formula in dataset["formula"].values])
    each, every = (_interval(values, Rule.of(dataset.attrs).of_share) for values in (holds, holds.all(axis=0)))
    found = {
        "prediction_holds": labelled(xr.DataArray(holds, dims=("prediction", "item")), "the prediction holds"),
        **_with_ends("prediction", each, "prediction", "share of items where it holds", "1"),
        **_with_ends("accuracy", every, (), "share of items where every prediction holds", "1"),
    }
    return xr.Dataset(found, {"item": dataset["item"].values})


def _judgements(dataset: xr.Dataset) -> xr.Dataset:
    """Whether each minimal pair is judged rightly, and the share that are, by paradigm and overall.

    A pair is right if its good sentence is the likelier, so a tie is wrong.
    """
    if "judged_surprisal" in dataset:  # with no BOS. It is NaN for a pair whose first tokens differ.
        totals = dataset["judged_surprisal"].values
    else:
        total_of_text = np.bincount(dataset["row_text"], dataset["surprisal"].fillna(0))
        totals = total_of_text[dataset["judged_text"].values]
    good, bad = totals[:, 0], totals[:, 1]
    right = good < bad
    comparable = ~np.isnan(good)
    outcome = np.where(comparable, right, np.nan) if "judged_surprisal" in dataset else right

    paradigms = dataset["judged_paradigm"].values
    by_paradigm = {name: right[comparable & (paradigms == name)] for name in pd.unique(paradigms)}
    of_share = Rule.of(dataset.attrs).of_share
    ends = np.transpose([_interval(pairs, of_share) for pairs in by_paradigm.values()])
    counts = [len(pairs) for pairs in by_paradigm.values()]
    variables = {
        "judged_rightly": labelled(xr.DataArray(outcome, dims="judged"), "the good sentence is the likelier"),
        "paradigm_items": labelled(xr.DataArray(counts, dims="paradigm"), "minimal pairs"),
        **_with_ends("paradigm", ends, "paradigm", "share of pairs judged rightly", "1"),
        **_with_ends("accuracy", _interval(right[comparable], of_share), (), "share of pairs judged rightly", "1"),
    }
    return xr.Dataset(variables, {"paradigm": list(by_paradigm)})


def patch_effects(dataset: xr.Dataset) -> xr.Dataset:
    """The surprisal that the clean state saves, with gap-to-clean reversed and the directions averaged."""
    change = dataset["patched_surprisal"] - recipient(dataset["baseline_surprisal"])
    saved = change * xr.DataArray([-1, 1], {"direction": DIRECTIONS})
    kinds = saved.mean("direction", skipna=False).to_dataset("kind")
    effect = kinds.assign(cross_minus_random=kinds["cross"] - kinds["random"]).to_dataarray("estimate", "item_effect")
    name = "surprisal saved by the unambiguous sentence's state"
    means = _over_items("effect", effect, dataset["present"], ["construction"], name, Rule.of(dataset.attrs))
    return xr.Dataset({"item_effect": labelled(effect, name, "nats"), **means})


def before_the_last_block(patches: xr.Dataset) -> xr.Dataset:
    """The patches without those at the model's last block, unless there are no others.

    A peak is picked from these, since a swap at the last block is idle or else simply gives the donor's prediction.
    """
    is_earlier = patches["layer"] != Contents.of(patches).blocks - 1
    return patches.isel(layer=is_earlier.values) if is_earlier.any() else patches


def _over_items(
    name: str, values: xr.DataArray, use: xr.DataArray, groups: list[str], long_name: str, rule: Rule
) -> dict[str, xr.DataArray]:
    """The variables `name`_mean, _low, _high and _items: the mean of `values` over items, its interval and its count.

    Each cell of the dimensions `groups` has only the items where `use` is true. A single item has no interval.
    """
    ends = {end: xr.full_like(values.isel(item=0, drop=True), np.nan) for end in _ENDS}
    for index in np.ndindex(*(values.sizes[dim] for dim in groups)):
        cell = dict(zip(groups, index, strict=True))
        sample = values.isel(cell).isel(item=use.isel(cell).values)
        if sample.sizes["item"] > 1:
            for end, estimate in rule.over(sample, "item").items():
                ends[str(end)][cell] = estimate
        elif sample.sizes["item"] == 1:
            ends["mean"][cell] = complete(sample).mean("item")
    variables = {f"{name}_{end}": labelled(array, f"{long_name}: {_ENDS[end]}", "nats") for end, array in ends.items()}
    variables[f"{name}_items"] = labelled(use.sum("item"), "items in the mean")
    return variables


def verify_words(dataset: xr.Dataset) -> list[str]:
    """Recompute each model's summaries from its words' surprisal, and name each problem."""
    return [problem for _, scores in layout.each_model(dataset) for problem in _problems(scores)]


def _problems(dataset: xr.Dataset) -> list[str]:
    """Name each of one model's stored values that does not follow from its words' surprisal."""
    is_scored = (dataset["row_position"] > 0) | (dataset.attrs["bos"] != "none")
    complete(dataset["surprisal"].where(is_scored, 0))
    problems = disagreements(dataset, summarise(dataset), _RECOMPUTED)
    contents = Contents.of(dataset)
    if contents.has_pairs:
        rows = layout.critical_rows(dataset)
        is_whole_word = dataset["pair_word"] == dataset["row_word"][rows]
        error = (dataset["pair_surprisal"] - dataset["surprisal"][rows]).where(is_whole_word, 0)
        problems += beyond(error, 1e-9, "pair_surprisal is not its word's surprisal")
        if layout.stores_grids(dataset):
            problems += disagreements(dataset, layout.grids(dataset), _RECOMPUTED)
    if "region_surprisal" in dataset and dataset.attrs["bos"] != "none" and contents.metric == "sum":
        totals = np.bincount(dataset["row_text"], dataset["surprisal"])[dataset["suite_text"].values]
        error = dataset["region_surprisal"].sum("region") - totals
        problems += beyond(error, 1e-9, "the regions and the words do not sum to the same surprisal")
    return problems


def verify_patches(dataset: xr.Dataset) -> list[str]:
    """Recompute the effects, check the identity patch and the controls' norms, and name each problem."""
    problems = disagreements(dataset, patch_effects(dataset), _RECOMPUTED)
    error = dataset["patched_surprisal"].sel(kind="identity") - recipient(dataset["baseline_surprisal"])
    tolerance = dataset.attrs["tolerance_identity"]
    problems += beyond(error.where(dataset["present"], 0), tolerance, "the identity patch moves the surprisal")
    return problems + norm_problems(dataset["patch_norm"].where(dataset["present"], 0), dataset)
