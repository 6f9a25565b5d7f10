"""Time `ioi`'s map of GPT-2's heads by KL beside that by log odds, and measure its memory at ten times the pairs.

Memory is also measured with a vocabulary of 262,144, as Gemma 3 has, in a GPT-2 of two blocks with random weights.
"""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs.design import BUILT_IN, TABLE
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.mapping import maps
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import TREE, median, peak, saving_scorer, show
from .tokens import GPT2, tenfold

LARGE_VOCABULARY = 262_144


def _engine(model: str, options: argparse.Namespace) -> Engine:
    checkpoint = Model.named(model).checkpoint()
    return Engine(checkpoint, local.Local.load(checkpoint, devices.choose_device(options.device)))


def _head_map(engine: Engine, files: dict[str, Any], outcome: str, options: argparse.Namespace, scratch: Path) -> None:
    design = PAIRS.parse(files, {}).without_tests().with_flags({"outcome": outcome})
    maps.patch_map(design, saving_scorer(PAIRS, files, engine, options.batch_size, scratch), Sweep(["end"], "head"))


def _peaks(model: str, options: argparse.Namespace, scratch: Path) -> list[float]:
    """The peak memory after a map by KL, and after one of ten times the pairs."""
    engine, files = _engine(model, options), PAIRS.gather(BUILT_IN["ioi"])
    peaks = []
    for each in (files, files | {TABLE: tenfold(files[TABLE])}):
        _head_map(engine, each, "kl", options, scratch)
        peaks.append(peak())
    return peaks


def _with_a_large_vocabulary(folder: Path) -> str:
    config = transformers.GPT2Config(vocab_size=LARGE_VOCABULARY, n_layer=2, n_embd=256, n_head=4)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)


def _measure_memory(options: argparse.Namespace, scratch: Path) -> None:
    models = {"GPT-2": GPT2, f"a vocabulary of {LARGE_VOCABULARY:,}": _with_a_large_vocabulary(scratch / "large")}
    for name, model in models.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own_process:  # a peak never falls
            before, after = own_process.submit(_peaks, model, options, scratch).result()
        print(f"With {name}, ten times the pairs take a KL map's peak memory from {before:.2f} to {after:.2f} GB.")


def measure(options: argparse.Namespace, scratch: Path) -> None:
    if options.memory:
        _measure_memory(options, scratch)
    engine, files = _engine(GPT2, options), PAIRS.gather(BUILT_IN["ioi"])
    rows = {
        name: median(partial(_head_map, engine, files, outcome, options, scratch), engine)[0]
        for name, outcome in ((TREE, "log_odds"), ("the same, by KL", "kl"))
    }
    print(f"The head map of {GPT2}, in both directions; {engine.backend.hardware()}\n")
    show(rows)
