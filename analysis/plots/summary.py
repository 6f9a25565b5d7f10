"""The figure that opens a report: each estimate with its interval and, for a hypothesis, against its threshold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..stats.hypotheses import CONTRADICTED, SUPPORTED
from ..wording.estimates import Estimate
from .canvas import COLOURS, Canvas, Size, Where
from .fonts import plain

_LINE, _AXIS = 0.15, 0.45  # inches: for a line of a label, and for a panel's x axis
_LOOKS = {SUPPORTED: (COLOURS[2], "o"), CONTRADICTED: (COLOURS[1], "D")}  # a verdict's colour and marker
_OTHER_LOOK = "0.25", "s"


def summary(dataset: xr.Dataset, estimates: Sequence[Estimate], *, ax: Where = None, size: Size = None) -> Figure:
    """These estimates of a result, with a panel for each of their units."""
    by_units: dict[str, list[Estimate]] = {}
    for estimate in estimates:
        by_units.setdefault(estimate.units, []).append(estimate)
    labels = [[_label(each) for each in panel] for panel in by_units.values()]
    # All rows are as tall as the longest label, so that they can stand evenly.
    row_height = _LINE * (max(label.count("\n") for panel in labels for label in panel) + 1.7)
    heights = [row_height * len(panel) for panel in labels]

    canvas = Canvas(dataset, ax, size, len(by_units), (math.inf, sum(heights) / len(heights) + _AXIS))
    if canvas.is_new_figure:
        canvas.axes[0].get_gridspec().set_height_ratios(heights)  # type: ignore[union-attr]
    for axis, (units, panel), names in zip(canvas.axes, by_units.items(), labels, strict=True):
        for row, estimate in enumerate(panel):
            _draw(axis, row, estimate)
        axis.set_yticks(range(len(panel)), names)
        axis.set(xlabel=plain(units), ylim=(len(panel) - 0.5, -0.5))
        axis.tick_params(axis="y", length=0)
        axis.locator_params(axis="x", nbins=max(3, canvas.letters // 12))
        _shade_predictions(axis, panel)
    return canvas.done()


def _label(estimate: Estimate) -> str:
    """Its name, above any verdict."""
    name = plain(estimate.name.replace("_", " "), 20, lines=None)
    return f"{name}\n({estimate.verdict})" if estimate.verdict else name


def _draw(axis: Axes, row: int, estimate: Estimate) -> None:
    colour, marker = _LOOKS.get(estimate.verdict, _OTHER_LOOK)
    threshold = estimate.hypothesis.above if estimate.hypothesis else 0
    axis.plot([threshold] * 2, [row - 0.42, row + 0.42], color="black" if estimate.hypothesis else "0.7", linewidth=1)
    axis.plot([estimate.low, estimate.high], [row, row], color=colour, linewidth=1.8, solid_capstyle="butt")
    axis.plot(estimate.mean, row, marker=marker, color=colour, markersize=4.5)


def _shade_predictions(axis: Axes, estimates: Sequence[Estimate]) -> None:
    """Shade each hypothesis's predicted side, and any range that is too small to be of interest."""
    left, right = axis.get_xlim()
    for row, estimate in enumerate(estimates):
        if not (hypothesis := estimate.hypothesis):
            continue
        band: dict[str, Any] = {"y1": row - 0.42, "y2": row + 0.42, "linewidth": 0, "zorder": 0}
        axis.fill_between(
            [hypothesis.above, right if hypothesis.direction == "positive" else left], **band, color="0.92"
        )
        if smallest := hypothesis.smallest_effect:
            axis.fill_between([hypothesis.above - smallest, hypothesis.above + smallest], **band, color="#F7F0A0")
    axis.set_xlim(left, right)  # that range may be far wider than any effect
