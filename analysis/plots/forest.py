"""The forest plot: each contrast's effect, beside its controls."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..cells import ResultError
from ..wording.phrases import effect_label, estimate_label, weights_in_words
from .canvas import Canvas, Size, Where, allow_for_outliers, dots, style
from .fonts import labels, plain

_LINE = 0.14  # inches, for one estimate
_NARROWEST_LABEL = 13  # letters
_LONGEST_TERM = 19  # letters of a weight and its construction that are kept on one line


def forest(patching: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Each contrast's estimates, with their 95% intervals and each family's value."""
    if {"test", "dose"} & set(patching.dims):
        raise ResultError("forest draws one test at one dose. Select those, or use tests_forest or dose_curve.")
    estimates = patching["estimate"].values.tolist()
    contrasts = patching["contrast"].values.tolist()
    # Each contrast has a band of the plot. The y axis counts lines from the top.
    label_lines = [label.count("\n") + 1 for label in _contrast_labels(patching, contrasts, _NARROWEST_LABEL)]
    heights = np.maximum(len(estimates) + 1, np.add(label_lines, 0.5))
    tops = np.cumsum(heights) - heights

    canvas = Canvas(patching, ax, size, 1, (3, max(1.3, _LINE * heights.sum() + 0.5)))
    [axis] = canvas.axes
    axis.axvline(0, color="grey", linewidth=0.8)
    for line, estimate in enumerate(estimates, 1):
        _draw_estimate(axis, patching.sel(estimate=estimate), tops + line)
    for top in tops[1:]:
        axis.axhline(top, color="0.85", linewidth=0.6)

    width = max(_NARROWEST_LABEL, canvas.letters // 4)
    axis.set_yticks(tops + heights / 2, _contrast_labels(patching, contrasts, width))
    axis.set(xlabel=effect_label(patching), ylim=(heights.sum(), 0))

    effects = patching["family_effect"].transpose("contrast", "estimate", ...).values
    allow_for_outliers([axis], "x", effects.reshape(-1, effects.shape[-1]))
    canvas.legend()
    return canvas.done()


def _contrast_labels(patching: xr.Dataset, contrasts: list[str], width: int) -> list[str]:
    """Each contrast's name, above any weights."""
    found = []
    for contrast, name in zip(contrasts, labels(contrasts, width), strict=True):
        weights = weights_in_words(patching, contrast)
        # No-break spaces, so that a line breaks only between two terms.
        terms = weights.replace(" ", "\xa0").split(",\xa0")
        weights = plain(" ".join(terms), max(width, min(max(map(len, terms)), _LONGEST_TERM)), 4)
        found.append("\n".join(filter(None, [name, weights])))
    return found


def _draw_estimate(axis: Axes, estimate: xr.Dataset, lines: np.ndarray) -> None:
    """Draw one estimate's mean, interval and families. `lines` has its height for each contrast."""
    name = estimate["estimate"].item()
    look = style(name)
    families = estimate["family_effect"].transpose("contrast", ...).values
    dots(axis, families.ravel(), np.repeat(lines + 0.4, families.shape[1]), look["color"])
    axis.hlines(lines, estimate["effect_low"], estimate["effect_high"], color=look["color"], linewidth=1.6)
    axis.plot(
        estimate["effect_mean"], lines, linestyle="none", markersize=4, label=estimate_label(estimate, name), **look
    )
