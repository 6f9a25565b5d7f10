"""Freeze a new run, or reopen one and hold it to its record. Every kind of study comes through here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchstudy.analysis.runs.links import LATEST, LATEST_GATE, RUNS
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.wording.parts import Notice
from patchstudy.study import progress
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.settings import differences
from patchstudy.study.measure import code, loading
from patchstudy.study.measure.models import Model
from patchstudy.traces.errors import EngineError

from ..evidence.lineage import Lineage
from ..folder import changes, older, paths
from ..folder.opened import Draft, Opened, Request
from ..folder.run_folder import RunFolder, freeze, is_run
from ..kind import D, Kind, Stage
from .register import default_name, register


def look_up(kind: Kind[D], request: Request) -> Draft[D]:
    """Open the requested run if it exists, or else draft it. Nothing is frozen."""
    _refuse_foreign(kind, request)
    if request.run:
        path = paths.followed(request.run)
        if is_run(path):
            return reopen(kind, RunFolder(path), request)
    files = kind.gather(request.study, request.files)
    choices = _choices(kind, files, request)
    design = kind.parse(files, choices)
    ladder = _ladder(kind, design, request)
    options = request.options
    registration = register(kind, files, choices, design, ladder, request)
    design = kind.design(files, registration)  # now with its ancestors' split
    path = request.run or RUNS / default_name(registration, design, ladder, options)
    if is_run(path):  # the same content under the same name, wherever the files now lie
        return _opened(kind, RunFolder(path).undamaged(kind), ladder, request, hashed=set(ladder))
    return Draft(kind, path, files, design, ladder, registration, options, request)


def _choices(kind: Kind[D], files: dict[str, TextFile], request: Request) -> dict[str, Any]:
    """A new run's choices: its parent's, overridden by those that its files make, and then by the request's."""
    lineage = Lineage.from_files(files)
    inherited = lineage.choices if lineage and lineage.kind == kind.name else {}
    implied = kind.implied(files)
    in_file, asked = implied.get("precision"), request.choices.get("precision")
    if in_file and asked and in_file != asked:
        raise Refusal(
            f"The study file says {in_file}, and --precision says {asked}. Change the file, or leave that out."
        )
    return kind.settled(inherited | implied | request.choices)


def _refuse_foreign(kind: Kind[D], request: Request) -> None:
    """Refuse a file or a choice that belongs to another kind of study."""
    known = {*kind.materials, *kind.choices, *kind.optional, "precision"}
    if not kind.noise_sample and request.choices.get("precision", FLOAT32) != FLOAT32:
        raise Refusal(
            f"A study of this kind ({kind.name}) runs in float32, as its protocol says. Leave out --precision, "
            "which is for minimal pairs."
        )
    paths_given = [name for name, place in request.files.items() if isinstance(place, Path) or name.endswith(".csv")]
    if foreign := [Path(name).stem for name in (*paths_given, *request.choices) if name not in known]:
        raise Refusal(f"A study of this kind ({kind.name}) has no {foreign[0]}. Leave out --{foreign[0]}.")


def begin(kind: Kind[D], request: Request, later: Sequence[Stage[D]] = ()) -> Opened[D]:
    """Open or freeze the requested run, to score it on this machine."""
    return commit(look_up(kind, request), later, runs_here=True)


def commit(run: Draft[D], later: Sequence[Stage[D]], runs_here: bool) -> Opened[D]:
    """Continue the run, or check all that can be checked, `later` stages too, and freeze it."""
    kind = run.kind
    if not isinstance(run, Opened):
        check(run, later, runs_here)
        code.trust(kind.code(run.design))
        folder = freeze(run.path, run.files, run.registration)
        run = _opened(kind, folder, run.ladder, run.request, hashed=set(run.ladder))
    links = [LATEST, LATEST_GATE] if kind.gated else [LATEST]
    for link in links:
        try:
            paths.point(link, run.path)
        except OSError as error:
            progress.note(f"Warning: {link} was not moved to this run ({error.strerror}). Give later commands --run.")
    return run


def _opened(kind: Kind[D], folder: RunFolder, ladder: list[Model], request: Request, hashed: set[Model]) -> Opened[D]:
    """Open a frozen run. An option that the request leaves out keeps its frozen value."""
    options = request.options.over(folder.registration.settings)
    for warning in older.text_warnings(kind, folder):
        progress.note(f"{warning.text}.")
    return Opened(
        kind=kind,
        path=folder.path,
        files=folder.frozen,
        design=folder.design(kind),
        ladder=ladder,
        registration=folder.registration,
        options=options,
        request=request,
        folder=folder,
        hashed=hashed,
    )


def _ladder(kind: Kind[D], design: D, request: Request) -> list[Model]:
    """The models that the request names, or else the study file, in order."""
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
    """Add its revision to the name of each model that shares one, as training checkpoints do. Refuses a repeat."""
    if len({(model.name, model.source.revision) for model in ladder}) < len(ladder):
        raise Refusal("A model is named twice. Give each once.")
    names = [model.name for model in ladder]
    renamed = []
    for model in ladder:
        if names.count(model.name) > 1:
            model = replace(model, name=f"{model.name}@{model.source.requested or model.source.revision}")
        renamed.append(model)
    return renamed


def _with_alternatives(kind: Kind[D], error: EngineError) -> EngineError:
    """Add, to an error about the study's own model, the commands that work without it."""
    return EngineError(f"{error}\nNo other model is ever substituted. These work on a laptop:\n{kind.laptop}")


def check(run: Draft[D], later: Sequence[Stage[D]], runs_here: bool) -> None:
    """Refuse a draft whose prompts or `later` stages do not suit its models. No weights are loaded.

    Too little memory is refused only if it `runs_here`, since a study may be registered on a machine too small for it.
    """
    try:
        if runs_here:
            loading.require_memory(run.ladder[0], run.options, run.registration.precision)
    except EngineError as error:
        raise error if run.request.models else _with_alternatives(run.kind, error) from None
    for model in run.ladder:
        for part in run.kind.align(run.design, model.checkpoint()):
            if isinstance(part, Notice):
                progress.note(part.text)
        for stage in later:
            stage.check(run.design, model.checkpoint())
        fits, sentence = loading.memory(model, run.options, run.registration.precision)
        if not fits:
            progress.note(f"Warning: {sentence} To use that model, the run will have to be continued elsewhere.")


def reopen(kind: Kind[D], folder: RunFolder, request: Request) -> Opened[D]:
    """Open an existing run. Refuses if the user's files, or anything in the request, differ from what was frozen."""
    _refuse_foreign(kind, request)
    frozen = folder.undamaged(kind).registration
    problems = changes.in_files(kind, folder, request.study, request.files)
    ladder, other_models = changes.in_models(folder.ladder, request.models)
    problems += other_models
    choices = kind.settled(frozen.choices | request.choices)
    problems += [f"the choice {change}" for change in differences(frozen.choices, choices)]
    engine = frozen.settings.get("engine", "tree")
    if request.options.engine not in (None, engine):
        problems.append(f"the engine: {engine} was frozen, not {request.options.engine}")
    refuse_any(
        f"These have changed since {folder.path} was frozen. Undo that, or start a new run in another folder:", problems
    )
    return _opened(kind, folder, ladder, request, hashed=set(ladder) if request.models else set())
