"""The map: one component of each block in turn, at each region or token of the development pairs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.pairs import values
from patchstudy.analysis.pairs.effects import KINDS
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.spec.sites import NamedSite, Sweep

from ...measure import forecast, sites
from ...measure.cells import Cells
from ...measure.controls import kinds_in_a_map
from ...measure.fits.fitted import NO_FITS, Fits
from ...measure.scorer import Scorer
from .. import fitting, prompts
from ..checks import caveats, foregone, idle
from ..datasets import framed, patch_grid, site_tokens, test_attrs, with_effects
from ..design import Design, regions_of
from ..measure import controls_of, patches_of, with_fits, without_a_control
from ..passes import queries
from ..passes.baselines import Baselines
from ..passes.queries import Patches
from ..prompts import Item
from . import screening, sweeps

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_FORECAST_PAIRS = 3


def kinds_of(design: Design, asked: Sweep) -> list[str]:
    return kinds_in_a_map(KINDS, asked.controls, bool(design.only_patch.subspace))


def named_regions(design: Design, asked: Sweep) -> list[str]:
    """The regions that were asked for, or else all. A map of tokens has none."""
    if asked.tokens:
        return []
    named = dict.fromkeys("".join(region.lower().split()) for region in asked.regions)
    return list(named) or regions_of(design.side("development"))


def regions_in(design: Design, asked: Sweep, checkpoint: Checkpoint) -> list[str]:
    """A map's regions or, for a map of tokens, each token after the BOS, counted from the end.

    With a fit, those go back only as far as every fold has a pair to fit on.
    """
    if not asked.tokens:
        return named_regions(design, asked)
    scored = design.side("development")
    groups = [scored]
    if any(patch.needs_means or patch.fitted_subspace for patch in design.patches.values()):
        folds = fitting.folds(design, "development")
        groups += [[pair for pair in design.pairs if pair.family in fold.fitted] for fold in folds]
    longest = min(max(map(_length, prompts.build(design, pairs, checkpoint)), default=1) for pairs in groups)
    return [str(index) for index in range(-longest, 0)]


def _length(item: Item) -> int:
    """How many tokens both of a pair's prompts have after the BOS."""
    return min(len(tokens.prompt.tokens) - tokens.after_bos for tokens in item.tokens.values())


def patch_map(design: Design, scorer: Scorer, asked: Sweep, fits: Fits = NO_FITS) -> xr.Dataset:
    """Make the map, and give the effects. The patched scores are too many to keep."""
    test, checkpoint = design.only_patch, scorer.checkpoint
    regions, kinds = regions_in(design, asked, checkpoint), kinds_of(design, asked)
    items = prompts.build(design, design.side("development"), checkpoint)
    items = [item for item in items if any(item.has_region(region) for region in regions)]
    places = sites.sweep(asked.component, checkpoint)
    windows = sites.windows(places, asked.window)
    control_names = [name for name in controls_of(test) if asked.controls or name != "placebo"]
    no_control = without_a_control(
        test, [each for _, each in sweeps.at_regions(regions, windows) if asked.controls], items, checkpoint
    )
    patches = patches_of(design, "", test, scorer, fits, kinds[: 2 if no_control else None], control_names)
    outcome = patches.outcome

    axes = places.axes
    change = patch_grid(design, test, items, kind=kinds, region=regions, **axes)
    controls = patch_grid(design, test, items, control=control_names, region=regions, **axes)
    baselines = Baselines(patches, items, outcome.needs_only_odds)
    every_site = sweeps.at_regions(regions, windows)
    screened: dict[str, xr.DataArray] = {}
    if asked.screen:
        screened = screening.screen(patches, scorer, items, regions, places, asked)
        wanted = screening.measured(every_site, screened["measured"])
    else:
        wanted = every_site
    # From the receivers' blocks on, a site has no edge to them, and so no effect.
    unread = {labels["layer"] for labels, each in windows if idle.has_no_path(test, each, checkpoint)}
    read = Cells((labels, each) for labels, each in wanted if labels["layer"] not in unread)
    if not asked.screen:
        _forecast(patches, scorer, items, read)
    for item in items:
        present = [*filter(item.has_region, regions)]
        unchanged = set(present) - set(sweeps.computed_regions(patches, item, present))
        for each in (change, controls):
            each.set(0.0, pair=[item.pair.number], region=present, layer=unread)
            each.set(0.0, pair=[item.pair.number], region=unchanged)
    for scores in sweeps.patch(patches, scorer, items, read):
        baselines.fill(scores)
        changes = queries.changes(scores, outcome)
        change.fill(changes.having("kind"))
        controls.fill(changes.having("control"))

    if screened:
        for each in (change, controls):
            each.keep_only(screened["measured"])
    by_kind = change.array(outcome.long_name, outcome.units)
    variables = {outcome.name: by_kind.sel(kind="cross", drop=True), **baselines.variables()}
    if len(kinds) > 1:
        variables[outcome.variable("control")] = by_kind.drop_sel(kind="cross")
    variables |= screened
    variables["foregone"] = foregone.in_a_map(design, test, items, regions, windows, checkpoint)
    variables |= site_tokens(items, "region", {region: region for region in regions}, scorer)
    attrs = {"result": "pair_map", "title": "Map", "split": "development", "patched": asked.component}
    dataset = xr.Dataset(variables, attrs=attrs | test_attrs(design, test) | asked.further | no_control)
    one_at_each_region = [NamedSite(region, places.values[0]) for region in regions]
    dataset.attrs |= deviations.as_attrs(caveats.of(patches, items, one_at_each_region))
    dataset = framed(design, items, with_fits(dataset, items, patches, controls), scorer)
    if not outcome.needs_only_odds:
        dataset["margin"] = values.margin(dataset)
    return with_effects(design, dataset)


def _forecast(patches: Patches, scorer: Scorer, items: list[Item], every_site: sweeps.Sites) -> None:
    """Say how long the map will take, judged by a few pairs, and by one head of each block."""
    some = items[:: math.ceil(len(items) / _FORECAST_PAIRS)]
    first_heads = Cells((labels, each) for labels, each in every_site if not labels.get("head"))
    sample = Cells.join(patches.one_by_one(item, sweeps.computed(patches, item, first_heads)) for item in some)
    times = len(items) / len(some) * len(every_site) / max(1, len(first_heads))
    advice = f"--screen 16 would estimate all {len(every_site):,} sites from one gradient, and patch only 16."
    has_patterns = any(site.place.component == "pattern" for each in every_site.values for site in each)
    can_screen = (
        not (patches.test.to or has_patterns) and patches.outcome.is_of_logp and patches.design.precision == FLOAT32
    )
    forecast.announce(scorer, sample.values, times, advice if can_screen else "")
