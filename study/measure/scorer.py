"""Score labelled queries with every numerical check, handing each job to a store as it completes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from patchstudy.traces import crosscheck
from patchstudy.traces.job import Job, Query, Score

from .. import progress
from .cells import Cells
from .checks import Checks
from .models import Model
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

REMOTE_JOBS = 4  # by default a stage's scoring is split into at most this many
LOCAL_BATCH = {"tree": 2, "literal": 1}  # in a tree, two families were 5% faster than one, and six no faster


class Store(Protocol):
    """Keeps finished jobs, so that a stage can be resumed."""

    def load(self, job: Job, method: str) -> list[Score] | None: ...
    def save(self, job: Job, method: str, scores: Cells[Score]) -> None: ...
    def between_batches(self) -> None:
        """Called where stopping loses nothing."""


class Scorer:
    """What a kind of study measures with. `checkpoint` has the model's tokenizer and sizes."""

    def __init__(
        self, model: Model, engine: Engine, options: Options, tolerances: dict[str, float], store: Store
    ) -> None:
        self.model, self.engine, self.checkpoint = model, engine, engine.checkpoint
        self.options, self.checks, self.store = options, Checks(engine, tolerances), store
        self.method = (options.engine or "tree") if engine.checkpoint.runs_as_tree else "literal"

    def score(self, groups: Sequence[Cells[Query]], title: str, stem: int = 0) -> Cells[Score]:
        """Each query's score, under its labels. A group is scored, and saved, as one job.

        `stem` counts the leading tokens that all prompts share and that nothing reads.
        """
        return self._score(groups, self.method, title, stem)

    def literally(self, group: Cells[Query], title: str) -> Cells[Score]:
        return self._score([group], "literal", title, 0)

    def note(self, text: str) -> None:
        progress.note(text)

    def _score(self, groups: Sequence[Cells[Query]], method: str, title: str, stem: int) -> Cells[Score]:
        jobs = [Job(tuple(group.values), stem) for group in groups]
        done = {index: scores for index, job in enumerate(jobs) if (scores := self.store.load(job, method))}
        usual = math.ceil(len(jobs) / REMOTE_JOBS) if self.options.remote else LOCAL_BATCH[method]
        size = self.options.batch_size or usual
        # A resumed run forms the same batches as an unbroken one, so that it rounds alike.
        batches = [range(len(jobs))[start : start + size] for start in range(0, len(jobs), size)]
        todo = {batch for batch in batches if not all(index in done for index in batch)}
        # Batches are cross-checked, before they are saved, until a patch has been seen to move its score.
        unchecked = method == "tree"
        must_move = any(crosscheck.is_foreign(query) for job in jobs for query in job.queries)
        with progress.bar(title, len(jobs), len(jobs) - sum(map(len, todo))) as advance:
            for batch in batches:
                if is_new := batch in todo:
                    self.store.between_batches()
                    done |= zip(batch, self._run([jobs[index] for index in batch], method), strict=True)
                answers = {
                    q: score for index in batch for q, score in zip(jobs[index].queries, done[index], strict=True)
                }
                if unchecked:
                    unchecked = not self.checks.across(answers) and must_move
                self.checks.within(answers, method)
                if is_new:
                    for index in batch:
                        self.store.save(jobs[index], method, _relabelled(groups[index], done[index]))
                    advance(len(batch))
        return Cells.join(_relabelled(group, done[index]) for index, group in enumerate(groups))

    def _run(self, jobs: list[Job], method: str) -> list[list[Score]]:
        """A batch is one request to a server, or one tree on this machine."""
        if self.options.remote:
            return self.engine.score(jobs, method)
        merged = Job(tuple(query for job in jobs for query in job.queries), jobs[0].stem)
        scores = iter(self.engine.score([merged], method)[0])
        return [[next(scores) for _ in job.queries] for job in jobs]


def _relabelled(group: Cells[Query], scores: list[Score]) -> Cells[Score]:
    return Cells((labels, score) for (labels, _), score in zip(group, scores, strict=True))
