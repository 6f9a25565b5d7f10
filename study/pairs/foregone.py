"""Sites at which an edit's result is known before any model runs.

A site is idle if the edit there cannot move the answer. Where a swap replaces all that the answer is read from, it
gives the donor's answer.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import foregone
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.pairs.hypotheses import BASELINE
from patchstudy.analysis.stamps import EDITS
from patchstudy.traces.job.sites import PROJECTED, Site

from ..errors import Refusal
from ..measure.cells import Cells
from ..measure.sites import NamedSite, parse
from .design import Design
from .intervention import SWAP, Intervention
from .prompts import Item, Tokens

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_BEFORE = "the two prompts do not differ until after it"
_SAME_TOKENS = "the two prompts have the same tokens there, which have not yet read any others"
_SAME_IN_ALL = "every prompt has the same state there"
_TOO_LATE = "no later block carries it to the last token"
_NO_EDGE = "it comes before none of the receivers"
_NO_DOSE = "its only dose is 0"


def _shared(prompts: Sequence[Tokens]) -> int:
    """How many opening tokens these prompts share."""
    return len(os.path.commonprefix([tokens.prompt.tokens for tokens in prompts]))  # noqa: RUF071


def is_shared(item: Item, region: str) -> bool:
    """Whether the region lies before a pair's prompts differ."""
    both = list(item.tokens.values())
    spans = {tokens.at(region) for tokens in both}
    return len(spans) == 1 and max(spans)[-1] < _shared(both)


def _why_alike(item: Item, site: NamedSite) -> str:
    """Why a pair's two states at the site are the same, or "" if they may differ."""
    if is_shared(item, site.region):
        return _BEFORE
    spans = [tokens.span(site.region) for tokens in item.tokens.values()]
    has_same_tokens = len({tuple(span.prompt.tokens[index] for index in span.at) for span in spans}) == 1
    is_first_projection = site.place.layer == 0 and site.place.component in PROJECTED and spans[0].at == spans[1].at
    return _SAME_TOKENS if has_same_tokens and (site.place.component == "embedding" or is_first_projection) else ""


def why_idle(test: Intervention, items: Sequence[Item], site: NamedSite, checkpoint: Checkpoint) -> list[str]:
    """For each pair, why the test's edit at this site cannot move its answers, or "" if it can."""
    if test.doses == (0,):
        return [_NO_DOSE] * len(items)
    reasons = [""] * len(items)
    if test.edit in (SWAP, "steer"):
        alike = [_why_alike(item, site) for item in items]
        if test.edit == SWAP or all(alike):  # steering takes its direction from other pairs
            reasons = alike
    elif test.edit == "mean":
        prompts = [tokens for item in items for tokens in item.tokens.values()]
        span, *other_spans = {tokens.at(site.region) for tokens in prompts}
        is_its_own_mean = not other_spans and (len(span) == 1 or test.takes_means_by_token)
        if len(prompts) > 1 and is_its_own_mean and span[-1] < _shared(prompts):
            reasons = [_SAME_IN_ALL] * len(items)
    fed = [each for each in test.receivers if checkpoint.graph.feeds(site.place, each)]
    if test.to and not fed:
        return [_NO_EDGE] * len(items)
    carriers = (
        [Site(each.layer, (), each.component) for each in fed if each.component != "logits"] if fed else [site.place]
    )
    if any(map(checkpoint.reaches_later_tokens, carriers)):
        return reasons
    is_early = [all(each.at(site.region)[-1] < each.prompt.last for each in item.tokens.values()) for item in items]
    return [reason or (_TOO_LATE if early else "") for reason, early in zip(reasons, is_early, strict=True)]


def has_no_path(test: Intervention, places: Sequence[Site], checkpoint: Checkpoint) -> bool:
    """Whether the test has receivers, and no edge leads to any of them from these places."""
    return bool(test.to) and not any(checkpoint.graph.feeds(place, each) for place in places for each in test.receivers)


def _idle_pairs(
    test: Intervention, items: Sequence[Item], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> list[bool]:
    """For each pair, whether all these sites are idle in it."""
    by_site = [why_idle(test, items, site, checkpoint) for site in sites]
    return [all(reasons) for reasons in zip(*by_site, strict=True)]


def _gives_the_donors(test: Intervention, items: Sequence[Item], site: NamedSite, checkpoint: Checkpoint) -> bool:
    """Whether, in every pair, the edit at this site replaces all that the next token is read from."""
    if test.edit != SWAP or test.subspace or test.to or site.place.component not in ("residual", "embedding"):
        return False
    is_output = site.place.component == "residual" and site.place.layer == checkpoint.blocks - 1

    def replaces_all(item: Item) -> bool:
        base, source = item.tokens.values()
        at = base.at(site.region)
        if is_output:
            return all(tokens.at(site.region)[-1] == tokens.prompt.last for tokens in (base, source))
        if at != source.at(site.region) or base.prompt.last != source.prompt.last:
            return False
        differing = [index for index, token in enumerate(base.prompt.tokens) if token != source.prompt.tokens[index]]
        if site.place.component == "embedding":
            return at[0] <= differing[0] and differing[-1] <= at[-1]
        return site.region.endswith(".all") and at[0] <= differing[0] and at[-1] == base.prompt.last

    return all(map(replaces_all, items))


def in_a_map(
    test: Intervention,
    items: Sequence[Item],
    regions: Sequence[str],
    windows: Cells[list[Site]],
    checkpoint: Checkpoint,
) -> xr.DataArray:
    """A map's `foregone` variable: what is known beforehand at each region and block."""
    by_layer = {labels["layer"]: places for labels, places in windows}  # a block's heads are all alike in this
    having = {region: [item for item in items if item.has_region(region)] for region in regions}

    def at(region: str, layer: int) -> str:
        sites = [NamedSite(region, place) for place in by_layer[layer]]
        if all(_idle_pairs(test, having[region], sites, checkpoint)):
            return foregone.IDLE
        is_donors = any(_gives_the_donors(test, having[region], site, checkpoint) for site in sites)
        return foregone.DONORS_ANSWER if is_donors else foregone.OPEN

    return foregone.variable(regions, list(by_layer), at)


def require_a_test(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse a confirmation if a site is idle in every pair, or the sites are in all that a hypothesis is about.

    A range of blocks is idle only if all of it is.
    """
    test = design.tests[name]
    edit = EDITS[test.edit]
    remedy = "No confirmation family was scored. Choose another site: `patchstudy map` marks the idle ones."
    for written in test.written:
        sites = parse(written)
        if all(_idle_pairs(test, items, sites, checkpoint)):
            reason = why_idle(test, items, sites[0], checkpoint)[0]
            raise Refusal(f"{written} is idle: {edit} there cannot move the answer, since {reason}. {remedy}")
    is_idle = _idle_pairs(test, items, test.sites, checkpoint)
    live = {item.pair.construction for item, idle in zip(items, is_idle, strict=True) if not idle}
    idle = {item.pair.construction for item in items} - live
    for title, hypothesis in design.study.hypotheses.items():
        needed = design.needed_by(hypothesis.contrast)
        is_of_this_test = hypothesis.estimate != BASELINE and (
            len(design.tests) == 1 or name in (hypothesis.test, hypothesis.minus)
        )
        if is_of_this_test and hypothesis.contrast != OVERALL and needed <= idle:
            raise Refusal(
                f"The hypothesis {title} cannot be tested, since the sites are idle in {', '.join(sorted(needed))}: "
                f"{edit} there cannot move the answer. {remedy}"
            )


def warnings(name: str, test: Intervention, items: Sequence[Item], checkpoint: Checkpoint) -> Iterator[Deviation]:
    """Warn of pairs in which a test's sites are idle, and of a site that simply gives the donor's answer."""
    idle = sum(_idle_pairs(test, items, test.sites, checkpoint))
    if idle:
        sites = f"the sites of “{name}”" if name else "the sites"
        yield warning(f"in {idle} of {len(items)} pairs {sites} are idle, so {EDITS[test.edit]} cannot move the answer")
    for written in test.written:
        if any(_gives_the_donors(test, items, site, checkpoint) for site in parse(written)):
            yield warning(
                f"a swap at {written} simply gives the donor's answer, so it says nothing of where that is held"
            )
