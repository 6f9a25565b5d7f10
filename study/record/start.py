"""Freeze a new run, or reopen one and hold it to its record. Every kind of study comes through here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from patchstudy.traces.job import EngineError

from .. import progress
from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..inputs.settings import differences
from ..measure import loading
from ..measure.models import LoadedModel, Model
from ..measure.options import Options
from . import storage
from .folder import RunFolder, freeze, is_run
from .kind import STUDY_FILE, D, Kind, Stage, study_file
from .register import changes, default_name, register, thawed

RUNS = Path("runs")
LATEST, LATEST_GATE = RUNS / "latest", RUNS / "latest-gate"


@dataclass(frozen=True)
class Request:
    """What was asked for. Whatever it leaves out comes from the run's record, or is built in."""

    run: Path | None = None
    models: Sequence[str | LoadedModel] = ()
    study: Path | None = None
    files: dict[str, Path] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    latest: bool = False


@dataclass(frozen=True)
class Opened(Generic[D]):
    kind: Kind[D]
    folder: RunFolder
    design: D
    ladder: list[Model]
    options: Options
    hashed: set[Model]  # those whose folders this command has already found unchanged
    given: Sequence[str | LoadedModel]  # held, since a model stays loaded only while someone holds it

    def require_unchanged(self, model: Model) -> None:
        """Hashing a large folder is slow, so it waits until a stage is about to use the model."""
        if model.source.is_folder and model not in self.hashed:
            now = Model.named(model.source.location).source.revision
            if now != model.source.revision:
                raise Refusal(
                    f"The model {model.name} has changed since {self.folder.path} was frozen: its files' hash was "
                    f"{model.source.revision:.19} and is {now:.19}. Restore them, or start a new run."
                )
            self.hashed.add(model)


def begin(kind: Kind[D], request: Request, later: Sequence[Stage[D]] = ()) -> Opened[D]:
    """Continue the requested run, or check all that can be checked, `later` stages too, and freeze a new one."""
    if request.run and is_run(request.run):
        run = reopen(kind, RunFolder.undamaged(request.run), request)
    else:
        files, choices = kind.gather(request.study, request.files), {**kind.choices, **request.choices}
        design, options = kind.parse(files, choices), request.options
        ladder = resolve(kind, design, request)
        registration = register(kind, files, choices, design, ladder, options)
        path = request.run or RUNS / default_name(registration, design, ladder, options)
        if is_run(path):  # the same content under the same name, wherever the files now lie
            folder = RunFolder.undamaged(path)
        else:
            _preflight(kind, design, ladder, request, later)
            folder = freeze(path, files, registration)
        run = Opened(
            kind, folder, design, ladder, options.over(folder.registration.settings), set(ladder), request.models
        )
    if request.latest or not request.run:
        for link in (LATEST, LATEST_GATE) if kind.gated else (LATEST,):
            storage.point(link, run.folder.path)
    return run


def resolve(kind: Kind[D], design: D, request: Request) -> list[Model]:
    try:
        ladder = [Model.named(given) for given in request.models or design.study.models]
    except EngineError as error:
        raise error if request.models else _with_alternatives(kind, error) from None
    if not ladder:
        raise Refusal("No model is named. Add --model.")
    if len(ladder) > 1 and not kind.gated:
        raise Refusal("This study has no ladder. Name one model.")
    if len({model.name for model in ladder}) < len(ladder):
        raise Refusal("A model is named twice. Give each once.")
    return ladder


def _with_alternatives(kind: Kind[D], error: EngineError) -> EngineError:
    return EngineError(f"{error}\nNo other model is ever substituted. These work on a laptop:\n{kind.laptop}")


def _preflight(kind: Kind[D], design: D, ladder: list[Model], request: Request, later: Sequence[Stage[D]]) -> None:
    try:
        loading.require_memory(ladder[0], request.options)
    except EngineError as error:
        raise error if request.models else _with_alternatives(kind, error) from None
    for model in ladder:
        list(kind.align(design, model.checkpoint()))
        for stage in later:
            stage.check(design, model.checkpoint())
        fits, sentence = loading.memory(model, request.options)
        if not fits:
            progress.note(f"Warning: {sentence} If the ladder gets that far, it will have to be continued elsewhere.")


def reopen(kind: Kind[D], folder: RunFolder, request: Request) -> Opened[D]:
    """Refuse if the user's files, or anything in the request, differ from what was frozen."""
    design, frozen = folder.design(kind), folder.registration
    ladder, problems = _same_models([*map(thawed, frozen.models)], request.models)
    problems += _changed_files(kind, folder, design, request)
    problems += [f"the choice {change}" for change in differences(frozen.choices, frozen.choices | request.choices)]
    if request.options.engine not in (None, engine := frozen.settings.get("engine", "tree")):
        problems.append(f"the engine: {engine} was frozen, not {request.options.engine}")
    refuse_any(
        f"These have changed since {folder.path} was frozen. Undo that, or start a new run in another folder:", problems
    )
    hashed = set(ladder if request.models else ())
    return Opened(kind, folder, design, ladder, request.options.over(frozen.settings), hashed, request.models)


def _changed_files(kind: Kind[D], folder: RunFolder, design: D, request: Request) -> list[str]:
    paths = {name: Path(origin) for name, origin in folder.registration.origins.items() if Path(origin).is_file()}
    if request.study:
        paths[STUDY_FILE] = study_file(request.study)
    problems = []
    for name, current in (paths | request.files).items():
        files = folder.frozen | {name: TextFile.read(current)}
        try:
            settings, materials = changes(design, kind.parse(files, folder.registration.choices))
        except Refusal:
            settings, materials = [], [name]
        problems += [f"the study, {current}: {change}" for change in settings]
        if materials and not settings:
            problems.append(f"the {Path(name).stem}: {current} differs from {folder.path / 'frozen' / name}")
    return problems


def _same_models(ladder: list[Model], given: Sequence[str | LoadedModel]) -> tuple[list[Model], list[str]]:
    """A hub model is known by its name, and keeps its frozen commit. Any other is known by content, and may move."""
    if not given:
        return ladder, []
    frozen = ", ".join(f"{model.name} ({model.source.revision:.19})" for model in ladder)
    problem = [f"the model: {frozen} was frozen, which is not what {', '.join(map(str, given))} is now"]
    if len(given) != len(ladder):
        return ladder, problem
    found = []
    for model, name in zip(ladder, given, strict=True):
        source = model.source
        if not isinstance(name, str) or (
            source.is_folder and (name == "rehearsal" or Path(name).expanduser().is_dir())
        ):
            source = Model.named(name).source
        elif name not in (model.name, f"{model.name}@{source.revision}", f"{model.name}@{source.requested}"):
            return ladder, problem
        if source.revision != model.source.revision:
            return ladder, problem
        found.append(Model(model.name, source))
    return found, []
