"""Score labelled queries with every numerical check, handing each job to a store as it completes."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from patchstudy.traces.errors import EngineError
from patchstudy.traces.job.attribution import Comparison
from patchstudy.traces.job.fits import Fit
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.screening import Screen
from patchstudy.traces.job.sites import Site

from .. import progress
from ..errors import AGAIN
from .cells import Cells, T
from .checks import Answers, Checks
from .models import Model
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

REMOTE_JOBS = 4  # by default a stage's scoring is split into at most this many
CPU_BATCH = 2  # in a tree, two families were 5% faster than one, and six no faster
GPU_BATCH = 16  # past which attention over the trunk, which grows as its square, would outweigh the products
LONG_PROMPT = 512  # tokens, past which jobs in one tree would mostly add to the square of its attention
SAVED_STEPS = 10  # of training, between saves

Arrays = dict[str, Any]
Look = Callable[[Collection[str]], None]  # is told of families as they are scored


class Store(Protocol):
    """Keeps finished work, so that a stage can be resumed."""

    def load(self, job: Job, method: str) -> list[Score] | None:
        """A job's saved scores, if there are any."""

    def save(self, job: Job, method: str, scores: Cells[Score]) -> None: ...
    def recall(self, work: object, method: str) -> Arrays | None:
        """What `keep` saved for this work, if anything."""

    def keep(self, work: object, method: str, arrays: Arrays, families: Collection[str]) -> None:
        """Save work other than a job, such as a stretch of training. `work` is known by its repr."""

    def between_batches(self) -> None:
        """Called where stopping loses nothing."""


class Unsaved:
    """The store of a measurement that has no run folder."""

    def __init__(self, look: Look) -> None:
        self.look = look

    def load(self, job: Job, method: str) -> None:
        return None

    def save(self, job: Job, method: str, scores: Cells[Score]) -> None:
        self.look(families_in(scores))

    def recall(self, work: object, method: str) -> None:
        return None

    def keep(self, work: object, method: str, arrays: Arrays, families: Collection[str]) -> None:
        self.look(families)

    def between_batches(self) -> None:
        """There is no time limit."""


def method_for(engine: Engine, options: Options) -> str:
    """Which engine scores: the one asked for, or the tree, unless the model can only run literally."""
    if not engine.runs_as_tree:
        return "literal"
    return options.engine or "tree"


def memory_for_a_batch(engine: Engine, earlier: int | None = None) -> int | None:
    """Half of the free bytes, or None on a server. What an `earlier` attempt had is kept, if that much is free."""
    free = engine.backend.free_memory()
    if free is None:
        return None
    return earlier if earlier and earlier <= free else free // 2


class Scorer:
    """What a kind of study measures with. `checkpoint` has the model's tokenizer and sizes.

    `batch_bytes` is the memory that a batch may take on this machine. By default it is `memory_for_a_batch`.
    """

    def __init__(
        self,
        model: Model,
        engine: Engine,
        options: Options,
        tolerances: dict[str, float],
        store: Store,
        batch_bytes: int | None = None,
    ) -> None:
        self.model = model
        self.engine = engine
        self.checkpoint = engine.checkpoint
        self.options = options
        self.checks = Checks(engine, tolerances)
        self.store = store
        self.method = method_for(engine, options)
        self.batch_bytes = batch_bytes or memory_for_a_batch(engine)
        self.largest_batch = 0
        self.past_limits = 0  # queries that ran literally, because they fit no tree of this model

    def score(
        self, groups: Sequence[Cells[Query]], title: str, stem: int = 0, patches_per_row: int = 1
    ) -> Cells[Score]:
        """Each query's score, under its labels. A group is scored, and saved, as one job.

        `title` names the progress bar. `stem` counts the leading tokens that all prompts share and that nothing reads.
        `patches_per_row` is how many patches of one prompt a tree makes side by side.
        """
        return Cells.join(self.stream(groups, len(groups), title, stem, patches_per_row))

    def literally(self, group: Cells[Query], title: str) -> Cells[Score]:
        """Score one group with the literal engine, whichever the stage uses."""
        return Cells.join(self.stream([group], 1, title, method="literal"))

    def note(self, text: str) -> None:
        progress.note(text)

    def stream(
        self,
        groups: Iterable[Cells[Query]],
        count: int,
        title: str,
        stem: int = 0,
        patches_per_row: int = 1,
        method: str = "",
        packed: bool = False,
    ) -> Iterator[Cells[Score]]:
        """As `score`, for `count` groups, giving one at a time so that a large stage need not hold all its queries.

        `packed` is as in a `Job`.
        """
        method = method or self.method
        job_of = partial(Job, stem=stem, patches_per_row=patches_per_row, packed=packed)
        groups = iter(groups)
        first = list(itertools.islice(groups, 1))
        batch_size = self._batch_size(job_of(tuple(first[0].values)), count, method) if first else 1
        groups = itertools.chain(first, groups)
        needs_cross_check = method == "tree"
        resumed = 0
        with progress.bar(title, count) as advance:
            # A resumed run forms the same batches as an unbroken one, so that it rounds alike.
            while batch := list(itertools.islice(groups, batch_size)):
                jobs = [job_of(tuple(group.values)) for group in batch]
                self.largest_batch = max(len(jobs), self.largest_batch)
                scores = [saved for job in jobs if (saved := self.store.load(job, method))]
                is_new = len(scores) < len(jobs)
                if is_new:
                    self.store.between_batches()
                    scores = self._run(jobs, method)
                found = list(map(_relabelled, batch, scores))

                # Each batch is cross-checked before it is saved, until a patch has been seen to move its score.
                answers = dict(zip(Cells.join(batch).values, Cells.join(found).values, strict=True))
                in_tree = self._in_tree(answers) if method == "tree" else {}
                if needs_cross_check and in_tree:
                    has_moved = self.checks.across_engines(in_tree, partial(self._in_float64, jobs))
                    needs_cross_check = not has_moved and any(query.can_move for query in answers)
                on_graph = next((query for query in answers if query.is_on_graph), None)
                if on_graph and "graph" not in self.checks.largest:
                    self.checks.of_graph(on_graph, method)
                self.checks.in_one_engine(answers, method if len(in_tree) == len(answers) else "literal")

                if is_new:
                    for job, labelled in zip(jobs, found, strict=True):
                        self.store.save(job, method, labelled)
                else:
                    resumed += len(batch)
                advance(len(batch))
                yield from found
        if resumed:
            progress.note(f"{title}: {resumed} of {count} had been saved earlier")

    def train(self, fits: Sequence[Fit], rate: float, families: Collection[str]) -> tuple[list[list[Any]], Any]:
        """Train subspaces by DAS, resuming from the latest save.

        Gives each fit's columns at each of its places, and the loss by fit and step.
        """
        from patchstudy.traces.gradients.das import Training

        digest = hashlib.sha256(repr(rate).encode())
        for fit in fits:
            digest.update(repr(fit).encode())
        work = digest.digest()
        steps = len(fits[0].batches)
        saves_at = [*range(SAVED_STEPS, steps, SAVED_STEPS), steps]
        saved = None
        for step in reversed(saves_at):
            if saved := self.store.recall((work, step), self.method):
                break

        training = Training(self.engine, self.method, fits, rate, saved)
        with progress.bar(f"Steps of DAS, for {len(fits)} fits", steps) as advance:
            if saved:
                progress.note(f"DAS: {training.step} of {steps} steps had been saved earlier")
                advance(training.step)
            for sample in training.steps():
                if sample and self.method == "tree" and training.step in (1, steps):
                    self.checks.across_engines(sample)
                advance(1)
                if training.step in saves_at:
                    self.store.keep((work, training.step), self.method, training.state(), families)
                    self.store.between_batches()
        return training.columns(), training.loss

    def attribute(self, groups: Sequence[Cells[Comparison]], title: str) -> Iterator[np.ndarray]:
        """Each group's edge scores, as (receiver, sender), summed over its comparisons. Each is saved as it ends."""
        from patchstudy.traces.gradients import attribution

        self.checks.of_edges(groups[0].values[0], self.method)
        with progress.bar(title, len(groups)) as advance:
            for group in groups:
                saved = self.store.recall(group.values, self.method)
                if not saved:
                    self.store.between_batches()
                    scores = attribution.edge_scores(self.engine, self.method, group.values)
                    saved = {"scores": scores.astype("float32")}
                    self.store.keep(group.values, self.method, saved, families_in(group))
                advance(1)
                yield saved["scores"]

    def score_units(self, groups: Iterable[Cells[Screen]], count: int, places: Sequence[Site]) -> Iterator[np.ndarray]:
        """For each of `count` groups, what `gradients.units.scores` gives. Each is saved as it ends."""
        from patchstudy.traces.gradients import units

        needs_a_check = True
        with progress.bar("Units' scores, in groups", count) as advance:
            for group in groups:
                if needs_a_check:  # until some score has been other than 0
                    needs_a_check = not self.checks.of_units(group.values[0], places, self.method)
                saved = self.store.recall(group.values, self.method)
                if not saved:
                    self.store.between_batches()
                    saved = {"scores": units.scores(self.engine, self.method, group.values, places).astype("float32")}
                    self.store.keep(group.values, self.method, saved, families_in(group))
                advance(1)
                yield saved["scores"]

    def screen(self, groups: Iterable[Cells[Screen]], count: int, title: str) -> Iterator[Cells[np.ndarray]]:
        """For each of `count` groups, the estimates of each screen's edits. Each group is saved as it ends."""
        from patchstudy.traces.gradients import screening

        needs_a_check = True
        with progress.bar(title, count) as advance:
            for group in groups:
                screens = group.values
                if saved := self.store.recall(screens, self.method):
                    found = saved["estimates"]
                else:
                    self.store.between_batches()
                    found = np.concatenate(screening.estimates(self.engine, self.method, screens))
                # Each group is checked before it is saved, until some estimate has been other than 0.
                if needs_a_check:
                    self.checks.of_estimates(screens, found, self.method)
                    needs_a_check = not found.any()
                if not saved:
                    self.store.keep(screens, self.method, {"estimates": found}, families_in(group))
                advance(1)
                ends = np.cumsum([len(screen.query.edits) for screen in screens])
                yield _relabelled(group, np.split(found, ends[:-1]))

    def _in_tree(self, answers: Answers) -> Answers:
        """Those of the tree engine's answers that came from a tree. The others are counted."""
        limits = self.checkpoint.limits
        if not limits.apply:
            return answers
        in_tree = {query: score for query, score in answers.items() if limits.fits_a_tree(query)}
        self.past_limits += len(answers) - len(in_tree)
        return in_tree

    def _batch_size(self, first: Job, count: int, method: str) -> int:
        """How many of a stage's `count` jobs to run at once, judged by the first."""
        if self.options.batch_size:
            return self.options.batch_size
        if self.batch_bytes is None:
            return min(math.ceil(count / REMOTE_JOBS), 64)
        if method == "literal":
            return 1
        most = GPU_BATCH if "cuda" in self.engine.numerics.device else CPU_BATCH
        return self.engine.jobs_that_fit(first, self.batch_bytes, most)

    def _in_float64(self, jobs: list[Job]) -> Answers:
        """Score a batch on the tree again, in float64."""
        queries = [query for job in jobs for query in job.queries]
        return dict(zip(queries, itertools.chain(*self._run(jobs, "tree", float64=True)), strict=True))

    def _run(self, jobs: list[Job], method: str, float64: bool = False) -> list[list[Score]]:
        """Score a batch. If memory runs out, and a smaller batch would help, say which."""
        try:
            return self._merged(jobs, method, float64)
        except MemoryError as error:
            if len(jobs) == 1:
                raise
            problem = f"Out of memory with a batch of {len(jobs)}. Add --batch-size {len(jobs) // 2}. {AGAIN}"
            raise EngineError(problem, "out of memory") from error

    def _merged(self, jobs: list[Job], method: str, float64: bool) -> list[list[Score]]:
        """Score a batch: as one request to a server, or on this machine as one merged job, if its prompts are short."""
        longest = max(len(query.prompt.tokens) - job.stem for job in jobs for query in job.queries)
        if self.options.remote or longest > LONG_PROMPT:
            return self.engine.score(jobs, method, float64=float64)
        merged = replace(jobs[0], queries=tuple(query for job in jobs for query in job.queries))
        scores = iter(self.engine.score([merged], method, float64=float64)[0])
        return [list(itertools.islice(scores, len(job.queries))) for job in jobs]


def families_in(cells: Cells[Any]) -> set[str]:
    return {labels["family"] for labels, _ in cells if "family" in labels}


def _relabelled(group: Cells[Any], scores: list[T]) -> Cells[T]:
    return Cells((labels, score) for (labels, _), score in zip(group, scores, strict=True))
