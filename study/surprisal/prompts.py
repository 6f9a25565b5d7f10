"""A sentence as a model reads it: its tokens, and which word or region each belongs to."""

from __future__ import annotations

import bisect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.traces.job import Prompt

from ..errors import Refusal, refuse_any
from ..inputs.tokens import Encoder, Misaligned
from .design import Design
from .items import Pair, Sentence

if TYPE_CHECKING:
    from patchstudy.traces.checkpoint import Checkpoint


@dataclass(frozen=True)
class Reading:
    prompt: Prompt
    words: list[int]  # each token's word, or −1 for the BOS
    regions: list[int]

    def word(self, index: int) -> range:
        return range(bisect.bisect_left(self.words, index), bisect.bisect_right(self.words, index))


def surprisals(owners: Sequence[int], logp: Sequence[float], count: int) -> np.ndarray:
    """Sum over each word's or region's tokens. Without a BOS, whatever owns the first token has no value."""
    totals = np.bincount(owners[1:], -np.array(logp), minlength=count)
    if owners[0] >= 0:
        totals[owners[0]] = np.nan
    return totals


def build(design: Design, checkpoint: Checkpoint) -> dict[Sentence, Reading]:
    start = checkpoint.tokenizer.bos_token_id
    if design.bos and start is None:
        raise Refusal(f"The tokenizer of {checkpoint.source.location} has no BOS token. Add --no-bos.")
    encoder = Encoder(checkpoint, lead=(start,) if design.bos else ())
    named = {sentence: pair.name for pair in design.pairs for sentence in pair.sentences}
    for item, conditions in design.suite.items.items() if design.suite else ():
        named |= dict.fromkeys(conditions.values(), f"item {item}")
    readings, problems = {}, []
    for sentence, name in named.items():
        try:
            readings[sentence] = _read(sentence, encoder, " " * design.leading_space)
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


@dataclass(frozen=True)
class Aligned:
    """A pair as in V4. The clean condition is the unambiguous sentence.

    The gap condition drops the tokens that the ambiguous sentence lacks, and keeps the position ids of the rest.
    """

    pair: Pair
    prompts: dict[str, Prompt]  # by condition, up to the disambiguating word
    word: tuple[int, ...]
    sites: dict[int, int]  # words before it -> the position id of that word's last token


def align(design: Design, checkpoint: Checkpoint, before: Sequence[int]) -> tuple[list[Aligned], list[str]]:
    """The pairs that can be patched, and a line that names each of the others."""
    readings, aligned, left_out = build(design, checkpoint), [], []
    for pair in design.pairs:
        try:
            aligned.append(_align(pair, readings[pair.sentences[0]], readings[pair.sentences[1]], before))
        except Misaligned as problem:
            left_out.append(f"{pair.name}: {problem}")
    if not aligned:
        refuse_any("No pair can be aligned for patching:", left_out)
    return aligned, left_out


def _align(pair: Pair, ambiguous: Reading, clean: Reading, before: Sequence[int]) -> Aligned:
    short, long = ambiguous.prompt.tokens, clean.prompt.tokens
    start = len(os.path.commonprefix([short, long]))  # noqa: RUF071
    gap, word = range(start, start + len(long) - len(short)), clean.word(pair.critical[1])
    if (
        not gap
        or clean.prompt.without(gap).tokens != short
        or ambiguous.word(pair.critical[0]).start + len(gap) != word.start
    ):
        raise Misaligned(
            "the ambiguous sentence is not the unambiguous one less one run of tokens before the disambiguator"
        )
    sites = {count: clean.word(pair.critical[1] - count).stop - 1 for count in before}
    if min(sites.values()) < gap.stop:
        raise Misaligned(f"the word {max(before)} before the disambiguator does not follow the gap")
    prompt = Prompt.of(long[: word.start])
    return Aligned(pair, {"clean": prompt, "gap": prompt.without(gap)}, long[word.start : word.stop], sites)
