"""Group a map's patches into jobs, and score them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import BY_HEAD, Site

from ..inputs.flags import MapFlags
from ..measure.cells import Cells
from ..measure.scorer import Scorer
from ..measure.sites import NamedSite
from . import foregone
from .intervention import SWAP
from .prompts import Item
from .queries import PATCHED_TOKENS, Patches, in_jobs, in_packed_jobs, reach_of, stem_of
from .table.marks import END

Sites = Cells[list[NamedSite]]  # labelled by region, layer and any head. Each has the places of its window.
_SITES_AT_ONCE = 400  # patches of one prompt in a job that has several regions


def at_regions(regions: Sequence[str], windows: Cells[list[Site]]) -> Sites:
    """Each of these windows at each of these regions."""
    return Cells(
        ({"region": region} | labels, [NamedSite(region, place) for place in places])
        for region in regions
        for labels, places in windows
    )


def computed_regions(patches: Patches, item: Item, regions: Iterable[str], asked: MapFlags) -> list[str]:
    """Those of these regions at which a pair is patched. A map by token skips swaps before the prompts differ."""
    skips = asked.tokens and patches.test.edit == SWAP and not patches.has_identity
    return [region for region in filter(item.has_region, regions) if not (skips and foregone.is_shared(item, region))]


def computed(patches: Patches, item: Item, sites: Sites, asked: MapFlags) -> Sites:
    """Those of these sites that lie at the pair's `computed_regions`."""
    regions = set(computed_regions(patches, item, _regions_of(sites), asked))
    return Cells((labels, each) for labels, each in sites if labels["region"] in regions)


def patch(patches: Patches, scorer: Scorer, items: list[Item], sites: Sites, asked: MapFlags) -> Iterator[Cells[Score]]:
    """Patch each of these sites by itself, and give each job's scores as it ends, with its unpatched ones."""
    if asked.screen or (asked.tokens and not patches.has_identity):
        return _by_pair(patches, scorer, items, sites, asked)
    by_region = (_at_one_region(patches, scorer, items, sites.where("region", region)) for region in _regions_of(sites))
    return itertools.chain.from_iterable(by_region)


def _regions_of(sites: Sites) -> list[str]:
    return list({labels["region"]: None for labels, _ in sites})


def _by_pair(
    patches: Patches, scorer: Scorer, items: list[Item], sites: Sites, asked: MapFlags
) -> Iterator[Cells[Score]]:
    """A job has many regions of its pairs, so that their unpatched prompts are computed once for them all."""
    at_once = max(1, _SITES_AT_ONCE // len(patches.variants))
    wanted = {item.pair.number: list(computed(patches, item, sites, asked)) for item in items}
    for start in range(0, max(1, *map(len, wanted.values())), at_once):
        some = {number: Cells(each[start : start + at_once]) for number, each in wanted.items()}
        present = [item for item in items if some[item.pair.number] or start == 0]  # every pair has its margin
        stem = stem_of(present, [END, *_regions_of(Cells.join(some.values()))])
        jobs = in_packed_jobs(present, stem)
        groups = (Cells.join(patches.one_by_one(item, some[item.pair.number]) for item in job) for job in jobs)
        # An identity patch must not be packed, or it rounds unlike its baseline.
        yield from scorer.stream(groups, len(jobs), "Pairs, in groups", stem, packed=not patches.has_identity)


def _at_one_region(patches: Patches, scorer: Scorer, items: list[Item], sites: Sites) -> Iterator[Cells[Score]]:
    """Patch sites that all lie at one region, in the pairs that have it."""
    first = sites.values[0][0]
    region, place = first.region, first.place
    items = [item for item in items if item.has_region(region)]
    patches_per_row = 1
    # A block's heads can share a row of a forward. An identity patch must not, or it rounds unlike its baseline.
    if place.component in BY_HEAD and not patches.has_identity:
        patches_per_row = _heads_per_row(items, [region], scorer.checkpoint.heads_at(place))
    jobs = in_jobs(items, [region], patches_per_row)
    groups = (Cells.join(patches.one_by_one(item, sites) for item in job) for job in jobs)
    return scorer.stream(groups, len(jobs), f"Pairs at {region}, in groups", stem_of(items, [region]), patches_per_row)


def _heads_per_row(items: list[Item], regions: Sequence[str], heads: int) -> int:
    """The largest divisor of `heads` at which every pair still fits in a job, or else 1."""
    room = PATCHED_TOKENS // max(reach_of(item, regions) for item in items)
    divisors = [count for count in range(1, min(heads, room) + 1) if heads % count == 0]
    return max(divisors, default=1)
