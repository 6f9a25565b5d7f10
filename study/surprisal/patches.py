"""Patches whose outcome is the disambiguating word's surprisal.

As in V4, the clean condition is the unambiguous sentence. The gap condition drops the tokens that the
ambiguous sentence lacks, and keeps the position ids of the rest.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from patchstudy.analysis.surprisal.measures import KINDS
from patchstudy.analysis.v4.protocol import CONDITIONS, DIRECTIONS
from patchstudy.traces.job import Job, Patch, Prompt, Query, Span

from ..arrays import scattered
from ..scoring import Scorer
from ..tokens import Misaligned
from ..v4.datasets import random_seed
from .items import Pair, Sentence
from .reading import Reading

PER_JOB = 24


@dataclass(frozen=True)
class Aligned:
    pair: Pair
    prompts: dict[str, Prompt]  # by condition, up to the disambiguating word
    word: tuple[int, ...]
    sites: dict[int, int]  # words before it -> the position id of that word's last token

    def query(self, condition: str, patch: Patch | None = None) -> Query:
        return Query(self.prompts[condition], (self.word,), patch=patch)

    def patched(self, before: int, layer: int, direction: str, kind: str) -> Query:
        names = direction.split("_to_")
        donor, own = (Span(p, (p.positions.index(self.sites[before]),)) for p in map(self.prompts.__getitem__, names))
        seed = random_seed("surprisal", self.pair.name, before, direction) if kind == "random" else None
        return self.query(names[1], Patch(layer, own.at, own if kind == "identity" else donor, seed))


def align(
    pairs: Sequence[Pair], readings: dict[Sentence, Reading], before: Sequence[int]
) -> tuple[list[Aligned], list[str]]:
    """The pairs that can be patched, and a line that names each of the others."""
    aligned, left_out = [], []
    for pair in pairs:
        try:
            aligned.append(_align(pair, readings[pair.sentences[0]], readings[pair.sentences[1]], before))
        except Misaligned as problem:
            left_out.append(f"{pair.name}: {problem}")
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


def score(aligned: Sequence[Aligned], before: Sequence[int], layers: Sequence[int], scorer: Scorer) -> xr.Dataset:
    """Each site is scored apart, so that its baselines have the shape of its patched passes."""
    cells = list(itertools.product(layers, DIRECTIONS, KINDS))
    scores = []
    for count in before:
        queries = [(*map(own.query, CONDITIONS), *(own.patched(count, *cell) for cell in cells)) for own in aligned]
        jobs = [Job(tuple(itertools.chain(*queries[at : at + PER_JOB]))) for at in range(0, len(aligned), PER_JOB)]
        scores += [(-score.totals[0], score.norm) for job in scorer.score(jobs, "Patches") for score in job]
    surprisal, norm = np.reshape(scores, (len(before), len(aligned), -1, 2)).transpose(3, 1, 0, 2)
    keys = [(own.pair.construction, own.pair.item) for own in aligned]
    site = {"words_before": list(before)}
    patch = site | {"layer": list(layers), "direction": DIRECTIONS, "kind": KINDS}
    name = "surprisal of the disambiguating word"
    return xr.Dataset(
        {
            "present": scattered(keys, [True] * len(keys), {}, "the pair was patched", fill=False),
            "baseline_surprisal": scattered(keys, surprisal[..., :2], site | {"condition": CONDITIONS}, name, "nats"),
            "patched_surprisal": scattered(keys, surprisal[..., 2:], patch, f"{name}, patched", "nats"),
            "patch_norm": scattered(keys, norm[..., 2:], patch, "L2 norm of the state's change"),
        }
    )
