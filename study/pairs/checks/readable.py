"""Refuse a read that a table, a pair or a model cannot give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs.tasks import FACT, TWO_ANSWERS
from patchstudy.analysis.spec import reads
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Read
from patchstudy.traces.job.reads import AnyOf
from patchstudy.traces.job.sites import EVERY_HEAD, FEATURES

from ...errors import Refusal
from ...measure.fits.fitting import MOST_NUMBERS
from ...measure.sites import require_component, require_site
from .. import prompts
from ..design import Design
from ..passes import patterns
from ..prompts import Item
from . import meaning

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_of_table(design: Design, test: Read) -> None:
    meaning.require_of_table(design, test.setting)
    meaning.require_keys(design, test.keys)
    tasks = {reads.LENS: (TWO_ANSWERS, FACT), reads.DIRECT: (TWO_ANSWERS,)}
    if design.task not in tasks.get(test.read, (design.task,)):
        raise Refusal(f"The {test.read.noun} is of one answer against another, and this table has no rival answer.")
    if test.read != reads.DIRECT:
        return
    for site in (site for patch in test.given for site in patch.named_sites):
        if site.place.component in ("residual", "attention", *FEATURES):
            raise Refusal(
                f"A given edit of {site} replaces what earlier senders added, so they have no direct attribution. "
                "Give edits of heads or MLPs."
            )
    attentions = {site.place.layer for site in test.named_sites if site.place.component == "attention"}
    if twice := [
        site for site in test.named_sites if site.place.component == "head" and site.place.layer in attentions
    ]:
        raise Refusal(f"{twice[0]} is part of its block's attention, so it would count twice. Give one of them.")


def require_of_model(test: Read, sites: Sequence[NamedSite], items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse what this model, or its tokens for these pairs, cannot give."""
    model = f"{checkpoint.source.location} ({checkpoint.architecture})"
    require_component("pattern" if test.read == reads.ATTENTION else "final norm", checkpoint)
    for site in sites:
        require_site(site, checkpoint)
    for patch in test.given:
        meaning.require_of_model(patch, patch.named_sites, checkpoint)
    why = checkpoint.why_no_graph or ("" if checkpoint.layout["final_norm"] else "more than a norm follows its blocks")
    if test.read == reads.DIRECT and why:
        raise Refusal(f"{model} has no direct attribution, since {why}. The lens works.")
    if test.keeps_patterns:
        _require_room_for_patterns(sites, items)
    problems = [f"{item.pair.name}: {problem}" for item in items if (problem := _problem(test, item))]
    prompts.refuse(problems, len(items), checkpoint)
    patterns.require_of_pairs(test.setting, [], items, checkpoint)


def _problem(test: Read, item: Item) -> str:
    if test.keys and not item.has_region(test.keys):
        return f"it has no {test.keys} to attend to"
    for tokens in item.tokens.values():
        if test.keys:
            try:
                tokens.at(test.keys)
            except prompts.Misaligned as problem:
                return str(problem)
        if test.read.is_a_margin and any(isinstance(each, AnyOf) for each in tokens.candidates):
            return f"the {test.read.noun} takes one token for each answer, and so no set"
        firsts = [tokens.answer(each.name)[0] for each in tokens.candidates]
        if test.read.is_a_margin and len(set(firsts)) < len(firsts):
            return f"its answers begin with the same token, so the {test.read.noun} cannot tell them apart"
    return ""


def _require_room_for_patterns(sites: Sequence[NamedSite], items: Sequence[Item]) -> None:
    if any(site.place.head == EVERY_HEAD for site in sites):
        raise Refusal("Without --keys each head's whole pattern is kept, so name each head, as in prompt.all@9.9.")
    if len(items) * len(items[0].tokens) * len(sites) * prompts.longest(items) ** 2 > MOST_NUMBERS:
        raise Refusal(
            f"These patterns would pass the limit of {MOST_NUMBERS:,} numbers. Add --keys, or take fewer heads."
        )
