"""Group a map's patches into jobs, and score them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import Site

from ...measure.cells import Cells
from ...measure.scorer import Scorer
from ..checks import idle
from ..passes.jobs import in_jobs, in_packed_jobs, stem_of
from ..passes.queries import Patches
from ..prompts import Item
from ..table.marks import END

Sites = Cells[list[NamedSite]]  # labelled by region, layer and any head. Each has the places of its window.
_SITES_AT_ONCE = 400  # patches of one prompt in a job that has several regions


def at_regions(regions: Sequence[str], windows: Cells[list[Site]]) -> Sites:
    """Each of these windows at each of these regions."""
    return Cells(
        ({"region": region} | labels, [NamedSite(region, place) for place in places])
        for region in regions
        for labels, places in windows
    )


def computed_regions(patches: Patches, item: Item, regions: Iterable[str]) -> list[str]:
    """Those of these regions at which a pair is patched. Without controls, none where that would change nothing."""
    present = filter(item.has_region, regions)
    return [region for region in present if patches.has_identity or not idle.is_unchanged(patches.test, item, region)]


def computed(patches: Patches, item: Item, sites: Sites) -> Sites:
    """Those of these sites that lie at the pair's `computed_regions`."""
    regions = set(computed_regions(patches, item, _regions_of(sites)))
    return Cells((labels, each) for labels, each in sites if labels["region"] in regions)


def patch(patches: Patches, scorer: Scorer, items: list[Item], sites: Sites) -> Iterator[Cells[Score]]:
    """Patch each of these sites by itself. Gives each job's scores as it ends, and every pair's unpatched ones."""
    if not patches.has_identity:
        yield from _packed(patches, scorer, items, sites)
        return
    # An identity patch must round as its baseline does, so each region has passes of one shape.
    regions = _regions_of(sites)
    for region in regions:
        yield from _at_one_region(patches, scorer, items, sites.where("region", region))
    if others := [item for item in items if not any(map(item.has_region, regions))]:  # only after screening
        yield from _packed(patches, scorer, others, Cells([]))


def _regions_of(sites: Sites) -> list[str]:
    return list({labels["region"]: None for labels, _ in sites})


def _packed(patches: Patches, scorer: Scorer, items: list[Item], sites: Sites) -> Iterator[Cells[Score]]:
    """A job has many regions of its pairs, so that their unpatched prompts are computed once for them all."""
    at_once = max(1, _SITES_AT_ONCE // len(patches.variants))
    wanted = {item.pair.number: list(computed(patches, item, sites)) for item in items}
    starts = range(0, max(1, *map(len, wanted.values())), at_once)
    for part, start in enumerate(starts, 1):
        some = {number: Cells(each[start : start + at_once]) for number, each in wanted.items()}
        present = [item for item in items if some[item.pair.number] or start == 0]  # every pair has its margin
        stem = stem_of(present, [END, *patches.test.given_regions, *_regions_of(Cells.join(some.values()))])
        jobs = in_packed_jobs(present, stem)
        groups = (Cells.join(patches.one_by_one(item, some[item.pair.number]) for item in job) for job in jobs)
        title = "Pairs, in groups" if len(starts) == 1 else f"Pairs, in groups (part {part} of {len(starts)})"
        yield from scorer.stream(groups, len(jobs), title, stem, packed=True)


def _at_one_region(patches: Patches, scorer: Scorer, items: list[Item], sites: Sites) -> Iterator[Cells[Score]]:
    """Patch sites that all lie at one region, in the pairs that have it."""
    [region] = _regions_of(sites)
    items = [item for item in items if item.has_region(region)]
    jobs = in_jobs(items, [region])
    groups = (Cells.join(patches.one_by_one(item, sites) for item in job) for job in jobs)
    stem = stem_of(items, [region, *patches.test.given_regions])
    return scorer.stream(groups, len(jobs), f"Pairs at {region}, in groups", stem)
