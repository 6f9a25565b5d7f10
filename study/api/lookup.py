"""Which run, and which kind of study, a call of the API means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from patchstudy.analysis import Run
from patchstudy.analysis.runs.links import LATEST_GATE, is_link_name

from .. import progress
from ..errors import Refusal
from ..inputs.subspace import Flags
from ..kinds import kind_for, kind_of, located
from ..pairs.design import TABLE
from ..pairs.kind import PAIRS
from ..record.folder import paths
from ..record.folder.opened import Opened, Request
from ..record.folder.run_folder import RunFolder, is_run
from ..record.kind import Kind
from ..record.stages import start
from ..v4.kind import V4
from . import calls
from .calls import Place, path, several


def gated_files(families: Place | None, demonstrations: Place | None, pairs: Place | None) -> dict[str, Place | None]:
    return {"families.csv": families, "demonstrations.txt": demonstrations, TABLE: pairs}


def gated_choices(chat: bool | None, construction: str | Sequence[str] | None, text: str | None) -> dict[str, Any]:
    constructions = sorted({name.casefold() for name in several(construction)})
    return {"chat": chat, "construction": constructions or None, "text": text}


def subspace(method: str | None, rank: int | None, fit_on: str | None, seed: int | None) -> Flags:
    flags = {"method": method, "rank": rank, "fit_on": fit_on, "seed": seed}
    return {key: value for key, value in flags.items() if value is not None}


def request(*arguments: Any) -> Request:
    given = calls.request(*arguments)
    return replace(given, study=located(given.study))


def existing(request: Request) -> Kind[Any] | None:
    return kind_of(Run(place)) if request.run and is_run(place := paths.followed(request.run)) else None


def as_written(kind: Kind[Any], request: Request) -> Kind[Any]:
    if (other := kind_for(request.study, kind)) is not kind:
        raise Refusal(
            f"{request.study} is a study for `patchstudy {'dev-gate' if other.gated else other.name}`. Run that."
        )
    return kind


def with_a_gate(request: Request) -> Kind[Any]:
    kind = kind_for(request.study, PAIRS if TABLE in request.files else existing(request) or V4)
    return as_written(kind if kind.gated else V4, request)


def reopen(request: Request) -> Opened[Any]:
    run = folder(request.run or LATEST_GATE)
    if not request.run or is_link_name(request.run):
        frozen = run.registration
        models = ", ".join(model.name for model in frozen.models)
        progress.note(f"Taking the latest run, {paths.relative(run.path)}: “{frozen.protocol}” on {models}")
    return start.reopen(kind_of(run), run, request)


def folder(run: Run | Place) -> RunFolder:
    return RunFolder(paths.followed(path(run)))
