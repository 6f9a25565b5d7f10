"""A sentence as a model reads it: its tokens, and which word or region each belongs to."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.traces.job import Prompt, Query

from ..errors import Refusal
from ..tokens import Encoder, Misaligned
from .items import Design, Sentence

if TYPE_CHECKING:
    from patchstudy.traces.checkpoint import Checkpoint


@dataclass(frozen=True)
class Reading:
    prompt: Prompt
    words: list[int]  # each token's word, or −1 for the BOS
    regions: list[int]

    @property
    def query(self) -> Query:
        """Scores every token after the first."""
        return Query(Prompt.of(self.prompt.tokens[:1]), (self.prompt.tokens[1:],))

    def word(self, index: int) -> range:
        return range(bisect.bisect_left(self.words, index), bisect.bisect_right(self.words, index))


def surprisals(owners: Sequence[int], logp: Sequence[float], count: int) -> np.ndarray:
    """Sum over each word's or region's tokens. Without a BOS, whatever owns the first token has no value."""
    totals = np.bincount(owners[1:], -np.array(logp), minlength=count)
    if owners[0] >= 0:
        totals[owners[0]] = np.nan
    return totals


def read_all(design: Design, checkpoint: Checkpoint, bos: bool, leading_space: bool) -> dict[Sentence, Reading]:
    start = checkpoint.tokenizer.bos_token_id
    if bos and start is None:
        raise Refusal(f"The tokenizer of {checkpoint.source.location} has no BOS token. Add --no-bos.")
    encoder = Encoder(checkpoint, lead=(start,) if bos else ())
    named = {sentence: pair.name for pair in design.pairs for sentence in pair.sentences}
    for item, conditions in design.suite.items.items() if design.suite else ():
        named |= dict.fromkeys(conditions.values(), f"item {item}")
    readings, problems = {}, []
    for sentence, name in named.items():
        try:
            readings[sentence] = _read(sentence, encoder, " " * leading_space)
        except Misaligned as problem:
            problems.append(f"{name}: {problem}")
    encoder.refuse(problems)
    return readings


def _read(sentence: Sentence, encoder: Encoder, space: str) -> Reading:
    encoded = encoder.encode(space + sentence.text)
    if len(encoded.prompt.tokens) < 2:
        raise Misaligned("one token with no BOS before it has no surprisal")
    lead = len(encoder.lead or ())

    def owners(ends: Sequence[int], what: str) -> list[int]:
        """A space goes with what follows it."""
        found = [-1] * lead
        for start, stop in np.array(encoded.offsets[lead:]) - len(space):
            found.append(bisect.bisect_left(ends, max(stop, 1)))
            if found[-1] and sentence.text[max(start, 0) : ends[found[-1] - 1]].strip():
                raise Misaligned(f"the token {sentence.text[max(start, 0) : stop]!r} spans two {what}")
        return found

    words = owners(sentence.word_ends, "words")
    if len(set(words[lead:])) < len(sentence.words):
        raise Misaligned("the tokenizer drops a word")
    return Reading(encoded.prompt, words, owners(sentence.region_ends, "regions") if sentence.region_ends else [])
