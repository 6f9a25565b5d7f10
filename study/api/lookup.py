"""Which run, and which kind of study, a call of the API means."""

from typing import Any

from patchstudy.analysis import Run
from patchstudy.analysis.runs.links import LATEST_GATE, is_link_name

from .. import progress
from ..address.kind import ADDRESS
from ..errors import Refusal
from ..kinds import kind_for, kind_of
from ..pairs.design import TABLE
from ..pairs.kind import PAIRS
from ..record.folder import paths
from ..record.folder.opened import Opened, Request
from ..record.folder.run_folder import RunFolder, is_run
from ..record.kind import Kind
from ..record.stages import start
from ..v4.kind import V4
from .arguments import path
from .option import Place


def kind_to_check(request: Request, has_facts: bool) -> Kind[Any]:
    """Find the kind that `check` means: the run's, or else the study file's, or else that of the materials given."""
    if kind := _kind_of_existing_run(request):
        return kind
    if has_facts:
        return kind_for(request.study, ADDRESS)
    return kind_for(request.study, PAIRS if TABLE in request.files else V4)


def gated_kind(request: Request) -> Kind[Any]:
    """Find the kind that `register`, `dev-gate` or `panel` means. Refuses a study file of a kind with no gate."""
    default = PAIRS if TABLE in request.files else (_kind_of_existing_run(request) or V4)
    kind = kind_for(request.study, default)
    if not kind.gated:
        kind = V4
    require_kind(kind, request)
    return kind


def _kind_of_existing_run(request: Request) -> Kind[Any] | None:
    if not request.run:
        return None
    place = paths.followed(request.run)
    return kind_of(Run(place)) if is_run(place) else None


def require_kind(kind: Kind[Any], request: Request) -> None:
    """Refuse a study file that was written for another kind, and name the command that runs it."""
    written_for = kind_for(request.study, kind)
    if written_for is not kind:
        command = "dev-gate" if written_for.gated else written_for.name
        raise Refusal(f"{request.study} is a study for `patchstudy {command}`. Run that.")


def reopen(request: Request) -> Opened[Any]:
    """Open the request's run for a later stage. Where that is just the latest one, say which it is."""
    run = folder(request.run or LATEST_GATE)
    if not request.run or is_link_name(request.run):
        frozen = run.registration
        models = ", ".join(model.name for model in frozen.models)
        progress.note(f"Taking the latest run, {paths.relative(run.path)}: “{frozen.protocol}” on {models}")
    return start.reopen(kind_of(run), run, request)


def folder(run: Run | Place) -> RunFolder:
    """Open a run's folder, following a link such as runs/latest."""
    return RunFolder(paths.followed(path(run)))
