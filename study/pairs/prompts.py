"""Pairs as tokens, with each region's site in each prompt's own tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
_AT_ONCE = 500  # pairs in one call to the tokenizer
_MOST_NAMED = 2_000  # pairs in a refusal


@dataclass(frozen=True, slots=True)
class Tokens:
    """One prompt of a pair."""

    prompt: Prompt
    sites: dict[str, int]  # each region's position in the prompt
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
    """A pair, with its two prompts as tokens."""

    pair: Pair
    tokens: dict[str, Tokens]  # by condition

    @property
    def has_one_token_answers(self) -> bool:
        return all(len(answer.tokens) == 1 for tokens in self.tokens.values() for answer in tokens.candidates)

    @property
    def has_an_answer_apart(self) -> bool:
        return any(tokens.is_apart for tokens in self.tokens.values())

    def has_region(self, region: str) -> bool:
        return region in self.tokens["base"].sites


def build(design: Design, pairs: Sequence[Pair], checkpoint: Checkpoint, sites: Sequence[NamedSite] = ()) -> list[Item]:
    """Tokenize these pairs. If any cannot be used, or cannot be patched at these sites, refuse and name them all."""
    bos = checkpoint.tokenizer.bos_token_id
    encoder = Encoder(checkpoint, () if bos is None else (bos,), design.chat)
    items, problems = [], []
    for start in range(0, len(pairs), _AT_ONCE):
        chunk = pairs[start : start + _AT_ONCE]
        given = {pair.number: _prompts_as_given(pair, encoder, design) for pair in chunk}
        encoder.prepare(text for pair in chunk for text in _texts_to_encode(pair, given[pair.number]))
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
    apart = [item.pair.name for item in items if item.has_an_answer_apart]
    if not apart:
        return []
    return [
        note(
            f"A token of {model} would span a prompt and its answer, so the answer was tokenized alone, with no space "
            f"added, in {len(apart)} of {len(items)} pairs: {listed(apart)}"
        )
    ]


def _prompts_as_given(pair: Pair, encoder: Encoder, design: Design) -> dict[str, Marked]:
    """The pair's prompts as the tokenizer is given them, by condition."""
    given = {}
    for condition, prompt in pair.prompts.items():
        text = _without_bos(prompt.text, encoder)
        removed = len(prompt.text) - len(text)
        plain = Marked(text, {region: stop - removed for region, stop in prompt.stops.items()})
        given[condition] = _in_chat_template(plain, encoder, design.text_rule) if design.chat else plain
    return given


def _in_chat_template(prompt: Marked, encoder: Encoder, rule: Rule) -> Marked:
    """Make the prompt's last line the start of the model's turn, and the rest the user's. Regions move to match."""
    frame = encoder.frame
    users_turn, _, models_turn = prompt.text.rpartition("\n")
    before_models_turn = frame.opening + (users_turn if rule is Rule.EXACT else users_turn.rstrip()) + frame.handover
    stops = {}
    for region, stop in prompt.stops.items():
        if stop <= len(users_turn):
            stops[region] = len(frame.opening) + stop
        else:
            stop_in_turn = stop - len(users_turn) - len("\n")
            stops[region] = len(before_models_turn) + stop_in_turn
    return Marked(before_models_turn + models_turn, stops)


def _texts_to_encode(pair: Pair, given: dict[str, Marked]) -> Iterator[str]:
    """Each prompt alone, and with each answer."""
    for prompt in given.values():
        yield prompt.text
        for answer in pair.answers.values():
            yield prompt.text + answer


def _item(pair: Pair, given: dict[str, Marked], encoder: Encoder, design: Design, sites: Sequence[NamedSite]) -> Item:
    """Tokenize one pair, whose prompts are `given`. Raises `Misaligned` with the first reason that it is unusable."""
    if pair.fault:
        raise Misaligned(pair.fault)
    if design.chat and not all("\n" in prompt.text for prompt in pair.prompts.values()):
        raise Misaligned("with --chat a prompt needs two lines or more, since its last begins the model's turn")
    if design.text_rule in (Rule.DEFAULT, Rule.WORDS):
        _refuse_markers(pair, encoder)
    item = Item(pair, {condition: _tokens(prompt, pair, encoder) for condition, prompt in given.items()})
    if len({tokens.prompt for tokens in item.tokens.values()}) == 1:
        raise Misaligned("its two prompts give identical tokens")
    for tokens in item.tokens.values():
        if len({answer.tokens for answer in tokens.candidates}) == 1:
            raise Misaligned("its two answers give identical tokens")
        _require_sites(tokens, sites)
    return item


def _require_sites(tokens: Tokens, sites: Sequence[NamedSite]) -> None:
    """Refuse a prompt that lacks a site's region, or in which two of the sites are the same state."""
    taken: dict[tuple[object, int], NamedSite] = {}  # by place in the model and position in the prompt
    for site in sites:
        if site.region not in tokens.sites:
            raise Misaligned(f"it has no region {site.region}")
        first = taken.setdefault((site.place, tokens.sites[site.region]), site)
        if first != site:
            raise Misaligned(f"{first} and {site} are one token in it, so give only one of them")


def _tokens(prompt: Marked, pair: Pair, encoder: Encoder) -> Tokens:
    """Tokenize one prompt and both answers after it, and find each region's last token."""
    encoded = encoder.encode(prompt.text)
    if any(stop <= 0 for stop in prompt.stops.values()) and not encoder.lead:
        raise Misaligned("a region holds only the BOS, and this tokenizer has none")
    sites = {}
    for region, stop in prompt.stops.items():
        holds_only_bos = stop == 0
        sites[region] = 0 if holds_only_bos else encoded.last_token(stop, whole=region != CHANGED)
    sites[END] = encoded.prompt.last
    candidates = []
    is_apart = False
    for condition, answer in pair.answers.items():
        try:
            tokens = encoder.continuation(encoded, answer)
        except SpansTheJoin:
            tokens = encoder.continuation_apart(encoded, answer)
            is_apart = True
        candidates.append(Candidate(condition, tokens))
    return Tokens(encoded.prompt, sites, tuple(candidates), is_apart)


def _refuse_markers(pair: Pair, encoder: Encoder) -> None:
    """Refuse a pair that holds what looks like a special token. Another tokenizer's would be scored as its spelling."""
    prompts = [_without_bos(prompt.text, encoder) for prompt in pair.prompts.values()]
    if marker := MARKER.search("\n".join([*prompts, *pair.answers.values()])):
        raise Misaligned(f"{marker[0]} stands for a special token: delete it, or add --text exact if it is text")


def _without_bos(text: str, encoder: Encoder) -> str:
    """Remove an opening BOS, this tokenizer's or CausalGym's, since the encoder adds one anyway."""
    for bos in (encoder.tokenizer.bos_token, _CAUSALGYM_BOS):
        if bos and text.startswith(bos):
            return text.removeprefix(bos)
    return text
