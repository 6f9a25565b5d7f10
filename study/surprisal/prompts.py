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
    """A text's tokens, and the bounds among them of its words, its regions and any disambiguator.

    Each list of bounds has the first token of each part, and then the end of the last.
    """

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
    """Tokenize each text of the study. Refuses with every problem at once."""
    design.window(checkpoint)  # refuses a window that does not suit the model
    encoder = Encoder(checkpoint, leading_tokens(design, checkpoint), windows=True)
    texts = design.items.texts
    space = " " if design.choices["leading_space"] else ""
    readings = []
    problems = []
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
    """Tokenize a sentence after any leading `space`, and turn its parts' characters into tokens. Raises Misaligned."""
    text = space + sentence.text
    body = text.removesuffix(sentence.end_marker).rstrip(" ") if sentence.end_marker else text
    lead = len(encoder.lead or ())

    def in_text(places: Sequence[int]) -> list[int]:
        """Shift places in the sentence past the leading space, which belongs to the first part."""
        return [at + len(space) if at else 0 for at in places]

    word_places = in_text((0, *sentence.word_ends))
    region_places = in_text((0, *sentence.region_ends))
    # A space goes with what follows it.
    critical_places = in_text([len(sentence.text[:at].rstrip()) for at in sentence.critical])

    encoded = encoder.encode(body)
    cuts = [*_inside_tokens(encoded, lead, sorted({*word_places, *region_places, *critical_places}))]
    if cuts:
        tokens, offsets = _apart(body, cuts, encoder)
    else:
        tokens, offsets = encoded.prompt.tokens, encoded.offsets[lead:]
    stops = _stops(body, offsets)
    if sentence.end_marker:
        if encoder.tokenizer.eos_token_id is None:
            raise Misaligned(f"the tokenizer has no end-of-text token for {sentence.end_marker}")
        tokens = (*tokens, encoder.tokenizer.eos_token_id)
        stops.append(len(text))
    if len(tokens) < 2:
        raise Misaligned("one token with no BOS before it has no surprisal")

    def in_tokens(places: Sequence[int]) -> list[int]:
        """Count the tokens before each place in the text."""
        return [lead + (bisect.bisect_right(stops, at) if at else 0) for at in places]

    words = in_tokens(word_places)
    if len(set(words)) < len(words):
        raise Misaligned("the tokenizer drops a word")
    regions = in_tokens(region_places)
    critical = in_tokens(critical_places)
    return Reading(tokens, words, regions, critical, is_cut=bool(cuts), has_end=bool(sentence.end_marker))


def _stops(text: str, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """Where each token stops. One that ends a word and runs on into line breaks belongs to that word."""
    return [start + len(text[start:stop].rstrip()) if text[start:stop].strip() else stop for start, stop in offsets]


def _inside_tokens(encoded: Encoded, lead: int, places: Sequence[int]) -> Iterator[int]:
    """Yield the places that fall inside a token. Raises Misaligned where that token spans a space between words."""
    text = encoded.text
    offsets = encoded.offsets[lead:]
    stops = _stops(text, offsets)
    for at in places:
        index = bisect.bisect_right(stops, at)  # of the first token that stops after this place
        if index == len(stops):
            continue
        start, stop = offsets[index]
        if text[start:at].strip():
            if text[at] == " ":
                raise Misaligned(f"the token {text[start:stop]!r} spans two words")
            yield at


def _apart(text: str, cuts: list[int], encoder: Encoder) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """Tokenize a text piece by piece, between the `cuts`. Gives the tokens, and the characters of all but the lead."""
    lead = encoder.lead or ()
    decode = encoder.tokenizer.decode
    whole = encoder.encode(text).prompt.tokens
    tokens = [*lead]
    offsets = []
    for start, stop in itertools.pairwise([0, *cuts, len(text)]):
        piece = encoder.encode(text[start:stop])
        tokens += piece.prompt.tokens[len(lead) :]
        offsets += [(start + begin, start + end) for begin, end in piece.offsets[len(lead) :]]
    if decode(tokens) != decode(whole):  # as when a tokenizer puts a space before every text
        raise Misaligned(f"a token spans the end of {text[: cuts[0]][-20:]!r}, and this tokenizer cannot part it there")
    return tuple(tokens), offsets


def windows(tokens: tuple[int, ...], lead: int, window: int, stride: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Cut tokens into overlapping windows, each of which begins with the `lead` first tokens: any BOS.

    Yields each window, and the index in it of the token before the first that no earlier window held.
    """
    body = tokens[lead:]
    room = window - lead
    done = 0  # tokens of the body that earlier windows held
    for start in itertools.count(0, stride):
        yield tokens[:lead] + body[start : start + room], max(0, done - start + lead - 1)
        done = start + room
        if done >= len(body):
            return
