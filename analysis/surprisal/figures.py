"""Figures of garden-path costs, regions and patches."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..canvas import Canvas, Size, Where, allow_for_outliers, dots, style
from ..fonts import labels, plain


def _series(axis: Any, at: np.ndarray, own: xr.Dataset, name: str, label: str, series: int | str) -> None:
    look = style(series)
    axis.vlines(at, own[f"{name}_low"], own[f"{name}_high"], color=look["color"], linewidth=1.5)
    axis.plot(at, own[f"{name}_mean"], markersize=3, linewidth=1, label=labels([label])[0], **look)


def garden_path_cost(surprisal: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The cost at the disambiguating word and the two after it, with a panel for each construction."""
    canvas = Canvas(surprisal, ax, size, surprisal.sizes["construction"], (1.2, 2), sharey=True)
    offsets, cost = surprisal["offset"].values, surprisal["cost"].transpose("construction", "offset", "item")
    for axis, name in zip(canvas.axes, surprisal["construction"].values, strict=True):
        axis.axhline(0, color="grey", linewidth=0.8)
        dots(axis, offsets + 0.12, cost.sel(construction=name), "grey")
        _series(axis, offsets, surprisal.sel(construction=name), "cost", "mean", 0)
        axis.set(title=labels([name], canvas.letters - 4)[0], xticks=offsets)
        axis.set_xlabel(plain("words after the disambiguator", canvas.letters - 4))
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel("garden-path cost (nats)")
    allow_for_outliers(canvas.axes, "y", cost.values.reshape(-1, cost.sizes["item"]))
    return canvas.done()


def region_surprisal(surprisal: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """A SyntaxGym suite's mean surprisal, by region and condition."""
    places, conditions = np.arange(surprisal.sizes["region"]), surprisal["condition"].values
    canvas = Canvas(surprisal, ax, size, 1, (3, 3))
    [axis] = canvas.axes
    for index, name in enumerate(conditions):
        shift = 0.3 * ((index + 0.5) / len(conditions) - 0.5)
        _series(axis, places + shift, surprisal.sel(condition=name), "region", name, index)
    axis.set_xticks(places, labels(surprisal["region"].values, 20), rotation=40, ha="right", rotation_mode="anchor")
    axis.set(xlabel="region", ylabel="surprisal (nats)")
    canvas.legend()
    return canvas.done()


def surprisal_patches(patches: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The cross patch and its controls by block, with a panel for each site and construction."""
    panels = list(itertools.product(patches["words_before"].values, patches["construction"].values))
    canvas, layers = Canvas(patches, ax, size, len(panels), (1.3, 1.8), sharey=True), patches["layer"].values
    for axis, (before, name) in zip(canvas.axes, panels, strict=True):
        for kind in ("cross", "identity", "random"):
            own = patches.sel(words_before=before, construction=name, estimate=kind)
            _series(axis, layers, own, "effect", kind, kind)
        axis.set(title=plain(f"{name}, word −{before}", canvas.letters - 4), xlabel="block patched")
        axis.set_xticks(layers[:: -(-len(layers) // 4)])
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel("surprisal saved (nats)")
    canvas.legend()
    return canvas.done()
