"""Amendments: a study's ancestors, the reasons for each change, and what they had seen."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import pydantic

from patchstudy.analysis import deviations
from patchstudy.analysis.deviations import Code, Deviation
from patchstudy.analysis.runs.registration import Amendment
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.settings import Section, differences
from patchstudy.study.inputs.split import SIDES
from patchstudy.study.measure.models import Model

from ..folder import paths
from ..folder.run_folder import RunFolder
from ..folder.source import digest
from ..kind import LINEAGE, D, Design, Kind
from .sightings import Sighting, find, look_around, sightings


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
    def among(cls, files: dict[str, TextFile]) -> Lineage | None:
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
        unknown: dict[str, Any] = {"study": "", "revision": "", "weights": None, "model": ", ".join(self.models)}
        parent, families = [*self.runs.values()][-1], {name: list[str]() for name in self.seen}
        return [
            Sighting(run=parent, name="now lost", rehearsal=self.models == ["rehearsal"], families=families, **unknown)
        ]


def amendment_line(parent: str, reason: str) -> Deviation:
    return deviations.note(f"An amendment of {parent.rpartition(' (')[0]}: {reason}")


def fork(kind: Kind[D], parent: RunFolder, folder: Path, reason: str) -> dict[str, bytes]:
    """The files of an amended study in `folder`: the run's frozen ones, and its lineage."""
    if not reason.strip():
        raise Refusal('An amendment needs a reason: --reason "why the study changes".')
    design, frozen, earlier = parent.design(kind), parent.registration, Lineage.among(parent.frozen)
    ancestors = [*_ancestors(kind, parent.path, frozen.ancestors), parent]
    seen = [sighting for run in ancestors for sighting in sightings(kind, run)] if kind.gated else []
    remembered = earlier.remembered({run.id for run in ancestors}) if earlier else []
    seen += [sighting for sighting in remembered if sighting.run not in {run.id for run in ancestors}]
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
    return {name: file.data for name, file in parent.frozen.items()} | {LINEAGE: lineage.model_dump_json().encode()}


def amendment(
    kind: Kind[D], files: dict[str, TextFile], design: Design, ladder: list[Model], run: Path
) -> Amendment | None:
    """The difference is taken when the amended study is frozen, which is after the user's edits."""
    lineage = Lineage.among(files)
    if not lineage or lineage.kind != kind.name:
        return None
    beside = files[LINEAGE].path.parent
    located = {str([*find(hint, own, beside), beside / hint][0]): own for hint, own in lineage.runs.items()}
    ancestors = _ancestors(kind, run, located)
    if lineage.version > 1:
        inherited, sides = deviations.read(lineage.inherited, lineage.inherited_codes), lineage.sides
    else:
        inherited, sides = _heritage(kind, ancestors)
    before = {name: digest(each) if lineage.version == 1 else each for name, each in lineage.materials.items()}
    difference = differences(lineage.study, design.study.flat())
    difference += [f"other {name}" for name, content in design.materials.items() if before.get(name) != digest(content)]
    difference += differences({"model": lineage.models}, {"model": [model.name for model in ladder]})
    lost = {paths.hint(Path(place), run): own for place, own in located.items()}
    return Amendment(
        **lineage.model_dump(include={"parent", "reason", "seen"}),
        runs=_hints(lost, ancestors, run),
        difference=difference,
        inherited=deviations.texts(inherited),
        inherited_codes=deviations.codes(inherited),
        sides=sides,
    )


def _ancestors(kind: Kind[D], path: Path, hints: dict[str, str]) -> list[RunFolder]:
    """Those that can be found, oldest first. Of two copies, the one that has gone further."""
    if not (hints and kind.gated):
        return []
    runs = sorted(look_around(kind, path, hints).runs, key=lambda run: len(run.events.lines))
    by_id = {run.id: run for run in runs}
    return [by_id[own] for own in dict.fromkeys(hints.values()) if own in by_id]


def _hints(earlier: dict[str, str], found: list[RunFolder], base: Path) -> dict[str, str]:
    by_id = {own: hint if not Path(hint).is_absolute() else own for hint, own in earlier.items()}
    by_id |= {run.id: paths.hint(run.path, base) for run in found}
    hints = [*by_id.values()]
    # A run may lie where a deleted ancestor once did.
    return {own if hint in hints[index + 1 :] else hint: own for index, (own, hint) in enumerate(by_id.items())}


def _heritage(kind: Kind[D], ancestors: list[RunFolder]) -> tuple[list[Deviation], dict[str, str]]:
    """Their reasons and warnings, and the side that each gave its families."""
    lines: list[Deviation] = []
    sides: dict[str, str] = {}
    for run in ancestors:
        if earlier := run.registration.lineage:
            lines += [*earlier.heritage, amendment_line(earlier.parent, earlier.reason)]
            sides |= earlier.sides
        if kind.gated:
            design = run.design(kind)
            sides |= {name.casefold(): side for side in SIDES for name in kind.gated.families(design, side)}
            if "development" in run.results:
                warnings = kind.gated.warnings(run["development"])
                lines += [
                    Deviation(Code.WARNING, f"Warning from an ancestor, {run.registration.protocol}: {line}")
                    for line in warnings
                ]
    return list(dict.fromkeys(lines)), sides
