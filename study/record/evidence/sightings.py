"""Which families other runs have scored, on which model and under which study."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from patchstudy.analysis import ResultError
from patchstudy.analysis.runs import links
from patchstudy.analysis.runs.history import Attempt, Observed
from patchstudy.analysis.runs.registration import Registration
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.settings import Settings
from patchstudy.study.inputs.split import SIDES

from ..folder import paths, storage
from ..folder.run_folder import RunFolder, is_run
from ..folder.source import digest
from ..kind import D, Kind

CHILDREN = "amendments"  # in a run folder: a hint of where each run that amends it lies
# The sites and the subspace are added as they resolve.
_INCIDENTAL = ("name", "question", "time_limit_minutes", "models", "tolerances", "site", "sites", "subspace")
COMMANDS = {"exploration": "explore", "map": "map"}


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
    patched: list[str] = []  # the commands that patched its development families

    @property
    def keys(self) -> set[str]:
        return {key for keys in self.families.values() for key in keys}

    @property
    def subject(self) -> str:
        """For a sentence. A look through `study.patch` has no run."""
        return f"the run {self.name}" if self.run else self.name


def what_is_tested(study: Settings) -> dict[str, Any]:
    return {key: value for key, value in study.flat().items() if key.split(".")[0] not in _INCIDENTAL}


def what_was_chosen(registration: Registration) -> dict[str, Any]:
    """Without the text rule, since the materials show whatever difference it made."""
    return {name: value for name, value in registration.choices.items() if name != "text"}


def study_key(kind: Kind[D], design: D, registration: Registration, blocks: int | None) -> str:
    """The same for two runs that test the same thing at the same site, whatever they are called."""
    assert kind.gated
    settings = what_is_tested(design.study)
    sides = [sorted(kind.gated.families(design, side)) for side in SIDES]
    return digest([settings, design.materials, what_was_chosen(registration), sides, kind.gated.site(design, blocks)])


def observed(run: RunFolder, model: str) -> Observed | None:
    """How a model was found when it was gated."""
    gates = [each for each in run.events.attempts() if each.model == model and each.stage == "development"]
    return next((each.observed for each in reversed(gates) if each.observed), None)


def patched(run: RunFolder, model: str | None = None) -> list[str]:
    attempts = [each for each in run.events.attempts() if model in (None, each.model) and scored(run, each) != set()]
    return [command for stage, command in COMMANDS.items() if any(e.stage.split("-")[0] == stage for e in attempts)]


def scored(run: RunFolder, attempt: Attempt) -> set[str] | None:
    """The families that an attempt saved a score of, where None means all of its stage's."""
    if attempt.published or any(event.families is None for event in attempt.saved):  # format 1 does not name them
        return None
    if attempt.stage not in run.results and (run.path / f"{attempt.stage}.nc").exists():
        return None
    return {family for event in attempt.saved for family in event.families or ()}


def sightings(kind: Kind[D], run: RunFolder, called: str | None = None) -> list[Sighting]:
    assert kind.gated
    design, models = run.design(kind), {model.name: model for model in run.ladder}
    sides = {side: kind.gated.families(design, side) for side in ("train", *SIDES)}
    seen: dict[str, dict[str, list[str]]] = {name: {} for name in models}
    for attempt in run.events.attempts():
        own, names = sides["confirmation" if attempt.stage == "confirmation" else "development"], scored(run, attempt)
        if attempt.stage.startswith("subspace"):  # a fit's saved parts name every family that it has used
            own, names = own | sides["train"], {family for event in attempt.saved for family in event.families or ()}
        seen[attempt.model] |= {name: keys for name, keys in own.items() if names is None or name in names}
    if "confirmation" in run.unrecorded(kind):  # its history was cut short, so any of its models may have run
        seen = {name: families | sides["confirmation"] for name, families in seen.items()}
    found = []
    for name in filter(seen.get, seen):
        gate, model = observed(run, name), models[name]
        study = study_key(kind, design, run.registration, gate.blocks if gate else None)
        found.append(
            Sighting(
                run=run.id,
                name=called or run.path.name,
                study="unknown" if run.altered_inputs() else study,
                model=name,
                revision=model.source.revision,
                weights=gate.weights if gate else None,
                rehearsal=model.is_rehearsal,
                families=seen[name],
                patched=patched(run, name),
            )
        )
    return found


@dataclass
class Around:
    """The other runs of one kind that a run can find."""

    runs: list[RunFolder] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    lost_amendments: bool = False


def look_around(kind: Kind[D], path: Path, ancestors: dict[str, str]) -> Around:
    """The runs in the same parent folder, and those that amendments tie to any of them or to this one."""
    path, found = path.resolve(), Around()
    queue = [*_relatives(path, ancestors), *_beside(path)]
    visited = {path}
    for candidate in queue:
        try:
            other = links.follow(candidate).resolve()
            if other in visited or not (other / "frozen").is_dir() or not is_run(other):
                continue
        except OSError:  # somebody else's folder
            continue
        visited.add(other)
        called = paths.hint(other, path.parent)
        try:
            run = RunFolder(other)
            if run.registration.kind == kind.name:
                found.sightings += sightings(kind, run, called)
                found.runs.append(run)
                found.damaged += [called] * bool(run.altered_inputs())
                queue += _relatives(other, run.registration.ancestors)
        except (ResultError, Refusal, KeyError):
            found.damaged.append(called)
    found.lost_amendments = not {run.id for run in found.runs} >= set(_children(path).values())
    return found


def _beside(path: Path) -> list[Path]:
    return sorted(path.parent.iterdir()) if path.parent.is_dir() else []


def _children(path: Path) -> dict[str, str]:
    files = sorted((path / CHILDREN).glob("*.txt"))
    return {file.read_text(encoding="utf-8", errors="replace").strip(): file.stem for file in files}


def _relatives(path: Path, ancestors: dict[str, str]) -> list[Path]:
    return [place for hint, own in (*ancestors.items(), *_children(path).items()) for place in find(hint, own, path)]


def find(hint: str, expected: str, base: Path) -> list[Path]:
    """The folders of the run with this id: where the hint leads or, after a renaming, beside that place."""

    def is_it(path: Path) -> bool:
        with suppress(OSError, ResultError):
            return (path / "frozen").is_dir() and RunFolder(path).id == expected
        return False

    if place := paths.locate(hint, base, is_it):
        return [place]
    folder = paths.locate(str(Path(hint).parent), base, Path.is_dir)
    return [*filter(is_it, _beside(folder / "run"))] if folder else []


def tell_ancestors(run: RunFolder) -> None:
    """So that they find it, wherever it lies. One that cannot be written to finds it only as a neighbour."""
    for hint, expected in run.registration.ancestors.items():
        for path in find(hint, expected, run.path):
            with suppress(OSError):
                storage.write(path / CHILDREN / f"{run.id}.txt", paths.hint(run.path, path).encode())
