"""record.json: what was frozen before any inference. Its paths are relative to the run, or absolute in format 1."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field

from ..deviations import Deviation, read
from ..formats import FORMAT_VERSION, Rules
from .history import now

FLOAT32 = "float32"  # the precision of any study that does not choose another


class FrozenModel(BaseModel):
    name: str
    location: str | None  # none for the rehearsal model, which moves with the install
    revision: str
    requested: str | None
    chat_template: str | None = None  # its hash, if the run uses it


class Amendment(BaseModel):
    parent: str  # its protocol and id
    reason: str
    seen: list[str]
    runs: dict[str, str]  # where each ancestor lay, and its id
    difference: list[str]
    inherited: list[str] = []  # earlier reasons, and the warnings of earlier gates
    inherited_codes: list[str] | None = None  # formats 1 and 2 have none
    sides: dict[str, str] = {}  # of the split, that its ancestors gave their families

    @property
    def heritage(self) -> list[Deviation]:
        """The deviations that the study takes over from its ancestors."""
        return read(self.inherited, self.inherited_codes)


class Registration(BaseModel):
    format_version: int = FORMAT_VERSION
    created: str = Field(default_factory=now)
    nonce: str | None = None  # so that twins frozen in the same second have different ids
    kind: str
    study: dict[str, Any]  # the study file, flattened
    choices: dict[str, Any]  # flags that change what is measured
    protocol: str
    deviations: list[str]
    deviation_codes: list[str] | None = None  # formats 1 and 2 have none
    lineage: Amendment | None = None
    origins: dict[str, str]  # where the user's own files lay
    models: list[FrozenModel]
    panel: dict[str, str] = {}  # the name and revision of each model, if several were named with a run for each
    settings: dict[str, Any]  # where and how the models run
    files: dict[str, str]  # the hash of each frozen file
    source: str  # the hash of patchstudy's source

    @property
    def rules(self) -> Rules:
        """Those of the format in which it was frozen."""
        return Rules.of(self.format_version)

    @property
    def precision(self) -> str:
        """That in which the models are to run."""
        return str(self.choices.get("precision", FLOAT32))

    @property
    def hypothesis_count(self) -> int:
        return sum(key.startswith("hypotheses.") and key.endswith(".direction") for key in self.study)

    @property
    def ancestors(self) -> dict[str, str]:
        """Where each run that this one amends lay, and its id."""
        return self.lineage.runs if self.lineage else {}

    @property
    def disclosed(self) -> list[Deviation]:
        """The deviations that every result of the run carries."""
        return read(self.deviations, self.deviation_codes)
