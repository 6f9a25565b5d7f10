"""Paths that survive a move of the project: the links to the latest runs, and a record's hints of where things lay."""

from __future__ import annotations

import errno
import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from patchstudy.analysis.runs import links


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
    """A copy that unzipping left in the link's place is put aside. A run or a file of the user's stays."""
    if link.is_file() and not link.is_symlink() and not _is_a_flattened_link(link):
        raise OSError(errno.EEXIST, "a file of yours has that name")
    if link.is_dir() and not link.is_symlink():
        if links.follow(link) == link and any(link.iterdir()):
            return
        link.rename(Path(tempfile.mkdtemp(prefix=".unzipped-", dir=link.parent)) / link.name)
    link.parent.mkdir(parents=True, exist_ok=True)
    partial = link.with_name(f".{link.name}.{os.getpid()}")  # another process may be moving the same link
    try:
        partial.write_bytes(hint(target, link.parent).encode())
        partial.replace(links.pointer(link))
        partial.symlink_to(hint(target, link.parent))
        partial.replace(link)
    finally:
        partial.unlink(missing_ok=True)


def _is_a_flattened_link(file: Path) -> bool:
    """Git on Windows turns a link into a file that holds its target."""
    target = file.read_text(encoding="utf-8", errors="replace").strip()
    return not target or ("\n" not in target and (file.parent / target[:200]).is_dir())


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
