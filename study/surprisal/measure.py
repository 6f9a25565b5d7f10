"""Surprisal's measurements: every sentence word by word, and patches whose outcome is one word's surprisal."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import xarray as xr

from patchstudy.analysis.patches import CONDITIONS, DIRECTIONS
from patchstudy.analysis.surprisal import measures
from patchstudy.traces.job import Candidate, Edit, Prompt, Query, Site

from ..measure import controls
from ..measure.cells import Cells
from ..measure.scorer import Scorer
from . import prompts
from .design import Design
from .items import Pair, Sentence, Suite
from .prompts import Aligned, surprisals

PER_JOB = 24
_WORD, _SURPRISAL = "the word, with its punctuation", "surprisal, summed over the word's tokens"


def words(design: Design, scorer: Scorer) -> xr.Dataset:
    readings = prompts.build(design, scorer.checkpoint)
    queries = [
        Cells([({"sentence": sentence}, Query(Prompt.of(tokens[:1]), (Candidate("rest", tokens[1:]),)))])
        for sentence, tokens in ((sentence, reading.prompt.tokens) for sentence, reading in readings.items())
    ]
    logp = {labels["sentence"]: s.candidates["rest"] for labels, s in scorer.score(_jobs(queries), "Sentences")}
    by_word = {s: surprisals(readings[s].words, logp[s], len(s.words)) for s in readings}
    dataset = xr.Dataset(attrs={"result": "surprisal", "title": "Surprisal", **_conventions(design, scorer)})
    if design.suite:
        by_region = {s: surprisals(readings[s].regions, logp[s], len(s.region_ends)) for s in readings}
        dataset = dataset.assign(_suite(design.suite, by_word, by_region))
    if design.pairs:
        dataset = dataset.assign(_pairs(design.pairs, by_word))
        dataset = dataset.assign_coords(position=range(dataset.sizes["position"]))
    return dataset.assign(measures.summarise(dataset))


def _jobs(groups: Sequence[Cells[Query]]) -> list[Cells[Query]]:
    return [Cells.join(groups[at : at + PER_JOB]) for at in range(0, len(groups), PER_JOB)]


def _conventions(design: Design, scorer: Scorer) -> dict[str, str]:
    return {
        "units": "nats",
        "bos": scorer.checkpoint.tokenizer.bos_token if design.bos else "none",
        "leading_space": "yes" if design.leading_space else "no",
    }


def _pairs(found: list[Pair], by_word: dict[Sentence, Any]) -> dict[str, xr.DataArray]:
    """A construction need not have every item."""
    pairs = Cells((pair.labels, pair) for pair in found)
    sentences = pairs.spread("ambiguity", lambda pair: dict(zip(measures.AMBIGUITY, pair.sentences, strict=True)))
    critical = pairs.spread("ambiguity", lambda pair: dict(zip(measures.AMBIGUITY, pair.critical, strict=True)))
    return {
        "present": pairs.map(bool).array("the items file has this pair", fill=False, sparse=True),
        "sentence": sentences.map(lambda sentence: sentence.text).array("the sentence", fill="", sparse=True),
        "word": sentences.map(lambda sentence: sentence.words).array(_WORD, along=["position"], fill="", sparse=True),
        "word_surprisal": sentences.map(by_word.get).array(_SURPRISAL, "nats", along=["position"], sparse=True),
        "critical_position": critical.array("the disambiguating word, from 0", fill=-1, sparse=True),
    }


def _suite(suite: Suite, by_word: dict[Sentence, Any], by_region: dict[Sentence, Any]) -> dict[str, xr.DataArray]:
    sentences = Cells(({"item": item}, own) for item, own in suite.items.items()).spread("condition", dict)
    texts = sentences.spread("region", lambda sentence: dict(zip(suite.regions, sentence.regions, strict=True)))
    sums = sentences.spread("region", lambda sentence: dict(zip(suite.regions, by_region[sentence], strict=True)))
    return {
        "region_text": texts.array("the region's text"),
        "region_surprisal": sums.array("surprisal, summed", "nats"),
        "suite_word": sentences.map(lambda sentence: sentence.words).array(_WORD, along=["suite_position"], fill=""),
        "suite_word_surprisal": sentences.map(by_word.get).array(_SURPRISAL, "nats", along=["suite_position"]),
    }


def patches(design: Design, scorer: Scorer, layers: Sequence[int] | None, before: Sequence[int]) -> xr.Dataset:
    """At these blocks, or else all. Each site is scored apart, so that its baselines have its patches' shape."""
    aligned, left_out = prompts.align(design, scorer.checkpoint, before)
    layers = layers or range(scorer.checkpoint.blocks)
    by_site = [_jobs([_queries(own, count, layers) for own in aligned]) for count in before]
    scores = Cells.join(scorer.score(jobs, "Patches") for jobs in by_site)
    surprisal, name = scores.map(lambda score: -score.totals["word"]), "surprisal of the disambiguating word"
    norms = scores.having("kind").map(lambda score: score.norms[0])
    present = Cells((own.pair.labels, True) for own in aligned)
    variables = {
        "present": present.array("the pair was patched", fill=False, sparse=True),
        "baseline_surprisal": surprisal.having("condition").array(name, "nats", sparse=True),
        "patched_surprisal": surprisal.having("kind").array(f"{name}, patched", "nats", sparse=True),
        "patch_norm": norms.array("L2 norm of the state's change", sparse=True),
    }
    attrs = {"result": "surprisal_patches", "title": "Patches on surprisal", "left_out": "\n".join(left_out) or "none"}
    dataset = xr.Dataset(variables, attrs=attrs | _conventions(design, scorer))
    return dataset.assign(measures.patch_effects(dataset))


def _queries(own: Aligned, before: int, layers: Sequence[int]) -> Cells[Query]:
    def query(condition: str, *edits: Edit) -> Query:
        return Query(own.prompts[condition], (Candidate("word", own.word),), edits)

    labels = own.pair.labels | {"words_before": before}
    sites = {condition: prompt.at_position(own.sites[before]) for condition, prompt in own.prompts.items()}
    cells = [(labels | {"condition": condition}, query(condition)) for condition in CONDITIONS]
    for layer, direction, kind in itertools.product(layers, DIRECTIONS, measures.KINDS):
        donor, recipient = direction.split("_to_")
        seed = controls.random_seed("surprisal", own.pair.name, before, direction)
        edit = controls.edit(kind, Site(layer, ()), sites[recipient], sites[donor], seed)
        cells.append((labels | {"layer": layer, "direction": direction, "kind": kind}, query(recipient, edit)))
    return Cells(cells)
