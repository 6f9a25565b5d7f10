"""What all figures share: their size, their panels and the stamp below them. Matplotlib's settings stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from .. import deviations, foregone, stamps
from ..cells import ResultError
from ..wording.markup import without_ticks
from ..wording.parts import TWO_COLUMNS, what_is_patched
from ..wording.phrases import with_weights
from . import fonts
from .fonts import labels, plain

# Okabe and Ito's colour-blind-safe palette. Series also differ in marker or line style.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vPX"
POINTS, PER_INCH = 8, 15  # the size of all text, and how many of its characters fit in an inch
_ESTIMATES = ["cross", "identity", "lexical", "random", "cross_minus_lexical", "cross_minus_random", "whole"]
_LIKE = {"arbitrary": "lexical", "selectivity": "cross_minus_lexical"}  # no result has both of two

Where = Axes | Sequence[Axes] | np.ndarray | None
Size = float | tuple[float, float] | None


def style(series: int | str) -> dict[str, Any]:
    """By number, or for an estimate, which looks the same in every figure."""
    index = series if isinstance(series, int) else [*_ESTIMATES, series].index(_LIKE.get(series, series))
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


class PaperFigure(Figure):
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """With TrueType fonts, since publishers refuse matplotlib's usual Type 3."""
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)


class Canvas:
    """`count` panels, in the user's axes or in a new figure. `panel` is the least width and the height of one."""

    def __init__(
        self, dataset: xr.Dataset, ax: Where, size: Size, count: int, panel: tuple[float, float], **shared: bool
    ) -> None:
        given = [] if ax is None else [*np.ravel(np.array(ax, object))]
        width, *height = np.ravel(TWO_COLUMNS if size is None else size)
        if given:
            width = given[0].get_position().width * given[0].figure.figure.get_figwidth()
        rows = -(-count // max(1, int((width - 0.5) / panel[0])))
        self.columns, self.is_own = -(-count // rows), not given
        self.letters = int(width * PER_INCH / (self.columns if len(given) < 2 else 1))  # across one panel
        self.width = width
        if given:
            self.figure = given[0].figure.figure
            self.axes = given if len(given) == count else _divided(given, count, rows, self.columns)
            return
        footer = _footer(dataset.attrs, int(width * PER_INCH))
        tall = panel[1] * rows + 0.45 + 0.14 * len(footer.splitlines())
        self.figure = PaperFigure(figsize=(width, height[0] if height else tall), layout="constrained")
        self.figure.supxlabel(footer, x=0.01, ha="left", color="#555555")
        self.axes = [*self.figure.subplots(rows, self.columns, squeeze=False, **shared).flat]
        while len(self.axes) > count:
            self.axes.pop().remove()
        for axis in self.axes:
            axis.spines[["top", "right"]].set_visible(False)
            axis.tick_params(labelbottom=True)

    def legend(self) -> None:
        handles, names = self.axes[0].get_legend_handles_labels()
        if not names:
            return
        if not self.is_own:
            self.axes[0].legend(handles, names, frameon=False)
            return
        fit = max(1, int(self.width * PER_INCH) // (max(map(len, names)) + 5))
        columns = -(-len(names) // -(-len(names) // fit))
        look = {"frameon": False, "fontsize": POINTS, "handletextpad": 0.2, "columnspacing": 0.8}
        self.figure.legend(handles, names, loc="outside upper center", ncols=columns, **look)

    def colorbar(self, image: Any, label: str, **more: Any) -> None:
        where = {"location": "top", "aspect": 12 * self.width} if self.is_own else {}
        self.figure.colorbar(image, ax=self.axes, label=label, fraction=0.08, **where, **more)

    def done(self) -> Figure:
        for axis in self.figure.axes if self.is_own else ():
            axis.tick_params(labelsize=POINTS)
        for owner in [self.figure] if self.is_own else self.axes:
            for text in owner.findobj(Text):
                if self.is_own:
                    text.set_fontsize(POINTS)
                if self.is_own or not text.get_text().isascii():
                    text.set_fontfamily(fonts.families(text.get_text()))
        return self.figure


def _divided(given: list[Axes], count: int, rows: int, columns: int) -> list[Axes]:
    """One subplot's place, shared out. The subplot itself becomes the first panel."""
    if len(given) > 1 or not (place := given[0].get_subplotspec()):
        raise ResultError(f"This figure has {count} panels. Give ax= as many axes, or one subplot to divide.")
    grid = place.subgridspec(rows, columns)
    given[0].set_subplotspec(grid[0])
    return [given[0], *(given[0].figure.add_subplot(grid[index]) for index in range(1, count))]


def _footer(attrs: stamps.Attributes, letters: int) -> str:
    named = [str(attrs[key]) for key in ("protocol", "model") if key in attrs]
    named = [name if len(name) <= 50 else f"…{name[-49:]}" for name in named]
    named += filter(None, [stamps.subspace(attrs)])
    # Runs that differ in their deviations have no stamp in common, since one may be a rehearsal.
    is_stamped = "evidence" in attrs and ("deviations" in attrs or attrs["evidence"] != "confirmatory")
    lines = [plain(" · ".join([stamps.evidence(attrs), *named] if is_stamped else named), letters)]
    if found := sorted(deviations.of(attrs), key=lambda each: each.is_warning, reverse=True):
        lines.append(plain(without_ticks(f"Deviations: {'; '.join(each.brief for each in found)}"), letters, 2))
    return "\n".join(lines)


def dots(axis: Axes, x: Any, y: Any, colour: str) -> None:
    """One for each family or item."""
    axis.plot(x, y, ".", color=colour, alpha=0.35, markersize=3, rasterized=np.size(x) > 2_000)


def allow_for_outliers(axes: Sequence[Axes], along: str, samples: Iterable[Any]) -> None:
    """If a few values would squash the rest, the axis turns logarithmic beyond the rest, on a grey ground."""
    finite = [own for each in samples if (own := np.asarray(each)[np.isfinite(each)]).size]
    if not finite:
        return
    bulk, every = max(map(_usual_reach, finite)), np.concatenate([*finite, [0]])
    if bulk < 1e-4 or abs(every).max() < 3 * bulk:
        return
    steps = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(0, bulk)
    edge, limits, ticks = steps[-1], [], [0.0]
    for side, end in ((-1, -every.min()), (1, every.max())):
        limits.append(side * (1.6 * end if end > edge else end + 0.1 * edge))
        ticks.append(side * steps[steps <= end].max())
        ticks += [side * float(f"{end:.1g}")] * bool(end > 2 * edge)
    decades = np.log10(np.abs(limits).max() / edge)
    for axis in axes:
        getattr(axis, f"set_{along}scale")("symlog", linthresh=edge, linscale=3 * decades)
        getattr(axis, f"set_{along}ticks")(ticks, [f"{tick:zg}".replace("-", "−") for tick in ticks])
        for side in (-1, 1):
            (axis.axvspan if along == "x" else axis.axhspan)(
                side * edge, side * edge * 10**decades, color="0.93", zorder=0
            )
        getattr(axis, f"set_{along}lim")(limits)
        if label := getattr(axis, f"get_{along}label")():
            getattr(axis, f"set_{along}label")(f"{label}\nlogarithmic where grey")


def _usual_reach(sample: np.ndarray) -> float:
    """The largest value within Tukey's outer fences."""
    low, high = np.quantile(sample, [0.25, 0.75])
    return abs(sample[(sample >= low - 3 * (high - low)) & (sample <= high + 3 * (high - low))]).max(initial=0)


def _heat(axis: Axes, means: xr.DataArray, limit: float) -> Any:
    """Rows by blocks, on a diverging scale about zero."""
    rows, count = means.dims[0], means.shape[0]
    # Edges, since matplotlib gives a lone centre no width, and stretches cells over the blocks that are left out.
    edges = np.arange(means["layer"].values.min(), means["layer"].values.max() + 2)
    cells = means.reindex(layer=edges[:-1])
    image = axis.pcolormesh(edges - 0.5, np.arange(count + 1) - 0.5, cells, cmap="RdBu_r", vmin=-limit, vmax=limit)
    every = -(-count // 12)
    axis.set_yticks(range(0, count, every), labels(means[rows].values[::every], 16))
    axis.set(ylabel=rows, ylim=(count - 0.5, -0.5))
    return image


def _mark_foregone(axis: Axes, outcomes: xr.DataArray, is_dark: xr.DataArray) -> None:
    """Both have a row for each of the panel's."""
    for (row, column), outcome in np.ndenumerate(outcomes.transpose("region", "layer").values):
        if mark := foregone.MARKS.get(outcome):
            colour = "white" if is_dark[row, column] else "0.35"
            axis.text(outcomes["layer"].values[column], row, mark, ha="center", va="center", color=colour)


def heatmaps(dataset: xr.Dataset, means: xr.DataArray, title: str, ax: Where, size: Size) -> Figure:
    """A panel of regions for each contrast or, for heads, a panel of heads for each contrast and region."""
    rows = "head" if "head" in means.dims else "region"
    panels = means.stack(panel=[dim for dim in ("contrast", "region") if dim != rows])
    legend, limit = [*foregone.legend(dataset)], float(abs(means).max()) or 1.0
    canvas = Canvas(
        dataset, ax, size, panels.sizes["panel"], (3, min(0.17 * means.sizes[rows], 2.4) + 0.85 + 0.13 * len(legend))
    )
    for index, axis in enumerate(canvas.axes):
        own = panels.isel(panel=index).transpose(rows, "layer")
        image = _heat(axis, own, limit)
        contrast, *region = own["panel"].item()
        outcomes = foregone.of(dataset).sel(region=region * own.sizes[rows] or own["region"].values)
        _mark_foregone(axis, outcomes, is_dark=abs(own) > limit / 2)
        axis.set_title(labels([" at ".join([with_weights(dataset, contrast), *region])], canvas.letters - 12)[0])
        patched = f"block ({what_is_patched(dataset)}{' patched' * ('subspace' not in dataset.attrs)})"
        axis.set_xlabel("\n".join([patched, *legend]) if axis is canvas.axes[-1] else patched)
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.colorbar(image, title)
    return canvas.done()
