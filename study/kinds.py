"""Every kind of study, by the name that a run's record gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from patchstudy.analysis import Run

from .address.kind import ADDRESS
from .errors import Refusal
from .inputs.files import TextFile
from .inputs.settings import read_toml
from .pairs.design import TABLE
from .pairs.kind import PAIRS
from .record.kind import STUDY_KINDS, Kind, study_file
from .surprisal.kind import SURPRISAL
from .v4.kind import V4

STUDY_KINDS.update({kind.name: kind for kind in (V4, PAIRS, ADDRESS, SURPRISAL)})


def kind_of(run: Run) -> Kind[Any]:
    """The kind that a run's record names."""
    name = run.registration.kind
    if name not in STUDY_KINDS:
        raise Refusal(f"{run.path} holds a kind of study, {name}, that this patchstudy lacks. Upgrade it.")
    return STUDY_KINDS[name]


def kind_for(study: Path | None, default: Kind[Any]) -> Kind[Any]:
    """The kind that a study file is written for: by a setting that marks it, or else by a table of pairs beside it."""
    if not study:
        return default
    file = study_file(study)
    settings = read_toml(TextFile.read(file))
    for kind in (default, *STUDY_KINDS.values()):
        if kind.marker in settings:
            return kind
    return PAIRS if (file.parent / TABLE).exists() else default
