"""Sites at which an edit cannot move the answer, whatever the model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.sites import PROJECTED, Site

from ..design import Design
from ..prompts import Item, Tokens
from . import levelling

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_BEFORE = "the two prompts do not differ until after it"
_SAME_TOKENS = "the two prompts have the same tokens there, which have not yet read any others"
_SAME_IN_ALL = "every prompt has the same state there"
_TOO_LATE = "no later block carries it to the last token"
_NO_EDGE = "it comes before none of the receivers"
_NOT_REACHED = "no given edit comes before it"
_KEYS_LATER = "its keys come after it"
_MADE_ALIKE = "the given edits leave no difference between the prompts"
_NO_DOSE = "its only dose is 0"


def _shared(prompts: Sequence[Tokens]) -> int:
    """How many opening tokens these prompts share."""
    return len(os.path.commonprefix([tokens.prompt.tokens for tokens in prompts]))  # noqa: RUF071


def is_shared(item: Item, region: str) -> bool:
    """Whether the region lies before a pair's prompts differ."""
    both = list(item.tokens.values())
    spans = {tokens.at(region) for tokens in both}
    return len(spans) == 1 and max(spans)[-1] < _shared(both)


def is_unchanged(test: Patch, item: Item, region: str) -> bool:
    """Whether, in any block, the test's edit at this region would write back the states that are there."""
    if test.keys:
        return not _comes_by(item, test.keys, region)
    if test.edit.needs_given:
        return not any(_comes_by(item, each, region) for each in test.given_regions)
    return test.edit.copies_donor and is_shared(item, region) and not _given_parts_them(test, item, region)


def _comes_by(item: Item, given_region: str, region: str) -> bool:
    """Whether, in either prompt, one region begins before another ends."""
    return any(tokens.at(given_region)[0] <= tokens.at(region)[-1] for tokens in item.tokens.values())


def _given_parts_them(test: Patch, item: Item, region: str) -> bool:
    """Whether a given edit may make the recipient differ from the donor, by the end of this region."""
    return any(
        not (patch.edit.changes_the_model and len({tokens.at(each) for tokens in item.tokens.values()}) == 1)
        for patch in test.given
        for each in (*patch.regions, *filter(None, [patch.keys]))
        if _comes_by(item, each, region)
    )


def is_reached_by_given(test: Patch, item: Item, site: NamedSite) -> bool:
    """Whether any given edit is made early enough, in the model and in the prompt, to change the state at a site."""
    every = (each for patch in test.given for each in patch.named_sites)
    return any(each.place.point <= site.place.point and _comes_by(item, each.region, site.region) for each in every)


def covers(item: Item, sites: Sequence[NamedSite], site: NamedSite) -> bool:
    """Whether, in both prompts, these sites have every token of another, in its part of the model."""
    ours = set(site.place.units)
    regions = [
        each.region
        for each in sites
        if each.place.whole == site.place.whole and (not each.place.units or (ours and ours <= set(each.place.units)))
    ]
    return all(
        set(tokens.at(site.region)) <= {index for region in regions for index in tokens.at(region)}
        and (any(map(tokens.is_onward, regions)) or not tokens.is_onward(site.region))
        for tokens in item.tokens.values()
    )


def is_made_already(test: Patch, items: Sequence[Item], sites: Sequence[NamedSite]) -> bool:
    """Whether a given ablation has these sites already, so that to repeat it, or to swap them, changes nothing."""
    ablations = [patch for patch in test.given if patch.edit.is_ablation and not patch.subspace]
    ablations += [patch for patch in test.given if patch.keys and patch.keys == test.keys]
    made = [
        site for patch in ablations if test.edit.copies_donor or patch.edit == test.edit for site in patch.named_sites
    ]
    return bool(made) and all(covers(item, made, site) for item in items for site in sites)


def _why_alike(item: Item, site: NamedSite) -> str:
    """Why a pair's two states at the site are the same, or "" if they may differ."""
    if is_shared(item, site.region):
        return _BEFORE
    spans = [tokens.span(site.region) for tokens in item.tokens.values()]
    has_same_tokens = len({tuple(span.prompt.tokens[index] for index in span.at) for span in spans}) == 1
    is_first_projection = site.place.layer == 0 and site.place.component in PROJECTED and spans[0].at == spans[1].at
    return _SAME_TOKENS if has_same_tokens and (site.place.component == "embedding" or is_first_projection) else ""


def why_idle(design: Design, test: Patch, items: Sequence[Item], site: NamedSite, checkpoint: Checkpoint) -> list[str]:
    """For each pair, why the test's edit at this site cannot move its answers, or "" if it can."""
    if test.dose == (0,):
        return [_NO_DOSE] * len(items)
    reasons = [""] * len(items)
    if test.keys:
        reasons = ["" if _comes_by(item, test.keys, site.region) else _KEYS_LATER for item in items]
    elif test.edit.needs_given:
        reasons = ["" if is_reached_by_given(test, item, site) else _NOT_REACHED for item in items]
    elif test.edit.copies_donor:
        reasons = ["" if _given_parts_them(test, item, site.region) else _why_alike(item, site) for item in items]
        if test.given:
            are_alike = (levelling.leaves_no_difference(item, (), test.given, checkpoint) for item in items)
            reasons = [_MADE_ALIKE if alike else reason for reason, alike in zip(reasons, are_alike, strict=True)]
    elif test.needs_source:  # steering takes its direction from other pairs
        alike = [_why_alike(item, site) for item in items]
        reasons = alike if all(alike) else reasons
    elif test.edit == edits.MEAN and not any(is_reached_by_given(test, item, site) for item in items):
        prompts = [tokens for item in items for tokens in item.tokens.values()]
        span, *other_spans = {tokens.at(site.region) for tokens in prompts}
        is_its_own_mean = not other_spans and (len(span) == 1 or design.takes_means_by_token(test))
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


def has_no_path(test: Patch, places: Sequence[Site], checkpoint: Checkpoint) -> bool:
    """Whether the test has receivers, and no edge leads to any of them from these places."""
    return bool(test.to) and not any(checkpoint.graph.feeds(place, each) for place in places for each in test.receivers)


def in_pairs(
    design: Design, test: Patch, items: Sequence[Item], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> list[bool]:
    """For each pair, whether all these sites are idle in it."""
    by_site = [why_idle(design, test, items, site, checkpoint) for site in sites]
    return [all(reasons) for reasons in zip(*by_site, strict=True)]
