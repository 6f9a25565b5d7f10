"""Patches whose outcome is the disambiguating word's surprisal."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis.patches import CONDITIONS, DIRECTIONS
from patchstudy.analysis.surprisal import measures
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.prompts import Prompt
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.job.sites import Site

from ..errors import refuse_any
from ..inputs.tokens import Misaligned
from ..measure import controls
from ..measure.cells import Cells
from ..measure.scorer import Scorer
from . import prompts
from .design import Design
from .measure import conventions
from .prompts import Reading
from .text import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

PER_JOB = 24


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
    readings = prompts.build(design, checkpoint)
    aligned, left_out = [], []
    for pair in design.items.pairs:
        try:
            ambiguous, clean = (readings[number] for number in pair.texts)
            if len(clean.tokens) > design.window(checkpoint)[0]:
                raise Misaligned("it is longer than the window")
            aligned.append(_align(pair, ambiguous, clean, before))
        except Misaligned as problem:
            left_out.append(f"{pair.name}: {problem}")
    if not aligned:
        refuse_any("No pair can be aligned for patching:", left_out)
    return aligned, left_out


def _align(pair: Pair, ambiguous: Reading, clean: Reading, before: Sequence[int]) -> Aligned:
    """Find the tokens that the ambiguous sentence lacks, and each site. Raises Misaligned."""
    short, long = ambiguous.tokens, clean.tokens
    start = len(os.path.commonprefix([short, long]))  # noqa: RUF071
    gap = range(start, start + len(long) - len(short))
    word = range(*clean.critical)
    if not gap or Prompt.of(long).without(gap).tokens != short or ambiguous.critical[0] + len(gap) != word.start:
        raise Misaligned(
            "the ambiguous sentence is not the unambiguous one less one run of tokens before the disambiguator"
        )
    # Padded with zeros, so that a site before the first word is refused below.
    ends = [0] * max(before) + [end for end in clean.words if end <= word.start]
    sites = {count: ends[-count] - 1 for count in before}
    if min(sites.values()) < gap.stop:
        raise Misaligned(f"the word {max(before)} before the disambiguator does not follow the gap")
    prompt = Prompt.of(long[: word.start])
    return Aligned(pair, {"clean": prompt, "gap": prompt.without(gap)}, long[word.start : word.stop], sites)


def _jobs(groups: Sequence[Cells[Query]]) -> list[Cells[Query]]:
    return [Cells.join(groups[at : at + PER_JOB]) for at in range(0, len(groups), PER_JOB)]


def patches(design: Design, scorer: Scorer, layers: Sequence[int] | None, before: Sequence[int]) -> xr.Dataset:
    """Patch these blocks, or else all. Each site is scored apart, so that its baselines have its patches' shape."""
    aligned, left_out = align(design, scorer.checkpoint, before)
    layers = layers or range(scorer.checkpoint.blocks)
    by_site = [_jobs([_queries(pair, count, layers) for pair in aligned]) for count in before]
    scores = Cells.join(scorer.score(jobs, "Patches") for jobs in by_site)
    surprisal = scores.map(lambda score: -score.totals["word"])
    name = "surprisal of the disambiguating word"
    norms = scores.having("kind").map(lambda score: score.norms[0])
    present = Cells((each.pair.labels, True) for each in aligned)
    variables = {
        "present": present.array("the pair was patched", fill=False, sparse=True),
        "baseline_surprisal": surprisal.having("condition").array(name, "nats", sparse=True),
        "patched_surprisal": surprisal.having("kind").array(f"{name}, patched", "nats", sparse=True),
        "patch_norm": norms.array("L2 norm of the state's change", sparse=True),
    }
    attrs = {"result": "surprisal_patches", "title": "Patches on surprisal", "left_out": "\n".join(left_out) or "none"}
    dataset = xr.Dataset(variables, attrs={**attrs, **conventions(design, scorer), "blocks": scorer.checkpoint.blocks})
    return dataset.assign(measures.patch_effects(dataset))


def _queries(aligned: Aligned, before: int, layers: Sequence[int]) -> Cells[Query]:
    """One pair's baselines, and its patches at the word that stands so many `before` the disambiguator."""

    def query(condition: str, *edits: Edit) -> Query:
        return Query(aligned.prompts[condition], (Candidate("word", aligned.word),), edits)

    labels = aligned.pair.labels | {"words_before": before}
    sites = {condition: prompt.at_position(aligned.sites[before]) for condition, prompt in aligned.prompts.items()}
    cells = [(labels | {"condition": condition}, query(condition)) for condition in CONDITIONS]
    for layer, direction, kind in itertools.product(layers, DIRECTIONS, measures.KINDS):
        donor, recipient = direction.split("_to_")
        seed = controls.random_seed("surprisal", aligned.pair.name, before, direction)
        edit = controls.edit(kind, Site(layer, ()), sites[recipient], Swap(sites[donor]), seed)
        cells.append((labels | {"layer": layer, "direction": direction, "kind": kind}, query(recipient, edit)))
    return Cells(cells)
