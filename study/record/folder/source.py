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
    return sha256(json.dumps(value, sort_keys=True).encode())


@functools.cache
def files() -> dict[str, bytes]:
    packages = [Path(__file__).parents[2], *(Path(str(package.__file__)).parent for package in (analysis, traces))]
    return {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in packages
        for path in sorted(package.rglob("*.py"))
        if ".ipynb_checkpoints" not in path.parts
    }


def current() -> str:
    return _hash(files())


def of_engine() -> str:
    """Of all that turns a job into scores. Whatever else could change a score would change its job."""
    return _hash({name: data for name, data in files().items() if name.startswith("traces/")})


def _hash(contents: dict[str, bytes]) -> str:
    return digest({name: sha256(data) for name, data in contents.items()})


def _snapshot_name(source: str) -> str:
    return f"source/{source[:16]}.zip"


def snapshot(run: Path) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files().items():
            archive.writestr(name, data)
    storage.write(run / _snapshot_name(current()), buffer.getvalue())


def snapshot_problems(run: Path, source: str) -> list[str]:
    try:
        with zipfile.ZipFile(run / _snapshot_name(source)) as archive:
            found = _hash({member: archive.read(member) for member in archive.namelist()})
    except (OSError, zipfile.BadZipFile):
        found = None
    return [] if found == source else [f"{_snapshot_name(source)} is missing or has changed"]
