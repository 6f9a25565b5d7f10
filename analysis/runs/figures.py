"""Figures of several runs, from what `combine` or `compare` gives."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .. import stamps
from ..cells import ResultError
from ..plots.canvas import Canvas, Size, Where, style
from ..plots.fonts import labels, plain
from ..wording.phrases import effect_label, estimate_label, units_of
from .reshape import by_run, estimates


def runs_forest(combined: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Each run's estimate and its control, with a panel for each contrast."""
    found = estimates(combined)
    if found is None:
        raise ResultError("These runs have no patching results or costs to draw.")
    rows = np.arange(found.sizes["run"])
    names = [f"{plain(name, 22, 2)}\n{_stamp(result.attrs)}" for name, result in by_run(found)]
    canvas = Canvas(found, ax, size, found.sizes["contrast"], (2.8, 0.36 * len(rows) + 0.75), sharex=True, sharey=True)
    for axis, contrast in zip(canvas.axes, found["contrast"].values, strict=True):
        axis.axvline(0, color="grey", linewidth=0.8)
        for index, estimate in enumerate(found["estimate"].values.tolist()):
            effect = found.sel(contrast=contrast, estimate=estimate)
            look, label = style(estimate), estimate_label(combined, estimate)
            heights = rows + 0.3 * (index - (found.sizes["estimate"] - 1) / 2)  # spread about each run's row
            axis.hlines(heights, effect["effect_low"], effect["effect_high"], color=look["color"], linewidth=1.6)
            axis.plot(effect["effect_mean"], heights, linestyle="none", markersize=4, label=label, **look)
        axis.set_yticks(rows, names)
        axis.set(
            title=labels([contrast], 24)[0],
            xlabel=plain(f"effect ({units_of(combined)})"),
            ylim=(len(rows) - 0.5, -0.5),
        )
    canvas.legend()
    return canvas.done()


def _stamp(attrs: stamps.Attributes) -> str:
    """A run's evidence or, if it has only its gate, that gate's outcome."""
    if attrs["evidence"] == "gate":
        return attrs["run_state"].split(",")[0]
    return stamps.evidence(attrs)


def maps_by_depth(combined: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """A line for each run, from its first block at 0 to its last at 1, with a panel for each region or arm."""
    if "retention" in combined.data_vars:
        variables = ("retention", "retention_low", "retention_high")
        panel_dim, y_label = "arm", "answer kept (share)"
    else:
        if "estimate" in combined.dims:
            combined = combined.sel(estimate="cross")
        combined = combined.isel(contrast=0)
        variables = ("effect_mean", "effect_low", "effect_high")
        panel_dim, y_label = "region", effect_label(combined)
    canvas = Canvas(combined, ax, size, combined.sizes[panel_dim], (1.3, 1.9), sharey=True)
    for axis, panel in zip(canvas.axes, combined[panel_dim].values, strict=True):
        axis.axhline(0, color="grey", linewidth=0.8)
        for index, (name, result) in enumerate(by_run(combined)):
            mean, low, high = (result[variable].sel({panel_dim: panel}) for variable in variables)
            blocks = result[variables[0]].dropna("layer", how="all").sizes["layer"]  # a shallower model ends in NaN
            depth = result["layer"] / max(1, blocks - 1)
            look = style(index)
            axis.fill_between(depth, low, high, color=look["color"], alpha=0.15, linewidth=0)
            axis.plot(depth, mean, markersize=2.5, linewidth=1, label=plain(name, 34), **look)
        axis.set(title=labels([panel], canvas.letters - 4)[0], xlabel="relative depth", xlim=(-0.04, 1.04))
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel(y_label)
    canvas.legend()
    return canvas.done()
