"""Surprisal on GPT-2, with every column of the word table, beside minicons's token scores."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.study.measure.models import Model
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.surprisal.kind import SURPRISAL, with_layout
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .heads import GPT2
from .timing import TREE, Row, median, saving_scorer, show, timed


def _sentences(files: Sequence[Path]) -> list[str]:
    """Those of these items files, or else the built-in pairs, each with its answer."""
    if not files:
        pairs = [pair for name in ("agreement", "ioi") for pair in PAIRS.parse(PAIRS.gather(BUILT_IN[name]), {}).pairs]
        return [prompt.text + str(pair.answers[name]) for pair in pairs for name, prompt in pair.prompts.items()]
    designs = [
        SURPRISAL.parse(SURPRISAL.gather(given={"items": file}), SURPRISAL.settled(with_layout(file, {})))
        for file in files
    ]
    return [text.sentence.text for design in designs for text in design.items.texts]


def _with_minicons(sentences: list[str], found: xr.Dataset, device: str) -> dict[str, Row]:
    """Each way of calling it gets the best of several batch sizes."""
    from minicons.scorer import IncrementalLMScorer

    scorer, rows = IncrementalLMScorer(GPT2, device), {}

    def score(order: Sequence[int], corrected: bool, size: int) -> np.ndarray:
        batches = ([sentences[number] for number in order[at : at + size]] for at in range(0, len(order), size))
        scores = (
            scorer.token_score(batch, surprisal=True, bos_token=True, bow_correction=corrected) for batch in batches
        )
        return np.array([sum(value for _, value in tokens) for tokens in itertools.chain.from_iterable(scores)])

    numbers = [*range(len(sentences))]
    by_length = sorted(numbers, key=lambda number: len(scorer.tokenizer.encode(sentences[number])))
    ways = {
        "with its correction": (numbers, True),
        "plain": (numbers, False),
        "plain, sorted by length": (by_length, False),
    }
    totals = np.bincount(found["row_text"], found["surprisal"][0])
    for name, (order, corrected) in ways.items():
        trials = {size: timed(partial(score, order, corrected, size)) for size in (8, 16, 32, 64)}
        size, (seconds, theirs) = min(trials.items(), key=lambda trial: trial[1][0])
        difference = None if corrected else abs(theirs - totals[order]).max()  # it leaves out a first word's divisor
        rows[f"minicons, {name}"] = Row(seconds, f"all; batches of {size}, the best of 8 to 64", difference)
    return rows


def measure(options: argparse.Namespace, scratch: Path) -> None:
    sentences, device = _sentences(options.items), devices.choose_device(options.device)
    (file := scratch / "sentences.txt").write_text("\n".join(sentences), encoding="utf-8")
    files, choices = SURPRISAL.gather(given={"items": file}), SURPRISAL.settled({"lines": True})
    checkpoint = Model.named(GPT2).checkpoint()
    backend = local.Local.load(checkpoint, device)
    engine = Engine(checkpoint, backend)

    def tree() -> Any:
        scorer = saving_scorer(SURPRISAL, files, engine, options.batch_size, scratch, choices)
        return SURPRISAL.first.measure(SURPRISAL.parse(files, choices), scorer)

    row, found = median(tree, engine)
    rows = {TREE: row}
    if not options.tree_only and importlib.util.find_spec("minicons"):
        rows |= _with_minicons(sentences, found, device)
    print(f"Surprisal of {len(sentences)} sentences on {GPT2}; {backend.hardware()}\n")
    show(rows)
