"""What each surprisal result found, in a few sentences."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ..wording.parts import Finding, Plot
from ..wording.phrases import PEAK, amount, listed, numbers, peak
from .layout import each_model
from .measures import before_the_last_block

_MOST_DRAWN = 3


def words(dataset: xr.Dataset) -> Finding:
    models = dict(each_model(dataset))
    if "pair" in dataset.dims:
        sentence, shown = _cost, dataset.isel(construction=slice(_MOST_DRAWN))
        plot = Plot("garden_path_cost", "Ambiguous less unambiguous surprisal. Small points are items.", shown)
    elif "region_surprisal" in dataset:
        sentence, plot = _region, Plot("region_surprisal", "Mean surprisal by region, with 95% intervals.", dataset)
    elif "paradigm" in dataset.dims:
        shown = dataset.isel(paradigm=slice(4 * _MOST_DRAWN))
        sentence, plot = _accuracy, Plot("paradigm_accuracy", "Accuracy, with 95% intervals. Chance is 0.5.", shown)
    else:
        sentence, plot = _mean, Plot("surprisal_by_word", "The opening words of the first text.", dataset)
    if len(models) > 1:
        return Finding([f"On {name}, {sentence(own)}" for name, own in [*models.items()][:_MOST_DRAWN]], plot)
    said = sentence(dataset)
    if "pair" in dataset.dims and (first := dataset.isel(construction=0, offset=0))["corrected_cost_mean"].notnull():
        corrected = f"{amount(first, 'corrected_cost')} in {first['construction'].item()}"
        said += f" Corrected for where words end, it was {corrected}."
    return Finding([said[0].upper() + said[1:]], plot)


def _cost(own: xr.Dataset) -> str:
    names = own["construction"].values
    costs = [
        f"{amount(own.sel(construction=name, offset=0), 'cost', first=not index)} in {name}"
        for index, name in enumerate(names[:_MOST_DRAWN])
    ]
    rest = f", the first {_MOST_DRAWN} of {len(names)} constructions" * (len(names) > _MOST_DRAWN)
    return f"the garden-path cost at the disambiguating word was {listed(costs)}{rest}."


def _share(own: xr.Dataset) -> str:
    mean, low, high = (own[f"accuracy_{end}"].item() for end in ("mean", "low", "high"))
    return f"{mean:.1%}" + ("" if np.isnan(low) else f" (95% interval {low:.1%} to {high:.1%})")


def _region(own: xr.Dataset) -> str:
    if "formula" in own:
        return f"the suite's predictions held for {_share(own)} of its {own.sizes['item']} items."
    if own["region_mean"].isnull().all():
        return _mean(own)
    at = peak(own["region_mean"])
    return (
        f"over {own.sizes['item']} items, surprisal was highest in the region “{at['region']}” of the condition "
        f"{at['condition']}: {amount(own.sel(at), 'region', first=True)}."
    )


def _accuracy(own: xr.Dataset) -> str:
    if not (compared := own["paradigm_items"].sum().item()):
        return "no pair could be compared, since with no BOS a first token has no surprisal."
    return f"the good sentence was the likelier in {_share(own)} of {compared:,} pairs."


def _mean(own: xr.Dataset) -> str:
    plain, corrected = numbers(own["surprisal"].mean().item(), own["corrected_surprisal"].mean().item())
    return (
        f"the mean surprisal of {own['surprisal'].count().item():,} words was {plain} nats, or {corrected} when "
        "corrected for where words end."
    )


def patches(dataset: xr.Dataset) -> Finding:
    at = peak(before_the_last_block(dataset)["effect_mean"].sel(estimate="cross", drop=True))
    own = dataset.sel(at)
    sentences = [
        f"The unambiguous sentence's state had its largest effect in {at['construction']}, at block {at['layer']} of "
        f"word −{at['words_before']}: it lowered the disambiguating word's surprisal by "
        f"{amount(own.sel(estimate='cross'), first=True)}.",
        f"There a random patch of the same size gave {amount(own.sel(estimate='random'))}.",
    ]
    shown = dataset.sel(construction=[at["construction"]], words_before=[at["words_before"]])
    plot = Plot("surprisal_patches", "Each patch by block, with 95% intervals over items.", shown)
    return Finding(sentences, plot, [PEAK] * (dataset["effect_mean"].size > dataset.sizes["estimate"]))
