"""A sentence as a model reads it: its tokens, and which of them each word or region has."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import Refusal
from ..inputs.tokens import Encoded, Encoder, Misaligned
from .design import Design
from .text import Sentence

if TYPE_CHECKING:
    from patchstudy.traces.checkpoint import Checkpoint

_AT_ONCE = 1_000  # texts that are tokenized in one call


@dataclass(frozen=True, slots=True)
class Reading:
    """Each list of bounds has the first token of each part, and then the end of the last."""

    tokens: tuple[int, ...]
    words: list[int]
    regions: list[int]
    critical: list[int]
    is_cut: bool  # a token would have spanned two parts, so they were tokenized apart


def build(design: Design, checkpoint: Checkpoint) -> list[Reading]:
    """For each text."""
    start, space = checkpoint.tokenizer.bos_token_id, " " * design.choices["leading_space"]
    if design.choices["bos"] and start is None:
        raise Refusal(f"The tokenizer of {checkpoint.source.location} has no BOS token. Add --no-bos.")
    design.window(checkpoint)
    encoder, texts = (
        Encoder(checkpoint, lead=(start,) if design.choices["bos"] else (), windows=True),
        design.items.texts,
    )
    readings, problems = [], []
    for number, text in enumerate(texts):
        if number % _AT_ONCE == 0:
            encoder.prepare(space + each.sentence.text for each in texts[number : number + _AT_ONCE])
        try:
            readings.append(_read(text.sentence, encoder, space))
        except Misaligned as problem:
            problems.append(f"{text.name}: {problem}")
    encoder.refuse(problems)
    return readings


def _read(sentence: Sentence, encoder: Encoder, space: str) -> Reading:
    text, lead = space + sentence.text, len(encoder.lead or ())
    encoded = encoder.encode(text)
    if len(encoded.prompt.tokens) < 2:
        raise Misaligned("one token with no BOS before it has no surprisal")
    # A space goes with what follows it.
    critical = [len(sentence.text[:at].rstrip()) for at in sentence.critical]
    parts = [
        [at + len(space) * bool(at) for at in own]
        for own in ((0, *sentence.word_ends), (0, *sentence.region_ends), critical)
    ]
    tokens, stops = encoded.prompt.tokens, [stop for _, stop in encoded.offsets[lead:]]
    if cuts := [*_inside_tokens(encoded, lead, sorted({*itertools.chain(*parts)}))]:
        tokens, stops = _apart(text, cuts, encoder)
    words, regions, span = ([lead + (bisect.bisect_right(stops, at) if at else 0) for at in own] for own in parts)
    if len(set(words)) < len(words):
        raise Misaligned("the tokenizer drops a word")
    return Reading(tokens, words, regions, span, bool(cuts))


def _inside_tokens(encoded: Encoded, lead: int, places: Sequence[int]) -> Iterator[int]:
    text, offsets = encoded.text, encoded.offsets[lead:]
    stops = [stop for _, stop in offsets]
    for at in places:
        if (index := bisect.bisect_right(stops, at)) < len(stops) and text[offsets[index][0] : at].strip():
            if text[at] == " ":
                raise Misaligned(f"the token {text[slice(*offsets[index])]!r} spans two words")
            yield at


def _apart(text: str, cuts: list[int], encoder: Encoder) -> tuple[tuple[int, ...], list[int]]:
    """The tokens, and where each stops, when the text is tokenized piece by piece."""
    lead, decode = encoder.lead or (), encoder.tokenizer.decode
    whole, tokens, stops = encoder.encode(text).prompt.tokens, [*lead], []
    for start, stop in itertools.pairwise([0, *cuts, len(text)]):
        piece = encoder.encode(text[start:stop])
        tokens += piece.prompt.tokens[len(lead) :]
        stops += [start + end for _, end in piece.offsets[len(lead) :]]
    if decode(tokens) != decode(whole):  # as when a tokenizer puts a space before every text
        raise Misaligned(f"a token spans the end of {text[: cuts[0]][-20:]!r}, and this tokenizer cannot part it there")
    return tuple(tokens), stops


def windows(tokens: tuple[int, ...], lead: int, window: int, stride: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each window, which begins with any BOS, and the index in it of the token before the first that is new."""
    body, room, done = tokens[lead:], window - lead, 0
    for start in itertools.count(0, stride):
        yield tokens[:lead] + body[start : start + room], max(0, done - start + lead - 1)
        if (done := start + room) >= len(body):
            return
