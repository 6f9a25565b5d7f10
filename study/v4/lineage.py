"""Amendments: a study's parent, the reason for the change, and the families that its ancestors have seen."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from patchstudy.analysis import ResultError
from patchstudy.analysis.runs import RECORD, sha256

from .. import start
from ..errors import Refusal
from ..files import TextFile
from ..folder import RunFolder
from ..models import Model
from ..settings import Table, differences
from .design import V4, Design, Family


class Lineage(Table):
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


def _seen(folder: RunFolder) -> list[str]:
    """A family counts as seen once a stage that runs it has started."""
    design = V4.parse(folder.frozen)
    stages = {event["stage"] for event in folder._log("started")}
    own = [
        family["event"]
        for split in ("development", "confirmation")
        if split in stages
        for family in getattr(design, split)
    ]
    return sorted({*own, *folder.record.get("lineage", {}).get("seen", [])})


def fork(path: Path, reason: str) -> dict[str, bytes]:
    """The files of an amended study: the run's frozen ones, and its lineage."""
    if not reason.strip():
        raise Refusal('An amendment needs a reason: --reason "why the study changes".')
    folder, design = start.frozen_design(V4, path)
    lineage = Lineage(
        parent=f"{folder.record['protocol']} (record {_record_hash(folder)})",
        reason=" ".join(reason.split()),
        study=design.study.flat(),
        materials=design.materials,
        models=[model["name"] for model in folder.record["models"]],
        seen=_seen(folder),
        runs=folder.record.get("lineage", {}).get("runs", {}) | {str(folder.path.resolve()): _record_hash(folder)},
    )
    files = {name: file.data for name, file in folder.frozen.items()}
    return files | {start.LINEAGE: lineage.model_dump_json(indent=2).encode()}


def add_to(record: dict[str, Any], design: Design, ladder: list[Model], files: dict[str, TextFile]) -> dict[str, Any]:
    """The difference is taken when the amended study is frozen, which is after the user's edits."""
    if not (file := files.get(start.LINEAGE)):
        return record
    try:
        parent = Lineage.model_validate(json.loads(file.text))
    except (json.JSONDecodeError, pydantic.ValidationError):
        raise Refusal(f"{file.path} is damaged. Run `patchstudy amend` again, and keep your study.toml.") from None
    difference = differences(parent.study, design.study.flat())
    difference += [
        f"other {name}" for name, content in design.materials.items() if parent.materials.get(name) != content
    ]
    difference += differences({"model": parent.models}, {"model": [model.name for model in ladder]})
    entry = parent.model_dump(include={"parent", "reason", "seen", "runs"}) | {"difference": difference}
    deviation = f"An amendment of {parent.parent.rpartition(' (')[0]}: {parent.reason}"
    return record | {"lineage": entry, "deviations": [*record["deviations"], deviation]}


def seen_among(folder: RunFolder, families: Sequence[Family]) -> list[str]:
    lineage = folder.record.get("lineage", {})
    seen = list(lineage.get("seen", []))
    for path, expected in lineage.get("runs", {}).items():
        try:
            ancestor = RunFolder(path)
        except ResultError:
            continue  # moved or deleted: what it had seen by the amendment still counts
        if _record_hash(ancestor) == expected:
            seen += _seen(ancestor)
    return [family["event"] for family in families if family["event"].casefold() in map(str.casefold, seen)]
