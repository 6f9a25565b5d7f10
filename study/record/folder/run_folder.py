"""A run folder: what is frozen in it, and its append-only history."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr

from patchstudy.analysis import columns
from patchstudy.analysis.runs.history import Disclosed, Ended, Event, Frozen, Published, Started
from patchstudy.analysis.runs.registration import Registration
from patchstudy.analysis.runs.run import HISTORY, PREREGISTRATION, RECORD, Run, sha256
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.inputs.files import MAX_LARGE_BYTES, TextFile
from patchstudy.study.measure.models import REHEARSAL, Model
from patchstudy.traces.models.source import Source

from ..kind import D, Kind
from . import paths, source, storage
from .lock import Lock
from .source import digest

_FREEZING = ".freezing"  # lies in a folder until its record does, so that what a kill left is known to be ours
_OURS = ("frozen", "source", "parts", "amendments", HISTORY, PREREGISTRATION, ".gitattributes")


def _chained(previous: str, event: Event) -> dict[str, Any]:
    """Make an event's line of the history, given the hash of the line before.

    Each line's hash covers the one before, so none can be edited, dropped or moved unnoticed.
    """
    body = {**event.model_dump(mode="json"), "previous": previous}
    return {**body, "hash": digest(body)}


def _breaks_in_chain(lines: list[dict[str, Any]]) -> list[str]:
    """Name each line of a history that does not have its hash, or does not follow the line before."""
    problems = []
    previous = ""
    for number, line in enumerate(lines, 1):
        body = {key: value for key, value in line.items() if key != "hash"}
        if line.get("hash") != digest(body):
            problems.append(f"{HISTORY}: line {number} was edited")
        elif line.get("previous") != previous:
            problems.append(f"{HISTORY}: line {number} is out of order: the history was reordered or cut")
        previous = line.get("hash", "")
    return problems


def _as_text(lines: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _has_hash(path: Path, expected: str) -> bool:
    return storage.as_hashed(path, expected) is not None


def is_run(path: Path) -> bool:
    """Whether a folder holds a run.

    One that a kill left during freezing is not yet a run. One that has lost its record is a damaged run.
    """
    history = path / HISTORY
    if (path / RECORD).exists() or any(path.glob("*.nc")):
        return True
    return history.is_file() and len(history.read_bytes().splitlines()) > 1


def freeze(path: Path, files: dict[str, TextFile], registration: Registration) -> RunFolder:
    """Make a run in this folder: write its files, patchstudy's source, its history and its record."""
    if path.exists() and not path.is_dir():
        raise Refusal(f"{path} is a file. --run needs a folder.")
    path.mkdir(parents=True, exist_ok=True)
    with Lock(path):
        if is_run(path):
            raise Refusal(f"Another patchstudy process has just started a run in {path}. Use another folder.")
        if not (path / _FREEZING).exists():
            refuse_any(
                f"{path} holds files of yours that a run would replace. Give --run a new folder, or move these:",
                [name for name in _OURS if storage.is_taken(path / name)],
            )
        storage.write(path / _FREEZING, b"")
        for name, file in files.items():
            storage.write(path / "frozen" / name, file.data)
        source.snapshot(path)
        storage.write(path / ".gitattributes", b"* -text\n")
        record = registration.model_dump(exclude=set() if registration.lineage else {"lineage"})
        text = json.dumps(record, indent=2, ensure_ascii=False).encode()
        storage.write(path / HISTORY, _as_text([_chained("", Frozen(record=sha256(text)))]))
        storage.write(path / RECORD, text)  # last: this is what makes the folder a run
        (path / _FREEZING).unlink()
    return RunFolder(path)


class RunFolder(Run):
    """A run that can be added to. Its results have the user's columns apart from our own names."""

    _lock: Lock | None = None

    def __getitem__(self, name: str) -> xr.Dataset:
        return columns.prefixed(super().__getitem__(name))

    @cached_property
    def frozen(self) -> dict[str, TextFile]:
        """The files as they were frozen, to be read by the rules of that time."""
        found = {}
        for name, expected in self.registration.files.items():
            path = self.path / "frozen" / name
            data = storage.as_hashed(path, expected) or TextFile.read(path, MAX_LARGE_BYTES).data
            found[name] = TextFile(path, data, self.registration.rules)
        return found

    def design(self, kind: Kind[D]) -> D:
        """The design as it was frozen, with the patches that a confirmation has frozen since."""
        frozen_kind = self.registration.kind
        if frozen_kind != kind.name:
            raise Refusal(f"{self.path} holds a run of another kind ({frozen_kind}). Give another folder with --run.")
        design = kind.design(self.frozen, self.registration)
        return kind.gated.as_requested(design, self.chosen, self.attachment) if self.chosen and kind.gated else design

    def attach(self, data: bytes) -> None:
        """Keep a file that a stage was given, under its hash."""
        storage.write(self.path / "frozen" / "attached" / sha256(data), data)

    def attachment(self, expected: str) -> bytes:
        """The file that was attached with this hash. Refuses one that is missing or has changed."""
        path = self.path / "frozen" / "attached" / expected
        data = storage.as_hashed(path, expected)
        if data is None:
            raise Refusal(f"{path} is missing or has changed since it was frozen. Restore it from a copy.")
        return data

    @property
    def chosen(self) -> dict[str, Any]:
        """Its confirmation's request, once that has started, if its kind lets `confirm` name the sites."""
        return next((event.request or {} for event in self.events.of(Started, "confirmation")), {})

    @property
    def ladder(self) -> list[Model]:
        """The frozen models, where they now lie."""
        ladder = []
        for model in self.registration.models:
            found = Source(model.location or str(REHEARSAL), model.revision, model.requested)
            if found.is_folder:
                place = (
                    paths.locate(found.location, self.path, Path.is_dir)
                    or paths.locate(model.name, self.path, Path.is_dir)
                    or self.path / found.location
                )
                found = replace(found, location=str(place))
            ladder.append(Model(model.name, found))
        return ladder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for this process, after mending what a kill may have left in its history."""
        with Lock(self.path) as self._lock:
            self.events = self.read_events()  # another process may have added to it
            if self.events.is_torn:
                storage.write(self.path / HISTORY, _as_text(self.events.lines))
            attempts = self.events.attempts()
            if attempts and not attempts[-1].ended:
                self.append(Ended(stage=attempts[-1].stage, outcome="killed"))
            yield

    def _require_lock(self) -> None:
        if self._lock:
            self._lock.require_held()

    def append(self, event: Event) -> None:
        """Add an event to the history, on disk and in memory."""
        self._require_lock()
        line = _chained(self.events.lines[-1]["hash"], event)
        try:
            storage.append(self.path / HISTORY, _as_text([line]))
            self.events.add(line)
        except BaseException:  # an interruption may fall on either side of the write
            self.events = self.read_events()
            raise

    @property
    def sources(self) -> list[str]:
        """The hash of patchstudy's source when the run was frozen, and after each disclosed change."""
        return [self.registration.source, *(event.source for event in self.events.of(Disclosed))]

    def require_source(self, reason: str | None) -> None:
        """Refuse if patchstudy's source has changed, unless there is a reason, which is then recorded."""
        if source.current() == self.sources[-1]:
            return
        if not (reason and reason.strip()):
            raise Refusal(
                f"patchstudy's source has changed since {self.path} was frozen. To go on, add "
                '--disclose "what changed and why" (with make: DISCLOSE="..."), which is recorded with the results.'
            )
        source.snapshot(self.path)
        self.append(Disclosed(reason=" ".join(reason.split()), source=source.current()))

    def publish(self, stage: str, dataset: xr.Dataset, model: str, final: bool, passed: bool | None) -> None:
        """Write a stage's result and record its hash. A final one has no more need of its saved parts."""
        self._require_lock()
        path = self.path / f"{stage}.nc"
        storage.write_dataset(path, columns.unprefixed(dataset))
        self.append(Published(stage=stage, sha256=sha256(path.read_bytes()), final=final, passed=passed, model=model))
        if final:
            shutil.rmtree(self.path / "parts" / stage, ignore_errors=True)

    def unrecorded(self, kind: Kind[D]) -> list[str]:
        """Results that lie in the folder with no event in the history."""
        names = [path.stem for path in sorted(self.path.glob("*.nc"))]
        return [name for name in names if re.sub(r"-\d+$", "", name) in kind.stages and name not in self.results]

    def altered_inputs(self) -> list[str]:
        """The frozen files that are missing or have changed."""
        hashes = self.registration.files
        return [name for name, expected in hashes.items() if not _has_hash(self.path / "frozen" / name, expected)]

    def undamaged(self, kind: Kind[D]) -> RunFolder:
        """Give this run back, or refuse if anything in it has changed since it was written."""
        refuse_any(
            f"{self.path} is not as it was written. Restore it from a copy, or start a new run:", self.damage(kind)
        )
        return self

    def problems(self, kind: Kind[D]) -> list[str]:
        """Its damage, and any result that a kill kept out of the history."""
        unfinished = [name for name in self.unrecorded(kind) if self.events.of(Started, name)]
        again = "is there, but the history does not say that it was finished: run its command again"
        return self.damage(kind) + [f"{name}.nc {again}" for name in unfinished]

    def damage(self, kind: Kind[D]) -> list[str]:
        """What has changed in the folder since it was written."""
        problems = _breaks_in_chain(self.events.lines)
        if len(self.events.of(Frozen)) != 1 or not _has_hash(self.path / RECORD, self.id):
            problems.append(f"{RECORD} has changed since it was frozen")
        problems += [f"frozen/{name} is missing or has changed since it was frozen" for name in self.altered_inputs()]
        if self.preregistration and not _has_hash(self.path / PREREGISTRATION, self.preregistration.sha256):
            problems.append(f"{PREREGISTRATION} is missing or has changed. The original is also in frozen/")
        for name in self.unrecorded(kind):
            if not self.events.of(Started, name):  # or else a kill fell between the file and its event
                problems.append(
                    f"{name}.nc has no event in {HISTORY}: the history was cut short, or the file is not this run's"
                )
        return problems + [f"{name} is missing or has changed since it was written" for name in self.altered()]
