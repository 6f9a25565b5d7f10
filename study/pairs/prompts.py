"""Pairs as tokens, with each region's site in each prompt's own tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchstudy.analysis.deviations import Deviation, note
from patchstudy.analysis.wording.phrases import listed
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.reads import Candidate

from ..errors import refuse_any
from ..inputs.text import MARKER, Rule
from ..inputs.tokens import Encoder, Misaligned, SpansTheJoin
from ..measure.sites import NamedSite
from .design import Design
from .table.marks import CHANGED, END, Marked
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_CAUSALGYM_BOS = "<|endoftext|>"
_AT_ONCE, _MOST_NAMED = 500, 2_000  # pairs in one call to the tokenizer, and in a refusal


@dataclass(frozen=True, slots=True)
class Tokens:
    """One prompt of a pair."""

    prompt: Prompt
    sites: dict[str, int]  # by region
    candidates: tuple[Candidate, ...]  # the base's answer, and the source's
    is_apart: bool  # a token would have spanned the join, so an answer was tokenized by itself

    def span(self, region: str) -> Span:
        """The token of this prompt that a patch at the region reads or replaces."""
        return Span(self.prompt, (self.sites[region],))

    def first_site(self, regions: Sequence[str]) -> int:
        """The position of the earliest of these regions' sites."""
        return min(self.sites[region] for region in regions)

    def answer(self, condition: str) -> tuple[int, ...]:
        """The base's or the source's answer, as tokens that follow this prompt."""
        return next(candidate.tokens for candidate in self.candidates if candidate.name == condition)


@dataclass(frozen=True, slots=True)
class Item:
    pair: Pair
    tokens: dict[str, Tokens]  # by condition

    @property
    def has_one_token_answers(self) -> bool:
        return all(len(answer.tokens) == 1 for tokens in self.tokens.values() for answer in tokens.candidates)

    def has_region(self, region: str) -> bool:
        return region in self.tokens["base"].sites


def build(design: Design, pairs: Sequence[Pair], checkpoint: Checkpoint, sites: Sequence[NamedSite] = ()) -> list[Item]:
    """Refuses, naming every pair that cannot be used, or that cannot be patched at these sites."""
    bos = checkpoint.tokenizer.bos_token_id
    encoder, items, problems = Encoder(checkpoint, () if bos is None else (bos,), design.chat), [], []
    for start in range(0, len(pairs), _AT_ONCE):
        chunk = pairs[start : start + _AT_ONCE]
        given = {p.number: {c: _as_given(own, encoder, design) for c, own in p.prompts.items()} for p in chunk}
        encoder.prepare(
            own.text + answer for p in chunk for own in given[p.number].values() for answer in ("", *p.answers.values())
        )
        for pair in chunk:
            try:
                items.append(_item(pair, given[pair.number], encoder, design, sites))
            except Misaligned as problem:
                problems.append(f"{pair.name}: {problem}")
    heading = f"{len(problems)} of {len(pairs)} pairs cannot be used with {checkpoint.source.location}, and none is"
    refuse_any(f"{heading} dropped silently. Mend or delete them:", problems, most=_MOST_NAMED)
    return items


def disclosures(items: Sequence[Item], model: str) -> list[Deviation]:
    """What a result must say about how its pairs were tokenized."""
    apart = [item.pair.name for item in items if any(tokens.is_apart for tokens in item.tokens.values())]
    if not apart:
        return []
    return [
        note(
            f"A token of {model} would span a prompt and its answer, so the answer was tokenized alone, with no space "
            f"added, in {len(apart)} of {len(items)} pairs: {listed(apart)}"
        )
    ]


def _as_given(prompt: Marked, encoder: Encoder, design: Design) -> Marked:
    """The text for the tokenizer. A BOS at its start is the one that is added anyway."""
    text = _without_bos(prompt.text, encoder)
    stops = {name: stop - (len(prompt.text) - len(text)) for name, stop in prompt.stops.items()}
    if not design.chat:
        return Marked(text, stops)
    frame, (asked, _, begun) = encoder.frame, text.rpartition("\n")
    before = frame.opening + (asked if design.text_rule is Rule.EXACT else asked.rstrip()) + frame.handover
    shifts = {False: len(frame.opening), True: len(before) - len(asked) - 1}
    return Marked(before + begun, {name: stop + shifts[stop > len(asked)] for name, stop in stops.items()})


def _item(pair: Pair, given: dict[str, Marked], encoder: Encoder, design: Design, sites: Sequence[NamedSite]) -> Item:
    if pair.fault:
        raise Misaligned(pair.fault)
    if design.chat and not all("\n" in own.text for own in pair.prompts.values()):
        raise Misaligned("with --chat a prompt needs two lines or more, since its last begins the model's turn")
    if design.text_rule in (Rule.DEFAULT, Rule.WORDS):
        _refuse_markers(pair, encoder)
    item = Item(pair, {condition: _tokens(own, pair, encoder) for condition, own in given.items()})
    if len({own.prompt for own in item.tokens.values()}) == 1:
        raise Misaligned("its two prompts give identical tokens")
    for own in item.tokens.values():
        if len({each.tokens for each in own.candidates}) == 1:
            raise Misaligned("its two answers give identical tokens")
        taken: dict[tuple[object, int], NamedSite] = {}
        for site in sites:
            if site.region not in own.sites:
                raise Misaligned(f"it has no region {site.region}")
            if (other := taken.setdefault((site.place, own.sites[site.region]), site)) != site:
                raise Misaligned(f"{other} and {site} are one token in it, so give only one of them")
    return item


def _tokens(prompt: Marked, pair: Pair, encoder: Encoder) -> Tokens:
    encoded = encoder.encode(prompt.text)
    if any(stop <= 0 for stop in prompt.stops.values()) and not encoder.lead:
        raise Misaligned("a region holds only the BOS, and this tokenizer has none")
    sites = {name: stop and encoded.last_token(stop, whole=name != CHANGED) for name, stop in prompt.stops.items()}
    candidates, is_apart = [], False
    for name, answer in pair.answers.items():
        try:
            tokens = encoder.continuation(encoded, answer)
        except SpansTheJoin:
            tokens, is_apart = encoder.continuation_apart(encoded, answer), True
        candidates.append(Candidate(name, tokens))
    return Tokens(encoded.prompt, sites | {END: encoded.prompt.last}, tuple(candidates), is_apart)


def _refuse_markers(pair: Pair, encoder: Encoder) -> None:
    """Another tokenizer's special token would be scored as its spelling."""
    prompts = [_without_bos(prompt.text, encoder) for prompt in pair.prompts.values()]
    if marker := MARKER.search("\n".join([*prompts, *pair.answers.values()])):
        raise Misaligned(f"{marker[0]} stands for a special token: delete it, or add --text exact if it is text")


def _without_bos(text: str, encoder: Encoder) -> str:
    marks = filter(None, (encoder.tokenizer.bos_token, _CAUSALGYM_BOS))
    return text.removeprefix(next((mark for mark in marks if text.startswith(mark)), ""))
