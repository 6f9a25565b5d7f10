"""The saved jobs of an unfinished stage, in parts/."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Collection
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.runs.history import Saved
from patchstudy.analysis.runs.run import sha256
from patchstudy.study.measure.cells import Cells
from patchstudy.study.measure.scorer import Arrays, Look, families_in
from patchstudy.traces.job.queries import Job
from patchstudy.traces.job.scores import Score, Summary
from patchstudy.traces.job.sites import Site

from . import source, storage
from .attempt import version
from .run_folder import RunFolder

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

PART_FORMAT = 3
_SCORES = "scores"  # the part that holds them all, stamped


class Parts:
    """A scorer's store in a run folder: a file for each piece of work, with its hash in the history."""

    def __init__(
        self, folder: RunFolder, stage: str, engine: Engine, stop_if_late: Callable[[], None], look: Look
    ) -> None:
        self.folder = folder
        self.stage = stage
        self.stop_if_late = stop_if_late
        self.look = look
        self.recorded = {(event.part, event.sha256) for event in folder.events.of(Saved, stage)}
        self.progressed = False
        # Saved work is reused only for the same tokens, weights and numerics, and the same code beneath the scorer.
        numerics = engine.numerics
        libraries = [version(name) for name in ("nnsight", "torch", "transformers")]
        weights = engine.checkpoint.source.revision
        arithmetic = numerics.dtype, numerics.float32_head, bool(numerics.swapped_kernels)
        self.setting = (PART_FORMAT, weights, arithmetic, source.of_engine(), libraries)

    def _name(self, work: object, method: str) -> str:
        return sha256(repr((self.setting, method, work)).encode())[:20]

    def between_batches(self) -> None:
        if self.progressed:  # so that every attempt gets somewhere
            self.stop_if_late()

    def save(self, job: Job, method: str, scores: Cells[Score]) -> None:
        self.keep(job, method, _packed(scores.values), families_in(scores))

    def load(self, job: Job, method: str) -> list[Score] | None:
        return _unpacked(arrays) if (arrays := self.recall(job, method)) else None

    def keep(self, work: object, method: str, arrays: Arrays, families: Collection[str]) -> None:
        """Save the arrays of some work, and record that its families have been looked at."""
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        data = buffer.getvalue()
        name = self._name(work, method)
        self.look(families)  # first, so that no kill leaves a score that the ledger lacks
        storage.write(self.folder.path / "parts" / self.stage / f"{name}.npz", data)
        self.folder.append(Saved(stage=self.stage, part=name, sha256=sha256(data), families=sorted(families)))
        self.recorded.add((name, sha256(data)))
        self.progressed = True

    def recall(self, work: object, method: str) -> Arrays | None:
        """The saved arrays of some work, if its file is there and has the hash that the history recorded."""
        if not self.recorded:
            return None
        name = self._name(work, method)
        path = self.folder.path / "parts" / self.stage / f"{name}.npz"
        data = path.read_bytes() if path.is_file() else b""
        return dict(np.load(io.BytesIO(data))) if (name, sha256(data)) in self.recorded else None


def keep_scores(folder: RunFolder, stage: str, scores: xr.Dataset) -> None:
    """Save all of a stage's scores before their analysis, so that it can be run again with no model."""
    path = folder.path / "parts" / stage / f"{_SCORES}.nc"
    storage.write_dataset(path, scores)
    folder.append(Saved(stage=stage, part=_SCORES, sha256=sha256(path.read_bytes()), families=[]))


def kept_scores(folder: RunFolder, stage: str) -> xr.Dataset | None:
    """What `keep_scores` saved, if it is there and unchanged."""
    path = folder.path / "parts" / stage / f"{_SCORES}.nc"
    hashes = [event.sha256 for event in folder.events.of(Saved, stage) if event.part == _SCORES]
    if not (path.is_file() and sha256(path.read_bytes()) in hashes):
        return None
    return xr.load_dataset(path, engine="netcdf4")


def _packed(scores: list[Score]) -> Arrays:
    """Scores as two arrays: all their states end to end, and all their other fields as JSON."""
    records = []
    states = []
    for score in scores:
        record = {field.name: getattr(score, field.name) for field in fields(score)}
        record["summary"] = asdict(score.summary) if score.summary else None
        record["states"] = [
            ((site.layer, site.at, site.component, site.head, *site.units), state.shape[1])
            for site, state in score.states.items()
        ]
        records.append(record)
        states += [state.ravel() for state in score.states.values()]
    return {
        "scores": np.frombuffer(json.dumps(records).encode(), np.uint8),
        "states": np.concatenate(states or [np.empty(0)]),
    }


def _unpacked(arrays: Arrays) -> list[Score]:
    """The inverse of `_packed`."""
    scores = []
    start = 0
    for record in json.loads(arrays["scores"].tobytes()):
        states = {}
        for (layer, at, component, head, *units), width in record["states"]:
            stop = start + len(at) * width
            site = Site(layer, tuple(at), component, head, tuple(units))
            states[site] = arrays["states"][start:stop].reshape(-1, width)
            start = stop
        summary = Summary(**record["summary"]) if record["summary"] else None
        scores.append(Score(**record | {"states": states, "summary": summary}))
    return scores
