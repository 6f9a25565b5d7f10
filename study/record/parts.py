"""The saved jobs of an unfinished stage, in parts/."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.analysis.history import Saved
from patchstudy.analysis.runs import sha256
from patchstudy.traces.job import Job, Score, Site, Summary

from ..measure.cells import Cells
from . import source, storage
from .folder import RunFolder

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

PART_FORMAT = 2


class Parts:
    """A scorer's store."""

    def __init__(self, folder: RunFolder, stage: str, engine: Engine, stop_if_late: Callable[[], None]) -> None:
        self.folder, self.stage, self.stop_if_late = folder, stage, stop_if_late
        self.recorded = {(event.part, event.sha256) for event in folder.events.of(Saved, stage)}
        self.progressed = False
        # Saved work is reused only for the same tokens, weights and numerics, and the same code beneath the scorer.
        numerics, libraries = engine.numerics, [*map(version, ("nnsight", "torch", "transformers"))]
        weights = engine.checkpoint.source.revision
        self.setting = (PART_FORMAT, weights, numerics.dtype, numerics.true_float32, source.of_engine(), libraries)

    def _name(self, job: Job, method: str) -> str:
        return sha256(repr((self.setting, method, job)).encode())[:20]

    def between_batches(self) -> None:
        if self.progressed:  # so that every attempt gets somewhere
            self.stop_if_late()

    def save(self, job: Job, method: str, scores: Cells[Score]) -> None:
        name, data = self._name(job, method), _packed(scores.values)
        families = sorted({labels["family"] for labels, _ in scores if "family" in labels})
        storage.write(self.folder.path / "parts" / self.stage / f"{name}.npz", data)
        self.folder.append(Saved(stage=self.stage, part=name, sha256=sha256(data), families=families))
        self.recorded.add((name, sha256(data)))
        self.progressed = True

    def load(self, job: Job, method: str) -> list[Score] | None:
        if not self.recorded:
            return None
        name = self._name(job, method)
        path = self.folder.path / "parts" / self.stage / f"{name}.npz"
        data = path.read_bytes() if path.is_file() else b""
        return _unpacked(data) if (name, sha256(data)) in self.recorded else None


def _packed(scores: list[Score]) -> bytes:
    numbers = [
        {
            "candidates": score.candidates,
            "probes": score.probes,
            "summary": score.summary and asdict(score.summary),
            "states": [*map(asdict, score.states)],
            "survey": score.survey,
            "norms": score.norms,
            "prefix_error": score.prefix_error,
        }
        for score in scores
    ]
    states = [state for score in scores for state in score.states.values()]
    buffer = io.BytesIO()
    text = np.frombuffer(json.dumps(numbers).encode(), np.uint8)
    np.savez(buffer, allow_pickle=False, scores=text, states=np.concatenate(states or [np.empty(0)]))
    return buffer.getvalue()


def _unpacked(data: bytes) -> list[Score]:
    with np.load(io.BytesIO(data)) as part:
        numbers, rows = json.loads(part["scores"].tobytes()), iter(part["states"])
    scores = []
    for fields in numbers:
        sites = [Site(**site | {"at": tuple(site["at"])}) for site in fields["states"]]
        states = {site: np.stack([next(rows) for _ in site.at]) for site in sites}
        scores.append(
            Score(**fields | {"states": states, "summary": fields["summary"] and Summary(**fields["summary"])})
        )
    return scores
