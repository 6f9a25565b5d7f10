"""From a value for each pair to one for each family, and from those to a mean with its interval.

A summary is an array of three rows: the mean, the interval's lower end and its upper end. It has a column for each
cell, which is one estimate at one site. Whatever too few families cannot give is NaN.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from ..stats.intervals import Rule


def units_of(dataset: xr.Dataset) -> np.ndarray:
    """Each pair's unit of the intervals: its family or, where families share a pair, the first of those."""
    return dataset["family_unit" if "family_unit" in dataset.coords else "family"].values


def pair_index(dataset: xr.Dataset) -> pd.MultiIndex:
    """Each pair's unit and construction, as the index that `by_family` needs."""
    return pd.MultiIndex.from_arrays([units_of(dataset), dataset["construction"].values])


def by_family(by_pair: pd.DataFrame, weights: pd.Series) -> pd.DataFrame:
    """A contrast's value in each family: the weighted sum of the family's means in each construction.

    `by_pair` has a row for each pair, under `pair_index`. `weights` is by construction, or all NaN for the plain mean
    of a family's pairs. Families come in alphabetical order, and one that lacks a weighted construction is left out.
    """
    if weights.isna().all():
        return by_pair.groupby(level=0).mean()
    construction = by_pair.index.get_level_values(1)
    terms = []
    for name, weight in weights.items():
        if weight:
            family_means = by_pair[construction == name].groupby(level=0).mean()
            terms.append(family_means * weight)
    return sum(terms[1:], terms[0]).dropna().sort_index()


def in_contrast(result: xr.Dataset, by_pair: xr.DataArray, contrast: str) -> pd.DataFrame:
    """`by_family` for one of a result's contrasts. `by_pair` has `pair` first, and gives a column for each cell."""
    table = pd.DataFrame(by_pair.values.reshape(by_pair.sizes["pair"], -1), pair_index(result))
    return by_family(table, result["contrast_weight"].sel(contrast=contrast).to_series())


def no_summary(cells: int) -> np.ndarray:
    return np.full((3, cells), np.nan)


def mean_effect(effects: np.ndarray, rule: Rule) -> np.ndarray:
    """Summarise `effects`, which is (cell, family)."""
    cells, families = effects.shape
    summary = no_summary(cells)
    if families > 0:
        summary[0] = effects.mean(axis=1)
    if families > 1:
        summary[1:] = rule.of_mean(effects)
    return summary


def share_recovered(effects: np.ndarray, wholes: np.ndarray, rule: Rule) -> np.ndarray:
    """Summarise the mean of `effects`, which is (cell, family), over the mean of `wholes`.

    `wholes` has each family's effect whose share is 1. There is no share unless their mean is positive.
    """
    cells, families = effects.shape
    summary = no_summary(cells)
    if families > 0 and wholes.mean() > 0:
        summary[0] = effects.mean(axis=1) / wholes.mean()
    if families > 1:
        summary[1:] = rule.of_ratio(effects, wholes)
    return summary


def interchange_accuracy(accuracies: np.ndarray, is_difference: np.ndarray, rule: Rule) -> np.ndarray:
    """Summarise `accuracies`, which is (cell, family).

    `is_difference` marks the cells that subtract one kind of patch from another. Those can be negative, so they get
    the interval of a mean. The others lie between 0 and 1, and get that of a share.
    """
    cells, families = accuracies.shape
    summary = no_summary(cells)
    if families > 0:
        summary[0] = accuracies.mean(axis=1)
    if families > 1:
        is_share = ~is_difference
        if is_share.any():
            summary[1:, is_share] = rule.of_share(accuracies[is_share])
        if is_difference.any():
            summary[1:, is_difference] = rule.of_mean(accuracies[is_difference])
    return summary
