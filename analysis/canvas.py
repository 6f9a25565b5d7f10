"""What all figures share. No global matplotlib setting is touched."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .sections import what_is_patched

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


def heatmaps(dataset: xr.Dataset, means: xr.DataArray, title: str) -> Figure:
    """A signed effect by block, on one diverging scale about zero.

    There is a panel of regions for each contrast or, for heads, a panel of heads for each contrast and region.
    """
    rows = "head" if "head" in means.dims else "region"
    panels = means.stack(panel=[dim for dim in ("contrast", "region") if dim != rows])
    figure, axes = canvas(dataset, panels.sizes["panel"], 2, (4.2, min(0.25 * means.sizes[rows], 4) + 1))
    limit = float(abs(means).max()) or 1.0
    for index, axis in enumerate(axes):
        own, count = panels.isel(panel=index).transpose(rows, "layer"), means.sizes[rows]
        image = axis.pcolormesh(own["layer"], np.arange(count), own, cmap="RdBu_r", vmin=-limit, vmax=limit)
        every = -(-count // 16)
        axis.set_yticks(range(0, count, every), labels(own[rows].values[::every]))
        axis.set(title=labels([" at ".join(own["panel"].item())], 45)[0], ylabel=rows, ylim=(count - 0.5, -0.5))
        axis.set_xlabel(f"block ({what_is_patched(dataset)} patched)")
        axis.xaxis.get_major_locator().set_params(integer=True)
    figure.colorbar(image, ax=axes, label=title, aspect=35)
    return figure
