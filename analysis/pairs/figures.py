"""The gate's figure. Patches and maps are drawn as V4's are."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..plots.canvas import Canvas, Size, Where, allow_for_outliers, style
from ..plots.fonts import labels, plain
from .effects import CONDITIONS


def pair_margins(development: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Every development prompt's log odds of its own answer, by construction, with a panel for each model."""
    strata = development["stratum"].values.tolist()
    panel_size = 3, 0.5 * len(strata) + 0.8
    canvas = Canvas(development, ax, size, development.sizes["model"], panel_size, sharey=True)
    rows = np.array([strata.index(name) for name in development["construction"].values])
    jittered = rows + np.random.default_rng(0).uniform(-0.12, 0.12, len(rows))
    for axis, margin in zip(canvas.axes, development["margin"].transpose("model", "pair", ...), strict=True):
        for index, condition in enumerate(CONDITIONS):
            x = margin.sel(condition=condition)
            y = jittered + 0.36 * (index - 0.5)  # the base above its row's middle, and the source below
            axis.scatter(x, y, s=8, alpha=0.6, label=condition, rasterized=len(y) > 2_000, **style(index))
        axis.axvline(0, color="black", linewidth=0.8)
        axis.set_yticks(range(len(strata)), labels(strata, max(13, canvas.letters // 4)))
        axis.set(xlabel="log odds of its own answer (nats)", title=plain(margin["model"].item()[-34:], 34))
        axis.set_ylim(len(strata) - 0.5, -0.5)
        allow_for_outliers([axis], "x", (margin.values[rows == row].ravel() for row in range(len(strata))))
    canvas.legend()
    return canvas.done()
