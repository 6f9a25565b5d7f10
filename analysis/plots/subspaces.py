"""Figures of a subspace: its training, its transfer between constructions, and where the prompts lie along it."""

from __future__ import annotations

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ..wording.phrases import effect_label
from .canvas import COLOURS, Canvas, Size, Where, style
from .fonts import labels


def training_curves(fit: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """DAS's loss, averaged over folds. A map has a panel for each region, and a line for each of its sites."""
    loss = fit["loss"].rolling(step=max(1, fit.sizes["step"] // 10), min_periods=1).mean().mean("fold")
    draw = _curves_by_construction if fit.attrs["together"] else _curves_by_site
    canvas = draw(fit, loss, ax, size)
    for index, axis in enumerate(canvas.axes):
        axis.set(xlabel="step", ylabel="" if index % canvas.columns else "loss (nats)")
    return canvas.done()


def _curves_by_construction(fit: xr.Dataset, loss: xr.DataArray, ax: Where, size: Size) -> Canvas:
    """Draw one panel, with a line for each construction that was fitted on, and one for arbitrary answers."""
    canvas = Canvas(fit, ax, size, 1, (3, 2.1))
    axis = canvas.axes[0]
    for index, curve in enumerate(loss.isel(site=0).sel(answers="own")):
        name = labels([curve["fitted_on"].item()], 24)[0]
        axis.plot(curve["step"], curve, color=COLOURS[index % 6], linestyle="--" if index > 5 else "-", label=name)
    arbitrary = loss.isel(site=0, fitted_on=0).sel(answers="arbitrary")
    axis.plot(loss["step"], arbitrary, color="black", linestyle=":", label="arbitrary answers")
    canvas.legend()
    return canvas


def _curves_by_site(fit: xr.Dataset, loss: xr.DataArray, ax: Where, size: Size) -> Canvas:
    """Draw a panel for each region, with a line for each of its sites, shaded by block."""
    loss = loss.isel(fitted_on=0).sel(answers="own").dropna("site", how="all")
    sites = [name.rpartition("@") for name in loss["site"].values]  # region@block, or region@block.head
    regions = [*dict.fromkeys(region for region, _, _ in sites)]
    blocks = [int(place.partition(".")[0]) for _, _, place in sites]
    canvas = Canvas(fit, ax, size, len(regions), (2, 1.7), sharey=True)
    shades = matplotlib.cm.ScalarMappable(Normalize(0, max(1, *blocks)), "viridis")
    for (region, _, _), block, curve in zip(sites, blocks, loss, strict=True):
        axis = canvas.axes[regions.index(region)]
        axis.plot(curve["step"], curve, color=shades.to_rgba(np.array(block)), linewidth=0.9)
        axis.set_title(labels([region], canvas.letters)[0])
    canvas.colorbar(shades, "block")
    return canvas


def transfer_matrix(patching: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The effect in each construction, of the subspace fitted on each."""
    means = patching["transfer_mean"].transpose("fitted_on", "stratum")
    rows, columns = means.shape
    limit = float(abs(means).max()) or 1.0
    canvas = Canvas(patching, ax, size, 1, (3, 0.3 * rows + 1.5))
    [axis] = canvas.axes
    room = canvas.letters * 2 // 3 // columns  # letters that fit in one cell
    image = axis.imshow(means, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    if room >= 5:
        for (row, column), value in np.ndenumerate(means.values):
            text = "" if np.isnan(value) else f"{value:z.2f}".replace("-", "−")
            axis.text(column, row, text, ha="center", va="center", color="w" if abs(value) > 0.6 * limit else "k")
    axis.set_xticks(range(columns), labels(means["stratum"].values, max(room, 16)), rotation=90 if room < 10 else 0)
    axis.set_yticks(range(rows), labels(means["fitted_on"].values, max(13, canvas.letters // 4)))
    axis.set(xlabel="scored on", ylabel="fitted on")
    canvas.colorbar(image, effect_label(patching))
    return canvas.done()


def projections(patching: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Each prompt along the subspace's first axis, by construction, with a panel for each site."""
    values = patching["projection"]
    strata = [*dict.fromkeys(values["construction"].values)]
    canvas = Canvas(patching, ax, size, values.sizes["site"], (3, 0.45 * len(strata) + 0.8), sharey=True)
    conditions = sorted(values["condition"].values)
    for axis, at_site in zip(canvas.axes, values.transpose("site", ...), strict=True):
        if "turned" in patching.data_vars:  # the fit took these pairs with base and source exchanged
            at_site = xr.where(patching["turned"], at_site.roll(condition=1), at_site)
        for index, condition in enumerate(conditions):
            points = at_site.sel(condition=condition)
            rows = [*map(strata.index, points["construction"].broadcast_like(points).values.ravel())]
            at = rows + np.random.default_rng(0).uniform(-0.12, 0.12, len(rows)) + 0.36 * (index - 0.5)
            many = len(at) > 2_000
            axis.scatter(points.values.ravel(), at, s=8, alpha=0.6, label=condition, rasterized=many, **style(index))
        axis.axvline(0, color="grey", linewidth=0.8)
        axis.set_yticks(range(len(strata)), labels(strata, max(13, canvas.letters // 4)))
        axis.set(xlabel="projection (units of the state)", ylim=(len(strata) - 0.5, -0.5))
        axis.set_title(labels([at_site["site"].item()], canvas.letters)[0])
    canvas.legend()
    return canvas.done()
