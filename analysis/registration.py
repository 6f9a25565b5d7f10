"""record.json: what was frozen before any inference."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field

from .history import now

FORMAT_VERSION = 1


class FrozenModel(BaseModel):
    name: str
    location: str | None  # none for the rehearsal model, which moves with the install
    revision: str
    requested: str | None


class Amendment(BaseModel):
    parent: str  # its protocol and the hash of its record
    reason: str
    seen: list[str]
    runs: dict[str, str]  # ancestors' folders and their records' hashes
    difference: list[str]


class Registration(BaseModel):
    format_version: int = FORMAT_VERSION
    created: str = Field(default_factory=now)
    kind: str
    study: dict[str, Any]  # the study file, flattened
    choices: dict[str, Any]  # flags that change what is measured
    protocol: str
    deviations: list[str]
    lineage: Amendment | None = None
    origins: dict[str, str]  # where the user's own files lay
    models: list[FrozenModel]
    settings: dict[str, Any]  # where and how the models run
    files: dict[str, str]  # the hash of each frozen file
    source: str  # the hash of patchstudy's source
