"""The map: one component of each block in turn, at each region or token of the development pairs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr

from patchstudy.analysis.pairs import effects
from patchstudy.analysis.pairs.effects import CONTROLS, KINDS
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import BY_HEAD, Site

from ..inputs.flags import MapFlags
from ..measure import sites
from ..measure.cells import Cells
from ..measure.controls import kinds_in_a_map
from ..measure.fits.fitted import NO_FITS, Fits
from ..measure.scorer import Scorer
from . import fitting, foregone, prompts, queries
from .datasets import BASELINE, baseline_grid, framed, grid, patch_grid, site_tokens, with_effects
from .design import Design, regions_of
from .intervention import SWAP, Intervention
from .measure import patches_of, with_fits
from .prompts import Item
from .queries import PATCHED_TOKENS, Patches, by_answer, in_jobs, reach_of, stem_of

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_SITES_AT_ONCE = 400  # patches of one prompt in a job of a map by token


def kinds_of(design: Design, asked: MapFlags) -> list[str]:
    return kinds_in_a_map(KINDS, asked.controls, bool(design.only_test.subspace))


def named_regions(design: Design, asked: MapFlags) -> list[str]:
    """The regions that were asked for, or else all. A map of tokens has none."""
    if asked.tokens:
        return []
    named = dict.fromkeys("".join(region.lower().split()) for region in asked.regions)
    return list(named) or regions_of(design.side("development"))


def regions_in(design: Design, asked: MapFlags, checkpoint: Checkpoint) -> list[str]:
    """A map's regions or, for a map of tokens, each token after the BOS, counted from the end.

    With a fit, those go back only as far as every fold has a pair to fit on.
    """
    if not asked.tokens:
        return named_regions(design, asked)
    scored = design.side("development")
    groups = [scored]
    if design.only_test.needs_a_fit:
        folds = fitting.folds(design, "development")
        groups += [[pair for pair in design.pairs if pair.family in fold.fitted] for fold in folds]
    longest = min(max(map(_length, prompts.build(design, pairs, checkpoint)), default=1) for pairs in groups)
    return [str(index) for index in range(-longest, 0)]


def _length(item: Item) -> int:
    """How many tokens both of a pair's prompts have after the BOS."""
    return min(len(tokens.prompt.tokens) - tokens.after_bos for tokens in item.tokens.values())


def patch_map(design: Design, scorer: Scorer, asked: MapFlags, fits: Fits = NO_FITS) -> xr.Dataset:
    """Make the map, and give the effects. The patched scores are too many to keep."""
    test, outcome, checkpoint = design.only_test, design.outcome, scorer.checkpoint
    regions, kinds = regions_in(design, asked, checkpoint), kinds_of(design, asked)
    items = prompts.build(design, design.side("development"), checkpoint)
    items = [item for item in items if any(item.has_region(region) for region in regions)]
    places = sites.sweep(asked.component, checkpoint)
    windows = sites.windows(places, asked.window)
    control_names = [name for name in CONTROLS if test.subspace and (asked.controls or name != "placebo")]
    patches = patches_of(design, "", scorer, fits, kinds, control_names)

    axes = _axes_of(places)
    change = patch_grid(design, test, items, kind=kinds, region=regions, **axes)
    controls = patch_grid(design, test, items, control=control_names, region=regions, **axes)
    margin = grid(items, condition=design.conditions)
    baseline = baseline_grid(design, items)
    # From the receivers' blocks on, a site has no edge to them, and so no effect.
    unread = [labels["layer"] for labels, each in windows if foregone.has_no_path(test, each, checkpoint)]
    for item in items:
        for each in (change, controls):
            each.set(0.0, pair=[item.pair.number], region=filter(item.has_region, regions), layer=dict.fromkeys(unread))
    read = Cells((labels, each) for labels, each in windows if labels["layer"] not in unread)
    if asked.tokens and not patches.has_identity:
        live = {item.pair.number: _live_tokens(test, item, regions) for item in items}
        for item in items:
            idle = [region for region in filter(item.has_region, regions) if region not in live[item.pair.number]]
            for each in (change, controls):
                each.set(0.0, pair=[item.pair.number], region=idle)
        sweeps = _sweep_tokens(patches, scorer, items, live, read)
    else:
        sweeps = itertools.chain.from_iterable(_sweep(patches, scorer, items, region, read) for region in regions)
    for scores in sweeps:
        if outcome.needs_only_odds:
            margin.fill(queries.margins(scores))
        else:
            baseline.fill(by_answer(scores.having("condition")))
        changes = queries.changes(scores, outcome)
        change.fill(changes.having("kind"))
        controls.fill(changes.having("control"))

    by_kind = change.array(outcome.long_name, outcome.units)
    variables = {
        outcome.name: by_kind.sel(kind="cross", drop=True),
        "margin": margin.array(outcome.task.margin, "nats"),
    }
    if len(kinds) > 1:
        variables[outcome.variable("control")] = by_kind.drop_sel(kind="cross")
    variables["foregone"] = foregone.in_a_map(test, items, regions, windows, checkpoint)
    variables |= site_tokens(items, "region", {region: region for region in regions}, scorer)
    attrs = {"result": "pair_map", "title": "Map", "split": "development", "patched": asked.component}
    dataset = xr.Dataset(variables, attrs=attrs | test.attrs | asked.further)
    dataset = framed(design, items, with_fits(dataset, items, patches, controls), scorer)
    if not outcome.needs_only_odds:  # the margins are then too little to give the share recovered
        dataset["baseline_logp"] = baseline.array(BASELINE, "nats")
        dataset["margin"] = effects.margin(dataset)
    return with_effects(design, dataset)


def _axes_of(places: Cells[Site]) -> dict[str, list[Any]]:
    """The labels along each dimension of these places: `layer`, and `head` if they are heads."""
    axes: dict[str, list[Any]] = {}
    for labels, _ in places:
        for dim, label in labels.items():
            if label not in axes.setdefault(dim, []):
                axes[dim].append(label)
    return axes


def _live_tokens(test: Intervention, item: Item, tokens: Sequence[str]) -> list[str]:
    """Those of these tokens at which the edit can change a pair's state. A swap cannot before the prompts differ."""
    present = filter(item.has_region, tokens)
    return [token for token in present if not (test.edit == SWAP and foregone.is_shared(item, token))]


def _sweep_tokens(
    patches: Patches, scorer: Scorer, items: list[Item], live: dict[int, list[str]], windows: Cells[list[Site]]
) -> Iterator[Cells[Score]]:
    """Patch each pair's `live` tokens in each window, and give each job's scores as it ends.

    A job has many tokens of its pairs, so that their unpatched prompts are computed once for them all.
    """
    at_once = max(1, _SITES_AT_ONCE // (len(windows) * len(patches.variants)))
    for start in range(0, max(map(len, live.values())), at_once):
        tokens = {number: each[start : start + at_once] for number, each in live.items()}
        present = [item for item in items if tokens[item.pair.number]]
        stem = stem_of(present, list({token: None for each in tokens.values() for token in each}))
        jobs = queries.in_packed_jobs(present, stem)
        groups = (
            Cells.join(patches.one_by_one(item, tokens[item.pair.number], windows) for item in job) for job in jobs
        )
        yield from scorer.stream(groups, len(jobs), "Pairs by token, in groups", stem, packed=True)


def _sweep(
    patches: Patches, scorer: Scorer, items: list[Item], region: str, windows: Cells[list[Site]]
) -> Iterator[Cells[Score]]:
    """Patch one region in each window, in the pairs that have it, and give each job's scores as it ends."""
    items = [item for item in items if item.has_region(region)]
    patches_per_row = 1
    place = windows.values[0][0]
    # A block's heads can share a row of a forward. An identity patch must not, or it rounds unlike its baseline.
    if place.component in BY_HEAD and not patches.has_identity:
        patches_per_row = _heads_per_row(items, [region], scorer.checkpoint.heads_at(place))
    jobs = in_jobs(items, [region], patches_per_row)
    groups = (Cells.join(patches.one_by_one(item, [region], windows) for item in job) for job in jobs)
    return scorer.stream(groups, len(jobs), f"Pairs at {region}, in groups", stem_of(items, [region]), patches_per_row)


def _heads_per_row(items: list[Item], regions: Sequence[str], heads: int) -> int:
    """The largest divisor of `heads` at which every pair still fits in a job, or else 1."""
    room = PATCHED_TOKENS // max(reach_of(item, regions) for item in items)
    divisors = [count for count in range(1, min(heads, room) + 1) if heads % count == 0]
    return max(divisors, default=1)
