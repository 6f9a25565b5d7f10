"""Finding the other runs that bear on a run: its neighbours, its ancestors and its amendments."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from patchstudy.analysis import ResultError
from patchstudy.analysis.runs import links
from patchstudy.study.errors import Refusal

from ..folder import paths, storage
from ..folder.run_folder import RunFolder, is_run
from ..kind import D, Kind
from .sightings import Sighting, sightings

CHILDREN = "amendments"  # in a run folder: a hint of where each run that amends it lies


@dataclass
class Around:
    """The other runs that a run can find."""

    runs: list[RunFolder] = field(default_factory=list)  # of its own kind
    of_other_kinds: dict[str, RunFolder] = field(default_factory=dict)  # by their names in sentences
    sightings: list[Sighting] = field(default_factory=list)  # of the former
    damaged: list[str] = field(default_factory=list)  # their names
    lost_amendments: bool = False  # the run has been amended by one that cannot be found

    @property
    def ids(self) -> set[str]:
        return {run.id for run in self.runs}


def look_around(kind: Kind[D], path: Path, ancestors: dict[str, str]) -> Around:
    """Find the runs in the same parent folder, and those that amendments tie to any of them or to this one.

    `ancestors` has a hint of where each ancestor of the run at `path` lies, and its id.
    """
    path = path.resolve()
    around = Around()
    visited = {path}
    queue = [*_relatives(path, ancestors), *_contents(path.parent)]
    for candidate in queue:  # which grows by the relatives of each run that is found
        other = _run_at(candidate)
        if other is None or other in visited:
            continue
        visited.add(other)
        called = paths.hint(other, path.parent)
        try:
            run = RunFolder(other)
            if run.registration.kind != kind.name:
                around.of_other_kinds[called] = run
                continue
            around.sightings += sightings(kind, run, called)
            around.runs.append(run)
            if run.altered_inputs():
                around.damaged.append(called)
            queue += _relatives(other, run.registration.ancestors)
        except (ResultError, Refusal, KeyError):
            around.damaged.append(called)
    around.lost_amendments = not around.ids.issuperset(_children(path).values())
    return around


def _run_at(candidate: Path) -> Path | None:
    """The run folder that a path is, or links to, if there is one."""
    try:
        path = links.follow(candidate).resolve()
        return path if (path / "frozen").is_dir() and is_run(path) else None
    except OSError:  # somebody else's folder
        return None


def _contents(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _children(path: Path) -> dict[str, str]:
    """The runs that amend this one: a hint of where each lies, and its id."""
    files = sorted((path / CHILDREN).glob("*.txt"))
    return {file.read_text(encoding="utf-8", errors="replace").strip(): file.stem for file in files}


def _relatives(path: Path, ancestors: dict[str, str]) -> list[Path]:
    """The folders of a run's ancestors and amendments, as far as they can be found."""
    places = []
    for hint, run_id in (*ancestors.items(), *_children(path).items()):
        places += find(hint, run_id, path)
    return places


def find(hint: str, run_id: str, base: Path) -> list[Path]:
    """Find the folders of the run with this id: where the hint leads from `base` or, after a renaming, beside that."""

    def has_the_id(path: Path) -> bool:
        with suppress(OSError, ResultError):
            return (path / "frozen").is_dir() and RunFolder(path).id == run_id
        return False

    if place := paths.locate(hint, base, has_the_id):
        return [place]
    parent = paths.locate(str(Path(hint).parent), base, Path.is_dir)
    return [path for path in _contents(parent) if has_the_id(path)] if parent else []


def tell_ancestors(run: RunFolder) -> None:
    """Leave a hint of where this run lies in each of its ancestors, so that they find it.

    An ancestor that cannot be written to finds it only as a neighbour.
    """
    for hint, run_id in run.registration.ancestors.items():
        for path in find(hint, run_id, run.path):
            with suppress(OSError):
                storage.write(path / CHILDREN / f"{run.id}.txt", paths.hint(run.path, path).encode())
