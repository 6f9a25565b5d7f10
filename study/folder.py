"""A run folder: what is frozen in it, and its append-only history."""

from __future__ import annotations

import functools
import io
import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import xarray as xr

from patchstudy import analysis, traces
from patchstudy.analysis.runs import FORMAT_VERSION, HISTORY, RECORD, Event, Run, sha256

from . import storage
from .errors import Refusal
from .files import TextFile


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode())


@functools.cache
def _source_files() -> dict[str, bytes]:
    packages = [Path(str(file)).parent for file in (__file__, analysis.__file__, traces.__file__)]
    return {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in packages
        for path in sorted(package.rglob("*.py"))
        if ".ipynb_checkpoints" not in path.parts
    }


def source_digest(files: dict[str, bytes] | None = None) -> str:
    return digest({name: sha256(data) for name, data in (_source_files() if files is None else files).items()})


def _snapshot_source(path: Path) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in _source_files().items():
            archive.writestr(name, data)
    storage.write(path / "source" / f"{source_digest()[:16]}.zip", buffer.getvalue())


def _chained(previous: str, event: str, **fields: Any) -> Event:
    """Each event's hash covers the one before, so none can be edited, dropped or moved unnoticed."""
    body = {"event": event, "time": now(), **fields, "previous": previous}
    return {**body, "hash": digest(body)}


def _write_history(path: Path, events: list[Event]) -> None:
    # Replaced whole, so that a full disk cannot leave half a line.
    storage.write(path / HISTORY, "".join(json.dumps(event) + "\n" for event in events).encode())


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(path / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise Refusal(f"Another patchstudy process is working in {path}. Wait for it, or use another folder.") from None
    with held:
        yield


def is_run(path: Path) -> bool:
    """A folder left by a kill during freezing is not yet a run; one that has lost its record is a damaged one."""
    history = path / HISTORY
    used = (history.is_file() and len(history.read_bytes().splitlines()) > 1) or any(path.glob("*.nc"))
    return used or (path / RECORD).exists()


def freeze(path: Path, files: dict[str, TextFile], record: dict[str, Any]) -> None:
    if path.exists() and not path.is_dir():
        raise Refusal(f"{path} is a file. --run needs a folder.")
    path.mkdir(parents=True, exist_ok=True)
    with _lock(path):
        if is_run(path):
            raise Refusal(f"Another patchstudy process has just started a run in {path}. Use another folder.")
        for name, file in files.items():
            storage.write(path / "frozen" / name, file.data)
        _snapshot_source(path)
        hashes = {name: sha256(file.data) for name, file in files.items()}
        whole = {
            "format_version": FORMAT_VERSION,
            "created": now(),
            **record,
            "files": hashes,
            "source": source_digest(),
        }
        text = json.dumps(whole, indent=2, ensure_ascii=False).encode()
        _write_history(path, [_chained("", "frozen", record=sha256(text))])
        storage.write(path / RECORD, text)  # last: this is what makes the folder a run


class RunFolder(Run):
    """A run that can be added to."""

    @property
    def frozen(self) -> dict[str, TextFile]:
        return {name: TextFile.read(self.path / "frozen" / name) for name in self.record["files"]}

    @contextmanager
    def locked(self) -> Iterator[None]:
        with _lock(self.path):
            self._events, self._loaded = Run(self.path)._events, {}  # another process may have added to it
            last = [event for event in self._events if event["event"] in ("started", "ended")][-1:]
            if last and last[0]["event"] == "started":
                self.append("ended", stage=last[0]["stage"], outcome="killed")
            yield

    def append(self, event: str, **fields: Any) -> None:
        events = [*self._events, _chained(self._events[-1]["hash"], event, **fields)]
        _write_history(self.path, events)
        self._events = events

    def require_source(self, reason: str | None) -> None:
        """Inference may go on only with the code that was frozen, or after a disclosed change."""
        if source_digest() == [self.record, *self._log("disclosed")][-1]["source"]:
            return
        if not (reason and reason.strip()):
            raise Refusal(
                f"patchstudy's source has changed since {self.path} was frozen. To go on, add "
                '--disclose "what changed and why" (with make: DISCLOSE="..."), which is recorded with the results.'
            )
        _snapshot_source(self.path)
        self.append("disclosed", reason=" ".join(reason.split()), source=source_digest())

    def stage_for(self, base: str, request: Any) -> str:
        """A stage that can be asked for in several ways keeps each: map, map-2 and so on."""
        taken = {e["stage"]: e["request"] for e in self._log("started") if e["stage"].split("-")[0] == base}
        fresh = f"{base}-{len(taken) + 1}" if taken else base
        return next((stage for stage, earlier in taken.items() if earlier == request), fresh)

    def publish(self, stage: str, dataset: xr.Dataset, final: bool = True, **fields: Any) -> None:
        path = self.path / f"{stage}.nc"
        storage.write_dataset(path, dataset)
        self.append("result", stage=stage, sha256=sha256(path.read_bytes()), final=final, **fields)
        self._loaded.pop(stage, None)
        if final:
            shutil.rmtree(self.path / "parts" / stage, ignore_errors=True)

    def damage(self) -> list[str]:
        """What has changed in the folder since it was written."""
        problems, previous = [], ""
        for number, event in enumerate(self._events, 1):
            if event["hash"] != digest({key: value for key, value in event.items() if key != "hash"}):
                problems.append(f"{HISTORY}: line {number} was edited")
            elif event["previous"] != previous:
                problems.append(f"{HISTORY}: line {number} is out of order: the history was reordered or cut")
            previous = event["hash"]
        if [event.get("record") for event in self._log("frozen")] != [sha256((self.path / RECORD).read_bytes())]:
            problems.append(f"{RECORD} has changed since it was frozen")
        for name, expected in self.record["files"].items():
            path = self.path / "frozen" / name
            if not path.is_file() or sha256(path.read_bytes()) != expected:
                problems.append(f"frozen/{name} is missing or has changed since it was frozen")
        return problems + [f"{name} is missing or has changed since it was written" for name in self._altered]
