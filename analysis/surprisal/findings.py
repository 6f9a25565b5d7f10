"""What each surprisal result found, in a few sentences."""

from __future__ import annotations

import xarray as xr

from ..phrases import PEAK, amount, listed, peak
from ..sections import Finding, Plot

_MOST_DRAWN = 3


def words(dataset: xr.Dataset) -> Finding:
    if "cost" not in dataset:
        at = peak(dataset["region_mean"])
        sentence = (
            f"Over {dataset.sizes['item']} items, mean surprisal was highest in the region “{at['region']}” of the "
            f"condition {at['condition']}: {amount(dataset.sel(at), 'region', first=True)}."
        )
        return Finding([sentence], Plot("region_surprisal", "Mean surprisal by region, with 95% intervals.", dataset))
    costs = [
        f"{amount(dataset.sel(construction=name, offset=0), 'cost', first=not index)} in {name}"
        for index, name in enumerate(dataset["construction"].values)
    ]
    sentences = [
        f"The garden-path cost at the disambiguating word was {listed(costs)}.",
        "A positive cost means that the word was more surprising in the ambiguous sentence.",
    ]
    caption = "Ambiguous less unambiguous surprisal, with 95% intervals. Small points are items."
    return Finding(sentences, Plot("garden_path_cost", caption, dataset.isel(construction=slice(_MOST_DRAWN))))


def patches(dataset: xr.Dataset) -> Finding:
    at = peak(dataset["effect_mean"].sel(estimate="cross", drop=True))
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
