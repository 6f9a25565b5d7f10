"""Figures of garden-path costs, regions and patches."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..plots.canvas import Canvas, Size, Where, allow_for_outliers, dots, style
from ..plots.fonts import labels, plain
from ..wording.phrases import estimate_label
from .layout import each_model
from .upgrade import whole


def _series(axis: Any, at: np.ndarray, scores: xr.Dataset, name: str, label: str, series: int | str) -> None:
    """Draw the variable `{name}_mean` as a line, with bars from `{name}_low` to `{name}_high`."""
    look = style(series)
    axis.vlines(at, scores[f"{name}_low"], scores[f"{name}_high"], color=look["color"], linewidth=1.5)
    axis.plot(at, scores[f"{name}_mean"], markersize=3, linewidth=1, label=labels([label])[0], **look)


def _short(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


def _models(surprisal: xr.Dataset) -> dict[str, xr.Dataset]:
    """Give each model's scores, by the last part of its name if that tells them all apart."""
    by_name = dict(each_model(whole(surprisal)))
    by_short_name = {_short(name): scores for name, scores in by_name.items()}
    return by_short_name if len(by_short_name) == len(by_name) else by_name


def garden_path_cost(surprisal: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The cost at the disambiguating word and the two after it, with a panel for each construction."""
    canvas = Canvas(surprisal, ax, size, surprisal.sizes["construction"], (1.2, 2), sharey=True)
    offsets = surprisal["offset"].values
    models = _models(surprisal)
    samples = []
    for axis, name in zip(canvas.axes, surprisal["construction"].values, strict=True):
        axis.axhline(0, color="grey", linewidth=0.8)
        for index, (model, scores) in enumerate(models.items()):
            at = offsets + 0.6 * ((index + 0.5) / len(models) - 0.5)
            if "pair_cost" in scores:
                costs = scores["pair_cost"][scores["pair_construction"] == name]
            else:
                costs = scores["cost"].loc[name]
            dots(axis, at + 0.12 / len(models), costs.T, style(index)["color"])
            _series(axis, at, scores.sel(construction=name), "cost", model, index)
            samples += [*costs.T.values]
        axis.set(title=labels([name], canvas.letters - 4)[0], xticks=offsets)
        axis.set_xlabel(plain("words after the disambiguator", canvas.letters - 4))
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel("garden-path cost (nats)")
    allow_for_outliers(canvas.axes, "y", samples)
    if len(models) > 1:
        canvas.legend()
    return canvas.done()


def region_surprisal(surprisal: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """A suite's mean surprisal, by region and condition, with a panel for each model."""
    places = np.arange(surprisal.sizes["region"])
    conditions = surprisal["condition"].values
    models = _models(surprisal)
    canvas = Canvas(surprisal, ax, size, len(models), (3, 2.6), sharey=True)
    for axis, (model, scores) in zip(canvas.axes, models.items(), strict=True):
        for index, name in enumerate(conditions):
            shift = 0.3 * ((index + 0.5) / len(conditions) - 0.5)
            _series(axis, places + shift, scores.sel(condition=name), "region", name, index)
        axis.set_xticks(places, labels(scores["region"].values, 20), rotation=40, ha="right", rotation_mode="anchor")
        axis.set(ylabel="surprisal (nats)", title=plain(model) if len(models) > 1 else "")
    canvas.legend()
    return canvas.done()


def paradigm_accuracy(surprisal: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The share of minimal pairs whose good sentence is the likelier, by paradigm and model."""
    rows = np.arange(surprisal.sizes["paradigm"])
    models = _models(surprisal)
    canvas = Canvas(surprisal, ax, size, 1, (3, max(0.4, 0.12 * len(models)) * len(rows) + 0.7))
    [axis] = canvas.axes
    axis.axvline(0.5, color="grey", linewidth=0.8)
    for index, (model, scores) in enumerate(models.items()):
        at = rows + 0.6 * ((index + 0.5) / len(models) - 0.5)
        look = style(index)
        axis.hlines(at, scores["paradigm_low"], scores["paradigm_high"], color=look["color"], linewidth=1.6)
        axis.plot(scores["paradigm_mean"], at, linestyle="none", markersize=4, label=plain(model), **look)
    axis.set_yticks(rows, labels(surprisal["paradigm"].values, canvas.letters // 3))
    axis.set(xlabel="accuracy", xlim=(-0.02, 1.02), ylim=(len(rows) - 0.5, -0.5))
    canvas.legend()
    return canvas.done()


def surprisal_by_word(surprisal: xr.Dataset, text: int = 0, *, ax: Where = None, size: Size = None) -> Figure:
    """As many of one text's opening words as fit, with a line for each model."""
    canvas = Canvas(surprisal, ax, size, 1, (3, 2.2))
    [axis] = canvas.axes
    for index, (model, scores) in enumerate(_models(surprisal).items()):
        rows = np.flatnonzero(scores["row_text"] == text)[: int(4 * canvas.width)]
        axis.plot(scores["surprisal"][rows], markersize=3, linewidth=1, label=plain(model), **style(index))
    names = [plain(word, 16, 1) for word in scores["row_word"].values[rows]]
    axis.set_xticks(range(len(rows)), names, rotation=50, ha="right", rotation_mode="anchor")
    axis.set_ylabel("surprisal (nats)")
    canvas.legend()
    return canvas.done()


def surprisal_patches(patches: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The cross patch and its controls by block, with a panel for each site and construction."""
    panels = list(itertools.product(patches["words_before"].values, patches["construction"].values))
    canvas = Canvas(patches, ax, size, len(panels), (1.3, 1.8), sharey=True)
    layers = patches["layer"].values
    for axis, (before, name) in zip(canvas.axes, panels, strict=True):
        for kind in ("cross", "identity", "random"):
            effects = patches.sel(words_before=before, construction=name, estimate=kind)
            _series(axis, layers, effects, "effect", estimate_label(patches, kind), kind)
        axis.set(title=plain(f"{name}, word −{before}", canvas.letters - 4), xlabel="block patched")
        axis.set_xticks(layers[:: math.ceil(len(layers) / 4)])
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel("surprisal saved (nats)")
    canvas.legend()
    return canvas.done()
