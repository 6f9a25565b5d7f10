"""Freeze a new run, or reopen one and hold it to its record. Every kind of study comes through here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from patchstudy.analysis.runs.links import LATEST, LATEST_GATE, RUNS
from patchstudy.analysis.wording.parts import Notice
from patchstudy.study import progress
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.inputs.settings import differences
from patchstudy.study.measure import loading
from patchstudy.study.measure.models import Model
from patchstudy.traces.errors import EngineError

from ..evidence.lineage import Lineage
from ..folder import changes, older, paths
from ..folder.opened import Draft, Opened, Request
from ..folder.run_folder import RunFolder, freeze, is_run
from ..kind import D, Kind, Stage
from .register import default_name, register


def look_up(kind: Kind[D], request: Request) -> Draft[D]:
    """The requested run, opened if it exists. Nothing is frozen."""
    _refuse_foreign(kind, request)
    if request.run and is_run(path := paths.followed(request.run)):
        return reopen(kind, RunFolder(path), request)
    files = kind.gather(request.study, request.files)
    inherited = lineage.choices if (lineage := Lineage.among(files)) and lineage.kind == kind.name else {}
    choices = kind.settled(kind.implied(files) | inherited | request.choices)
    design, options = kind.parse(files, choices), request.options
    ladder = _ladder(kind, design, request)
    registration = register(kind, files, choices, design, ladder, options, request.run or RUNS / "new", request.panel)
    design = kind.design(files, registration)
    path = request.run or RUNS / default_name(registration, design, ladder, options)
    if is_run(path):  # the same content under the same name, wherever the files now lie
        return _opened(kind, RunFolder(path).undamaged(kind), ladder, request, set(ladder))
    return Draft(kind, path, files, design, ladder, registration, options, request)


def _refuse_foreign(kind: Kind[D], request: Request) -> None:
    own = {*kind.materials, *kind.choices, *kind.optional}
    if foreign := [Path(name).stem for name in (*request.files, *request.choices) if name not in own]:
        raise Refusal(f"A study of this kind ({kind.name}) has no {foreign[0]}. Leave out --{foreign[0]}.")


def begin(kind: Kind[D], request: Request, later: Sequence[Stage[D]] = ()) -> Opened[D]:
    return commit(look_up(kind, request), later, runs_here=True)


def commit(run: Draft[D], later: Sequence[Stage[D]], runs_here: bool) -> Opened[D]:
    """Continue the run, or check all that can be checked, `later` stages too, and freeze it."""
    kind = run.kind
    if not isinstance(run, Opened):
        check(run, later, runs_here)
        run = _opened(kind, freeze(run.path, run.files, run.registration), run.ladder, run.request, set(run.ladder))
    for link in (LATEST, LATEST_GATE) if kind.gated else (LATEST,):
        try:
            paths.point(link, run.path)
        except OSError as error:
            progress.note(f"Warning: {link} was not moved to this run ({error.strerror}). Give later commands --run.")
    return run


def _opened(kind: Kind[D], folder: RunFolder, ladder: list[Model], request: Request, hashed: set[Model]) -> Opened[D]:
    frozen, options = folder.registration, request.options.over(folder.registration.settings)
    for warning in older.text_warnings(kind, folder):
        progress.note(f"{warning.text}.")
    return Opened(
        kind, folder.path, folder.frozen, folder.design(kind), ladder, frozen, options, request, folder, hashed
    )


def _ladder(kind: Kind[D], design: D, request: Request) -> list[Model]:
    try:
        ladder = [Model.named(given) for given in request.models or design.study.models]
    except EngineError as error:
        raise error if request.models else _with_alternatives(kind, error) from None
    if not ladder:
        raise Refusal("No model is named. Add --model.")
    if len(ladder) > 1 and not (kind.gated or kind.takes_several_models):
        raise Refusal("This study has no ladder. Name one model for each run, and `compare` the runs.")
    return told_apart(ladder)


def told_apart(ladder: list[Model]) -> list[Model]:
    if len({(model.name, model.source.revision) for model in ladder}) < len(ladder):
        raise Refusal("A model is named twice. Give each once.")
    names = [model.name for model in ladder]  # revisions of one model, such as training checkpoints, are told apart
    return [
        replace(model, name=f"{model.name}@{model.source.requested or model.source.revision}")
        if names.count(model.name) > 1
        else model
        for model in ladder
    ]


def _with_alternatives(kind: Kind[D], error: EngineError) -> EngineError:
    return EngineError(f"{error}\nNo other model is ever substituted. These work on a laptop:\n{kind.laptop}")


def check(run: Draft[D], later: Sequence[Stage[D]], runs_here: bool) -> None:
    """A study may be registered on a machine that is too small to run it."""
    try:
        if runs_here:
            loading.require_memory(run.ladder[0], run.options)
    except EngineError as error:
        raise error if run.request.models else _with_alternatives(run.kind, error) from None
    for model in run.ladder:
        for part in run.kind.align(run.design, model.checkpoint()):
            if isinstance(part, Notice):
                progress.note(part.text)
        for stage in later:
            stage.check(run.design, model.checkpoint())
        fits, sentence = loading.memory(model, run.options)
        if not fits:
            progress.note(f"Warning: {sentence} To use that model, the run will have to be continued elsewhere.")


def reopen(kind: Kind[D], folder: RunFolder, request: Request) -> Opened[D]:
    """Refuse if the user's files, or anything in the request, differ from what was frozen."""
    _refuse_foreign(kind, request)
    frozen = folder.undamaged(kind).registration
    problems = changes.in_files(kind, folder, request.study, request.files)
    ladder, changed = changes.in_models(folder.ladder, request.models)
    problems += changed
    problems += [
        f"the choice {change}" for change in differences(frozen.choices, kind.settled(frozen.choices | request.choices))
    ]
    if request.options.engine not in (None, engine := frozen.settings.get("engine", "tree")):
        problems.append(f"the engine: {engine} was frozen, not {request.options.engine}")
    refuse_any(
        f"These have changed since {folder.path} was frozen. Undo that, or start a new run in another folder:", problems
    )
    return _opened(kind, folder, ladder, request, set(ladder if request.models else ()))
