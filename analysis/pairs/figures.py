"""The gate's figure. Patches and maps are drawn as V4's are."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..canvas import canvas, labels, legend, plain, style
from .effects import CONDITIONS


def pair_margins(development: xr.Dataset) -> Figure:
    """Every development prompt's log odds of its own answer, by construction, with a panel for each model."""
    strata = development["stratum"].values.tolist()
    figure, axes = canvas(development, development.sizes["model"], 2, (4.5, 0.6 * len(strata) + 0.8), sharey=True)
    rows = np.array([strata.index(name) for name in development["construction"].values], float)
    rows += np.random.default_rng(0).uniform(-0.12, 0.12, len(rows))
    for axis, margin in zip(axes, development["margin"].transpose("model", ...), strict=True):
        for index, condition in enumerate(CONDITIONS):
            points = margin.sel(condition=condition)
            axis.scatter(points, rows + 0.36 * (index - 0.5), s=12, alpha=0.6, label=condition, **style(index))
        axis.axvline(0, color="black", linewidth=0.8)
        axis.set_yticks(range(len(strata)), labels(strata))
        axis.set(xlabel="log odds of the prompt's own answer (nats)", title=plain(margin["model"].item()[-45:]))
        axis.set_ylim(len(strata) - 0.5, -0.5)
    legend(figure, axes[0])
    return figure
