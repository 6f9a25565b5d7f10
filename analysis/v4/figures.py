"""Figures of the gate, the contrasts and the map."""

from __future__ import annotations

import itertools

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..canvas import canvas, heatmaps, labels, legend, plain, style
from .contrasts import effects, resample
from .gate import diagnose, gate


def gate_grid(development: xr.Dataset) -> Figure:
    """Families right in each stratum, with a panel for each model."""
    found, sizes = diagnose(development["baseline_logp"]), development.sizes
    size = (1.5 * sizes["question"] + 1.5, 0.6 * sizes["construction"] + 0.6)
    figure, axes = canvas(development, sizes["model"], 2, size)
    for index, axis in enumerate(axes):
        own = found.isel(model=index).transpose("construction", "question", ...)
        counts = own["families_correct"].values
        image = axis.imshow(counts, cmap="cividis", vmin=0, vmax=sizes["family"], aspect="auto")
        for (row, column), count in np.ndenumerate(counts):
            verdict = "pass" if own["stratum_passed"][row, column] else "FAIL"
            verdict += "\n(position bias)" if own["position_bias"][row, column] else ""
            colour = "black" if count > sizes["family"] / 2 else "white"
            axis.text(column, row, f"{count}/{sizes['family']} {verdict}", ha="center", va="center", color=colour)
        axis.set_xticks(range(sizes["question"]), labels(own["question"].values, 14))
        axis.set_yticks(range(sizes["construction"]), labels(own["construction"].values))
        axis.set(xlabel="question", ylabel="construction", title=plain(own["model"].item()[-45:]))
    figure.colorbar(image, ax=axes, label="families right (count)", ticks=MaxNLocator(6, integer=True))
    return figure


def gate_margins(development: xr.Dataset) -> Figure:
    """Every development prompt's log odds of the right answer."""
    margin = gate(development["baseline_logp"])["margin"]
    strata = list(itertools.product(margin["construction"].values, margin["question"].values))
    figure, axes = canvas(development, margin.sizes["model"], 2, (4.5, 0.4 * len(strata) + 0.6), sharey=True)
    for index, axis in enumerate(axes):
        for reversal in (0, 1):
            points = margin.isel(model=index).sel(reversal=reversal).transpose("construction", "question", "family")
            rows = np.repeat(np.arange(len(strata)), margin.sizes["family"]) + 0.3 * (reversal - 0.5)
            axis.scatter(points.values.ravel(), rows, s=18, alpha=0.75, label=f"reversal {reversal}", **style(reversal))
        axis.axvline(0, color="black", linewidth=0.8)
        axis.set_yticks(range(len(strata)), labels((" / ".join(stratum) for stratum in strata), 40))
        axis.set(xlabel="log odds of the right answer (nats)", title=plain(margin["model"].values[index][-45:]))
        axis.set_ylim(len(strata) - 0.5, -0.5)
    legend(figure, axes[0])
    return figure


def forest(patching: xr.Dataset) -> Figure:
    """Each contrast's estimates, with their bootstrap intervals and each family's value."""
    estimates, panels = patching["estimate"].values, patching.sizes["contrast"]
    figure, axes = canvas(patching, panels, 2 if panels == 4 else 3, (3.0, 2.3), sharex=True, sharey=True)
    for axis, contrast in zip(axes, patching["contrast"].values, strict=True):
        axis.axvline(0, color="grey", linewidth=0.8)
        for row, estimate in enumerate(estimates):
            own, look = patching.sel(contrast=contrast, estimate=estimate), style(row)
            families = own["family_effect"].values
            axis.plot(families, np.full(len(families), row + 0.27), ".", color=look["color"], alpha=0.5, markersize=5)
            axis.hlines(row, own["effect_low"], own["effect_high"], color=look["color"], linewidth=2)
            axis.plot(own["effect_mean"], row, markersize=5, **look)
        axis.set_yticks(range(len(estimates)), labels(estimates))
        axis.set(title=labels([contrast])[0], xlabel="effect on log odds (nats)", ylim=(len(estimates) - 0.4, -0.5))
        axis.tick_params(labelbottom=True)
        axis.locator_params(axis="x", nbins=4)
    return figure


def effects_by_cell(patching: xr.Dataset) -> Figure:
    """E by construction, with a panel for each question."""
    effect, kinds = effects(patching)["E"], ["cross", "lexical", "random"]
    interval, places = resample(effect, patching), np.arange(patching.sizes["construction"])
    figure, axes = canvas(patching, patching.sizes["question"], 2, (max(4.0, len(places)), 3.0), sharey=True)
    for axis, question in zip(axes, patching["question"].values, strict=True):
        axis.axhline(0, color="grey", linewidth=0.8)
        for index, kind in enumerate(kinds):
            own, look = interval.sel(question=question, kind=kind), style([0, 2, 3][index])
            at = places + 0.25 * (index - 1)
            families = effect.sel(question=question, kind=kind).transpose("construction", "family")
            axis.plot(at + 0.08, families, ".", color=look["color"], alpha=0.5, markersize=4)
            axis.vlines(at, own["low"], own["high"], color=look["color"], linewidth=2)
            axis.plot(at, own["mean"], linestyle="none", markersize=5, label=kind, **look)
        axis.set_xticks(places, labels(patching["construction"].values, 10))
        axis.set(title=plain(f"{question} question"), xlabel="construction")
    axes[0].set_ylabel("E: first vs second log odds (nats)")
    legend(figure, axes[0])
    return figure


def map_heatmaps(patch_map: xr.Dataset, estimate: str = "cross") -> Figure:
    """One estimate over region and block, with a panel for each contrast, on one colour scale."""
    mean = patch_map["effect_mean"].sel(estimate=estimate, drop=True)
    return heatmaps(patch_map, mean, f"{labels([estimate])[0]} effect on log odds (nats)")
