"""A result's plots as figures. Only the page and the export import this, since matplotlib is slow to load."""

from __future__ import annotations

from matplotlib.figure import Figure

from .. import figures
from ..wording.parts import TWO_COLUMNS, Plot


def draw(plot: Plot, width: float = TWO_COLUMNS) -> Figure:
    """Draw a plot at this width, in inches, with the function of `analysis.figures` that it names."""
    return getattr(figures, plot.name)(plot.dataset, size=width)
