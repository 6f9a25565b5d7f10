"""Time `ioi`'s map of GPT-2's heads in one process and in two, once each has the model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure import loading
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.options import Options
from patchstudy.study.measure.processes import teams
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.mapping import maps
from patchstudy.study.record.stages import workers

from .heads import GPT2
from .timing import Row, median, saving_scorer


def _head_map(processes: int, threads: int, device: str | None, scratch: Path) -> tuple[Row, Any]:
    """`threads` are those of each process."""
    files, model = PAIRS.gather(BUILT_IN["ioi"]), Model.named(GPT2)
    design, options = PAIRS.parse(files, {}).without_tests(), Options(device=device, workers=processes)
    torch.set_num_threads(processes * threads)
    with loading.keeping():
        team, loads = teams.begin_loading(model, options, "float32")
        with loading.connect(model, options, "float32", lambda _: None) as engine:
            workers.require_alike(team, loads, engine, engine.backend.products())

            def tree() -> Any:
                scorer = saving_scorer(PAIRS, files, engine, None, scratch, team=team)
                return maps.patch_map(design, scorer, Sweep(["end"], "head"))["log_odds"]

            return median(tree, engine)


def measure(options: argparse.Namespace, scratch: Path) -> None:
    usual = torch.get_num_threads()
    timings = {shape: _head_map(*shape, options.device, scratch) for shape in ((1, 1), (2, 1), (1, 2))}
    torch.set_num_threads(usual)
    alone, scores = timings[1, 1]
    print(f"The head map of {GPT2}, start-up apart\n")
    print("| processes | threads in each | seconds | × faster | timed on | largest difference (nats) |")
    print("|--:|--:|--:|--:|---|--:|")
    for (processes, threads), (row, found) in timings.items():
        speed = f"{row.seconds:.1f} | {alone.seconds / row.seconds:.2f}"
        print(f"| {processes} | {threads} | {speed} | {row.sample} | {abs(found - scores).max():.1e} |")
    print()
