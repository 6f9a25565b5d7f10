"""Sites at which a swap's outcome is known before any model runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import xarray as xr

from patchstudy.analysis import foregone
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.traces.job.sites import Site

from ..errors import Refusal
from ..measure.sites import NamedSite
from .design import Design
from .prompts import Item

_BEFORE = "the two prompts do not differ until after it"
_TOO_LATE = "no later block carries it to the last token"


def why_idle(item: Item, site: NamedSite, blocks: int) -> str:
    """Why a swap there cannot move this pair's answers, or nothing if it can."""
    both = item.tokens.values()
    shared = len(os.path.commonprefix([tokens.prompt.tokens for tokens in both]))  # noqa: RUF071
    places = {tokens.sites[site.region] for tokens in both}
    if len(places) == 1 and max(places) < shared:
        return _BEFORE
    if site.place.layer == blocks - 1 and all(tokens.sites[site.region] < tokens.prompt.last for tokens in both):
        return _TOO_LATE
    return ""


def outcome(items: Sequence[Item], site: NamedSite, blocks: int, is_whole_state: bool) -> str:
    """What a swap there does in every pair that has the region, if that is known."""
    items = [item for item in items if site.region in item.tokens["base"].sites]
    if all(why_idle(item, site, blocks) for item in items):
        return foregone.IDLE
    is_output = is_whole_state and site.place.component == "residual" and site.place.layer == blocks - 1
    is_last = (tokens.sites[site.region] == tokens.prompt.last for item in items for tokens in item.tokens.values())
    return foregone.DONORS_ANSWER if is_output and all(is_last) else foregone.OPEN


def in_a_map(
    items: Sequence[Item], regions: Sequence[str], component: str, blocks: int, is_whole_state: bool
) -> xr.DataArray:
    def at(region: str, layer: int) -> str:
        return outcome(items, NamedSite(region, Site(layer, (), component)), blocks, is_whole_state)

    return foregone.variable(regions, range(blocks), at)


def require_a_test(design: Design, items: Sequence[Item], blocks: int) -> None:
    """Refuse a confirmation whose verdict would say nothing of the model."""
    remedy = "No confirmation family was scored. Choose another site: `patchstudy map` marks the idle ones."
    for site in design.sites:
        if all(reasons := [why_idle(item, site, blocks) for item in items]):
            raise Refusal(f"{site} is idle: a swap there cannot move the answer, since {reasons[0]}. {remedy}")
    live = {item.pair.construction for item in items if not _is_idle(item, design.sites, blocks)}
    idle = {item.pair.construction for item in items} - live
    for name, hypothesis in design.study.hypotheses.items():
        if hypothesis.contrast != OVERALL and (needed := design.needed_by(hypothesis.contrast)) <= idle:
            raise Refusal(
                f"The hypothesis {name} cannot be tested, since the sites are idle in {', '.join(sorted(needed))}: "
                f"a swap there cannot move the answer. {remedy}"
            )


def warnings(design: Design, items: Sequence[Item], blocks: int) -> Iterator[Deviation]:
    """For a result at the design's sites."""
    if idle := sum(_is_idle(item, design.sites, blocks) for item in items):
        yield warning(f"in {idle} of {len(items)} pairs the sites are idle, so a swap cannot move the answer")
    for site in design.sites:
        if outcome(items, site, blocks, not design.subspace) == foregone.DONORS_ANSWER:
            yield warning(f"a swap at {site} simply gives the donor's answer, so it says nothing of where that is held")


def _is_idle(item: Item, sites: Sequence[NamedSite], blocks: int) -> bool:
    return all(why_idle(item, site, blocks) for site in sites)
