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
    from patchstudy.traces.models.checkpoint import Checkpoint

_AT_ONCE = 1_000  # texts that are tokenized in one call


@dataclass(frozen=True, slots=True)
class Reading:
    """Each list of bounds has the first token of each part, and then the end of the last."""

    tokens: tuple[int, ...]
    words: list[int]
    regions: list[int]
    critical: list[int]
    is_cut: bool  # a token would have spanned two parts, so they were tokenized apart
    has_end: bool  # its last token is the end of the text


def leading_tokens(design: Design, checkpoint: Checkpoint) -> tuple[int, ...]:
    """What comes before each text: the BOS or, where the tokenizer has none, the end of the text before."""
    if not design.choices["bos"]:
        return ()
    for token in (checkpoint.tokenizer.bos_token_id, checkpoint.tokenizer.eos_token_id):
        if token is not None:
            return (token,)
    raise Refusal(f"The tokenizer of {checkpoint.source.location} has no BOS and no end-of-text token. Add --no-bos.")


def build(design: Design, checkpoint: Checkpoint) -> list[Reading]:
    """For each text."""
    design.window(checkpoint)
    encoder = Encoder(checkpoint, leading_tokens(design, checkpoint), windows=True)
    texts, space = design.items.texts, " " if design.choices["leading_space"] else ""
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
    text, first = space + sentence.text, len(encoder.lead or ())
    body = text.removesuffix(sentence.end_marker).rstrip(" ") if sentence.end_marker else text
    encoded = encoder.encode(body)
    # A space goes with what follows it.
    critical = [len(sentence.text[:at].rstrip()) for at in sentence.critical]
    parts = [
        [at + len(space) * bool(at) for at in own]
        for own in ((0, *sentence.word_ends), (0, *sentence.region_ends), critical)
    ]
    tokens, offsets = encoded.prompt.tokens, encoded.offsets[first:]
    if cuts := [*_inside_tokens(encoded, first, sorted({*itertools.chain(*parts)}))]:
        tokens, offsets = _apart(body, cuts, encoder)
    stops = _stops(body, offsets)
    if sentence.end_marker:
        if encoder.tokenizer.eos_token_id is None:
            raise Misaligned(f"the tokenizer has no end-of-text token for {sentence.end_marker}")
        tokens, stops = (*tokens, encoder.tokenizer.eos_token_id), [*stops, len(text)]
    if len(tokens) < 2:
        raise Misaligned("one token with no BOS before it has no surprisal")
    words, regions, span = ([first + (bisect.bisect_right(stops, at) if at else 0) for at in own] for own in parts)
    if len(set(words)) < len(words):
        raise Misaligned("the tokenizer drops a word")
    return Reading(tokens, words, regions, span, bool(cuts), bool(sentence.end_marker))


def _stops(text: str, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """Where each token stops. One that ends a word and runs on into line breaks belongs to that word."""
    return [start + len(text[start:stop].rstrip()) if text[start:stop].strip() else stop for start, stop in offsets]


def _inside_tokens(encoded: Encoded, lead: int, places: Sequence[int]) -> Iterator[int]:
    text, offsets = encoded.text, encoded.offsets[lead:]
    stops = _stops(text, offsets)
    for at in places:
        if (index := bisect.bisect_right(stops, at)) < len(stops) and text[offsets[index][0] : at].strip():
            if text[at] == " ":
                raise Misaligned(f"the token {text[slice(*offsets[index])]!r} spans two words")
            yield at


def _apart(text: str, cuts: list[int], encoder: Encoder) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """The tokens, and each one's characters, when the text is tokenized piece by piece."""
    lead, decode = encoder.lead or (), encoder.tokenizer.decode
    whole, tokens, offsets = encoder.encode(text).prompt.tokens, [*lead], []
    for start, stop in itertools.pairwise([0, *cuts, len(text)]):
        piece = encoder.encode(text[start:stop])
        tokens += piece.prompt.tokens[len(lead) :]
        offsets += [(start + begin, start + end) for begin, end in piece.offsets[len(lead) :]]
    if decode(tokens) != decode(whole):  # as when a tokenizer puts a space before every text
        raise Misaligned(f"a token spans the end of {text[: cuts[0]][-20:]!r}, and this tokenizer cannot part it there")
    return tuple(tokens), offsets


def windows(tokens: tuple[int, ...], lead: int, window: int, stride: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each window, which begins with any BOS, and the index in it of the token before the first that is new."""
    body, room, done = tokens[lead:], window - lead, 0
    for start in itertools.count(0, stride):
        yield tokens[:lead] + body[start : start + room], max(0, done - start + lead - 1)
        if (done := start + room) >= len(body):
            return
