"""Figures of the transplants and the readers."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..canvas import canvas, labels, style
from ..cells import ResultError

_ARMS = {"T1": "T1 same binding", "T2": "T2 other entity", "T3": "T3 other relation", "T4": "T4 unrelated"}


def depth_curves(address: xr.Dataset) -> Figure:
    """Retention, the donor-answer rate, KL gaps, target margins and readers, by block."""
    panels = {
        "retention": "recipient's answer kept (share)",
        "donor_answer_rate": "donor's answer given (share)",
        "gap": "difference of median KL (nats)",
        "median_margin": "median target margin (nats)",
        "reader_accuracy": "reader's balanced accuracy",
    }
    if "splice_retention" in address:
        panels["splice_donor_answer_rate"] = "donor's answer given (share)"
    figure, axes = canvas(address, len(panels), 2, (4.2, 3.0))
    band = address["layer"].values[address["endpoint_band"].values]
    for axis, (name, label) in zip(axes, panels.items(), strict=True):
        _curves(axis, address, name)
        if name == "median_margin":
            axis.axhline(address["baseline_margin"].median(), color="black", linestyle=":", label="R0 no transplant")
        elif name != "gap":
            axis.set_ylim(-0.04, 1.04)
        if len(band):
            axis.axvspan(band[0] - 0.5, band[-1] + 0.5, color="0.9", zorder=0)
        axis.set(xlabel="block (its input is the site)", ylabel=label)
        axis.xaxis.get_major_locator().set_params(integer=True)
        axis.legend(fontsize=8, frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), columnspacing=0.8)
    return figure


def _curves(axis: Any, address: xr.Dataset, name: str) -> None:
    [dim] = set(address[name].dims) - {"layer"}
    for index, series in enumerate(address[dim].values):
        if (name, series) == ("donor_answer_rate", "T1"):
            continue  # its donor's answer is the recipient's
        own, look = address.sel({dim: series}), style(index)
        axis.plot(own["layer"], own[name], markersize=3, label=_ARMS.get(series, labels([series])[0]), **look)
        if f"{name}_low" in own:
            ends = own[f"{name}_low"], own[f"{name}_high"]
            axis.fill_between(own["layer"], *ends, color=look["color"], alpha=0.15, linewidth=0)


def transfer_maps(address: xr.Dataset) -> Figure:
    """Transfer between the record's depths: a row for each reader that counts, a column for each transform."""
    components = address["component"].values[address["reader_counts"].values]
    if not len(components):
        raise ResultError("No reader passes the same-layer gate, so there is no transfer to draw.")
    transfer = address["transfer_accuracy"].where(address["source"] <= address["target"])
    transforms = address["transform"].values
    figure, axes = canvas(address, len(components) * len(transforms), len(transforms), (1.75, 2.1))
    depths = [f"{at}{'*' * bool(address['endpoint_band'].sel(layer=at))}" for at in address["source"].values]
    for index, axis in enumerate(axes):
        component, transform = components[index // len(transforms)], transforms[index % len(transforms)]
        cells = transfer.sel(component=component, transform=transform).transpose("source", "target")
        image = axis.imshow(cells, cmap="cividis", vmin=0, vmax=1)
        axis.set_xticks(np.arange(len(depths)), depths, fontsize=7)
        axis.set_yticks(np.arange(len(depths)), depths, fontsize=7)
        axis.set_title(f"{component}: {labels([transform])[0]}", fontsize=9)
        if index % len(transforms) == 0:
            axis.set_ylabel("states' block")
        if component == components[-1]:
            axis.set_xlabel("reader's block")
    figure.colorbar(image, ax=axes, label="balanced accuracy (* endpoint band)", aspect=35)
    return figure
