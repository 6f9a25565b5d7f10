"""Which families other runs have scored, on which model and under which study."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from patchstudy.analysis import ResultError, links
from patchstudy.analysis.history import Attempt
from patchstudy.analysis.registration import Registration

from ..errors import Refusal
from ..inputs.split import SIDES
from . import paths, storage
from .folder import RunFolder, is_run
from .kind import D, Kind
from .source import digest

CHILDREN = "amendments"  # in a run folder: a hint of where each run that amends it lies
_INCIDENTAL = ("name", "time_limit_minutes", "models", "tolerances")


class Sighting(BaseModel):
    """Some families that one run has scored on one model."""

    run: str  # its id
    name: str  # of its folder
    study: str
    model: str
    revision: str
    weights: str | None
    rehearsal: bool
    families: dict[str, list[str]]  # each one's name, and the keys of its content


def study_key(kind: Kind[D], design: D, registration: Registration) -> str:
    """The same for two runs that test the same thing at the same site, whatever they are called."""
    assert kind.gated
    settings = {key: value for key, value in design.study.flat().items() if key.split(".")[0] not in _INCIDENTAL}
    sides = [sorted(kind.gated.families(design, side)) for side in SIDES]
    return digest([settings, design.materials, registration.choices, sides])


def scored(run: RunFolder, attempt: Attempt) -> set[str] | None:
    """The families that an attempt saved a score of, where None means all of its stage's."""
    if attempt.published or any(event.families is None for event in attempt.saved):  # format 1 does not name them
        return None
    if attempt.stage not in run.results and (run.path / f"{attempt.stage}.nc").exists():
        return None
    return {family for event in attempt.saved for family in event.families or ()}


def sightings(kind: Kind[D], run: RunFolder) -> list[Sighting]:
    assert kind.gated
    design, models = run.design(kind), {model.name: model for model in run.ladder}
    sides = {side: kind.gated.families(design, side) for side in SIDES}
    seen: dict[str, dict[str, list[str]]] = {name: {} for name in models}
    weights = {}
    for attempt in run.events.attempts():
        own, names = sides["confirmation" if attempt.stage == "confirmation" else "development"], scored(run, attempt)
        seen[attempt.model] |= {name: keys for name, keys in own.items() if names is None or name in names}
        if attempt.observed and attempt.observed.weights:
            weights[attempt.model] = attempt.observed.weights
    if "confirmation" in run.unrecorded(kind):  # its history was cut short, so any of its models may have run
        seen = {name: families | sides["confirmation"] for name, families in seen.items()}
    return [
        Sighting(
            run=run.id,
            name=run.path.name,
            study=study_key(kind, design, run.registration),
            model=name,
            revision=models[name].source.revision,
            weights=weights.get(name),
            rehearsal=models[name].is_rehearsal,
            families=families,
        )
        for name, families in seen.items()
        if families
    ]


@dataclass
class Around:
    """The other runs of one kind that a run can find."""

    runs: list[RunFolder] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def look_around(kind: Kind[D], path: Path, ancestors: dict[str, str]) -> Around:
    """The runs in the same parent folder, and those that amendments tie to any of them or to this one."""
    path, found = path.resolve(), Around()
    queue = [*_relatives(path, ancestors), *(sorted(path.parent.iterdir()) if path.parent.is_dir() else [])]
    visited = {path}
    for candidate in queue:
        try:
            other = links.follow(candidate).resolve()
            if other in visited or not (other / "frozen").is_dir() or not is_run(other):
                continue
        except OSError:  # somebody else's folder
            continue
        visited.add(other)
        try:
            run = RunFolder(other)
            if run.registration.kind == kind.name:
                found.sightings += sightings(kind, run)
                found.runs.append(run)
                queue += _relatives(other, run.registration.ancestors)
        except (ResultError, Refusal, KeyError):
            found.unreadable.append(other.name)
    return found


def _relatives(path: Path, ancestors: dict[str, str]) -> Iterator[Path]:
    children = [file.read_text(encoding="utf-8", errors="replace").strip() for file in (path / CHILDREN).glob("*.txt")]
    return filter(None, (paths.locate(hint, path, is_run) for hint in (*ancestors, *children)))


def tell_ancestors(run: RunFolder) -> None:
    """So that they find it, wherever it lies. One that cannot be written to finds it only as a neighbour."""
    for hint, expected in run.registration.ancestors.items():
        with suppress(OSError, ResultError):
            if (path := paths.locate(hint, run.path, is_run)) and RunFolder(path).id == expected:
                storage.write(path / CHILDREN / f"{run.id[:16]}.txt", paths.hint(run.path, path).encode())
