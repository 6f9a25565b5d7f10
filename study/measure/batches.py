"""How many jobs are scored at once, and what to advise when that was too many."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from patchstudy.traces.errors import TIMED_OUT, EngineError
from patchstudy.traces.job.queries import Job
from patchstudy.traces.job.scores import Score

from ..errors import AGAIN
from .options import Options
from .processes import teams

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

REMOTE_JOBS = 4  # by default a stage's scoring is split into at most this many
CPU_BATCH = 2  # in a tree, two families were 5% faster than one, and six no faster
GPU_BATCH = 16  # past which attention over the trunk, which grows as its square, would outweigh the products
LONG_PROMPT = 512  # tokens, past which jobs in one tree would mostly add to the square of its attention


def memory(engine: Engine, options: Options, earlier: int | None = None) -> int | None:
    """The bytes that a batch may take: half of this process's share of those that are free. None on a server.

    What an `earlier` attempt had is kept, if that much is free.
    """
    free = engine.backend.free_memory()
    if free is None:
        return None
    if "cuda" not in engine.numerics.device:
        free //= teams.on_this_machine(options)
    return earlier if earlier and earlier <= free else free // 2


def size(engine: Engine, first: Job, count: int, method: str, room: int | None, processes: int) -> int:
    """How many of a stage's `count` jobs to run at once in `room` bytes, judged by the first."""
    if room is None:
        return min(math.ceil(count / REMOTE_JOBS), 64)
    is_on_gpu = "cuda" in engine.numerics.device
    if method == "literal" or (first.packed and not is_on_gpu):  # whose passes are as large in any batch
        return 1
    most = GPU_BATCH if is_on_gpu else CPU_BATCH
    return engine.jobs_that_fit(first, room, min(most, math.ceil(count / processes)))


def score(engine: Engine, jobs: list[Job], method: str, float64: bool = False) -> list[list[Score]]:
    """Score a batch: as one request to a server, or on this machine as one merged job, if its prompts are short.

    A smaller batch is advised only where it would help. A server runs a batch's jobs in turn, so it saves only time.
    """
    smaller = f"a batch of {len(jobs)}. Add --batch-size {len(jobs) // 2}. {AGAIN}"
    longest = max(len(query.prompt.tokens) - job.stem for job in jobs for query in job.queries)
    if engine.backend.is_remote or longest > LONG_PROMPT:
        try:
            return engine.score(jobs, method, float64=float64)
        except EngineError as error:
            if error.outcome == TIMED_OUT and len(jobs) > 1:
                raise EngineError(f"A job ran past the server's time limit, with {smaller}", TIMED_OUT) from error
            raise
    merged = replace(jobs[0], queries=tuple(query for job in jobs for query in job.queries))
    try:
        scores = iter(engine.score([merged], method, float64=float64)[0])
    except MemoryError as error:
        # The literal engine's forwards, and the graph's, are as large in any batch.
        if len(jobs) > 1 and method == "tree" and not any(query.is_on_graph for query in merged.queries):
            raise EngineError(f"Out of memory with {smaller}", "out of memory") from error
        raise
    return [list(itertools.islice(scores, len(job.queries))) for job in jobs]
