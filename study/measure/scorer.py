"""Score labelled queries with every numerical check, handing each job to a store as it completes."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from patchstudy.traces.job.fits import Fit
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.scores import Score

from .. import progress
from .cells import Cells
from .checks import Checks
from .models import Model
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

REMOTE_JOBS = 4  # by default a stage's scoring is split into at most this many
LOCAL_BATCH = {"tree": 2, "literal": 1}  # in a tree, two families were 5% faster than one, and six no faster
LONG_PROMPT = 512  # tokens, past which jobs in one tree would mostly add to the square of its attention
SAVED_STEPS = 10  # of training, between saves

Arrays = dict[str, Any]
Look = Callable[[Collection[str]], None]  # is told of families as they are scored


class Store(Protocol):
    """Keeps finished jobs, so that a stage can be resumed."""

    def load(self, job: Job, method: str) -> list[Score] | None: ...
    def save(self, job: Job, method: str, scores: Cells[Score]) -> None: ...
    def recall(self, work: object, method: str) -> Arrays | None: ...
    def keep(self, work: object, method: str, arrays: Arrays, families: Collection[str]) -> None:
        """For any other work, which is known by its repr."""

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
    return (options.engine or "tree") if engine.checkpoint.runs_as_tree else "literal"


class Scorer:
    """What a kind of study measures with. `checkpoint` has the model's tokenizer and sizes."""

    def __init__(
        self, model: Model, engine: Engine, options: Options, tolerances: dict[str, float], store: Store
    ) -> None:
        self.model, self.engine, self.checkpoint = model, engine, engine.checkpoint
        self.options, self.checks, self.store = options, Checks(engine, tolerances), store
        self.method = method_for(engine, options)

    def score(self, groups: Sequence[Cells[Query]], title: str, stem: int = 0, abreast: int = 1) -> Cells[Score]:
        """Each query's score, under its labels. A group is scored, and saved, as one job.

        `stem` counts the leading tokens that all prompts share and that nothing reads.
        """
        return Cells.join(self.stream(groups, len(groups), title, stem, abreast))

    def literally(self, group: Cells[Query], title: str) -> Cells[Score]:
        return Cells.join(self.stream([group], 1, title, method="literal"))

    def note(self, text: str) -> None:
        progress.note(text)

    def stream(
        self, groups: Iterable[Cells[Query]], count: int, title: str, stem: int = 0, abreast: int = 1, method: str = ""
    ) -> Iterator[Cells[Score]]:
        """The same for `count` groups, one at a time, so that a large stage need not hold all its queries."""
        method, groups = method or self.method, iter(groups)
        usual = min(math.ceil(count / REMOTE_JOBS), 64) if self.options.remote else LOCAL_BATCH[method]
        unchecked, resumed = method == "tree", 0
        with progress.bar(title, count) as advance:
            # A resumed run forms the same batches as an unbroken one, so that it rounds alike.
            while batch := list(itertools.islice(groups, self.options.batch_size or usual)):
                jobs = [Job(tuple(group.values), stem, abreast) for group in batch]
                scores = [own for job in jobs if (own := self.store.load(job, method))]
                if is_new := len(scores) < len(jobs):
                    self.store.between_batches()
                    scores = self._run(jobs, method)
                found = [*map(_relabelled, batch, scores)]
                answers = dict(zip(Cells.join(batch).values, Cells.join(found).values, strict=True))
                if unchecked:  # before it is saved, and until a patch has been seen to move its score
                    unchecked = not self.checks.across(answers) and any(query.can_move for query in answers)
                self.checks.within(answers, method)
                for job, labelled in zip(jobs, found, strict=True) if is_new else ():
                    self.store.save(job, method, labelled)
                resumed += 0 if is_new else len(batch)
                advance(len(batch))
                yield from found
        if resumed:
            progress.note(f"{title}: {resumed} of {count} had been saved earlier")

    def train(self, fits: Sequence[Fit], rate: float, families: Collection[str]) -> tuple[list[list[Any]], Any]:
        """DAS. Gives each fit's columns at each of its places, and the loss by fit and step."""
        from patchstudy.traces.gradients.das import Training

        work = hashlib.sha256(repr(rate).encode())
        for fit in fits:
            work.update(repr(fit).encode())
        steps = len(fits[0].batches)
        stops = [*range(SAVED_STEPS, steps, SAVED_STEPS), steps]
        saved = next(
            filter(None, (self.store.recall((work.digest(), stop), self.method) for stop in stops[::-1])), None
        )
        training = Training(self.engine, self.method, fits, rate, saved)
        with progress.bar(f"Steps of DAS, for {len(fits)} fits", steps) as advance:
            if saved:
                progress.note(f"DAS: {training.step} of {steps} steps had been saved earlier")
                advance(training.step)
            for sample in training.steps():
                if sample and self.method == "tree" and training.step in (1, steps):
                    self.checks.across(sample)
                advance(1)
                if training.step in stops:
                    self.store.keep((work.digest(), training.step), self.method, training.state(), families)
                    self.store.between_batches()
        return training.columns(), training.loss

    def _run(self, jobs: list[Job], method: str) -> list[list[Score]]:
        """A batch is one request to a server, or one tree on this machine."""
        longest = max(len(query.prompt.tokens) - job.stem for job in jobs for query in job.queries)
        if self.options.remote or longest > LONG_PROMPT:
            return self.engine.score(jobs, method)
        merged = replace(jobs[0], queries=tuple(query for job in jobs for query in job.queries))
        scores = iter(self.engine.score([merged], method)[0])
        return [[next(scores) for _ in job.queries] for job in jobs]


def families_in(scores: Cells[Score]) -> set[str]:
    return {labels["family"] for labels, _ in scores if "family" in labels}


def _relabelled(group: Cells[Query], scores: list[Score]) -> Cells[Score]:
    return Cells((labels, score) for (labels, _), score in zip(group, scores, strict=True))
