"""Score jobs with every numerical check, saving each as it completes."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.analysis.runs import sha256
from patchstudy.traces import crosscheck
from patchstudy.traces.job import Job, Query, Score

from . import storage, terminal
from .errors import Refusal
from .folder import RunFolder, source_digest
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

REMOTE_JOBS = 4  # by default a stage's scoring is split into at most this many
LOCAL_BATCH = {"tree": 2, "literal": 1}  # in a tree, two families were 5% faster than one, and six no faster
_CAUSES = {
    "identity": "An identity patch moved a score",
    "causal_prefix": "The causal-prefix assertion failed: a candidate moved its prompt's logits",
    "engines": "The tree and literal engines differ",
}


class Scorer:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        stage: str,
        options: Options,
        tolerances: dict[str, float],
        checkpoint: Callable[[], None],
    ) -> None:
        """`checkpoint` is called between batches, where stopping loses nothing."""
        self.engine, self.folder, self.stage, self.options = engine, folder, stage, options
        self.tolerances, self.checkpoint = tolerances, checkpoint
        self.method = (options.engine or "tree") if engine.checkpoint.runs_as_tree else "literal"
        self.largest: dict[str, float] = {}  # the largest error seen by each check
        self.reference: dict[Query, Score] = {}
        self.progressed = False

    def score(self, jobs: Sequence[Job], label: str) -> list[list[Score]]:
        if self.method == "tree":
            # First, so that a disagreement stops the stage before the rest is paid for.
            sample = crosscheck.sample(jobs, seed=0)
            self.reference = dict(zip(sample.queries, self.literally(sample, "Cross-check"), strict=True))
        return self._score(jobs, self.method, label)

    def literally(self, job: Job, label: str) -> list[Score]:
        return self._score([job], "literal", label)[0]

    def _score(self, jobs: Sequence[Job], method: str, label: str) -> list[list[Score]]:
        # Saved work is reused only for the same tokens, weights, numerics and code.
        numerics = self.engine.numerics
        setting = (self.engine.checkpoint.source.revision, numerics.dtype, numerics.true_float32, source_digest())
        keys = [sha256(repr((setting, method, job)).encode())[:20] for job in jobs]
        done = {index: scores for index, key in enumerate(keys) if (scores := self._load(key))}
        for index, scores in done.items():
            self._check(jobs[index], scores, method)
        usual = math.ceil(len(jobs) / REMOTE_JOBS) if self.options.remote else LOCAL_BATCH[method]
        size = self.options.batch_size or usual
        # A resumed run forms the same batches as an unbroken one, so that it rounds alike.
        batches = [range(len(jobs))[start : start + size] for start in range(0, len(jobs), size)]
        todo = [batch for batch in batches if not all(index in done for index in batch)]
        with terminal.progress(label, len(jobs), len(jobs) - sum(map(len, todo))) as advance:
            for batch in todo:
                if self.progressed:
                    self.checkpoint()
                for index, scores in zip(batch, self._run([jobs[i] for i in batch], method), strict=True):
                    self._check(jobs[index], scores, method)
                    self._save(keys[index], scores)
                    done[index] = scores
                self.progressed = True
                advance(len(batch))
        return [done[index] for index in range(len(jobs))]

    def _run(self, jobs: list[Job], method: str) -> list[list[Score]]:
        """A batch is one request to a server, or one tree on this machine."""
        if self.options.remote:
            return self.engine.score(jobs, method)
        merged = Job(tuple(query for job in jobs for query in job.queries), min(job.stem for job in jobs))
        scores = iter(self.engine.score([merged], method)[0])
        return [[next(scores) for _ in job.queries] for job in jobs]

    def _check(self, job: Job, scores: list[Score], method: str) -> None:
        answers = dict(zip(job.queries, scores, strict=True))
        for query, score in answers.items():
            if method == "literal" and len(query.candidates) > 1:
                self._hold("causal_prefix", score.prefix_error)
            if method == "tree" and query in self.reference:
                self._hold("engines", crosscheck.difference(score, self.reference[query]))
            if query.is_identity and query.unpatched in answers:
                self._hold("identity", crosscheck.difference(score, answers[query.unpatched]))

    def _hold(self, check: str, error: float) -> None:
        self.largest[check] = max(error, self.largest.get(check, 0.0))
        if not error <= self.tolerances[check]:
            remedy = "Start a new run with --engine literal" if check == "engines" else "Try another device"
            raise Refusal(
                f"{_CAUSES[check]} by {error:.2g}, past the tolerance of {self.tolerances[check]:g}. "
                f"These scores cannot be trusted, so no result was written. {remedy}, and report this."
            )

    def _save(self, key: str, scores: list[Score]) -> None:
        numbers = json.dumps([asdict(replace(score, states=None)) for score in scores])
        states = {str(index): score.states for index, score in enumerate(scores) if score.states is not None}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, scores=np.frombuffer(numbers.encode(), np.uint8), **states)
        storage.write(self.folder.path / "parts" / self.stage / f"{key}.npz", buffer.getvalue())
        self.folder.append("saved", stage=self.stage, part=key, sha256=sha256(buffer.getvalue()))

    def _load(self, key: str) -> list[Score] | None:
        path = self.folder.path / "parts" / self.stage / f"{key}.npz"
        recorded = {event["sha256"] for event in self.folder._log("saved", self.stage) if event["part"] == key}
        if not path.is_file() or sha256(path.read_bytes()) not in recorded:
            return None
        with np.load(path) as part:
            numbers = json.loads(part["scores"].tobytes())
            return [Score(**fields | {"states": part.get(str(index))}) for index, fields in enumerate(numbers)]
