"""Writes that are whole or absent, whatever happens to the process or the disk."""

from __future__ import annotations

import errno
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchstudy.study.errors import Refusal

from ..kind import LINEAGE, STUDY_FILE

if TYPE_CHECKING:
    import xarray as xr


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Give a path to write beside the file, and then swap it in.

    Writing into a file that a notebook has open would empty it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.EOPNOTSUPP)):  # some file systems sync no folder
            raise
    finally:
        os.close(descriptor)


def write(path: Path, data: bytes) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(data)


def write_dataset(path: Path, dataset: xr.Dataset) -> None:
    with _replacing(path) as partial:
        try:
            # An encoding kept from an earlier load would cut longer labels short.
            dataset.drop_encoding().to_netcdf(partial, engine="netcdf4", encoding=_compression(dataset))
        except (RuntimeError, PermissionError) as error:  # how HDF5 reports a full disk
            raise OSError(errno.ENOSPC, f"{error}, most likely for lack of space", str(path)) from error


def dataset_bytes(dataset: xr.Dataset) -> bytes:
    """The bytes that `write_dataset` would write."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dataset.nc")
        write_dataset(path, dataset)
        return path.read_bytes()


def is_taken(path: Path) -> bool:
    """Whether anything has this name, even a broken link."""
    return path.exists() or path.is_symlink()


def as_hashed(path: Path, sha256: str) -> bytes | None:
    """Read a file as it was when it had this hash. None if more than its line endings, which Git may change, differ."""
    if not path.is_file():
        return None
    data = path.read_bytes()
    plain = data.replace(b"\r\n", b"\n")
    versions = (data, plain, plain.replace(b"\n", b"\r\n"))
    return next((version for version in versions if hashlib.sha256(version).hexdigest() == sha256), None)


def _compression(dataset: xr.Dataset) -> dict[Any, dict[str, Any]]:
    """An encoding that compresses each large grid that is mostly empty, as when constructions have different items."""
    encoding = {}
    for name, variable in dataset.data_vars.items():
        is_large = variable.size > 100_000 and variable.dtype.kind == "f"
        if is_large and variable.count() < variable.size / 2:
            encoding[name] = {"zlib": True}
    return encoding


def append(path: Path, data: bytes) -> None:
    """Add to the end of a file, all or nothing.

    What a full disk lets through is taken back, so that the next line does not join half of this one.
    """
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def write_study(folder: Path, files: dict[str, bytes]) -> Path:
    """Write a study's files into a new or empty folder. If one fails, none is left."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal(f"{folder} already exists, and nothing is ever overwritten. Give a new folder.")
    try:
        # The study file comes last, so that not even a kill leaves a study without its lineage.
        for name in sorted(files, key=lambda name: (name != LINEAGE, name == STUDY_FILE)):
            write(folder / name, files[name])
    except BaseException:
        if folder.is_dir():
            for name in files:
                (folder / name).unlink(missing_ok=True)
        raise
    return folder
