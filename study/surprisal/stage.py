"""Run `surprisal`: every sentence word by word, and then any patches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import xarray as xr

from patchstudy.analysis.surprisal import measures
from patchstudy.traces.job import Job

from .. import models, start, terminal
from ..arrays import padded, scattered, variable
from ..attempt import attempt, stamp, verified
from ..errors import Refusal, refuse_any
from ..files import TextFile
from ..folder import is_run
from ..models import Model
from ..start import Opened, Request
from . import patches
from .items import SURPRISAL, Design, Pair, Sentence, Suite
from .reading import Reading, read_all, surprisals

PER_JOB = 24
Readings = dict[Sentence, Reading]


def surprisal(request: Request, layers: Sequence[int], every_layer: bool, before: Sequence[int]) -> None:
    choices = request.choices
    if not (request.files["items"] or (request.run and is_run(request.run))):
        raise Refusal("No sentences are named. Add --items FILE.")
    if (layers and every_layer) or (before and not (layers or every_layer)):
        raise Refusal("Give either --patch BLOCK or --map; --words-before chooses their sites.")
    before = sorted(set(before or ([1, 2] if every_layer else [1])))

    def align(design: Design, model: Model) -> tuple[Design, Readings]:
        checkpoint = models.describe(model)
        design = design.paired(choices["ambiguous"], choices["unambiguous"], choices["critical_region"])
        if max(layers, default=0) >= checkpoint.blocks:
            raise Refusal(f"--patch {max(layers)}: the blocks of {model.name} run from 0 to {checkpoint.blocks - 1}.")
        if (layers or every_layer) and not design.pairs:
            raise Refusal("Patches need pairs. Add --ambiguous, --unambiguous and --critical-region.")
        return design, read_all(design, checkpoint, choices["bos"], choices["leading_space"])

    def describe(design: Design, ladder: list[Model], _files: dict[str, TextFile]) -> dict[str, Any]:
        return {"protocol": design.study.name, "deviations": [models.DRY_RUN] * ladder[0].is_rehearsal}

    run = start.begin(SURPRISAL, request, align, describe)
    folder, model, stage = run.folder, run.ladder[0], "surprisal"
    with folder.locked():
        if not folder._finished(stage):
            run.checkpoint(model)
            _words(run, *align(run.design, model))
        if layers or every_layer:
            asked = {"layers": sorted(set(layers)) or "all", "words_before": before}
            stage = folder.stage_for("patches", asked)
            if not folder._finished(stage):
                run.checkpoint(model)
                _patches(run, stage, asked, *align(run.design, model))
    terminal.show_result(folder, stage)


def _conventions(run: Opened[Design]) -> dict[str, str]:
    choices, tokenizer = run.folder.record["choices"], run.checkpoint(run.ladder[0]).tokenizer
    return {
        "units": "nats",
        "bos": tokenizer.bos_token if choices["bos"] else "none",
        "leading_space": "yes" if choices["leading_space"] else "no",
    }


def _words(run: Opened[Design], design: Design, readings: Readings) -> None:
    queries = [reading.query for reading in readings.values()]
    jobs = [Job(tuple(queries[at : at + PER_JOB])) for at in range(0, len(queries), PER_JOB)]
    with attempt(run, "surprisal", run.ladder[0]) as scorer:
        scores = itertools.chain(*scorer.score(jobs, "Sentences"))
        logp = {sentence: score.candidates[0] for sentence, score in zip(readings, scores, strict=True)}
        by_word = {s: surprisals(readings[s].words, logp[s], len(s.words)) for s in readings}
        dataset = xr.Dataset(attrs={"result": "surprisal", "title": "Surprisal", **_conventions(run)})
        if design.suite:
            by_region = {s: surprisals(readings[s].regions, logp[s], len(s.region_ends)) for s in readings}
            dataset = dataset.assign(_suite(design.suite, by_word, by_region))
        if design.pairs:
            dataset = dataset.assign(_pairs(design.pairs, by_word))
        dataset = dataset.assign(measures.summarise(dataset))
        run.folder.publish("surprisal", verified(stamp(dataset, scorer, run.ladder[0], "descriptive")))


def _pairs(pairs: list[Pair], by_word: dict[Sentence, Any]) -> dict[str, xr.DataArray]:
    keys = [(pair.construction, pair.item) for pair in pairs]
    sentences = [sentence for pair in pairs for sentence in pair.sentences]
    words = padded([sentence.words for sentence in sentences], "")
    both: dict[str, Any] = {"ambiguity": measures.AMBIGUITY}
    each = both | {"position": range(words.shape[1])}
    values = padded([by_word[sentence] for sentence in sentences], float("nan"))
    critical = [pair.critical for pair in pairs]
    return {
        "present": scattered(keys, [True] * len(keys), {}, "the items file has this pair", fill=False),
        "sentence": scattered(keys, [sentence.text for sentence in sentences], both, "the sentence", fill=""),
        "word": scattered(keys, words, each, "the word, with its punctuation", fill=""),
        "word_surprisal": scattered(keys, values, each, "surprisal, summed over the word's tokens", "nats"),
        "critical_position": scattered(keys, critical, both, "the disambiguating word, from 0", fill=-1),
    }


def _suite(suite: Suite, by_word: dict[Sentence, Any], by_region: dict[Sentence, Any]) -> dict[str, xr.DataArray]:
    grid = xr.Dataset(coords={"item": list(suite.items), "condition": suite.conditions, "region": suite.regions})
    sentences = [conditions[name] for conditions in suite.items.values() for name in suite.conditions]
    texts = [s.text[a:b].strip() for s in sentences for a, b in itertools.pairwise((0, *s.region_ends))]
    regions, words = ("item", "condition", "region"), ("item", "condition", "suite_position")
    values = padded([by_word[sentence] for sentence in sentences], float("nan"))
    return {
        "region_text": variable(grid, regions, texts, "the region's text"),
        "region_surprisal": variable(grid, regions, [by_region[s] for s in sentences], "surprisal, summed", "nats"),
        "suite_word": variable(grid, words, padded([s.words for s in sentences], ""), "the word, with its punctuation"),
        "suite_word_surprisal": variable(grid, words, values, "surprisal, summed over the word's tokens", "nats"),
    }


def _patches(run: Opened[Design], stage: str, asked: dict[str, Any], design: Design, readings: Readings) -> None:
    model = run.ladder[0]
    aligned, left_out = patches.align(design.pairs, readings, asked["words_before"])
    if not aligned:
        refuse_any("No pair can be aligned for patching:", left_out)
    layers = range(run.checkpoint(model).blocks) if asked["layers"] == "all" else asked["layers"]
    with attempt(run, stage, model, asked) as scorer:
        dataset = patches.score(aligned, asked["words_before"], layers, scorer)
        dataset.attrs = {"result": "surprisal_patches", "title": "Patches on surprisal", **_conventions(run)}
        dataset.attrs["left_out"] = "\n".join(left_out) or "none"
        dataset = dataset.assign(measures.patch_effects(dataset))
        run.folder.publish(stage, verified(stamp(dataset, scorer, model, "exploratory")))
