"""Figures of the gate, the contrasts and the map."""

from __future__ import annotations

import itertools

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..plots.canvas import Canvas, Size, Where, allow_for_outliers, dots, style
from ..plots.fonts import labels, plain
from ..plots.heatmap import heatmaps
from ..wording.phrases import effect_label, estimate_label
from .contrasts import effects, resample
from .gate import diagnose, gate


def gate_grid(development: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Families right in each stratum, with a panel for each model."""
    found = diagnose(development["baseline_logp"])
    sizes = development.sizes
    separator = " " if sizes["question"] < 4 else "\n"
    panel = (sizes["question"] + 1, 0.4 * sizes["construction"] + 0.5)
    canvas = Canvas(development, ax, size, sizes["model"], panel)
    for index, axis in enumerate(canvas.axes):
        strata = found.isel(model=index).transpose("construction", "question", ...)
        counts = strata["families_correct"].values
        axis.imshow(counts, cmap="cividis", vmin=0, vmax=sizes["family"], aspect="auto")
        for (row, column), count in np.ndenumerate(counts):
            verdict = "pass" if strata["stratum_passed"][row, column] else "FAIL"
            if strata["position_bias"][row, column]:
                verdict += "\n(position bias)"
            text = f"{count}/{sizes['family']}{separator}{verdict}"
            axis.text(column, row, text, ha="center", va="center", color="k" if count > sizes["family"] / 2 else "w")
        axis.set_xticks(range(sizes["question"]), labels(strata["question"].values, 14))
        axis.set_yticks(range(sizes["construction"]), labels(strata["construction"].values, canvas.letters // 4))
        axis.set(xlabel="families right, by question", title=plain(strata["model"].item()[-34:], 34))
    return canvas.done()


def gate_margins(development: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Every development prompt's log odds of the right answer."""
    margin = gate(development["baseline_logp"])["margin"].transpose("model", "construction", "question", ...)
    strata = list(itertools.product(margin["construction"].values, margin["question"].values))
    canvas = Canvas(development, ax, size, margin.sizes["model"], (3, 0.3 * len(strata) + 0.6), sharey=True)
    for axis, margins in zip(canvas.axes, margin, strict=True):
        for reversal in (0, 1):
            points = margins.sel(reversal=reversal).values.ravel()
            rows = np.repeat(np.arange(len(strata)), margin.sizes["family"]) + 0.3 * (reversal - 0.5)
            axis.scatter(points, rows, s=10, alpha=0.75, label=f"reversal {reversal}", **style(reversal))
        axis.axvline(0, color="black", linewidth=0.8)
        axis.set_yticks(range(len(strata)), labels((" / ".join(each) for each in strata), canvas.letters // 3 + 1))
        axis.set(xlabel="log odds of the right answer (nats)", title=plain(margins["model"].item()[-34:], 34))
        axis.set_ylim(len(strata) - 0.5, -0.5)
        allow_for_outliers([axis], "x", margins.values.reshape(len(strata), -1))
    canvas.legend()
    return canvas.done()


def effects_by_cell(patching: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """E by construction, with a panel for each question."""
    effect = effects(patching)["E"]
    kinds = ["cross", "lexical", "random"]
    interval = resample(effect, patching)
    places = np.arange(patching.sizes["construction"])
    canvas = Canvas(patching, ax, size, patching.sizes["question"], (max(3, 0.6 * len(places)), 2.1), sharey=True)
    for axis, question in zip(canvas.axes, patching["question"].values, strict=True):
        axis.axhline(0, color="grey", linewidth=0.8)
        for index, kind in enumerate(kinds):
            estimate = interval.sel(question=question, kind=kind)
            look = style(kind)
            at = places + 0.25 * (index - 1)
            families = effect.sel(question=question, kind=kind).transpose("construction", "family")
            dots(axis, at + 0.08, families, look["color"])
            axis.vlines(at, estimate["low"], estimate["high"], color=look["color"], linewidth=1.6)
            axis.plot(
                at, estimate["mean"], linestyle="none", markersize=4, label=estimate_label(patching, kind), **look
            )
        axis.set_xticks(places, labels(patching["construction"].values, (canvas.letters - 10) // len(places)))
        axis.set_title(plain(f"{question} question"))
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel("effect on log odds of the\nfirst participant (nats)")
    allow_for_outliers(canvas.axes, "y", effect.transpose(..., "family").values.reshape(-1, effect.sizes["family"]))
    canvas.legend()
    return canvas.done()


def map_heatmaps(patch_map: xr.Dataset, estimate: str = "cross", *, ax: Where = None, size: Size = None) -> Figure:
    """One estimate over region and block, with a panel for each contrast, on one colour scale."""
    mean = patch_map["effect_mean"].sel(estimate=estimate, drop=True)
    return heatmaps(patch_map, mean, f"{estimate_label(patch_map, estimate)}: {effect_label(patch_map)}", ax, size)
