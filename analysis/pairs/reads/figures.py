"""Figures of reads: a head's pattern, a read by block, and the lens across blocks."""

from __future__ import annotations

import math

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ...cells import ResultError
from ...plots.canvas import Canvas, Size, Where, style
from ...plots.fonts import labels, plain, token_label
from ...plots.heatmap import draw_cells
from ...spec.reads import LENS
from ..effects import OVERALL
from .measures import SUMMARY, conditions_read, test_of

_MOST_TOKEN_LABELS = 40


def attention_pattern(
    result: xr.Dataset, pair: int | None = None, condition: str = "", *, ax: Where = None, size: Size = None
) -> Figure:
    """Each site's weights in one prompt, by default the first, from a read of attention with no keys."""
    if "pattern" not in result:
        raise ResultError("This result has no patterns. Make one with --read attention --site prompt.all@BLOCK.HEAD.")
    pair = result["pair"].values[0] if pair is None else pair
    condition = condition or conditions_read(result)[0]
    if pair not in result["pair"] or condition not in conditions_read(result):
        raise ResultError(f"This result has no {condition} prompt of pair {pair}. Its pairs are in its `pair`.")
    prompt = result.sel(pair=pair, condition=condition)
    patterns = prompt["pattern"].dropna("key", how="all")
    side = min(0.14 * patterns.sizes["key"], 4.5) + 0.9
    canvas = Canvas(result, ax, size, patterns.sizes["site"], (3, side))
    for axis, pattern in zip(canvas.axes, patterns.transpose("site", "query", "key"), strict=True):
        weights = pattern.dropna("query", how="all")
        image = axis.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        for dim, set_ticks, turn in (("key", axis.set_xticks, 90), ("query", axis.set_yticks, 0)):
            shown = range(weights.sizes[dim] - 1, -1, -math.ceil(weights.sizes[dim] / _MOST_TOKEN_LABELS))
            texts = prompt["token_text"].sel(key=weights[dim].values).values
            set_ticks(shown, [token_label(texts[index]) for index in shown], rotation=turn, fontsize=8)
        axis.set_title(plain(f"{pattern['site'].item()}: pair {pair}, {condition}"))
    canvas.colorbar(image, "attention weight")
    return canvas.done()


def _means(read_map: xr.Dataset, condition: str, contrast: str) -> xr.Dataset:
    means = read_map[list(SUMMARY)].sel(contrast=contrast, drop=True)
    return means.sel(read_in=condition, drop=True) if condition else means.isel(read_in=0, drop=True)


def read_heatmap(
    read_map: xr.Dataset, condition: str = "", contrast: str = OVERALL, *, ax: Where = None, size: Size = None
) -> Figure:
    """A map's mean read: heads by block, with a panel for each region, or else regions by block."""
    test, means = test_of(read_map), _means(read_map, condition, contrast)["read_mean"]
    has_heads = "head" in means.dims
    panels = list(means.transpose("region", "head", "layer")) if has_heads else [means.transpose("region", "layer")]
    limit = float(abs(means).fillna(0).max()) or 1.0
    canvas = Canvas(read_map, ax, size, len(panels), (3, min(max(0.17 * panels[0].shape[0], 0.5), 2.4) + 0.85))
    for axis, panel in zip(canvas.axes, panels, strict=True):
        image = draw_cells(axis, panel, limit)
        if not test.read.is_a_margin:
            image.set(cmap="Blues", clim=(0, limit))
        axis.set_xlabel("block")
        axis.set_title(labels([f"at {panel['region'].item()}"], canvas.letters - 12)[0] if has_heads else "")
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.colorbar(image, test.what + (" (nats)" if test.read.is_a_margin else ""))
    return canvas.done()


def lens_curve(
    read_map: xr.Dataset,
    pair: int | None = None,
    condition: str = "",
    contrast: str = OVERALL,
    *,
    ax: Where = None,
    size: Size = None,
) -> Figure:
    """The lens across blocks, with a panel for each region, under the likeliest tokens of one prompt."""
    if test_of(read_map).read != LENS or "layer" not in read_map.dims:
        raise ResultError("lens_curve draws a map of the lens. Make one with map --read lens.")
    means, layers = _means(read_map, condition, contrast), read_map["layer"].values
    canvas = Canvas(read_map, ax, size, read_map.sizes["region"], (3, 2.7))
    for axis, region in zip(canvas.axes, read_map["region"].values, strict=True):
        mean, low, high = (means[name].sel(region=region) for name in SUMMARY)
        axis.axhline(0, color="grey", linewidth=0.8)
        axis.fill_between(layers, low, high, color=style(0)["color"], alpha=0.2, linewidth=0)
        axis.plot(layers, mean, markersize=3, linewidth=1.2, **style(0))
        tokens = read_map["lens_token"].sel(region=region, condition=condition or conditions_read(read_map)[0])
        shown_pair = tokens["pair"].values[np.argmax((tokens != "").any("layer").values)] if pair is None else pair
        every = math.ceil(len(layers) * 2.2 / max(10, canvas.letters - 10))
        above = axis.secondary_xaxis("top")
        texts = tokens.sel(pair=shown_pair).values
        above.set_xticks(layers[::-every], [token_label(text) for text in texts[::-every]], rotation=90)
        above.tick_params(labelsize=8, length=2)
        axis.set(xlabel=plain(f"block, at {region} (above: pair {shown_pair})", canvas.letters - 8))
        axis.set_ylabel("margin by the lens (nats)")
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    return canvas.done()
