"""Figures of garden-path costs, regions and patches."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..canvas import canvas, labels, legend, plain, style


def _series(axis: Any, at: np.ndarray, own: xr.Dataset, name: str, label: str, index: int) -> None:
    look = style(index)
    axis.vlines(at, own[f"{name}_low"], own[f"{name}_high"], color=look["color"], linewidth=1.5)
    axis.plot(at, own[f"{name}_mean"], markersize=4, linewidth=1, label=labels([label])[0], **look)


def garden_path_cost(surprisal: xr.Dataset) -> Figure:
    """The cost at the disambiguating word and the two after it, with a panel for each construction."""
    figure, axes = canvas(surprisal, surprisal.sizes["construction"], 3, (2.6, 2.8), sharey=True)
    offsets = surprisal["offset"].values
    for axis, name in zip(axes, surprisal["construction"].values, strict=True):
        own = surprisal.sel(construction=name)
        axis.axhline(0, color="grey", linewidth=0.8)
        axis.plot(offsets + 0.12, own["cost"].transpose("offset", "item"), ".", color="grey", alpha=0.5, markersize=4)
        _series(axis, offsets, own, "cost", "mean", 0)
        axis.set(title=labels([name])[0], xlabel="words after the disambiguator", xticks=offsets)
    for axis in axes[::3]:
        axis.set_ylabel("garden-path cost (nats)")
    return figure


def region_surprisal(surprisal: xr.Dataset) -> Figure:
    """A SyntaxGym suite's mean surprisal, by region and condition."""
    places, conditions = np.arange(surprisal.sizes["region"]), surprisal["condition"].values
    figure, [axis] = canvas(surprisal, 1, 1, (max(6.5, 1.1 * len(places)), 3.4))
    for index, name in enumerate(conditions):
        shift = 0.3 * ((index + 0.5) / len(conditions) - 0.5)
        _series(axis, places + shift, surprisal.sel(condition=name), "region", name, index)
    axis.set_xticks(places, labels(surprisal["region"].values, 13))
    axis.set(xlabel="region", ylabel="surprisal (nats)")
    legend(figure, axis)
    return figure


def surprisal_patches(patches: xr.Dataset) -> Figure:
    """The cross patch and its controls by block, with a panel for each site and construction."""
    panels = list(itertools.product(patches["words_before"].values, patches["construction"].values))
    columns, layers = min(3, patches.sizes["construction"]), patches["layer"].values
    figure, axes = canvas(patches, len(panels), columns, (3.0, 2.4), sharey=True)
    for axis, (before, name) in zip(axes, panels, strict=True):
        for index, kind in ((0, "cross"), (1, "identity"), (3, "random")):
            _series(
                axis, layers, patches.sel(words_before=before, construction=name, estimate=kind), "effect", kind, index
            )
        axis.set(title=plain(f"{name}, word −{before}"), xlabel="block (output patched)")
        axis.set_xticks(layers[:: -(-len(layers) // 8)])
    for axis in axes[::columns]:
        axis.set_ylabel("surprisal saved (nats)")
    legend(figure, axes[0])
    return figure
