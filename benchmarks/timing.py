"""What the benchmarks share: a clock, a scorer that saves as a real run does, and the table."""

from __future__ import annotations

import platform
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from patchstudy.study.measure import numerics
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.options import Options
from patchstudy.study.measure.processes.team import Team
from patchstudy.study.measure.scorer import Scorer
from patchstudy.study.record.folder.opened import Request
from patchstudy.study.record.folder.parts import Parts
from patchstudy.study.record.folder.run_folder import freeze
from patchstudy.study.record.kind import Kind
from patchstudy.study.record.stages.register import register
from patchstudy.traces.engine import Engine

TREE = "tree, checks included"
LONG = 15  # seconds


class Row(NamedTuple):
    seconds: float  # for the whole job, scaled up from the sample
    sample: str
    difference: float | None = None  # from the tree's scores


def processor() -> str:
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    named = re.search(r"model name\s*: (.*)", described)
    return f"{named[1] if named else platform.processor()} with {torch.backends.cpu.get_cpu_capability()}"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def peak() -> float:
    """The most memory that this process has held, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def median(work: Callable[[], Any], engine: Engine) -> tuple[Row, Any]:
    """The median of three runs, or else just one if that is long."""
    runs: list[float] = []
    while len(runs) < 3 and not (runs and runs[0] > LONG):
        engine.backend.stems.clear()
        seconds, result = timed(work)
        runs.append(seconds)
    times = ", ".join(f"{each:.1f}" for each in runs)
    return Row(statistics.median(runs), f"all, by {engine.backend.products()} products; median of {times}"), result


def saving_scorer(
    kind: Kind[Any],
    files: dict[str, Any],
    engine: Engine,
    batch_size: int | None,
    scratch: Path,
    choices: dict[str, Any] | None = None,
    team: Team | None = None,
) -> Scorer:
    model, options = (
        Model("bench", engine.checkpoint.source),
        Options(batch_size=batch_size, allow_reduced_precision=True),
    )
    design, path = kind.parse(files, choices or {}), Path(tempfile.mkdtemp(dir=scratch))
    request = Request(run=path, options=options)
    folder = freeze(path, files, register(kind, files, choices or {}, design, [model], request))
    parts = Parts(folder, "exploration", engine, lambda: None, lambda _: None)
    tolerances = numerics.tolerances(engine, options, "float32", design.study.tolerances)
    return Scorer(model, engine, options, tolerances, parts, team=team)


def show(rows: dict[str, Row]) -> None:
    print("| | seconds | × tree | timed on | largest difference from tree (nats) |\n|---|--:|--:|---|--:|")
    for name, (seconds, sample, difference) in sorted(rows.items(), key=lambda row: -row[1].seconds):
        agreement = "" if difference is None else f"{difference:.1e}"
        print(f"| {name} | {seconds:.1f} | {seconds / rows[TREE].seconds:.2f} | {sample} | {agreement} |")
    print()
