"""What each surprisal result found, in a few sentences."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xarray as xr

from ..wording.estimates import SHARE, Estimate
from ..wording.parts import Finding, Plot
from ..wording.phrases import PEAK, amount, first_few, listed, numbers, peak
from .layout import Contents, each_model
from .measures import before_the_last_block

_MOST_DRAWN = 3
_MOST_ROWS = 10
_CAPTION = "Any intervals are 95%, over items"


def words(dataset: xr.Dataset) -> Finding:
    """The finding of word-by-word scores: a sentence for each of the first few models, and the main plot."""
    contents = Contents.of(dataset)
    if contents.has_pairs:
        describe, estimate = _cost, _cost_rows
        shown, left_out = first_few(dataset, "construction", _MOST_DRAWN)
        plot = Plot("garden_path_cost", f"Ambiguous less unambiguous surprisal. Dots are items.{left_out}", shown)
    elif "region_surprisal" in dataset:
        describe, estimate = _region, _region_rows
        plot = Plot("region_surprisal", "Mean surprisal by region, with 95% intervals.", dataset)
    elif contents.has_judged:
        describe, estimate = _accuracy, _accuracy_rows
        shown, left_out = first_few(dataset, "paradigm", 4 * _MOST_DRAWN)
        plot = Plot("paradigm_accuracy", f"Accuracy, with 95% intervals. Chance is 0.5.{left_out}", shown)
    else:
        describe, estimate = _mean, _mean_rows
        plot = Plot("surprisal_by_word", "The opening words of the first text.", dataset)

    models = list(each_model(dataset))
    notes = []
    if len(models) > 1:
        sentences = [f"On {name}, {describe(scores)}" for name, scores in models[:_MOST_DRAWN]]
        rows = [replace(row, name=f"{name}: {row.name}") for name, scores in models for row in estimate(scores)]
    else:
        sentence, rows = describe(dataset), estimate(dataset)
        if contents.has_pairs:
            first = dataset.isel(construction=0, offset=0)
            if first["corrected_cost_mean"].notnull():
                corrected = f"{amount(first, 'corrected_cost')} in {first['construction'].item()}"
                notes.append(f"Corrected for where words end, it was {corrected}.")
        sentences = [" ".join([sentence[0].upper() + sentence[1:], *notes])]
    if len(rows) > _MOST_ROWS:
        notes.append(f"These are the first {_MOST_ROWS} of {len(rows)} estimates; the tables have all.")
    return Finding(sentences, plot, (), rows[:_MOST_ROWS], _CAPTION, notes)


def _cost_rows(scores: xr.Dataset) -> list[Estimate]:
    measure = "Garden-path cost: the disambiguating word's surprisal, ambiguous minus unambiguous"
    at_the_word = scores.sel(offset=0)
    return [
        Estimate.of(at_the_word.sel(construction=name), "cost", name, measure) for name in scores["construction"].values
    ]


def _region_rows(scores: xr.Dataset) -> list[Estimate]:
    if "formula" in scores:
        measure = f"Share of the {scores.sizes['item']} items for which the suite's predictions held"
        return [Estimate.of(scores, "accuracy", "predictions", measure, units=SHARE)]
    if scores["region_mean"].isnull().all():
        return _mean_rows(scores)
    at = peak(scores["region_mean"])
    measure = "Surprisal in the region and condition where it was highest"
    return [Estimate.of(scores.sel(at), "region", f"{at['region']}, {at['condition']}", measure)]


def _accuracy_rows(scores: xr.Dataset) -> list[Estimate]:
    compared = scores["paradigm_items"].sum().item()
    measure = f"Share of {compared:,} pairs in which the good sentence was the likelier"
    return [Estimate.of(scores, "accuracy", "accuracy", measure, units=SHARE)] if compared else []


def _mean_rows(scores: xr.Dataset) -> list[Estimate]:
    measure = f"Mean surprisal of {scores['surprisal'].count().item():,} words"
    names = {"surprisal": measure, "corrected_surprisal": f"{measure}, corrected for where words end"}
    return [Estimate(name, words, scores[name].mean().item(), np.nan, np.nan, "nats") for name, words in names.items()]


def _cost(scores: xr.Dataset) -> str:
    """Say what one model's garden-path cost was, in the first few constructions."""
    names = scores["construction"].values
    costs = []
    for index, name in enumerate(names[:_MOST_DRAWN]):
        cost = amount(scores.sel(construction=name, offset=0), "cost", first=index == 0)
        costs.append(f"{cost} in {name}")
    rest = f", the first {_MOST_DRAWN} of {len(names)} constructions" if len(names) > _MOST_DRAWN else ""
    return f"the garden-path cost at the disambiguating word was {listed(costs)}{rest}."


def _share(scores: xr.Dataset) -> str:
    """One model's accuracy as a percentage, with its interval if it has one."""
    mean, low, high = (scores[f"accuracy_{end}"].item() for end in ("mean", "low", "high"))
    if np.isnan(low):
        return f"{mean:.1%}"
    return f"{mean:.1%} (95% interval {low:.1%} to {high:.1%})"


def _region(scores: xr.Dataset) -> str:
    """Say how often a suite's predictions held for one model or, if it has none, where surprisal was highest."""
    if "formula" in scores:
        return f"the suite's predictions held for {_share(scores)} of its {scores.sizes['item']} items."
    if scores["region_mean"].isnull().all():
        return _mean(scores)
    at = peak(scores["region_mean"])
    return (
        f"over {scores.sizes['item']} items, surprisal was highest in the region “{at['region']}” of the condition "
        f"{at['condition']}: {amount(scores.sel(at), 'region', first=True)}."
    )


def _accuracy(scores: xr.Dataset) -> str:
    """Say how often one model preferred the good sentence of a minimal pair."""
    compared = scores["paradigm_items"].sum().item()
    if not compared:
        return "no pair could be compared, since with no BOS a first token has no surprisal."
    return f"the good sentence was the likelier in {_share(scores)} of {compared:,} pairs."


def _mean(scores: xr.Dataset) -> str:
    """Say what one model's mean surprisal was, over all words."""
    plain, corrected = numbers(scores["surprisal"].mean().item(), scores["corrected_surprisal"].mean().item())
    return (
        f"the mean surprisal of {scores['surprisal'].count().item():,} words was {plain} nats, or {corrected} when "
        "corrected for where words end."
    )


def patches(dataset: xr.Dataset) -> Finding:
    """The finding of surprisal patches: where the cross patch had its largest effect, and the random control there."""
    at = peak(before_the_last_block(dataset)["effect_mean"].sel(estimate="cross", drop=True))
    largest = dataset.sel(at)
    sentences = [
        f"The unambiguous sentence's state had its largest effect in {at['construction']}, at block {at['layer']} of "
        f"word −{at['words_before']}: it lowered the disambiguating word's surprisal by "
        f"{amount(largest.sel(estimate='cross'), first=True)}.",
        f"There a random patch of the same size gave {amount(largest.sel(estimate='random'))}.",
    ]
    shown = dataset.sel(construction=[at["construction"]], words_before=[at["words_before"]])
    plot = Plot("surprisal_patches", "Each patch by block, with 95% intervals over items.", shown)
    has_several_cells = dataset["effect_mean"].size > dataset.sizes["estimate"]
    measure = (
        "Surprisal saved at the disambiguating word by the unambiguous sentence's state, where that was most: "
        f"block {at['layer']} of word −{at['words_before']}"
    )
    control = f"random: {numbers(largest['effect_mean'].sel(estimate='random').item())[0]}"
    row = Estimate.of(largest.sel(estimate="cross"), "effect", at["construction"], measure, control=control)
    return Finding(sentences, plot, [PEAK] if has_several_cells else [], [row], _CAPTION)
