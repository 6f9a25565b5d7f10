"""Figures of minimal pairs: the gate's margins, maps by token and by screening, doses, tests and cell means."""

from __future__ import annotations

import math
import re

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ... import foregone
from ...cells import ResultError
from ...plots.canvas import Canvas, Size, Where, allow_for_outliers, style
from ...plots.fonts import labels, plain, token_label
from ...plots.forest import forest
from ...plots.heatmap import NOT_PATCHED, one_dose
from ...spec.edits import SWAP
from ...stored import patch_of, sweep_of
from ...wording.parts import what_is_patched
from ...wording.phrases import effect_label, estimate_label, with_weights
from .. import screening, several, unpatched, words
from ..effects import CONTROLS, EFFECT, OVERALL
from ..gate import gated_conditions
from ..tasks import FACT, ONE_ANSWER, TWO_ANSWERS, outcome_of, task_of

_LETTERS_PER_TOKEN = 2.2  # the width of an upright label, in letters
_MARGINS = {
    TWO_ANSWERS: "log odds of its own answer (nats)",
    ONE_ANSWER: "log p after the source, less after the base (nats)",
    FACT: "its answer's lead over other tokens (nats)",
}
_DRAWN = ("cross", "random", *CONTROLS)  # an edit and its controls


def pair_margins(development: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Every margin that the gate counts, by construction, with a panel for each model."""
    strata = development["stratum"].values.tolist()
    margins = development["margin"]
    if "model" not in margins.dims:
        margins = margins.expand_dims(model=[""])  # a confirmation's one model stands in its stamp
    conditions = gated_conditions(development)
    is_of_pairs = task_of(development) is ONE_ANSWER
    x_label = _MARGINS[task_of(development)]
    canvas = Canvas(development, ax, size, margins.sizes["model"], (3, 0.5 * len(strata) + 0.8), sharey=True)
    rows = np.array([strata.index(name) for name in development["construction"].values])
    jittered = rows + np.random.default_rng(0).uniform(-0.12, 0.12, len(rows))
    for axis, margin in zip(canvas.axes, margins.transpose("model", "pair", ...), strict=True):
        for index, condition in enumerate(conditions):
            x = margin.sel(condition=condition)
            y = jittered + 0.36 * (index - (len(conditions) - 1) / 2)  # the base above, and the source below
            label = None if is_of_pairs else f"{condition} prompt"
            axis.scatter(x, y, s=8, alpha=0.6, label=label, rasterized=len(y) > 2_000, **style(index))
        axis.axvline(0, color="black", linewidth=0.8)
        axis.set_yticks(range(len(strata)), labels(strata, max(13, canvas.letters // 4)))
        axis.set(xlabel=x_label, title=plain(margin["model"].item()[-34:], 34))
        axis.set_ylim(len(strata) - 0.5, -0.5)
        allow_for_outliers([axis], "x", (margin.values[rows == row].ravel() for row in range(len(strata))))
    canvas.legend()
    return canvas.done()


def token_heatmap(
    patch_map: xr.Dataset, estimate: str = "cross", contrast: str = OVERALL, *, ax: Where = None, size: Size = None
) -> Figure:
    """One estimate by block and token, from `map --tokens`, under the tokens of a typical pair."""
    means = patch_map["effect_mean"].sel(estimate=estimate, contrast=contrast, drop=True)
    if "head" in means.dims:
        raise ResultError("token_heatmap draws blocks. Select one head, or use map_heatmaps.")
    means = one_dose(means).transpose("layer", "region")
    layers, regions = means["layer"].values, means["region"].values.tolist()
    legend = list(foregone.legend(patch_map))
    limit = float(abs(means).fillna(0).max()) or 1.0
    canvas = Canvas(patch_map, ax, size, 1, (3, min(0.15 * len(layers), 3.2) + 1.9 + 0.13 * len(legend)))
    [axis] = canvas.axes
    image = axis.imshow(means, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    if sweep_of(patch_map).screen:
        axis.set_facecolor(NOT_PATCHED)

    label_every = math.ceil(len(regions) * _LETTERS_PER_TOKEN / max(10, canvas.letters - 10))
    shown = range(len(regions) - 1, -1, -label_every)
    tokens = words.example_tokens(patch_map)
    above = axis.secondary_xaxis("top")
    above.set_xticks(shown, [token_label(tokens[regions[column]]) for column in shown], rotation=90)
    above.tick_params(labelsize=8, length=2)
    numbered = shown[:: 1 if len(shown) * 5 < canvas.letters else 2]
    axis.set_xticks(numbered, [regions[column].replace("-", "−") for column in numbered])
    every = math.ceil(len(layers) / 12)
    axis.set_yticks(range(0, len(layers), every), layers[::every])
    x_label = f"token, from the end ({what_is_patched(patch_map)} patched)"
    axis.set(xlabel="\n".join([plain(x_label, canvas.letters - 8), *legend]), ylabel="block")
    if label_every == 1:  # or else the cells are too narrow for marks
        known = foregone.of(patch_map).sel(layer=layers, region=regions).transpose("layer", "region")
        for (row, column), outcome in np.ndenumerate(known.values):
            if mark := foregone.MARKS.get(outcome):
                colour = "white" if abs(means.values[row, column]) > limit / 2 else "0.7"
                axis.text(column, row, mark, ha="center", va="center", color=colour)
    canvas.colorbar(image, f"{estimate_label(patch_map, estimate)}: {effect_label(patch_map)}")
    return canvas.done()


def block_curves(patch_map: xr.Dataset, contrast: str = OVERALL, *, ax: Where = None, size: Size = None) -> Figure:
    """A map's effect and any random control by block, with 95% intervals, and a panel for each region."""
    if sweep_of(patch_map).has_heads:
        raise ResultError("block_curves draws blocks. For heads, use map_heatmaps.")
    means = [one_dose(patch_map[name].sel(contrast=contrast, drop=True)) for name in EFFECT]
    canvas = Canvas(patch_map, ax, size, patch_map.sizes["region"], (3, 2.2), sharey=True)
    block = "first block" if sweep_of(patch_map).window > 1 else "block"
    for index, (axis, region) in enumerate(zip(canvas.axes, patch_map["region"].values, strict=True)):
        _draw_curves(axis, xr.merge(means).sel(region=region).assign_attrs(patch_map.attrs), along="layer")
        keys = f", to {patch_of(patch_map).keys}" if patch_of(patch_map).keys else ""
        axis.set_title(labels([f"at {region}{keys}"], canvas.letters - 10)[0])
        axis.set_xlabel(plain(f"{block} ({what_is_patched(patch_map)})", canvas.letters - 8))
        axis.set_ylabel("" if index % canvas.columns else effect_label(patch_map))
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.legend()
    return canvas.done()


def estimates_and_patches(patch_map: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """Each patched site's first-order estimate against its measured overall effect, from `map --screen`."""
    if not sweep_of(patch_map).screen:
        raise ResultError("This map has no estimates. Make one with --screen.")
    cells = screening.side_by_side(patch_map)
    canvas = Canvas(patch_map, ax, size, 1, (3, 2.8))
    [axis] = canvas.axes
    axis.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axis.vlines(cells["estimated"], cells["effect_low"], cells["effect_high"], color=style(0)["color"], linewidth=0.8)
    axis.scatter(cells["estimated"], cells["effect_mean"], s=12, **style(0))
    units = outcome_of(patch_map).units
    axis.set(xlabel=f"estimated by a gradient ({units})", ylabel=f"measured by a patch ({units})")
    return canvas.done()


def dose_curve(patching: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The effect of steering and of its controls by dose, with 95% intervals. Each test and contrast has a panel."""
    _require_one_outcome(patching)
    panels = [
        (", ".join(filter(None, [name, with_weights(result, contrast)])), result.sel(contrast=contrast))
        for name, result in several.patches(patching).items()
        if several.doses_of(result)
        for contrast in _distinct_contrasts(result)
    ]
    if not panels:
        raise ResultError("This result has no doses. Make one with --edit steer and several of --dose.")
    canvas = Canvas(patching, ax, size, len(panels), (2.4, 1.8), sharey=True)
    for index, (axis, (title, curve)) in enumerate(zip(canvas.axes, panels, strict=True)):
        _draw_curves(axis, curve)
        axis.set(xlabel="dose", title=labels([title], canvas.letters - 10)[0])
        axis.set_ylabel("" if index % canvas.columns else effect_label(patching))
    canvas.legend()
    return canvas.done()


def _require_one_outcome(patching: xr.Dataset) -> None:
    if len(several.by_outcome(patching)) > 1:
        raise ResultError(
            "These tests have different outcomes, and so share no axis. Select some, with .sel(test=[…])."
        )


def _distinct_contrasts(result: xr.Dataset) -> list[str]:
    """A result's contrasts, without a lone construction, which repeats `overall`."""
    contrasts = result["contrast"].values.tolist()
    return contrasts[:1] if result.sizes.get("stratum") == 1 and contrasts[0] == OVERALL else contrasts


def _draw_curves(axis: Axes, curve: xr.Dataset, along: str = "dose") -> None:
    axis.axhline(0, color="grey", linewidth=0.8)
    for estimate in (name for name in _DRAWN if name in curve["estimate"]):
        mean, low, high = (curve[name].sel(estimate=estimate) for name in EFFECT)
        look = style(estimate)
        axis.fill_between(curve[along], low, high, color=look["color"], alpha=0.15, linewidth=0)
        axis.plot(curve[along], mean, markersize=3.5, linewidth=1.2, label=estimate_label(curve, estimate), **look)


def tests_forest(patching: xr.Dataset, contrast: str = OVERALL, *, ax: Where = None, size: Size = None) -> Figure:
    """Each test's edit and controls in one contrast, side by side."""
    _require_one_outcome(patching)
    rows = {}
    for name, result in several.patches(patching).items():
        drawn = [estimate for estimate in _DRAWN if estimate in result["estimate"]]
        patch = patch_of(result)
        for at_dose, effects in several.as_shown(result).items():
            how = "" if patch.edit == SWAP else patch.edit.label
            label = ", ".join(filter(None, [name or patch.where, how])) + re.sub(" (at|in) the", ",", at_dose)
            rows[label] = effects[[*EFFECT, "family_effect"]].sel(contrast=contrast, estimate=drawn, drop=True)
    estimates = [name for name in _DRAWN if any(name in row["estimate"] for row in rows.values())]
    stacked = xr.concat([row.reindex(estimate=estimates) for row in rows.values()], "contrast", data_vars="all")
    stacked = stacked.assign_coords(contrast=list(rows))
    stacked.attrs = patching.attrs
    return forest(stacked, ax=ax, size=size)


def unpatched_means(result: xr.Dataset, *, ax: Where = None, size: Size = None) -> Figure:
    """The model's mean score with no patch, in each construction and condition, with 95% intervals."""
    means = unpatched.means(result)
    constructions = means["construction"].unique()
    canvas = Canvas(result, ax, size, 1, (3, 0.4 * len(constructions) + 0.75))
    [axis] = canvas.axes
    by_condition = means.groupby("condition", sort=False)
    for index, (condition, rows) in enumerate(by_condition):
        heights = np.arange(len(rows)) + 0.3 * (index - (by_condition.ngroups - 1) / 2)
        look = style(index)
        axis.hlines(heights, rows["low"], rows["high"], color=look["color"], linewidth=1.6)
        axis.plot(rows["mean"], heights, linestyle="none", markersize=4, label=f"{condition} prompt", **look)
    axis.set_yticks(range(len(constructions)), labels(constructions, max(13, canvas.letters // 4)))
    axis.set(
        xlabel=plain(f"{unpatched.quantity(result)} (nats)", canvas.letters - 10), ylim=(len(constructions) - 0.5, -0.5)
    )
    canvas.legend()
    return canvas.done()
