"""Freeze a new run, or reopen one and hold it to its record. Every kind of study comes through here."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from patchstudy.traces.job import EngineError

from . import models, storage, terminal
from .errors import Refusal, refuse_any
from .files import TextFile
from .folder import RunFolder, digest, freeze, is_run
from .models import Model
from .options import Options
from .settings import Settings, differences

if TYPE_CHECKING:
    from patchstudy.traces.checkpoint import Checkpoint

RUNS = Path("runs")
LATEST, LATEST_GATE = RUNS / "latest", RUNS / "latest-gate"
STUDY_FILE, LINEAGE = "study.toml", "lineage.json"


class Design(Protocol):
    @property
    def study(self) -> Settings: ...
    @property
    def materials(self) -> dict[str, Any]: ...


D = TypeVar("D", bound=Design)


@dataclass(frozen=True)
class Kind(Generic[D]):
    name: str
    shipped: Path  # the folder of the built-in study
    materials: tuple[str, ...]  # the names of the files beside the study file
    parse: Callable[[dict[str, TextFile]], D]
    laptop: str  # commands that work without the protocol's own models

    def gather(self, request: Request) -> dict[str, TextFile]:
        study = request.study or self.shipped
        study = study / STUDY_FILE if study.is_dir() else study
        paths = {STUDY_FILE: study} | {name: request.files.get(name) or study.parent / name for name in self.materials}
        if (study.parent / LINEAGE).exists():
            paths[LINEAGE] = study.parent / LINEAGE
        return {name: TextFile.read(path) for name, path in paths.items()}


@dataclass(frozen=True)
class Request:
    """What the command line asked for. Whatever it leaves out comes from the run's record, or is built in."""

    run: Path | None = None
    models: Sequence[str] = ()
    study: Path | None = None
    files: dict[str, Path | None] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)  # flags that change what is measured
    options: Options = field(default_factory=Options)
    latest: bool = False


@dataclass(frozen=True)
class Opened(Generic[D]):
    folder: RunFolder
    design: D
    ladder: list[Model]
    options: Options
    hashed: set[Model]  # those whose folders this command has already found unchanged

    def checkpoint(self, model: Model) -> Checkpoint:
        """Hashing a large folder is slow, so it waits until a stage is about to use the model."""
        if model.source.is_folder and model not in self.hashed:
            now = Model.named(model.source.location).source.revision
            if now != model.source.revision:
                raise Refusal(
                    f"The model {model.name} has changed since {self.folder.path} was frozen: its files' hash was "
                    f"{model.source.revision:.19} and is {now:.19}. Restore them, or start a new run."
                )
            self.hashed.add(model)
        return models.describe(model)


def changes(old: Design, new: Design) -> tuple[list[str], list[str]]:
    """The settings that differ, and the names of the materials that do."""
    settings = differences(old.study.flat(), new.study.flat())
    return settings, [name for name, content in old.materials.items() if new.materials[name] != content]


def resolve(kind: Kind[D], design: D, names: Sequence[str]) -> list[Model]:
    try:
        ladder = [Model.named(name) for name in names or design.study.models]
    except EngineError as error:
        raise error if names else _with_alternatives(kind, error) from None
    if not ladder:
        raise Refusal("No model is named. Add --model.")
    if len({model.name for model in ladder}) < len(ladder):
        raise Refusal("A model is named twice. Give each once.")
    return ladder


def _with_alternatives(kind: Kind[D], error: EngineError) -> EngineError:
    return EngineError(f"{error}\nNo other model is ever substituted. These work on a laptop:\n{kind.laptop}")


def begin(
    kind: Kind[D],
    request: Request,
    align: Callable[[D, Model], object],
    describe: Callable[[D, list[Model], dict[str, TextFile]], dict[str, Any]],
) -> Opened[D]:
    """Continue the requested run, or check everything that can be checked and freeze a new one.

    `align` refuses prompts that a model's tokenizer cannot serve. `describe` gives the kind's own
    entries in the record, among them `protocol` and `deviations`.
    """
    if request.run and is_run(request.run):
        opened = reopen(kind, request.run, request)
    else:
        files = kind.gather(request)
        design = kind.parse(files)
        ladder = resolve(kind, design, request.models)
        record: dict[str, Any] = {"kind": kind.name, "study": design.study.flat(), "choices": request.choices}
        record |= describe(design, ladder, files)
        path = request.run or _default_path(record, design, ladder, request.options)
        if is_run(path):  # the same content under the same name, wherever the files now lie
            folder = _undamaged(path)
            opened = Opened(folder, design, ladder, request.options.over(folder.record["settings"]), set(ladder))
        else:
            _preflight(kind, design, ladder, request, align)
            origins = {name: str(f.path.resolve()) for name, f in files.items() if f.path.parent != kind.shipped}
            record |= {"origins": origins, "models": [model.to_record() for model in ladder]}
            freeze(path, files, record | {"settings": request.options.settings})
            opened = Opened(RunFolder(path), design, ladder, request.options, set(ladder))
    if request.latest or not request.run:
        for link in (LATEST, LATEST_GATE) if kind.name == "v4" else (LATEST,):
            storage.point(link, opened.folder.path)
    return opened


def _default_path(record: dict[str, Any], design: Design, ladder: list[Model], options: Options) -> Path:
    where = [options.engine or "tree", bool(options.remote), bool(options.allow_reduced_precision)]
    content = digest([record, design.materials, [[model.name, model.source.revision] for model in ladder], where])
    model = re.sub(r"[^\w.-]+", "-", Path(ladder[0].source.location).name)
    return RUNS / f"{record['kind']}-{model}-{content[:6]}"


def _preflight(
    kind: Kind[D], design: D, ladder: list[Model], request: Request, align: Callable[[D, Model], object]
) -> None:
    try:
        models.require_memory(models.describe(ladder[0]), request.options)
    except EngineError as error:
        raise error if request.models else _with_alternatives(kind, error) from None
    for model in ladder:
        align(design, model)
        fits, sentence = models.memory(models.describe(model), request.options)
        if not fits:
            terminal.note(f"Warning: {sentence} If the ladder gets that far, it will have to be continued elsewhere.")


def _undamaged(path: Path) -> RunFolder:
    folder = RunFolder(path.resolve() if path.is_symlink() else path)
    refuse_any(f"{path} is not as it was written. Restore it from a copy, or start a new run:", folder.damage())
    return folder


def frozen_design(kind: Kind[D], path: Path) -> tuple[RunFolder, D]:
    folder = _undamaged(path)
    if folder.record["kind"] != kind.name:
        raise Refusal(f"{path} holds a run of another kind ({folder.record['kind']}). Give another folder with --run.")
    return folder, kind.parse(folder.frozen)


def reopen(kind: Kind[D], path: Path, request: Request) -> Opened[D]:
    """Refuse if the user's files, or anything on the command line, differ from what was frozen."""
    folder, design = frozen_design(kind, path)
    record = folder.record
    paths = {name: Path(origin) for name, origin in record["origins"].items() if Path(origin).is_file()}
    if request.study:
        paths[STUDY_FILE] = request.study / STUDY_FILE if request.study.is_dir() else request.study
    paths |= {name: given for name, given in request.files.items() if given}
    problems = []
    for name, current in paths.items():
        file = TextFile.read(current)
        try:
            settings, materials = changes(design, kind.parse(folder.frozen | {name: file}))
        except Refusal:
            settings, materials = [], [name]
        problems += [f"the study, {current}: {change}" for change in settings]
        if materials and not settings:
            problems.append(f"the {Path(name).stem}: {current} differs from {path / 'frozen' / name}")
    ladder = [Model.from_record(entry) for entry in record["models"]]
    if request.models:
        ladder, changed = _same_models(ladder, request.models)
        problems += changed
    problems += [
        f"the choice {change}" for change in differences(record["choices"], record["choices"] | request.choices)
    ]
    engine = record["settings"].get("engine", "tree")
    if request.options.engine not in (None, engine):
        problems.append(f"the engine: {engine} was frozen, not {request.options.engine}")
    refuse_any(
        f"These have changed since {path} was frozen. Undo that, or start a new run in another folder:", problems
    )
    return Opened(
        folder, design, ladder, request.options.over(record["settings"]), set(ladder if request.models else ())
    )


def _same_models(ladder: list[Model], names: Sequence[str]) -> tuple[list[Model], list[str]]:
    """A hub model is known by its name, and keeps its frozen commit. A folder is known by its content, and may move."""
    frozen = ", ".join(f"{model.name} ({model.source.revision:.19})" for model in ladder)
    problem = [f"the model: {frozen} was frozen, which is not what {', '.join(names)} is now"]
    if len(names) != len(ladder):
        return ladder, problem
    found = []
    for model, name in zip(ladder, names, strict=True):
        source = model.source
        if source.is_folder and (name == "rehearsal" or Path(name).expanduser().is_dir()):
            source = Model.named(name).source
        elif name not in (model.name, f"{model.name}@{source.revision}", f"{model.name}@{source.requested}"):
            return ladder, problem
        if source.revision != model.source.revision:
            return ladder, problem
        found.append(Model(model.name, source))
    return found, []


def departures(kind: Kind[D], design: D, ladder: list[Model]) -> dict[str, Any]:
    """The record's `protocol` and `deviations`, against the built-in study."""
    shipped = kind.parse(kind.gather(Request()))
    settings, materials = changes(shipped, design)
    name, deviations = design.study.name, []
    if settings:
        if re.sub(r"\W", "", name.casefold()) == re.sub(r"\W", "", shipped.study.name.casefold()):
            name = f"custom study {digest(design.study.flat())[:6]}"
        deviations.append(f"Another study, not {shipped.study.name}: {'; '.join(settings)}")
    deviations += [f"Other materials: the {changed} are not the shipped ones" for changed in materials]
    for index, model in enumerate(ladder):
        own = {model.source.location, f"{model.source.location}@{model.source.revision}"}
        if model.is_rehearsal:
            deviations.append(models.DRY_RUN)
        elif not own & set(shipped.study.models[index : index + 1]):
            deviations.append(f"Another model: {model.name}")
    return {"protocol": name, "deviations": deviations}
