"""A map of minimal pairs in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
import xarray as xr

from ... import foregone, subspaces
from ...spec.edits import SWAP
from ...spec.outcomes import LOG_ODDS
from ...spec.sites import EVERYWHERE
from ...stats.intervals import Rule
from ...stored import has_means_by_token, is_share_of_margin, patch_of, sweep_of
from ...wording.parts import Notice, Part, Plot, Table, frame, map_methods, numerical_checks, what_is_patched
from ...wording.phrases import PEAK, peak, rounding_noise, site_name, with_spaces_shown
from .. import screening, several, words
from ..effects import OVERALL
from ..tasks import outcome_of, task_of
from ..words import EFFECT_HEADINGS
from .map_findings import map_plot

_MOST_ROWS = 2_000  # in a folded table
_MOST_TOKEN_SITES = 12


def patch_map(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A map: its strongest sites and, in full, its heatmaps, its cells and the methods."""
    patch, sweep, units = patch_of(dataset), sweep_of(dataset), outcome_of(dataset).units
    to = f", on its path to {patch.path} alone" if patch.to else ""
    each_patch = f"Each patch {patch.edit.in_a_map.format(what_is_patched(dataset))}, at {_where(dataset)}{to}."
    yield f"{words.size(dataset)}. {each_patch} {words.sign(dataset)}"
    yield from _partial_regions(dataset)
    share = "share removed" if is_share_of_margin(dataset) else "share recovered"
    columns = EFFECT_HEADINGS | {"share_recovered": share, "interchange_accuracy": "interchange accuracy"}
    whose = "The" if sweep.tokens else "Each region's"
    for number, (at_dose, each) in enumerate(several.as_shown(dataset).items(), 1):
        caption = f"{whose} largest overall effects{at_dose} ({units}), with 95% intervals over families"
        yield Table("top-sites" if number == 1 else f"top-sites-{number}", caption, _top_sites(each, columns))
    yield from rounding_noise(dataset)
    if sweep.screen:
        yield from screening.sections(dataset, full)
    if not (dataset["effect_mean"].notnull() & (foregone.of(dataset) == foregone.OPEN)).any():
        yield Notice("The outcome at each of these sites is known beforehand, so the table says nothing of the model.")
    elif foregone.of(dataset).isin([*foregone.MARKS]).any():
        yield "Sites whose outcome is known beforehand are left out of that table, and are marked in the figure."
    yield f"{PEAK} To test a site, give it to `confirm --site`, with the same edit. That scores unseen families."
    if full:
        yield from _plots(dataset)
        shown = dataset
        if sweep.has_heads or shown["effect_mean"].count() > _MOST_ROWS:
            shown = shown.sel(contrast=[OVERALL])
        cells = words.table(shown, columns, *several.dims_of(dataset, "contrast", "estimate", *sweep.dims))
        cells = cells.dropna(subset="mean") if sweep.screen else cells
        yield Table("cells", f"The map's cells ({units})", cells, folded=True)
        yield map_methods(dataset, Rule.of(dataset.attrs).in_words(), _how(dataset))
    yield numerical_checks(dataset)


def _where(dataset: xr.Dataset) -> str:
    if sweep_of(dataset).tokens:
        return "one token, counted from the prompt's end"
    has_spans = any("." in region or region == EVERYWHERE for region in dataset["region"].values)
    return "a region's tokens" if has_spans else "a region's last token"


def _how(dataset: xr.Dataset) -> str:
    """How each site was patched, for the methods."""
    patch = patch_of(dataset)
    how = words.directions(dataset.attrs)
    if patch.edit != SWAP:
        how += f", by {words.edit(patch, has_means_by_token(dataset))}"
    how += "".join(f". {each.removesuffix('.')}" for each in words.given(patch, has_means_by_token(dataset)))
    if any(each.needs_means for each in (patch, *patch.given)):
        how += f". The {words.fitted(patch)} is over {subspaces.fitted_on(dataset)}"
    if patch.outcome != LOG_ODDS:
        how += f". {words.effect(outcome_of(dataset), task_of(dataset), dataset.attrs).removesuffix('.')}"
    if patch.to:
        how += f". {words.path(patch.path).removesuffix('.')}"
    return how


def _partial_regions(dataset: xr.Dataset) -> Iterator[Part]:
    """A notice of each region that only some pairs have or, among tokens, of the first such."""
    counts = (dataset["site_position"] >= 0).all("condition").sum("pair").to_series()
    counts = counts[counts < dataset.sizes["pair"]]
    if not sweep_of(dataset).tokens:
        yield from (Notice(f"Only {count} of these pairs have the region {name}.") for name, count in counts.items())
        return
    if len(counts):
        yield f"The prompts differ in length, so token {counts.index[-1]} and those before it are over fewer pairs."
    if (dataset["site_position"].sel(region="-1").diff("condition") != 0).any():
        yield Notice(
            "In some pairs the two prompts differ in length, so the same token from the end may be another word."
        )


def _plots(dataset: xr.Dataset) -> Iterator[Plot]:
    """The heat maps at each dose. Of heads by token, only the token with the largest effect is drawn."""
    sweep = sweep_of(dataset)
    for number, (at_dose, each) in enumerate(several.as_shown(dataset).items(), 1):
        left_out = ""
        if sweep.has_heads:
            where = ", at the token where it is largest" if sweep.tokens else ""
            left_out = f" Only the overall effect is drawn{where}."
            each = each.sel(contrast=[OVERALL])
            if sweep.tokens:
                means = foregone.open_cells(each, each["effect_mean"].sel(estimate="cross"))
                each = each.sel(region=[peak(means)["region"]])
        plot = map_plot(each, at_dose, of=str(number) if number > 1 else "")
        yield replace(plot, caption=plot.caption + left_out)


def _top_sites(dataset: xr.Dataset, columns: dict[str, str]) -> pd.DataFrame:
    """Each region's sites with the largest overall effects, leaving out those whose result is known beforehand."""
    sweep = sweep_of(dataset)
    cross = dataset.sel(contrast=OVERALL, estimate="cross", drop=True)
    cells = words.table(cross, columns, *sweep.dims)
    cells["site"] = [site_name(dataset, *place) for place in cells[sweep.dims].itertuples(index=False)]
    is_open = frame(foregone.open_cells(dataset, cross["effect_mean"]), *sweep.dims)["effect_mean"].notna()
    ranked = cells[is_open].sort_values("mean", key=abs, ascending=False, kind="stable")
    named = ["site"]
    if sweep.tokens:
        top = ranked.head(_MOST_TOKEN_SITES)
        tokens = words.example_tokens(dataset)
        top = top.assign(example=[with_spaces_shown(tokens[region]) for region in top["region"]])
        named.append("example")
    else:
        top = ranked.groupby("region").head(12 if sweep.has_heads else 3)
        region_order = list(dataset["region"].values)
        top = top.sort_values("region", key=lambda regions: regions.map(region_order.index), kind="stable")
    if not patch_of(dataset).subspace:
        return top[[*named, *columns.values()]].dropna(axis="columns", how="all")
    estimates = [name for name in ("random", "whole", "selectivity") if name in dataset["estimate"]]
    controls = dataset["effect_mean"].sel(contrast=OVERALL, estimate=estimates)
    beside = frame(controls.to_dataset("estimate"), *sweep.dims).drop(columns=sweep.dims)
    return top[[*named, *EFFECT_HEADINGS.values()]].join(beside)
