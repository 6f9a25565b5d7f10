"""A map of minimal pairs in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from .. import foregone, stamps, subspaces
from ..stats.intervals import Rule
from ..wording.parts import Notice, Part, Plot, Table, frame, map_methods, numerical_checks, what_is_patched
from ..wording.phrases import PEAK, peak, rounding_noise, site_name, with_spaces_shown
from . import outcomes, screening, several, words
from .effects import OVERALL, is_share_of_margin
from .findings import map_plot
from .words import EFFECT_HEADINGS

_MOST_ROWS = 2_000  # in a folded table
_MOST_TOKEN_SITES = 12


def patch_map(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A map: its strongest sites and, in full, its heatmaps, its cells and the methods."""
    attrs, units = dataset.attrs, outcomes.of(dataset).units
    site_dims = [dim for dim in ("region", "layer", "head") if dim in dataset.dims]
    edit = words.edit_of(attrs)
    verb = "steered" if edit == "steer" else "replaced"
    new = {"zero": " with zero", "mean": " with the mean"}.get(edit, "")
    to = f", on its path to {attrs['to']} alone" if "to" in attrs else ""
    patch = f"Each patch {verb} {what_is_patched(dataset)}{new}, at {_where(dataset)}{to}."
    yield f"{words.size(dataset)}. {patch} {words.sign(dataset)}"
    yield from _partial_regions(dataset)
    share = "share removed" if is_share_of_margin(attrs) else "share recovered"
    columns = EFFECT_HEADINGS | {"share_recovered": share, "interchange_accuracy": "interchange accuracy"}
    whose = "The" if "tokens" in attrs else "Each region's"
    for number, (at_dose, each) in enumerate(several.at_each_dose(dataset).items(), 1):
        caption = f"{whose} largest overall effects{at_dose} ({units}), with 95% intervals over families"
        yield Table(
            "top-sites" if number == 1 else f"top-sites-{number}", caption, _top_sites(each, columns, site_dims)
        )
    yield from rounding_noise(dataset)
    if "screen" in attrs:
        yield from screening.sections(dataset, full)
    if not (dataset["effect_mean"].notnull() & (foregone.of(dataset) == foregone.OPEN)).any():
        yield Notice("The outcome at each of these sites is known beforehand, so the table says nothing of the model.")
    elif foregone.of(dataset).isin([*foregone.MARKS]).any():
        yield "Sites whose outcome is known beforehand are left out of that table, and are marked in the figure."
    yield f"{PEAK} To test a site, give it to `confirm --site`, which scores unseen families."
    if full:
        yield from _plots(dataset)
        shown = dataset
        if "head" in site_dims or shown["effect_mean"].count() > _MOST_ROWS:
            shown = shown.sel(contrast=[OVERALL])
        dims = [dim for dim in ("dose", "contrast", "estimate", *site_dims) if dim in dataset.dims]
        cells = words.table(shown, columns, *dims)
        cells = cells.dropna(subset="mean") if "screen" in attrs else cells
        yield Table("cells", f"The map's cells ({units})", cells, folded=True)
        yield map_methods(dataset, Rule.of(attrs).in_words(), _how(dataset))
    yield numerical_checks(dataset)


def _where(dataset: xr.Dataset) -> str:
    if "tokens" in dataset.attrs:
        return "one token, counted from the prompt's end"
    has_spans = any("." in region for region in dataset["region"].values)
    return "a region's tokens" if has_spans else "a region's last token"


def _how(dataset: xr.Dataset) -> str:
    """How each site was patched, for the methods."""
    attrs = dataset.attrs
    how = words.directions(attrs)
    if "edit" in attrs:
        doses = dataset["dose"].values.tolist() if "dose" in dataset.dims else []
        how += f", by {stamps.edit_in_words(attrs['edit'], doses)}: {words.edit(attrs)}"
    if attrs.get("edit") in ("mean", "steer"):
        how += f". The mean is over {subspaces.fitted_on(dataset)}"
    if "to" in attrs:
        how += f". {words.path(attrs['to']).removesuffix('.')}"
    return how


def _partial_regions(dataset: xr.Dataset) -> Iterator[Part]:
    """A notice of each region that only some pairs have or, among tokens, of the first such."""
    counts = (dataset["site_position"] >= 0).all("condition").sum("pair").to_series()
    counts = counts[counts < dataset.sizes["pair"]]
    if "tokens" not in dataset.attrs:
        yield from (Notice(f"Only {count} of these pairs have the region {name}.") for name, count in counts.items())
    elif len(counts):
        yield f"The prompts differ in length, so token {counts.index[-1]} and those before it are over fewer pairs."
    if "tokens" in dataset.attrs and (dataset["site_position"].sel(region="-1").diff("condition") != 0).any():
        yield Notice(
            "In some pairs the two prompts differ in length, so the same token from the end may be another word."
        )


def _plots(dataset: xr.Dataset) -> Iterator[Plot]:
    """The heat maps at each dose. Of heads by token, only the token with the largest effect is drawn."""
    for number, (at_dose, each) in enumerate(several.at_each_dose(dataset).items(), 1):
        if "head" in each.dims:
            each = each.sel(contrast=[OVERALL])
            if "tokens" in each.attrs:
                means = foregone.open_cells(each, each["effect_mean"].sel(estimate="cross"))
                each = each.sel(region=[peak(means)["region"]])
        yield map_plot(each, at_dose, of=str(number) if number > 1 else "")


def _top_sites(dataset: xr.Dataset, columns: dict[str, str], site_dims: list[str]) -> pd.DataFrame:
    """Each region's sites with the largest overall effects, leaving out those whose result is known beforehand."""
    cross = dataset.sel(contrast=OVERALL, estimate="cross", drop=True)
    cells = words.table(cross, columns, *site_dims)
    cells["site"] = [site_name(dataset, *place) for place in cells[site_dims].itertuples(index=False)]
    is_open = frame(foregone.open_cells(dataset, cross["effect_mean"]), *site_dims)["effect_mean"].notna()
    ranked = cells[is_open].sort_values("mean", key=abs, ascending=False, kind="stable")
    named = ["site"]
    if "tokens" in dataset.attrs:
        top = ranked.head(_MOST_TOKEN_SITES)
        tokens = words.example_tokens(dataset)
        top = top.assign(example=[with_spaces_shown(tokens[region]) for region in top["region"]])
        named.append("example")
    else:
        top = ranked.groupby("region").head(12 if "head" in site_dims else 3)
        region_order = list(dataset["region"].values)
        top = top.sort_values("region", key=lambda regions: regions.map(region_order.index), kind="stable")
    if "subspace" not in dataset.attrs:
        return top[[*named, *columns.values()]].dropna(axis="columns", how="all")
    controls = dataset["effect_mean"].sel(contrast=OVERALL, estimate=["random", "whole", "selectivity"])
    beside = frame(controls.to_dataset("estimate"), *site_dims).drop(columns=site_dims)
    return top[[*named, *EFFECT_HEADINGS.values()]].join(beside)
