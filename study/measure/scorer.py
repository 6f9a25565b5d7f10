"""Score labelled queries with every numerical check, handing each job to a store as it completes."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from patchstudy.traces.job.attribution import Comparison
from patchstudy.traces.job.fits import Fit
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.screening import Screen
from patchstudy.traces.job.sites import Site

from .. import progress
from . import batches
from .cells import Cells, T
from .checks import Answers, Checks
from .models import Model
from .options import Options
from .processes import sharing
from .processes.sharing import Task
from .processes.team import Team

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

SAVED_STEPS = 10  # of training, between saves

Arrays = dict[str, Any]
Batch = list[Cells[Score]]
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


class Scorer:
    """What a kind of study measures with. `checkpoint` has the model's tokenizer and sizes.

    `batch_bytes` is the memory that a batch may take on this machine. `team` has any other processes that score.
    """

    def __init__(
        self,
        model: Model,
        engine: Engine,
        options: Options,
        tolerances: dict[str, float],
        store: Store,
        batch_bytes: int | None = None,
        team: Team | None = None,
    ) -> None:
        self.model = model
        self.engine = engine
        self.checkpoint = engine.checkpoint
        self.options = options
        self.checks = Checks(engine, tolerances)
        self.store = store
        self.method = method_for(engine, options)
        self.batch_bytes = batch_bytes or batches.memory(engine, options)
        self.team = team or Team()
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
        batch_size = self.options.batch_size or 1
        if first and not self.options.batch_size:
            job = job_of(tuple(first[0].values))
            batch_size = batches.size(self.engine, job, count, method, self.batch_bytes, self.team.size)
        groups = itertools.chain(first, groups)
        needs_cross_check = method == "tree"
        resumed = 0

        def accept(batch: list[Cells[Query]], jobs: list[Job], is_new: bool, scores: list[list[Score]]) -> Batch:
            nonlocal needs_cross_check, resumed
            found = list(map(_relabelled, batch, scores))
            # Each batch is cross-checked before it is saved, until a patch has been seen to move its score.
            answers = dict(zip(Cells.join(batch).values, Cells.join(found).values, strict=True))
            needs_cross_check = self._check(jobs, answers, method, needs_cross_check)
            if is_new:
                for job, labelled in zip(jobs, found, strict=True):
                    self.store.save(job, method, labelled)
            else:
                resumed += len(batch)
            advance(len(batch))
            return found

        def tasks() -> Iterator[Task[Batch]]:
            # A resumed run forms the same batches as an unbroken one, so that it rounds alike.
            while batch := list(itertools.islice(groups, batch_size)):
                jobs = [job_of(tuple(group.values)) for group in batch]
                self.largest_batch = max(len(jobs), self.largest_batch)
                saved = [scores for job in jobs if (scores := self.store.load(job, method))]
                is_new = len(saved) < len(jobs)
                compute = partial(batches.score, jobs=jobs, method=method)
                yield Task(compute, partial(accept, batch, jobs, is_new), None if is_new else saved)

        with progress.bar(title, count) as advance:
            for found in self._share(tasks()):
                yield from found
        if resumed:
            progress.note(f"{title}: {resumed} of {count} had been saved earlier")

    def _check(self, jobs: list[Job], answers: Answers, method: str, needs_cross_check: bool) -> bool:
        """Make the checks of one batch. Gives whether the next still needs a cross-check."""
        in_tree = self._in_tree(answers) if method == "tree" else {}
        if needs_cross_check and in_tree:
            has_moved = self.checks.across_engines(in_tree, partial(self._in_float64, jobs))
            needs_cross_check = not has_moved and any(query.can_move for query in answers)
        on_graph = next((query for query in answers if query.is_on_graph), None)
        if on_graph and "graph" not in self.checks.largest:
            self.checks.of_graph(on_graph, method)
        self.checks.in_one_engine(answers, method if len(in_tree) == len(answers) else "literal")
        return needs_cross_check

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
        compute = partial(attribution.edge_scores, method=self.method)
        arrays = self._arrays(groups, len(groups), title, lambda group: partial(compute, comparisons=group.values))
        return (scores for _, scores in arrays)

    def score_units(self, groups: Iterable[Cells[Screen]], count: int, places: Sequence[Site]) -> Iterator[np.ndarray]:
        """For each of `count` groups, what `gradients.units.scores` gives. Each is saved as it ends."""
        from patchstudy.traces.gradients import units

        def check(group: Cells[Screen], _: np.ndarray) -> bool:
            return self.checks.of_units(group.values[0], places, self.method)

        compute = partial(units.scores, method=self.method, places=places)
        title = "Units' scores, in groups"
        arrays = self._arrays(groups, count, title, lambda group: partial(compute, screens=group.values), check)
        return (scores for _, scores in arrays)

    def screen(self, groups: Iterable[Cells[Screen]], count: int, title: str) -> Iterator[Cells[np.ndarray]]:
        """For each of `count` groups, the estimates of each screen's edits. Each group is saved as it ends."""
        from patchstudy.traces.gradients import screening

        def check(group: Cells[Screen], estimates: np.ndarray) -> bool:
            self.checks.of_estimates(group.values, estimates, self.method)
            return bool(estimates.any())

        compute = partial(screening.estimates, method=self.method)
        for group, found in self._arrays(
            groups, count, title, lambda each: partial(compute, screens=each.values), check
        ):
            ends = np.cumsum([len(screen.query.edits) for screen in group.values])
            yield _relabelled(group, np.split(found, ends[:-1]))

    def _arrays(
        self,
        groups: Iterable[Cells[T]],
        count: int,
        title: str,
        compute_for: Callable[[Cells[T]], Callable[[Engine], np.ndarray]],
        check: Callable[[Cells[T], np.ndarray], bool] = lambda *_: True,
    ) -> Iterator[tuple[Cells[T], np.ndarray]]:
        """Give each group with its array of gradients' estimates, in float32.

        Each is checked before it is saved, until `check` says that it has seen one other than 0.
        """
        is_checked = False

        def accept(group: Cells[T], is_new: bool, found: np.ndarray) -> tuple[Cells[T], np.ndarray]:
            nonlocal is_checked
            found = found.astype("float32")
            is_checked = is_checked or check(group, found)
            if is_new:
                self.store.keep(group.values, self.method, {"scores": found}, families_in(group))
            advance(1)
            return group, found

        def task(group: Cells[T]) -> Task[tuple[Cells[T], np.ndarray]]:
            saved = self.store.recall(group.values, self.method)
            return Task(compute_for(group), partial(accept, group, not saved), saved["scores"] if saved else None)

        with progress.bar(title, count) as advance:
            yield from self._share(map(task, groups))

    def _share(self, tasks: Iterable[Task[T]]) -> Iterator[T]:
        return sharing.in_order(tasks, self.team, self.engine, self.store.between_batches)

    def _in_tree(self, answers: Answers) -> Answers:
        """Those of the tree engine's answers that came from a tree. The others are counted."""
        limits = self.checkpoint.limits
        if not limits.apply:
            return answers
        in_tree = {query: score for query, score in answers.items() if limits.fits_a_tree(query)}
        self.past_limits += len(answers) - len(in_tree)
        return in_tree

    def _in_float64(self, jobs: list[Job]) -> Answers:
        """Score a batch on the tree again, in float64."""
        queries = [query for job in jobs for query in job.queries]
        return dict(zip(queries, itertools.chain(*batches.score(self.engine, jobs, "tree", float64=True)), strict=True))


def families_in(cells: Cells[Any]) -> set[str]:
    return {labels["family"] for labels, _ in cells if "family" in labels}


def _relabelled(group: Cells[Any], scores: list[T]) -> Cells[T]:
    return Cells((labels, score) for (labels, _), score in zip(group, scores, strict=True))
