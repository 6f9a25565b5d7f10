"""What all figures share: their size, their panels and the stamp below them. Matplotlib's settings stay as they are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from .. import deviations, stamps
from ..cells import ResultError
from ..wording.parts import TWO_COLUMNS
from . import fonts
from .fonts import plain

# Okabe and Ito's colour-blind-safe palette. Series also differ in marker or line style.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vPX"
POINTS = 8  # the size of all text
PER_INCH = 15  # how many of its characters fit in an inch
_ESTIMATES = ["cross", "identity", "lexical", "random", "cross_minus_lexical", "cross_minus_random", "whole"]
# Estimates that borrow another's look, since no result has both.
_LIKE = {"arbitrary": "lexical", "selectivity": "cross_minus_lexical"}

Where = Axes | Sequence[Axes] | np.ndarray | None
Size = float | tuple[float, float] | None


def style(series: int | str) -> dict[str, Any]:
    """The colour and marker of a series, given its number or an estimate's name. An estimate always looks the same."""
    if isinstance(series, int):
        index = series
    else:
        estimate = _LIKE.get(series, series)
        index = _ESTIMATES.index(estimate) if estimate in _ESTIMATES else len(_ESTIMATES)
    if series == "placebo":  # there are more estimates than colours
        return {"color": "#999999", "marker": "*"}
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


class PaperFigure(Figure):
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save with TrueType fonts, since publishers refuse matplotlib's usual Type 3."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)


class Canvas:
    """A grid of `count` panels, in the user's axes `ax` or else in a new figure with the dataset's stamp below it.

    `panel` is the least width of one panel and its height, in inches. `shared` is `sharex` or `sharey`, for
    `Figure.subplots`. Draw in `axes`, and then return `done()`.
    """

    def __init__(
        self, dataset: xr.Dataset, ax: Where, size: Size, count: int, panel: tuple[float, float], **shared: bool
    ) -> None:
        given = [] if ax is None else list(np.ravel(np.array(ax, object)))
        self.is_new_figure = not given
        inches = np.ravel(TWO_COLUMNS if size is None else size)  # a width, and perhaps a height
        self.width = given[0].get_position().width * given[0].figure.figure.get_figwidth() if given else inches[0]

        least_width, panel_height = panel
        rows, self.columns = _grid(count, most_columns=int((self.width - 0.5) / least_width))
        panels_across = self.columns if len(given) < 2 else 1  # of several axes, each is one panel
        self.letters = int(self.width * PER_INCH / panels_across)  # across one panel

        if given:
            self.figure = given[0].figure.figure
            self.axes = given if len(given) == count else _divided(given, count, rows, self.columns)
            return

        footer = _footer(dataset.attrs, int(self.width * PER_INCH))
        height = inches[1] if len(inches) > 1 else panel_height * rows + 0.45 + 0.14 * len(footer.splitlines())
        self.figure = PaperFigure(figsize=(self.width, height), layout="constrained")
        self.figure.supxlabel(footer, x=0.01, ha="left", color="#555555")
        self.axes = list(self.figure.subplots(rows, self.columns, squeeze=False, **shared).flat)
        while len(self.axes) > count:
            self.axes.pop().remove()
        for axis in self.axes:
            axis.spines[["top", "right"]].set_visible(False)
            axis.tick_params(labelbottom=True)

    def legend(self) -> None:
        """Add a legend of the first panel's series: above a new figure, or inside the user's first axes."""
        handles, names = self.axes[0].get_legend_handles_labels()
        if not names:
            return
        if not self.is_new_figure:
            self.axes[0].legend(handles, names, frameon=False)
            return
        letters_per_entry = max(map(len, names)) + 5
        _, columns = _grid(len(names), most_columns=int(self.width * PER_INCH) // letters_per_entry)
        look = {"frameon": False, "fontsize": POINTS, "handletextpad": 0.2, "columnspacing": 0.8}
        self.figure.legend(handles, names, loc="outside upper center", ncols=columns, **look)

    def colorbar(self, image: Any, label: str, **more: Any) -> None:
        """Add one colour bar for all the panels."""
        fraction = max(0.08, 0.35 / self.figure.get_figheight()) if self.is_new_figure else 0.08
        where = {"location": "top", "aspect": 12 * self.width} if self.is_new_figure else {}
        self.figure.colorbar(
            image, ax=self.axes, label=plain(label, int(self.width * PER_INCH) - 4), fraction=fraction, **where, **more
        )

    def done(self) -> Figure:
        """Set the fonts, and return the figure. In the user's axes, only text beyond ASCII has its font changed."""
        if self.is_new_figure:
            for axis in self.figure.axes:
                axis.tick_params(labelsize=POINTS)
                axis.xaxis.label.set_wrap(True)  # at the figure's edge, which would otherwise cut it
            for text in self.figure.findobj(Text):
                text.set_fontsize(POINTS)
                text.set_fontfamily(fonts.families(text.get_text()))
        else:
            for axis in self.axes:
                for text in axis.findobj(Text):
                    if not text.get_text().isascii():
                        text.set_fontfamily(fonts.families(text.get_text()))
        return self.figure


def _grid(count: int, most_columns: int) -> tuple[int, int]:
    """The rows and columns for `count` things: as few rows as will hold them, and then as few columns."""
    rows = math.ceil(count / max(1, most_columns))
    return rows, math.ceil(count / rows)


def _divided(given: list[Axes], count: int, rows: int, columns: int) -> list[Axes]:
    """Divide the one given subplot into `count` panels. The subplot itself becomes the first."""
    place = given[0].get_subplotspec() if len(given) == 1 else None
    if not place:
        raise ResultError(f"This figure has {count} panels. Give ax= as many axes, or one subplot to divide.")
    grid = place.subgridspec(rows, columns)
    given[0].set_subplotspec(grid[0])
    return [given[0], *(given[0].figure.add_subplot(grid[index]) for index in range(1, count))]


def _footer(attrs: stamps.Attributes, letters: int) -> str:
    """The line below a figure: its model and its stamp. One that is too long for the figure is wrapped, never cut."""
    words = [str(attrs["model"])] if "model" in attrs else []
    # Runs that differ in their deviations have no stamp in common, since one may be a rehearsal.
    if "evidence" in attrs and ("deviations" in attrs or attrs["evidence"] != "confirmatory"):
        has_warning = any(deviation.is_warning for deviation in deviations.of(attrs))
        words.append(stamps.evidence(attrs) + (", with a warning" if has_warning else ""))
    if len(" · ".join(words)) > letters:
        words[0] = words[0].rstrip("/").rpartition("/")[2]
    return plain(" · ".join(words), letters, lines=None)


def dots(axis: Axes, x: Any, y: Any, colour: str) -> None:
    """Draw a small, faint point for each family or item."""
    axis.plot(x, y, ".", color=colour, alpha=0.35, markersize=3, rasterized=np.size(x) > 2_000)


def allow_for_outliers(axes: Sequence[Axes], along: str, samples: Iterable[Any]) -> None:
    """If a few values would squash the rest, make the axis logarithmic beyond the rest, on a grey ground.

    `along` is "x" or "y". `samples` are arrays of the values that were drawn, and each has its outliers judged apart.
    """
    finite = [np.asarray(sample)[np.isfinite(sample)] for sample in samples]
    finite = [sample for sample in finite if sample.size]
    if not finite:
        return
    usual_reach = max(map(_usual_reach, finite))
    values = np.concatenate([*finite, [0]])
    if usual_reach < 1e-4 or abs(values).max() < 3 * usual_reach:
        return

    linear_ticks = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(0, usual_reach)
    edge = linear_ticks[-1]  # of the linear part
    limits = []
    ticks = [0.0]
    for sign, furthest in ((-1, -values.min()), (1, values.max())):
        limits.append(sign * (1.6 * furthest if furthest > edge else furthest + 0.1 * edge))
        ticks.append(sign * linear_ticks[linear_ticks <= furthest].max())
        if furthest > 2 * edge:
            ticks.append(sign * float(f"{furthest:.1g}"))
    decades = np.log10(np.abs(limits).max() / edge)

    for axis in axes:
        getattr(axis, f"set_{along}scale")("symlog", linthresh=edge, linscale=3 * decades)
        getattr(axis, f"set_{along}ticks")(ticks, [f"{tick:zg}".replace("-", "−") for tick in ticks])
        shade = axis.axvspan if along == "x" else axis.axhspan
        for sign in (-1, 1):
            shade(sign * edge, sign * edge * 10**decades, color="0.93", zorder=0)
        getattr(axis, f"set_{along}lim")(limits)
        if label := getattr(axis, f"get_{along}label")():
            getattr(axis, f"set_{along}label")(f"{label}\nlogarithmic where grey")


def _usual_reach(sample: np.ndarray) -> float:
    """The largest absolute value within Tukey's outer fences: three interquartile ranges beyond the quartiles."""
    low, high = np.quantile(sample, [0.25, 0.75])
    margin = 3 * (high - low)
    usual = sample[(sample >= low - margin) & (sample <= high + margin)]
    return abs(usual).max(initial=0)
