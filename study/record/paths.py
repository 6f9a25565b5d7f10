"""Paths that survive a move of the project: the links to the latest runs, and a record's hints of where things lay."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from patchstudy.analysis import links

from . import storage


def hint(target: Path, base: Path) -> str:
    return os.path.relpath(target.resolve(), base.resolve())


def locate(hint: str, base: Path, is_there: Callable[[Path], bool]) -> Path | None:
    """Where a hint leads from the folder that holds it, or else from the current one.

    The second serves a run that has moved within its project, and the absolute paths of format 1.
    """
    parts = [part for part in Path(hint).parts if part != ".."]
    tails = [parts[start:] for start in range(1, len(parts) - 1)] if Path(hint).is_absolute() else [parts]
    places = [Path(os.path.normpath(base.resolve() / hint)), *(Path.cwd().joinpath(*tail) for tail in tails)]
    for place in places:
        with suppress(OSError):
            if is_there(place):
                return place
    return None


def point(link: Path, target: Path) -> None:
    """A copy that unzipping left in the link's place is put aside. A run of that name stays."""
    if link.is_dir() and not link.is_symlink():
        if links.follow(link) == link and any(link.iterdir()):
            return
        link.rename(Path(tempfile.mkdtemp(prefix=".unzipped-", dir=link.parent)) / link.name)
    storage.write(links.pointer(link), hint(target, link.parent).encode())
    partial = link.with_name(f".{link.name}.{os.getpid()}")
    partial.symlink_to(hint(target, link.parent))
    partial.replace(link)


def followed(path: Path) -> Path:
    """The run that a path means. A link that has not survived its journey is mended, where that can be written."""
    target = links.follow(path)
    if target != path:
        with suppress(OSError):
            point(path, target)
    return target.resolve() if target.is_symlink() else target


def relative(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def quoted(path: Path) -> str:
    """As it would be typed in a command."""
    return shlex.quote(str(relative(path)))
