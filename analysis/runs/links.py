"""Find the runs that runs/latest and runs/latest-gate stand for.

Zip files and git on Windows turn a link into a copy, a text file or nothing.
"""

from __future__ import annotations

from pathlib import Path

RUNS = Path("runs")
LATEST, LATEST_GATE = RUNS / "latest", RUNS / "latest-gate"


def is_link_name(path: Path) -> bool:
    return path.name in (LATEST.name, LATEST_GATE.name)


def pointer(link: Path) -> Path:
    """The text file that repeats a link's target."""
    return link.with_name(f".{link.name}.txt")


def follow(path: Path) -> Path:
    """The run that a link stands for, even if it is a link no longer. Any other path is returned as it is."""
    if not is_link_name(path) or (path.is_symlink() and path.exists()):
        return path
    written = [file for file in (pointer(path), path) if file.is_file()]
    targets = [path.parent / file.read_text(encoding="utf-8", errors="replace").strip() for file in written]
    copied = _history(path)
    if copied:  # The link became a copy. Its original begins with the same history, and may have added to it.
        siblings = sorted(other for other in path.parent.iterdir() if not is_link_name(other))
        return next((other for other in [*targets, *siblings] if _history(other)[: len(copied)] == copied), path)
    return next((target for target in targets if _history(target)), path)


def _history(path: Path) -> list[bytes]:
    """The lines of a run's history, or none if this is no run."""
    try:
        return (path / "history.jsonl").read_bytes().splitlines()
    except (OSError, ValueError):
        return []
