"""Refuse to confirm a read, or a hypothesis on reads, whose result is known before any model runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.spec.hypothesis import BASELINE, Hypothesis
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Read
from patchstudy.traces.job.sites import BY_HEAD, EVERY_HEAD, Site

from ...errors import Refusal
from ..design import Design
from ..prompts import Item, Tokens
from . import idle

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_REMEDY = "No confirmation family was scored."


def require_a_test(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> None:
    test = design.reads[name]
    if problem := _why_known(design, test, items, checkpoint):
        raise Refusal(f"{problem}. {_REMEDY}")
    for title, hypothesis in design.study.hypotheses.items():
        is_about_it = hypothesis.estimate != BASELINE and (hypothesis.test or next(iter(design.tests))) == name
        if is_about_it and (problem := _why_no_test(design, test, hypothesis, items)):
            raise Refusal(f"The hypothesis {title} is no test: {problem}. {_REMEDY}")


def _why_known(design: Design, test: Read, items: Sequence[Item], checkpoint: Checkpoint) -> str:
    every = [(item, site) for item in items for site in test.named_sites]
    if all(isinstance(each, Read) and each.keeps_patterns for each in design.tests.values()):
        return "Without --keys a pattern is only shown, and there is nothing to confirm. Add them, or use `explore`"
    if test.given and not any(_is_reached(test, item, site) for item, site in every):
        return f"No given edit comes before {test.where} and changes anything, so none could change what is read there"
    replacing = [each for each in test.given if (each.edit.is_ablation or each.edit.copies_donor) and not each.subspace]
    replaced = [site for patch in replacing for site in patch.named_sites]
    if test.read.is_a_margin and all(idle.covers(item, replaced, site) for item, site in every):
        return f"This test cannot fail: a given edit replaces the very state that is read at {test.where}"
    shares = {share for item, site in every if test.keys for share in _shares(test, item, site, checkpoint)}
    if shares in ({0}, {1}):
        which = "none" if shares == {0} else "all"
        return f"This test cannot fail: {test.keys} has {which} of the tokens that {test.where} can see"
    return ""


def _shares(test: Read, item: Item, site: NamedSite, checkpoint: Checkpoint) -> Iterator[float]:
    """For each of a site's tokens and heads, the share of the tokens that it can attend to that are keys."""
    window = checkpoint.block_windows[site.place.layer]
    heads = range(checkpoint.heads) if site.place.head == EVERY_HEAD else [site.place.head]
    for tokens in item.tokens.values():
        for index in tokens.at(site.region):
            for head in heads:
                seen = set(range(window.first_seen(index), index + 1))
                seen -= _knocked_out(test, tokens, site.place.layer, head, index)
                yield len(seen.intersection(tokens.at(test.keys))) / len(seen)


def _knocked_out(test: Read, tokens: Tokens, layer: int, head: int, index: int) -> set[int]:
    return {
        key
        for patch in test.given
        for site in patch.named_sites
        if patch.keys and site.place.layer == layer and site.place.head in (head, EVERY_HEAD)
        if index in tokens.at(site.region)
        for key in tokens.at(patch.keys)
    }


def _is_reached(test: Read, item: Item, site: NamedSite) -> bool:
    """Whether any given edit can change what is read at a site."""
    for patch in test.given:
        for given in (each for each in patch.named_sites if not idle.is_unchanged(patch, item, each.region)):
            spans = [(tokens.at(given.region), tokens.at(site.region)) for tokens in item.tokens.values()]
            is_earlier = any(edited[0] <= read[-1] for edited, read in spans)
            if given.place.layer < site.place.layer or given.place.component == "embedding":
                is_reached = is_earlier
            elif not _feeds_within_a_block(test, given.place, site.place):
                is_reached = False
            else:  # only keys and values reach another token
                is_there = any(set(edited) & set(read) for edited, read in spans)
                is_reached = is_earlier if given.place.component in ("k", "v") else is_there
            if is_reached:
                return True
    return False


def _feeds_within_a_block(test: Read, given: Site, read: Site) -> bool:
    if given.layer != read.layer:
        return False
    # Heads may share their keys and values.
    is_of_one_head = given.component in ("pattern", "q", "head") and read.component in BY_HEAD
    if is_of_one_head and given.head != read.head and EVERY_HEAD not in (given.head, read.head):
        return False
    return given.point <= read.point if test.read.is_a_margin else given.component in ("pattern", "q", "k")


def _why_no_test(design: Design, test: Read, hypothesis: Hypothesis, items: Sequence[Item]) -> str:
    other = design.reads.get(hypothesis.minus) if hypothesis.minus else None
    if test.read.is_a_margin:
        is_of_both = hypothesis.condition == "both" and len(design.recipients) == 2
        reads = [test, *filter(None, [other])]
        are_shared = all(
            not each.given and idle.is_shared(item, site.region)
            for each in reads
            for site in each.named_sites
            for item in items
        )
        return "the prompts do not differ until after its sites, so their mean is 0" * (is_of_both and are_shared)
    if not other or (other.sites, other.given) != (test.sites, test.given):
        return ""
    for wider, narrower, sign in ((test, other, 1), (other, test, -1)):
        every = (tokens for item in items if item.has_region(other.keys) for tokens in item.tokens.values())
        has_them = all(set(tokens.at(wider.keys)) >= set(tokens.at(narrower.keys)) for tokens in every)
        if has_them and sign * hypothesis.above <= 0:
            return f"{wider.keys} has every token of {narrower.keys}, and so always gets as much attention"
    return ""
