"""Sites at which a swap's result is known before any model runs.

A site is idle if a swap there cannot move the answer. At the last block's last token, a swap gives the donor's answer.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import foregone
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.traces.job.sites import Site

from ..errors import Refusal
from ..measure.sites import NamedSite
from .design import Design
from .prompts import Item

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_BEFORE = "the two prompts do not differ until after it"
_TOO_LATE = "no later block carries it to the last token"


def why_idle(item: Item, site: NamedSite, checkpoint: Checkpoint) -> str:
    """Why a swap at the site cannot move this pair's answers, or "" if it can."""
    both = item.tokens.values()
    shared = len(os.path.commonprefix([tokens.prompt.tokens for tokens in both]))  # noqa: RUF071
    positions = {tokens.sites[site.region] for tokens in both}
    if len(positions) == 1 and max(positions) < shared:
        return _BEFORE
    is_before_the_end = all(tokens.sites[site.region] < tokens.prompt.last for tokens in both)
    if is_before_the_end and site.place.layer >= checkpoint.last_mixing_block:
        return _TOO_LATE
    return ""


def _known_result(items: Sequence[Item], site: NamedSite, checkpoint: Checkpoint, is_whole_state: bool) -> str:
    """What a swap at the site does in every pair that has its region: `IDLE`, `DONORS_ANSWER`, or else `OPEN`."""
    items = [item for item in items if item.has_region(site.region)]
    if all(why_idle(item, site, checkpoint) for item in items):
        return foregone.IDLE
    is_output = is_whole_state and site.place.component == "residual" and site.place.layer == checkpoint.blocks - 1
    is_last = (tokens.sites[site.region] == tokens.prompt.last for item in items for tokens in item.tokens.values())
    return foregone.DONORS_ANSWER if is_output and all(is_last) else foregone.OPEN


def in_a_map(
    items: Sequence[Item], regions: Sequence[str], component: str, checkpoint: Checkpoint, is_whole_state: bool
) -> xr.DataArray:
    """A map's `foregone` variable: what is known beforehand at each region and block."""

    def at(region: str, layer: int) -> str:
        return _known_result(items, NamedSite(region, Site(layer, (), component)), checkpoint, is_whole_state)

    return foregone.variable(regions, range(checkpoint.blocks), at)


def require_a_test(design: Design, items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse a confirmation if a site is idle in every pair, or the sites are in all that a hypothesis is about."""
    remedy = "No confirmation family was scored. Choose another site: `patchstudy map` marks the idle ones."
    for site in design.sites:
        reasons = [why_idle(item, site, checkpoint) for item in items]
        if all(reasons):
            raise Refusal(f"{site} is idle: a swap there cannot move the answer, since {reasons[0]}. {remedy}")
    live = {item.pair.construction for item in items if not _is_idle(item, design.sites, checkpoint)}
    idle = {item.pair.construction for item in items} - live
    for name, hypothesis in design.study.hypotheses.items():
        needed = design.needed_by(hypothesis.contrast)
        if hypothesis.contrast != OVERALL and needed <= idle:
            raise Refusal(
                f"The hypothesis {name} cannot be tested, since the sites are idle in {', '.join(sorted(needed))}: "
                f"a swap there cannot move the answer. {remedy}"
            )


def warnings(design: Design, items: Sequence[Item], checkpoint: Checkpoint) -> Iterator[Deviation]:
    """Warn of pairs in which the design's sites are idle, and of a site that simply gives the donor's answer."""
    idle = sum(_is_idle(item, design.sites, checkpoint) for item in items)
    if idle:
        yield warning(f"in {idle} of {len(items)} pairs the sites are idle, so a swap cannot move the answer")
    for site in design.sites:
        if _known_result(items, site, checkpoint, not design.subspace) == foregone.DONORS_ANSWER:
            yield warning(f"a swap at {site} simply gives the donor's answer, so it says nothing of where that is held")


def _is_idle(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> bool:
    return all(why_idle(item, site, checkpoint) for site in sites)
