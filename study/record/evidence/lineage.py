"""Amendments: a study's ancestors, the reasons for each change, and what they had seen."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import pydantic

from patchstudy.analysis import deviations
from patchstudy.analysis.deviations import Code, Deviation
from patchstudy.analysis.runs.registration import Amendment
from patchstudy.analysis.spec.values import Section
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.settings import differences
from patchstudy.study.inputs.split import SIDES
from patchstudy.study.measure.models import Model

from ..folder import paths
from ..folder.run_folder import RunFolder
from ..folder.source import digest
from ..kind import LINEAGE, D, Design, Kind
from .relatives import find, look_around
from .sightings import Sighting, sightings


class Lineage(Section):
    """lineage.json, which `amend` writes beside the study file. Version 1 ends at `runs`."""

    version: Literal[1, 2] = 1
    parent: str  # the parent's protocol and id
    reason: str
    study: dict[str, Any]  # the parent's, flattened
    materials: dict[str, Any]  # a hash of each; in version 1, the content
    models: list[str]
    seen: list[str]  # the names of the families that its ancestors had scored
    runs: dict[str, str]  # where each ancestor lay, from here, and its id
    kind: str = "v4"
    choices: dict[str, Any] = pydantic.Field(default_factory=dict)  # the parent's, which hold unless given again
    inherited: list[str] = pydantic.Field(default_factory=list)  # earlier reasons, and the warnings of earlier gates
    inherited_codes: list[str] | None = None  # formats 1 and 2 have none
    sides: dict[str, str] = pydantic.Field(default_factory=dict)
    sightings: list[Sighting] = pydantic.Field(default_factory=list)  # in case an ancestor is lost

    @classmethod
    def from_files(cls, files: dict[str, TextFile]) -> Lineage | None:
        """Read the lineage among a study's files, if it has one."""
        if not (file := files.get(LINEAGE)):
            return None
        try:
            return cls.model_validate_json(file.text)
        except pydantic.ValidationError:
            raise Refusal(f"{file.path} is damaged. Run `patchstudy amend` again, and keep your study.toml.") from None

    def remembered(self, found: set[str]) -> list[Sighting]:
        """What its ancestors had seen by the amendment, given the ids of the runs that can still be read."""
        if self.version > 1 or found >= set(self.runs.values()):
            return self.sightings
        # Version 1 kept only the families' names. They stand in for an ancestor that is lost.
        parent_id = list(self.runs.values())[-1]
        lost = Sighting(
            run=parent_id,
            name="now lost",
            study="",
            model=", ".join(self.models),
            revision="",
            weights=None,
            rehearsal=self.models == ["rehearsal"],
            families={name: [] for name in self.seen},
        )
        return [lost]


def amendment_line(parent: str, reason: str) -> Deviation:
    """Disclose an amendment and its reason. `parent` is as in `Lineage`, and its id is left out."""
    protocol = parent.rpartition(" (")[0]
    return deviations.note(f"An amendment of {protocol}: {reason}")


def fork(kind: Kind[D], parent: RunFolder, folder: Path, reason: str) -> dict[str, bytes]:
    """Make the files of an amended study that is to lie in `folder`: the parent's frozen ones, and a lineage."""
    if not reason.strip():
        raise Refusal('An amendment needs a reason: --reason "why the study changes".')
    design = parent.design(kind)
    frozen = parent.registration
    ancestors = [*_ancestors(kind, parent.path, frozen.ancestors), parent]
    seen = _seen_by(kind, ancestors, Lineage.from_files(parent.frozen))
    inherited, sides = _heritage(kind, ancestors)
    lineage = Lineage(
        version=2,
        kind=kind.name,
        choices=frozen.choices,
        parent=f"{frozen.protocol} (record {parent.id})",
        reason=" ".join(reason.split()),
        study=design.study.flat(),
        materials={name: digest(content) for name, content in design.materials.items()},
        models=[model.name for model in frozen.models],
        seen=sorted({family for sighting in seen for family in sighting.families}),
        runs=_hints(frozen.ancestors, ancestors, folder),
        inherited=deviations.texts(inherited),
        inherited_codes=deviations.codes(inherited),
        sides=sides,
        sightings=seen,
    )
    files = {name: file.data for name, file in parent.frozen.items()}
    return files | {LINEAGE: lineage.model_dump_json().encode()}


def _seen_by(kind: Kind[D], ancestors: list[RunFolder], earlier: Lineage | None) -> list[Sighting]:
    """What these ancestors have scored, and what the parent's lineage remembers of any that are lost."""
    seen = []
    if kind.gated:
        for run in ancestors:
            seen += sightings(kind, run)
    if earlier:
        found = {run.id for run in ancestors}
        seen += [sighting for sighting in earlier.remembered(found) if sighting.run not in found]
    return seen


def amendment(
    kind: Kind[D], files: dict[str, TextFile], design: Design, ladder: list[Model], run: Path
) -> Amendment | None:
    """Describe, for the record of a new run at `run`, how it amends its parent. None if it has no lineage.

    The difference is taken now, when the amended study is frozen, since that is after the user's edits.
    """
    lineage = Lineage.from_files(files)
    if not lineage or lineage.kind != kind.name:
        return None
    places = _places(lineage, files[LINEAGE].path.parent)
    ancestors = _ancestors(kind, run, places)
    if lineage.version > 1:
        inherited = deviations.read(lineage.inherited, lineage.inherited_codes)
        sides = lineage.sides
    else:
        inherited, sides = _heritage(kind, ancestors)
    last_known = {paths.hint(Path(place), run): run_id for place, run_id in places.items()}
    return Amendment(
        parent=lineage.parent,
        reason=lineage.reason,
        seen=lineage.seen,
        runs=_hints(last_known, ancestors, run),
        difference=_difference(lineage, design, ladder),
        inherited=deviations.texts(inherited),
        inherited_codes=deviations.codes(inherited),
        sides=sides,
    )


def _places(lineage: Lineage, folder: Path) -> dict[str, str]:
    """The path and the id of each ancestor of a lineage that lies in `folder`. A lost one's path is where it lay."""
    places = {}
    for hint, run_id in lineage.runs.items():
        found = find(hint, run_id, folder)
        places[str(found[0] if found else folder / hint)] = run_id
    return places


def _difference(lineage: Lineage, design: Design, ladder: list[Model]) -> list[str]:
    """A line for each setting, material and model that is not the parent's."""
    hashes = lineage.materials
    if lineage.version == 1:
        hashes = {name: digest(content) for name, content in lineage.materials.items()}
    lines = differences(lineage.study, design.study.flat())
    for name, content in design.materials.items():
        if hashes.get(name) != digest(content):
            lines.append(f"other {name}" + (f", among {', '.join(content)}" if name == "files" else ""))
    lines += differences({"model": lineage.models}, {"model": [model.name for model in ladder]})
    return lines


def _ancestors(kind: Kind[D], path: Path, hints: dict[str, str]) -> list[RunFolder]:
    """Open the ancestors that can be found, oldest first. Of two copies, take the one that has gone further."""
    if not (hints and kind.gated):
        return []
    runs = sorted(look_around(kind, path, hints).runs, key=lambda run: len(run.events.lines))
    by_id = {run.id: run for run in runs}
    return [by_id[run_id] for run_id in dict.fromkeys(hints.values()) if run_id in by_id]


def _hints(earlier: dict[str, str], found: list[RunFolder], base: Path) -> dict[str, str]:
    """Each ancestor's id, under a hint of where it lies: from `base` if it was found, or else its earlier hint.

    The id stands in for a hint that is of no use: an absolute path, or a place that a later run has taken.
    """
    hint_of = {run_id: run_id if Path(hint).is_absolute() else hint for hint, run_id in earlier.items()}
    hint_of |= {run.id: paths.hint(run.path, base) for run in found}
    latest_at = {hint: run_id for run_id, hint in hint_of.items()}
    hints = {}
    for run_id, hint in hint_of.items():
        hints[hint if latest_at[hint] == run_id else run_id] = run_id
    return hints


def _heritage(kind: Kind[D], ancestors: list[RunFolder]) -> tuple[list[Deviation], dict[str, str]]:
    """What an amendment inherits: its ancestors' reasons and warnings, and the side that they gave each family."""
    lines: list[Deviation] = []
    sides: dict[str, str] = {}
    for run in ancestors:
        if earlier := run.registration.lineage:
            lines += [*earlier.heritage, amendment_line(earlier.parent, earlier.reason)]
            sides |= earlier.sides
        if not kind.gated:
            continue
        design = run.design(kind)
        for side in SIDES:
            sides |= {name.casefold(): side for name in kind.gated.families(design, side)}
        if "development" in run.results:
            for warning in kind.gated.warnings(run["development"]):
                lines.append(
                    Deviation(Code.WARNING, f"Warning from an ancestor, {run.registration.protocol}: {warning}")
                )
    return list(dict.fromkeys(lines)), sides
