"""Figures of the transplants and the readers."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..cells import ResultError
from ..plots.canvas import POINTS, Canvas, Size, Where, style
from ..plots.fonts import labels

_ARMS = {"T1": "T1 same fact", "T2": "T2 other entity", "T3": "T3 other relation", "T4": "T4 unrelated"}
_PANELS = {
    "retention": "answer kept (share)",
    "donor_answer_rate": "donor's answer (share)",
    "gap": "gap in median KL (nats)",
    "median_margin": "target margin (nats)",
    "reader_accuracy": "reader's accuracy",
    "splice_donor_answer_rate": "donor's answer (share)",
}


def depth_curves(address: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Retention, the donor-answer rate, KL gaps, target margins and readers, by block: those that the Dataset has."""
    panels = {name: label for name, label in _PANELS.items() if name in address}
    canvas = Canvas(address, ax, size, len(panels), (3, 2.3))
    band = address["layer"].values[address["endpoint_band"].values]
    for axis, (name, label) in zip(canvas.axes, panels.items(), strict=True):
        _curves(axis, address, name)
        if name == "median_margin":
            axis.axhline(
                address["baseline_margin"].median().item(), color="black", linestyle=":", label="R0 no transplant"
            )
        elif name != "gap":
            axis.set_ylim(-0.04, 1.04)
        if len(band):
            axis.axvspan(band[0] - 0.5, band[-1] + 0.5, color="0.9", zorder=0)
        axis.set(xlabel="block (its input is the site)", ylabel=label)
        axis.locator_params(axis="x", integer=True)
        look = {"fontsize": POINTS, "frameon": False, "columnspacing": 0.8, "handlelength": 1.2, "borderpad": 0}
        axis.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1), **look)
    return canvas.done()


def _curves(axis: Any, address: xr.Dataset, name: str) -> None:
    """Draw one variable by block: a line for each arm, measure or component, with any interval as a band."""
    [dim] = set(address[name].dims) - {"layer"}
    for index, series in enumerate(address[dim].values):
        if (name, series) == ("donor_answer_rate", "T1"):
            continue  # its donor's answer is the recipient's
        curve = address.sel({dim: series})
        look = style(index)
        axis.plot(curve["layer"], curve[name], markersize=3, label=_ARMS.get(series, labels([series])[0]), **look)
        if f"{name}_low" in curve:
            ends = curve[f"{name}_low"], curve[f"{name}_high"]
            axis.fill_between(curve["layer"], *ends, color=look["color"], alpha=0.15, linewidth=0)


def transfer_maps(address: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Transfer between the record's depths: a panel for each reader that counts, and each transform."""
    components = address["component"].values[address["reader_counts"].values]
    if not len(components):
        raise ResultError("No reader passes the same-layer gate, so there is no transfer to draw.")
    transfer = address["transfer_accuracy"].where(address["source"] <= address["target"])
    transforms = address["transform"].values
    panels = list(itertools.product(components, transforms))
    canvas = Canvas(address, ax, size, len(panels), (0.85, 1.3), sharex=True, sharey=True)
    depths = [f"{at}*" if address["endpoint_band"].sel(layer=at) else f"{at}" for at in address["source"].values]
    step = math.ceil(len(depths) / 3)
    ticks = np.arange(0, len(depths), step)
    for axis, (component, transform) in zip(canvas.axes, panels, strict=True):
        cells = transfer.sel(component=component, transform=transform).transpose("source", "target")
        image = axis.imshow(cells, cmap="cividis", vmin=0, vmax=1)
        axis.set_xticks(ticks, depths[::step])
        axis.set_yticks(ticks, depths[::step])
        axis.set_title(f"{component}:\n{labels([transform], 14)[0]}")
    for axis in canvas.axes[:: canvas.columns]:
        axis.set_ylabel("states' block")
    for axis in canvas.axes[-canvas.columns :]:
        axis.set_xlabel("reader's block")
    canvas.colorbar(image, "balanced accuracy (* endpoint band)")
    return canvas.done()
