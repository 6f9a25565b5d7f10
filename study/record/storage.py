"""Writes that are whole or absent, whatever happens to the process or the disk."""

from __future__ import annotations

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray as xr


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Write beside the file, then swap: writing into one that a notebook has open would empty it."""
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, data: bytes) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(data)


def write_dataset(path: Path, dataset: xr.Dataset) -> None:
    with _replacing(path) as partial:
        try:
            # An encoding kept from an earlier load would cut longer labels short.
            dataset.drop_encoding().to_netcdf(partial, engine="netcdf4")
        except (RuntimeError, PermissionError) as error:  # how HDF5 reports a full disk
            raise OSError(errno.ENOSPC, f"{error}, most likely for lack of space", str(path)) from error


def point(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    partial = link.with_name(f".{link.name}.{os.getpid()}")
    partial.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
    partial.replace(link)


def relative(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def quoted(path: Path) -> str:
    """As it would be typed in a command."""
    return shlex.quote(str(relative(path)))
