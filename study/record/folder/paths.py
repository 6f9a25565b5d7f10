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
    """The path from `base` to `target`, which still holds when both move together."""
    return os.path.relpath(target.resolve(), base.resolve())


def locate(hint: str, base: Path, is_there: Callable[[Path], bool]) -> Path | None:
    """Follow a hint from `base`, or else from the current folder, to the first place that `is_there` accepts.

    The current folder serves a run that has moved within its project, and the absolute paths of format 1.
    """
    places = [Path(os.path.normpath(base.resolve() / hint))]
    parts = [part for part in Path(hint).parts if part != ".."]
    if Path(hint).is_absolute():  # try each of its endings, down to the last two names
        places += [Path.cwd().joinpath(*parts[start:]) for start in range(1, len(parts) - 1)]
    else:
        places.append(Path.cwd().joinpath(*parts))
    for place in places:
        with suppress(OSError):
            if is_there(place):
                return place
    return None


def point(link: Path, target: Path) -> None:
    """Point a link such as runs/latest at a run, and write the pointer file that outlives zipping.

    A copy that unzipping left in the link's place is put aside. A run or a file of the user's stays where it is.
    """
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
    """Whether a file holds only a link's target, as Git on Windows leaves one."""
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
    """The path from the current folder, if it lies inside that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def quoted(path: Path) -> str:
    """The path as it would be typed in a command."""
    return shlex.quote(str(relative(path)))
