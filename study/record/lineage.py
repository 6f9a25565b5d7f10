"""Amendments: a study's parent, the reason for the change, and the families that its ancestors have seen."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import pydantic

from patchstudy.analysis import ResultError
from patchstudy.analysis.history import Started
from patchstudy.analysis.registration import Amendment
from patchstudy.analysis.runs import RECORD, sha256

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.settings import Section, differences
from ..measure.models import Model
from .folder import RunFolder
from .kind import LINEAGE, D, Design, Kind


class Lineage(Section):
    """lineage.json, which `amend` writes beside the study file."""

    parent: str  # the parent's protocol and the hash of its record
    reason: str
    study: dict[str, Any]  # the parent's, flattened
    materials: dict[str, Any]
    models: list[str]
    seen: list[str]
    runs: dict[str, str]  # ancestors' folders and their records' hashes, since they may yet see more


def _record_hash(folder: RunFolder) -> str:
    return sha256((folder.path / RECORD).read_bytes())


def _seen(kind: Kind[D], folder: RunFolder) -> list[str]:
    """A family counts as seen once a stage that runs it has started."""
    design, lineage = folder.design(kind), folder.registration.lineage
    splits = {event.stage for event in folder.events.of(Started)} & {"development", "confirmation"}
    own = [family for split in splits for family in kind.gated.families(design, split)] if kind.gated else []
    return sorted({*own, *(lineage.seen if lineage else [])})


def fork(kind: Kind[D], folder: RunFolder, reason: str) -> dict[str, bytes]:
    """The files of an amended study: the run's frozen ones, and its lineage."""
    if not reason.strip():
        raise Refusal('An amendment needs a reason: --reason "why the study changes".')
    design, frozen = folder.design(kind), folder.registration
    lineage = Lineage(
        parent=f"{frozen.protocol} (record {_record_hash(folder)})",
        reason=" ".join(reason.split()),
        study=design.study.flat(),
        materials=design.materials,
        models=[model.name for model in frozen.models],
        seen=_seen(kind, folder),
        runs=(frozen.lineage.runs if frozen.lineage else {}) | {str(folder.path.resolve()): _record_hash(folder)},
    )
    files = {name: file.data for name, file in folder.frozen.items()}
    return files | {LINEAGE: lineage.model_dump_json(indent=2).encode()}


def amendment(design: Design, ladder: list[Model], files: dict[str, TextFile]) -> Amendment | None:
    """The difference is taken when the amended study is frozen, which is after the user's edits."""
    if not (file := files.get(LINEAGE)):
        return None
    try:
        parent = Lineage.model_validate(json.loads(file.text))
    except (json.JSONDecodeError, pydantic.ValidationError):
        raise Refusal(f"{file.path} is damaged. Run `patchstudy amend` again, and keep your study.toml.") from None
    difference = differences(parent.study, design.study.flat())
    difference += [
        f"other {name}" for name, content in design.materials.items() if parent.materials.get(name) != content
    ]
    difference += differences({"model": parent.models}, {"model": [model.name for model in ladder]})
    return Amendment(**parent.model_dump(), difference=difference)


def seen_among(kind: Kind[D], folder: RunFolder, families: Sequence[str]) -> list[str]:
    if not (lineage := folder.registration.lineage):
        return []
    seen = list(lineage.seen)
    for path, expected in lineage.runs.items():
        try:
            ancestor = RunFolder(path)
        except ResultError:
            continue  # moved or deleted: what it had seen by the amendment still counts
        if _record_hash(ancestor) == expected:
            seen += _seen(kind, ancestor)
    return [family for family in families if family.casefold() in map(str.casefold, seen)]
