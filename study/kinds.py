"""Every kind of study, by the name that a run's record gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from patchstudy.analysis import Run

from .address.kind import ADDRESS
from .errors import Refusal
from .inputs.files import TextFile
from .inputs.settings import read_toml
from .record.kind import Kind, study_file
from .surprisal.kind import SURPRISAL
from .v4.kind import V4

KINDS: dict[str, Kind[Any]] = {kind.name: kind for kind in (V4, ADDRESS, SURPRISAL)}


def kind_of(run: Run) -> Kind[Any]:
    if (name := run.registration.kind) not in KINDS:
        raise Refusal(f"{run.path} holds a kind of study, {name}, that this patchstudy lacks. Upgrade it.")
    return KINDS[name]


def kind_for(study: Path | None, default: Kind[Any]) -> Kind[Any]:
    """The kind that a study file is written for."""
    settings = read_toml(TextFile.read(study_file(study))) if study else {}
    return next((kind for kind in (default, *KINDS.values()) if kind.marker in settings), default)
