"""How the user's files and models differ from what a run has frozen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from patchstudy.analysis.formats import Rules
from patchstudy.study import progress
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs import format2
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.settings import differences
from patchstudy.study.measure.models import REHEARSAL, LoadedModel, Model
from patchstudy.traces.models.source import folder_has

from ..kind import LINEAGE, STUDY_FILE, D, Design, Kind, study_file
from . import paths
from .run_folder import RunFolder
from .source import digest


def between(old: Design, new: Design) -> tuple[list[str], list[str]]:
    """The settings that differ, and the names of the materials that do."""
    settings = differences(old.study.resolved(), new.study.resolved())
    return settings, [name for name, content in old.materials.items() if new.materials.get(name) != content]


def in_files(kind: Kind[D], folder: RunFolder, study: Path | None, given: Mapping[str, Path | TextFile]) -> list[str]:
    """Say how the user's files differ in meaning from their frozen copies. Each is tried in its copy's place."""
    design = folder.design(kind)
    problems = []
    made = {name: file for name, file in given.items() if isinstance(file, TextFile)}  # in Python
    for name, place in _current_files(kind, folder, study, given).items():
        current = place.path if isinstance(place, TextFile) else place
        # A study file that was made in Python may name files that the run lacks.
        files = made | folder.frozen | {name: _read_alike(kind, name, place, folder.registration.rules)}
        try:
            settings, materials = between(design, kind.parse(files, folder.registration.choices))
        except Refusal:
            settings, materials = [], [name]
        problems += [f"the study, {current}: {change}" for change in settings]
        if materials and not settings:
            problems.append(f"the {Path(name).stem}: {current} differs from {folder.path / 'frozen' / name}")
    return problems


def _read_alike(kind: Kind[D], name: str, place: Path | TextFile, rules: Rules) -> TextFile:
    """Read the user's file by the rules that read its frozen copy."""
    file = kind.file(name, place)
    if not rules.has_text_rule and file.path.suffix.lower() == ".xlsx":
        return format2.workbook(file.path)
    return replace(file, rules=rules)


def _current_files(
    kind: Kind[D], folder: RunFolder, study: Path | None, given: Mapping[str, Path | TextFile]
) -> dict[str, Path | TextFile]:
    """Find the user's files: those that the command names, and the rest where they lay at freezing."""
    origins = folder.registration.origins
    found: dict[str, Path | TextFile] = {}
    if study:
        file = study_file(study)
        found[STUDY_FILE] = file
        for name in kind.materials:
            # Materials that came by a flag of their own stand in for the study folder's.
            came_apart = name in origins and Path(origins[name]) != Path(origins.get(STUDY_FILE, "/")).parent / name
            if (file.parent / name).is_file() and not came_apart:
                found[name] = file.parent / name
    found |= given
    functions = {code.name for code in kind.code(kind.design(folder.frozen, folder.registration))}
    for name in origins.keys() - found.keys() - {LINEAGE}:
        place = paths.locate(origins[name], folder.path, Path.exists)
        if place and name in functions:  # a file that the user goes on working in, and that is not read again
            if kind.file(name, place).data != folder.frozen[name].data:
                progress.note(f"Your {name} has changed since it was frozen. This run uses its frozen copy.")
        elif place:
            found[name] = place
        else:
            progress.note(f"Your {name} is no longer where it was, so it was not compared with the frozen copy")
    return dict(sorted(found.items()))


def in_models(ladder: list[Model], given: Sequence[str | LoadedModel]) -> tuple[list[Model], list[str]]:
    """The ladder where it now lies, and a problem if the given models are not the frozen ones."""
    if not given:
        return ladder, []
    matches = map(_as_given, ladder, given)
    found = [model for model in matches if model]
    if len(found) == len(ladder) == len(given):
        return found, []
    frozen = ", ".join(f"{model.name} ({model.source.revision:.19})" for model in ladder)
    return ladder, [f"the model: {frozen} was frozen, which is not what {', '.join(map(str, given))} is now"]


def _as_given(model: Model, given: str | LoadedModel) -> Model | None:
    """The frozen model, at the place that was given. None if the given model is another.

    A hub model is known by its name, and keeps its frozen commit. Any other is known by its content, and may move.
    """
    source = model.source
    if isinstance(given, LoadedModel):
        return Model(model.name, given.model.source) if given.model.source.revision == source.revision else None
    if source.is_folder:
        place = REHEARSAL if given == "rehearsal" else Path(given).expanduser().resolve()
        return Model(model.name, replace(source, location=str(place))) if folder_has(place, source.revision) else None
    names = (source.location, f"{source.location}@{source.revision}", f"{source.location}@{source.requested}")
    return model if given in names else None


def require_same_files(model: Model, run: Path) -> None:
    """Refuse a model whose folder is gone, or no longer has the hash that was frozen."""
    place = Path(model.source.location)
    if model.source.is_folder and not place.is_dir():
        raise Refusal(f"The model {model.name} is no longer at {place}. Give its new folder with --model.")
    if model.source.is_folder and not folder_has(place, model.source.revision):
        raise Refusal(
            f"The model {model.name} has changed since {run} was frozen: its files' hash is no longer "
            f"{model.source.revision:.19}. Restore them, or start a new run."
        )


def chat_template(model: Model) -> str:
    """The hash of a model's chat template. A folder's hash leaves out the file that holds it."""
    return digest(model.checkpoint().tokenizer.chat_template)
