"""Every kind of study, by the name that a run's record gives it."""

from __future__ import annotations

from typing import Any

from patchstudy.analysis import Run

from .address.kind import ADDRESS
from .errors import Refusal
from .record.kind import Kind
from .surprisal.kind import SURPRISAL
from .v4.kind import V4

KINDS: dict[str, Kind[Any]] = {kind.name: kind for kind in (V4, ADDRESS, SURPRISAL)}


def kind_of(run: Run) -> Kind[Any]:
    if (name := run.registration.kind) not in KINDS:
        raise Refusal(f"{run.path} holds a kind of study, {name}, that this patchstudy lacks. Upgrade it.")
    return KINDS[name]
