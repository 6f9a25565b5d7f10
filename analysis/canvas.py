"""What all figures share. No global matplotlib setting is touched."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette. Series also differ in marker or line style.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vPX"


def style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def plain(text: Any) -> str:
    """Users' text, kept from being read as mathtext."""
    return str(text).replace("$", r"\$")


def labels(values: Iterable[Any], width: int = 28) -> list[str]:
    return [plain(textwrap.fill(str(value).replace("_", " "), width)) for value in values]


def canvas(
    dataset: xr.Dataset, panels: int, columns: int, size: tuple[float, float], **shared: Any
) -> tuple[Figure, list]:
    """Panels of `size` inches, above a footer that says what kind of evidence they show."""
    columns = min(panels, columns)
    rows, attrs = -(-panels // columns), dataset.attrs
    width = max(size[0] * columns + 1.5, 6.5)
    notes = [" · ".join(str(attrs[key]) for key in ("protocol", "model", "evidence") if key in attrs)]
    if attrs.get("deviations", "none") != "none":
        notes.append("Deviations: " + attrs["deviations"].replace("\n", "; "))
    footer = "\n".join(textwrap.fill(note, int(width * 16), max_lines=4) for note in notes)
    strip = 0.1 + 0.13 * (footer.count("\n") + 1)
    height = size[1] * rows + 0.6 + strip
    figure = Figure(figsize=(width, height))
    figure.set_layout_engine("constrained", rect=(0, strip / height, 1, 1 - strip / height))
    figure.text(0.01, 0.05 / height, plain(footer), fontsize=7, color="#555555", va="bottom")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[panels:]:
        unused.remove()
    for axis in axes[:panels]:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes[:panels]


def legend(figure: Figure, axis: Any) -> None:
    handles, names = axis.get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 4), frameon=False)


def heatmap(axis: Any, values: xr.DataArray, limit: float) -> Any:
    """A signed effect over a labelled dimension (rows) and `layer` (columns)."""
    rows = values.transpose(..., "layer")
    limit = limit or 1.0
    image = axis.pcolormesh(rows["layer"], np.arange(len(rows)), rows, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axis.set_yticks(range(len(rows)), labels(rows[rows.dims[0]].values))
    axis.set_ylim(len(rows) - 0.5, -0.5)
    axis.xaxis.get_major_locator().set_params(integer=True)
    return image
