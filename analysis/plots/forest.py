"""The forest plot: each contrast's estimates, and each hypothesis with the interval that its verdict used."""

from __future__ import annotations

import itertools

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..cells import ResultError
from ..spec.hypothesis import BASELINE, SHARES, Hypothesis
from ..stats import hypotheses
from ..wording.phrases import effect_label, weights_in_words
from .canvas import Canvas, Size, Where, allow_for_outliers, dots, style
from .fonts import labels, plain

_LINE = 0.14  # inches, for one estimate
_HYPOTHESIS_LINES = 2.2  # for its label and its interval
_NARROWEST_LABEL = 13  # letters
_LONGEST_TERM = 19  # letters of a weight and its construction that are kept on one line
_ENDS = ("hypothesis_low", "hypothesis_high")


def forest(patching: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Each contrast's estimates, with their 95% intervals and each family's value, and below them its hypotheses."""
    if {"test", "dose"} & set(patching.dims):
        raise ResultError("forest draws one test at one dose. Select those, or use tests_forest or dose_curve.")
    estimates = patching["estimate"].values.tolist()
    contrasts = patching["contrast"].values.tolist()
    tested = [_hypotheses_of(patching, contrast) for contrast in contrasts]
    # Each contrast has a band of the plot. The y axis counts lines from the top.
    stated = hypotheses.read(patching)
    lines_of = {name: _HYPOTHESIS_LINES + bool(_details(each)) for name, each in stated.items()}
    heights = np.array([len(estimates) + 1.0 + sum(lines_of[name] for name in names) for names in tested])
    label_lines = [label.count("\n") + 1 for label in _contrast_labels(patching, contrasts, _NARROWEST_LABEL)]
    heights = np.maximum(heights, np.add(label_lines, 0.5))
    tops = np.cumsum(heights) - heights

    canvas = Canvas(patching, ax, size, 1, (3, max(1.3, _LINE * heights.sum() + 0.5)))
    [axis] = canvas.axes
    axis.axvline(0, color="grey", linewidth=0.8)
    for line, estimate in enumerate(estimates, 1):
        _draw_estimate(axis, patching.sel(estimate=estimate), tops + line)
    for top, names in zip(tops, tested, strict=True):
        line = top + len(estimates)
        for name in names:
            line += lines_of[name]
            _draw_hypothesis(axis, patching, name, line, letters=canvas.letters * 2 // 3)
    for top in tops[1:]:
        axis.axhline(top, color="0.85", linewidth=0.6)

    width = max(_NARROWEST_LABEL, canvas.letters // 4)
    axis.set_yticks(tops + heights / 2, _contrast_labels(patching, contrasts, width))
    axis.set(xlabel=effect_label(patching), ylim=(heights.sum(), 0))

    effects = patching["family_effect"].transpose("contrast", "estimate", ...).values
    samples = list(effects.reshape(-1, effects.shape[-1]))
    for name in itertools.chain(*tested):  # so that a verdict's interval is never cut short
        samples += [patching[end].sel(hypothesis=[name]).values for end in _ENDS]
    allow_for_outliers([axis], "x", samples)
    canvas.legend()
    return canvas.done()


def _hypotheses_of(patching: xr.Dataset, contrast: str) -> list[str]:
    """The names of the hypotheses about this contrast's effects. Those on a share or a baseline have other scales."""
    return [
        name
        for name, hypothesis in hypotheses.read(patching).items()
        if hypothesis.contrast == contrast and hypothesis.estimate not in (*SHARES, BASELINE)
    ]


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
    axis.plot(estimate["effect_mean"], lines, linestyle="none", markersize=4, label=_in_words(name), **look)


def _draw_hypothesis(axis: Axes, patching: xr.Dataset, name: str, line: float, letters: int) -> None:
    """Draw a hypothesis's interval at `line`, over its range of negligible effects, with its verdict above."""
    found = patching.sel(hypothesis=name)
    stated = hypotheses.read(patching)[name]
    smallest = stated.smallest_effect
    if smallest:
        # It takes no part in the axis's limits, since it may be far wider than any effect.
        corner = stated.above - smallest, line - 0.4
        axis.add_artist(Rectangle(corner, 2 * smallest, 0.8, color="#F0E442", alpha=0.5, linewidth=0))
    legend = f"verdict's {hypotheses.percent(patching.sizes['hypothesis'])} interval"
    is_first = legend not in axis.get_legend_handles_labels()[1]
    ends = [found[end].item() for end in _ENDS]
    axis.plot(ends, [line, line], "|-", color="black", linewidth=1, markersize=5, label=legend if is_first else None)
    axis.plot(found["hypothesis_mean"], line, "o", color="black", markersize=3)
    verdict = f": {found['verdict'].item()}"
    words = [_cut(name, max(8, letters - len(verdict))) + verdict, _cut(_details(stated), letters)]
    ground = {"facecolor": "white", "edgecolor": "none", "pad": 0.2}
    label = "\n".join(filter(None, words))
    axis.text(0.01, line - 0.45, label, transform=axis.get_yaxis_transform(), va="bottom", bbox=ground, linespacing=1)


def _details(hypothesis: Hypothesis) -> str:
    """What a hypothesis is about, if that is not just the cross patch against zero."""
    details = [] if hypothesis.estimate == "cross" else [_in_words(hypothesis.estimate)]
    if hypothesis.minus:
        details.append(f"less {hypothesis.minus}")
    if hypothesis.above:
        details.append(f"against {hypothesis.above:g}")
    return f"({', '.join(details)})" if details else ""


def _cut(text: str, letters: int) -> str:
    """A text on one line of at most so many letters."""
    return plain(text if len(text) <= letters else f"{text[: letters - 1]}…", 10 * letters, 1)


def _in_words(estimate: str) -> str:
    return estimate.replace("_minus_", " − ")
