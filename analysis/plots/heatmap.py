"""The heat map of a patching map: blocks across, regions or heads down, and the effect as a colour."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import foregone
from ..cells import ResultError
from ..stored import patch_of, sweep_of
from ..wording.parts import what_is_patched
from ..wording.phrases import with_weights
from .canvas import Canvas, Size, Where
from .fonts import labels

_MOST_ROW_LABELS = 12
NOT_PATCHED = "0.8"  # the ground of a screened map


def heatmaps(dataset: xr.Dataset, means: xr.DataArray, title: str, ax: Where, size: Size) -> Figure:
    """Draw `means`, which are effects from the map `dataset`, on one colour scale that is labelled `title`.

    There is a panel of regions for each contrast or, for heads, a panel of heads for each contrast and region.
    """
    means = one_dose(means)
    row_dim = "head" if "head" in means.dims else "region"
    panels = means.stack(panel=[dim for dim in ("contrast", "region") if dim != row_dim])
    legend = list(foregone.legend(dataset))
    limit = float(abs(means).fillna(0).max()) or 1.0
    panel_height = min(max(0.17 * means.sizes[row_dim], 0.5), 2.4) + 0.85 + 0.13 * len(legend)
    patched = what_is_patched(dataset)
    block = "first block" if sweep_of(dataset).window > 1 else "block"
    x_label = f"{block} ({patched})" if patch_of(dataset).subspace else f"{block} ({patched} patched)"

    canvas = Canvas(dataset, ax, size, panels.sizes["panel"], (3, panel_height))
    for index, axis in enumerate(canvas.axes):
        panel = panels.isel(panel=index).transpose(row_dim, "layer")
        if row_dim == "head":
            contrast, region = panel["panel"].item()
            heading = f"{with_weights(dataset, contrast)} at {region}"
            region_of_each_row = np.repeat(region, panel.sizes["head"])
        else:
            [contrast] = panel["panel"].item()
            heading = with_weights(dataset, contrast)
            region_of_each_row = panel["region"].values
        image = draw_cells(axis, panel, limit)
        if sweep_of(dataset).screen:
            axis.set_facecolor(NOT_PATCHED)
        _mark_foregone(axis, foregone.of(dataset).sel(region=region_of_each_row), is_dark=abs(panel) > limit / 2)
        axis.set_title(labels([heading], canvas.letters - 12)[0])
        axis.set_xlabel("\n".join([x_label, *legend]) if axis is canvas.axes[-1] else x_label)
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.colorbar(image, title)
    return canvas.done()


def one_dose(means: xr.DataArray) -> xr.DataArray:
    """A map's effects at its only dose, if it has any."""
    if means.sizes.get("dose", 1) > 1:
        raise ResultError("A heat map shows one dose. Select it, as in patch_map.sel(dose=1).")
    return means.isel(dose=0, drop=True, missing_dims="ignore")


def draw_cells(axis: Axes, means: xr.DataArray, limit: float) -> Any:
    """Colour one panel's cells, on a diverging scale from −`limit` to `limit`, and return the image."""
    row_dim, rows = means.dims[0], means.shape[0]
    # Edges, since matplotlib gives a lone centre no width, and stretches cells over the blocks that are left out.
    edges = np.arange(means["layer"].values.min(), means["layer"].values.max() + 2)
    cells = means.reindex(layer=edges[:-1])
    image = axis.pcolormesh(edges - 0.5, np.arange(rows + 1) - 0.5, cells, cmap="RdBu_r", vmin=-limit, vmax=limit)
    label_every = math.ceil(rows / _MOST_ROW_LABELS)
    axis.set_yticks(range(0, rows, label_every), labels(means[row_dim].values[::label_every], 16))
    axis.set(ylabel=row_dim, ylim=(rows - 0.5, -0.5))
    return image


def _mark_foregone(axis: Axes, outcomes: xr.DataArray, is_dark: xr.DataArray) -> None:
    """Mark each cell whose outcome is known beforehand. Both arrays have a row for each of the panel's rows."""
    for (row, column), outcome in np.ndenumerate(outcomes.transpose("region", "layer").values):
        if mark := foregone.MARKS.get(outcome):
            colour = "white" if is_dark[row, column] else "0.35"
            axis.text(outcomes["layer"].values[column], row, mark, ha="center", va="center", color=colour)
