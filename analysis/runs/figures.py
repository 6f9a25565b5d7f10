"""Figures of several runs, from what `combine` or `compare` gives."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .. import stamps
from ..cells import ResultError
from ..plots.canvas import Canvas, Size, Where, style
from ..plots.fonts import labels, plain
from .reshape import by_run, estimates


def runs_forest(combined: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Each run's estimate and its control, with a panel for each contrast."""
    if (found := estimates(combined)) is None:
        raise ResultError("These runs have no patching results or costs to draw.")
    rows, names = np.arange(found.sizes["run"]), []
    for name, own in by_run(found):
        stamp = own.attrs["run_state"].split(",")[0] if own.attrs["evidence"] == "gate" else stamps.evidence(own.attrs)
        names.append(f"{plain(name, 22, 2)}\n{stamp}")
    canvas = Canvas(found, ax, size, found.sizes["contrast"], (2.8, 0.36 * len(rows) + 0.75), sharex=True, sharey=True)
    for axis, contrast in zip(canvas.axes, found["contrast"].values, strict=True):
        axis.axvline(0, color="grey", linewidth=0.8)
        for index, estimate in enumerate(found["estimate"].values.tolist()):
            own, look = found.sel(contrast=contrast, estimate=estimate), style(estimate)
            at = rows + 0.3 * (index - (found.sizes["estimate"] - 1) / 2)
            axis.hlines(at, own["effect_low"], own["effect_high"], color=look["color"], linewidth=1.6)
            axis.plot(own["effect_mean"], at, linestyle="none", markersize=4, label=estimate, **look)
        axis.set_yticks(rows, names)
        axis.set(title=labels([contrast], 24)[0], xlabel="effect (nats)", ylim=(len(rows) - 0.5, -0.5))
    canvas.legend()
    return canvas.done()


def maps_by_depth(combined: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """A line for each run, from its first block at 0 to its last at 1, with a panel for each region or arm."""
    if "retention" in combined.data_vars:
        names, panel, label = ("retention", "retention_low", "retention_high"), "arm", "answer kept (share)"
    else:
        combined = combined.sel(estimate="cross") if "estimate" in combined.dims else combined
        combined, names = combined.isel(contrast=0), ("effect_mean", "effect_low", "effect_high")
        panel, label = "region", "effect on log odds (nats)"
    canvas = Canvas(combined, ax, size, combined.sizes[panel], (1.3, 1.9), sharey=True)
    for axis, place in zip(canvas.axes, combined[panel].values, strict=True):
        axis.axhline(0, color="grey", linewidth=0.8)
        for index, (name, own) in enumerate(by_run(combined)):
            (mean, low, high), look = (own[each].sel({panel: place}) for each in names), style(index)
            depth = own["layer"] / max(1, own[names[0]].dropna("layer", how="all").sizes["layer"] - 1)
            axis.fill_between(depth, low, high, color=look["color"], alpha=0.15, linewidth=0)
            axis.plot(depth, mean, markersize=2.5, linewidth=1, label=plain(name, 34), **look)
        axis.set(title=labels([place], canvas.letters - 4)[0], xlabel="relative depth", xlim=(-0.04, 1.04))
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel(label)
    canvas.legend()
    return canvas.done()
