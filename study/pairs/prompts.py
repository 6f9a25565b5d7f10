"""Pairs as tokens, with each region in each prompt's own tokens."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from patchstudy.analysis.deviations import Deviation, note
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.sites import BOS, EVERYWHERE, NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.analysis.wording.phrases import listed
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.reads import AnyOf, Candidate
from patchstudy.traces.job.sites import EVERY_HEAD, FEATURES

from ..errors import refuse_any
from ..inputs.text import MARKER, Rule
from ..inputs.tokens import Encoder, Misaligned, SpansTheJoin
from .design import Design
from .table import token_ids
from .table.marks import CHANGED, END, PROMPT, Marked
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_CAUSALGYM_BOS = "<|endoftext|>"
_AT_ONCE = 1_000  # answers in one call to the tokenizer
_MOST_NAMED = 2_000  # pairs in a refusal


@dataclass(frozen=True, slots=True)
class Tokens:
    """One prompt of a pair."""

    prompt: Prompt
    stops: dict[str, int]  # the position of each region's last token
    starts: dict[str, int | None]  # and of its first, unless that token begins in the text before it
    after_bos: int  # the position of the first token that is not the BOS
    candidates: tuple[Candidate | AnyOf, ...]  # the base's answer and the source's, or else the one answer
    is_apart: bool  # a token would have spanned the join, so an answer was tokenized by itself
    has_everywhere: bool  # as it does, unless its table marks a region of that name

    def is_onward(self, region: str) -> bool:
        """Whether an edit at the region goes on through the tokens that follow the prompt."""
        return region == EVERYWHERE and self.has_everywhere

    def has(self, region: str) -> bool:
        """Whether it has a site's region, which may end in `.first` or `.all`, or count tokens from the end."""
        if region.startswith("-"):
            return len(self.prompt.tokens) + int(region) >= self.after_bos
        if region == BOS and BOS not in self.stops:
            return self.after_bos > 0
        return region.partition(".")[0] in self.stops or self.is_onward(region)

    def at(self, region: str) -> tuple[int, ...]:
        """The positions that a patch at the region reads or replaces. Raises Misaligned."""
        if region.startswith("-"):
            return (len(self.prompt.tokens) + int(region),)
        if self.is_onward(region):
            return tuple(range(self.after_bos, len(self.prompt.tokens)))
        if region == BOS and BOS not in self.stops:
            return (0,)
        name, _, extent = region.partition(".")
        if not extent:
            return (self.stops[name],)
        start = self.starts[name]
        if start is None:
            raise Misaligned(f"the first token of its region {name} begins in the text before it")
        return (start,) if extent == "first" else tuple(range(start, self.stops[name] + 1))

    def span(self, region: str) -> Span:
        return Span(self.prompt, self.at(region))

    def first_site(self, regions: Sequence[str]) -> int:
        """The earliest position of any of these regions' sites."""
        return min(self.at(region)[0] for region in regions)

    def members(self, name: str) -> tuple[tuple[int, ...], ...]:
        """Each member of the answer of this name, as tokens that follow this prompt."""
        [read] = [candidate for candidate in self.candidates if candidate.name == name]
        return read.members if isinstance(read, AnyOf) else (read.tokens,)

    def answer(self, name: str) -> tuple[int, ...]:
        """The answer of this name, or the first of its set."""
        return self.members(name)[0]

    @property
    def every_member(self) -> list[tuple[int, ...]]:
        return [member for candidate in self.candidates for member in self.members(candidate.name)]


@dataclass(frozen=True, slots=True)
class Item:
    """A pair, with its prompts as tokens."""

    pair: Pair
    tokens: dict[str, Tokens]  # by condition

    @property
    def has_one_token_answers(self) -> bool:
        """Whether each answer is one token, and no set."""
        answers = (answer for tokens in self.tokens.values() for answer in tokens.candidates)
        return all(isinstance(answer, Candidate) and len(answer.tokens) == 1 for answer in answers)

    @property
    def has_an_answer_apart(self) -> bool:
        return any(tokens.is_apart for tokens in self.tokens.values())

    def has_region(self, region: str) -> bool:
        return all(tokens.has(region) for tokens in self.tokens.values())


def build(design: Design, pairs: Sequence[Pair], checkpoint: Checkpoint, test: Patch | None = None) -> list[Item]:
    """Tokenize these pairs. If any cannot be used, or cannot take this test, refuse and name them all."""
    if design.presumes_gpt2:
        token_ids.require_gpt2s(design.table, checkpoint)
    bos = checkpoint.tokenizer.bos_token_id
    encoder = Encoder(checkpoint, (bos,) if design.bos and bos is not None else (), design.chat)
    items, problems = [], []
    at_once = max(1, _AT_ONCE // max([2, *(len(_every_member(pair)) for pair in pairs)]))
    for start in range(0, len(pairs), at_once):
        chunk = pairs[start : start + at_once]
        given = {pair.number: _prompts_as_given(pair, encoder, design) for pair in chunk}
        encoder.prepare(text for pair in chunk for text in _texts_to_encode(pair, given[pair.number]))
        for pair in chunk:
            try:
                items.append(_item(pair, given[pair.number], encoder, design))
                if test:
                    _require_sites(items[-1], test)
            except Misaligned as problem:
                problems.append(f"{pair.name}: {problem}")
    refuse(problems, len(pairs), checkpoint)
    return items


def require_regions(items: Sequence[Item], regions: Sequence[str], edit: edits.Edit, checkpoint: Checkpoint) -> None:
    """Refuse, and name, the pairs that have one of a map's regions but cannot take this edit there."""
    problems = []
    for item in items:
        try:
            for region in filter(item.has_region, regions):
                _require_span(item, region, edit)
        except Misaligned as problem:
            problems.append(f"{item.pair.name}: {problem}")
    refuse(problems, len(items), checkpoint)


def refuse(problems: list[str], pairs: int, checkpoint: Checkpoint) -> None:
    """Refuse if any of so many pairs has a problem, and name them all."""
    heading = f"{len(problems)} of {pairs} pairs cannot be used with {checkpoint.source.location}, and none is"
    refuse_any(f"{heading} dropped silently. Mend or delete them:", problems, most=_MOST_NAMED)


def disclosures(items: Sequence[Item], model: str) -> list[Deviation]:
    """What a result must say about how its pairs were tokenized."""
    apart = [item.pair.name for item in items if item.has_an_answer_apart]
    if not apart:
        return []
    return [
        note(
            f"A token of {model} would span a prompt and an answer, so that answer was tokenized alone, with no space "
            f"added, in {len(apart)} of {len(items)} pairs: {listed(apart)}"
        )
    ]


def _prompts_as_given(pair: Pair, encoder: Encoder, design: Design) -> dict[str, Marked]:
    """The pair's prompts as the tokenizer is given them, by condition."""
    given = {}
    for condition, prompt in pair.prompts.items():
        text = _without_bos(prompt.text, encoder)
        removed = len(prompt.text) - len(text)
        plain = prompt.moved(text, partial(operator.add, -removed))
        given[condition] = _in_chat_template(plain, encoder, design.text_rule) if design.chat else plain
    return given


def _in_chat_template(prompt: Marked, encoder: Encoder, rule: Rule) -> Marked:
    """Make the prompt's last line the start of the model's turn, and the rest the user's. Regions move to match."""
    frame = encoder.frame
    users_turn, _, models_turn = prompt.text.rpartition("\n")
    before_models_turn = frame.opening + (users_turn if rule is Rule.EXACT else users_turn.rstrip()) + frame.handover

    def place_of(character: int) -> int:
        if character < len(users_turn):
            return len(frame.opening) + character
        return len(before_models_turn) + character - len(users_turn) - len("\n")

    return prompt.moved(before_models_turn + models_turn, place_of)


def _texts_to_encode(pair: Pair, given: dict[str, Marked]) -> Iterator[str]:
    """Each prompt alone, and with each answer."""
    for prompt in given.values():
        yield prompt.text
        for member in _every_member(pair):
            yield prompt.text + member


def _every_member(pair: Pair) -> list[str]:
    return [member for answer in pair.answers.values() for member in answer.members]


def _item(pair: Pair, given: dict[str, Marked], encoder: Encoder, design: Design) -> Item:
    """Tokenize one pair, whose prompts are `given`. Raises `Misaligned` with the first reason that it is unusable."""
    if pair.fault:
        raise Misaligned(pair.fault)
    if design.chat and not all("\n" in prompt.text for prompt in pair.prompts.values()):
        raise Misaligned("with --chat a prompt needs two lines or more, since its last begins the model's turn")
    if design.text_rule in (Rule.DEFAULT, Rule.WORDS):
        _refuse_markers(pair, encoder)
    item = Item(pair, {condition: _tokens(prompt, pair, encoder, design.marked) for condition, prompt in given.items()})
    if len({tokens.prompt for tokens in item.tokens.values()}) < len(item.tokens):
        raise Misaligned("its two prompts give identical tokens")
    in_prompts = {token for tokens in item.tokens.values() for token in tokens.prompt.tokens}
    token_ids.require_theirs(pair, in_prompts, encoder.checkpoint)
    for tokens in item.tokens.values():
        _require_distinct_answers(tokens, encoder)
    return item


def _require_distinct_answers(tokens: Tokens, encoder: Encoder) -> None:
    """Refuse two answers that are the same tokens and, among sets, a member whose tokens begin another's."""
    members = sorted(tokens.every_member)
    has_a_set = any(isinstance(candidate, AnyOf) for candidate in tokens.candidates)
    for one, other in itertools.pairwise(members):
        if one == other:
            raise Misaligned(
                "two of its answers give identical tokens" if has_a_set else "its two answers give identical tokens"
            )
        if has_a_set and other[: len(one)] == one:
            shorter, longer = encoder.tokenizer.decode(one), encoder.tokenizer.decode(other)
            raise Misaligned(f"its answer {shorter!r:.40} begins {longer!r:.40}, which would then count twice")


def _require_sites(item: Item, test: Patch) -> None:
    """Refuse a pair that lacks a site's region, or cannot take the edit there, or in which two sites overlap.

    A test's site may overlap a given edit's, which comes first.
    """
    for patch in (test, *test.given):
        for region in patch.regions:
            if not item.has_region(region):
                name = region.partition(".")[0]
                raise Misaligned(f"it has no {'token' if region.startswith('-') else 'region'} {name}")
            _require_span(item, region, patch.edit)
        if patch.keys:
            if not item.has_region(patch.keys):
                raise Misaligned(f"it has no {patch.keys} to knock out")
            _require_span(item, patch.keys, patch.edit)
    _require_apart(item, test.named_sites, "")
    _require_apart(
        item, [site for patch in test.given for site in patch.named_sites if not patch.keys], "the given edits at "
    )


def _require_apart(item: Item, sites: Sequence[NamedSite], whose: str) -> None:
    whole = {site.place.layer for site in sites if site.place.head == EVERY_HEAD}  # blocks that have all their patterns
    for tokens in item.tokens.values():
        taken: dict[tuple[object, int], int] = {}  # by place in the model and position in the prompt
        for number, site in enumerate(sites):
            for position in tokens.at(site.region):
                if position < tokens.after_bos and site.place.component in FEATURES:
                    raise Misaligned(f"{site} has the BOS, whose state no dictionary stands for")
                place = site.place.layer if site.place.layer in whole else site.place.whole
                first = taken.setdefault((place, position), number)
                if first != number:
                    raise Misaligned(f"{whose}{sites[first]} and {site} are one token in it, so give only one of them")


def _require_span(item: Item, region: str, edit: edits.Edit) -> None:
    """Refuse a swap between spans of unequal length."""
    lengths = [len(tokens.at(region)) for tokens in item.tokens.values()]
    if edit.copies_donor and len(set(lengths)) > 1:
        raise Misaligned(
            f"a swap of {region} needs as many tokens in both prompts, and it has {lengths[0]} in the base and "
            f"{lengths[1]} in the source"
        )


def _tokens(prompt: Marked, pair: Pair, encoder: Encoder, marked: set[str]) -> Tokens:
    """Tokenize one prompt and the answers after it, and find each region's tokens."""
    encoded = encoder.encode(prompt.text)
    if any(stop <= 0 for stop in prompt.stops.values()) and not encoder.lead:
        raise Misaligned("a region holds only the BOS, and its prompts are given none")
    last = encoded.prompt.last
    after_bos = int(last > 0 and encoded.prompt.tokens[0] == encoder.tokenizer.bos_token_id)
    stops = {END: last} if PROMPT in marked else {END: last, PROMPT: last}
    starts: dict[str, int | None] = {END: last, PROMPT: after_bos}
    for region, stop in prompt.stops.items():
        if stop == 0:  # it holds only the BOS
            starts[region] = stops[region] = 0
        else:
            stops[region] = encoded.last_token(stop, whole=region != CHANGED)
            starts[region] = encoded.first_token(prompt.starts[region], whole=region != CHANGED)

    candidates: list[Candidate | AnyOf] = []
    is_apart = False
    for name, answer in pair.answers.items():
        members: list[tuple[int, ...]] = [(token,) for token in answer.ids]
        for text in answer.members:
            try:
                members.append(encoder.continuation(encoded, text))
            except SpansTheJoin:
                members.append(encoder.continuation_apart(encoded, text))
                is_apart = True
        candidates.append(AnyOf(name, tuple(members)) if len(members) > 1 else Candidate(name, members[0]))
    return Tokens(encoded.prompt, stops, starts, after_bos, tuple(candidates), is_apart, EVERYWHERE not in marked)


def _refuse_markers(pair: Pair, encoder: Encoder) -> None:
    """Refuse a pair that holds what looks like a special token. Another tokenizer's would be scored as its spelling."""
    prompts = [_without_bos(prompt.text, encoder) for prompt in pair.prompts.values()]
    if marker := MARKER.search("\n".join([*prompts, *_every_member(pair)])):
        raise Misaligned(f"{marker[0]} stands for a special token: delete it, or add --text exact if it is text")


def _without_bos(text: str, encoder: Encoder) -> str:
    """Remove an opening BOS, this tokenizer's or CausalGym's, since the encoder adds one anyway."""
    for bos in (encoder.tokenizer.bos_token, _CAUSALGYM_BOS):
        if bos and text.startswith(bos):
            return text.removeprefix(bos)
    return text


def longest(items: Sequence[Item]) -> int:
    """The most tokens in any prompt."""
    return max(len(tokens.prompt.tokens) for item in items for tokens in item.tokens.values())
