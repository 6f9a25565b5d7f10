"""Every kind of study, by the name that a run's record gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from patchstudy.analysis import Run

from .address.kind import ADDRESS
from .errors import Refusal
from .inputs.files import TextFile
from .inputs.settings import read_toml
from .pairs.design import BUILT_IN, TABLE
from .pairs.kind import PAIRS
from .record.kind import Kind, study_file
from .surprisal.kind import SURPRISAL
from .v4.kind import V4

KINDS: dict[str, Kind[Any]] = {kind.name: kind for kind in (V4, PAIRS, ADDRESS, SURPRISAL)}


def kind_of(run: Run) -> Kind[Any]:
    if (name := run.registration.kind) not in KINDS:
        raise Refusal(f"{run.path} holds a kind of study, {name}, that this patchstudy lacks. Upgrade it.")
    return KINDS[name]


def kind_for(study: Path | None, default: Kind[Any]) -> Kind[Any]:
    """The kind that a study file is written for."""
    settings = read_toml(TextFile.read(study_file(study))) if study else {}
    unmarked = PAIRS if study and (study_file(study).parent / TABLE).exists() else default
    return next((kind for kind in (default, *KINDS.values()) if kind.marker in settings), unmarked)


def located(study: Path | None) -> Path | None:
    """A built-in study's name stands for its folder, unless a study of the user's has that name."""
    return BUILT_IN.get(str(study).casefold(), study) if study and not study_file(study).is_file() else study
