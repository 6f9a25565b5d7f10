"""patchstudy's own source, which is frozen with each run."""

from __future__ import annotations

import functools
import io
import json
import zipfile
from pathlib import Path
from typing import Any

from patchstudy import analysis, traces
from patchstudy.analysis.runs.run import sha256

from . import storage


def digest(value: Any) -> str:
    """The hash of a JSON value, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True).encode())


@functools.cache
def files() -> dict[str, bytes]:
    """Every Python file of the three packages, by a name such as traces/kernel.py."""
    study = Path(__file__).parents[2]
    contents = {}
    for package in (study, Path(analysis.__file__).parent, Path(traces.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            if ".ipynb_checkpoints" not in path.parts:
                contents[path.relative_to(package.parent).as_posix()] = path.read_bytes()
    return contents


def current() -> str:
    """The hash of all the source as it is now."""
    return _hash(files())


def of_engine() -> str:
    """The hash of the code that turns a job into scores. Whatever else could change a score would change its job."""
    return _hash({name: data for name, data in files().items() if name.startswith("traces/")})


def _hash(contents: dict[str, bytes]) -> str:
    return digest({name: sha256(data) for name, data in contents.items()})


def _snapshot_name(source: str) -> str:
    return f"source/{source[:16]}.zip"


def snapshot(run: Path) -> None:
    """Save the source as it is now, as a zip file in the run's folder."""
    storage.write(run / _snapshot_name(current()), _zipped(tuple(files().items())))


@functools.lru_cache(maxsize=1)  # a panel or a notebook freezes many runs
def _zipped(contents: tuple[tuple[str, bytes], ...]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents:
            archive.writestr(name, data)
    return buffer.getvalue()


def snapshot_problems(run: Path, source: str) -> list[str]:
    """Check that the run still holds the snapshot whose hash is `source`."""
    try:
        with zipfile.ZipFile(run / _snapshot_name(source)) as archive:
            found = _hash({member: archive.read(member) for member in archive.namelist()})
    except (OSError, zipfile.BadZipFile):
        found = None
    return [] if found == source else [f"{_snapshot_name(source)} is missing or has changed"]
