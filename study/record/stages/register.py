"""What is written down about a new run: its name, its models, and how it departs from the built-in study."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from patchstudy.analysis.deviations import REHEARSAL, Code, Deviation, codes, note, other_study, texts
from patchstudy.analysis.runs.links import RUNS
from patchstudy.analysis.runs.registration import FrozenModel, Registration
from patchstudy.analysis.runs.run import sha256
from patchstudy.study.inputs.chat import chat_frame
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.options import Options

from ..evidence import lineage
from ..folder import changes, paths, source
from ..folder.opened import Request
from ..folder.source import digest
from ..kind import D, Design, Kind


def register(
    kind: Kind[D],
    files: dict[str, TextFile],
    choices: dict[str, Any],
    design: D,
    ladder: list[Model],
    request: Request,
) -> Registration:
    """Make the record of a new run. Nothing is written yet."""
    run, panel = request.run or RUNS / "new", request.panel
    on_disk = {name: file.path for name, file in files.items() if request.files.get(name) is not file}
    protocol, deviations = _departures(kind, design, ladder)
    if "precision" in choices:
        deviations.append(note(f"The study is frozen in {choices['precision']}, not float32"))
    if "chat" in choices:
        closed = [model.name for model in ladder if chat_frame(model.checkpoint()).closes_reasoning]
        deviations += [note(f"The chat template of {name} was made to skip its reasoning") for name in closed]
    if amendment := lineage.amendment(kind, files, design, ladder, run):
        deviations += [*amendment.heritage, lineage.amendment_line(amendment.parent, amendment.reason)]
    if panel:
        deviations.append(note(f"One of {len(panel)} models named together for this study: {', '.join(panel)}"))
    return Registration(
        nonce=secrets.token_hex(8),
        kind=kind.name,
        study=design.study.flat(),
        choices=choices,
        protocol=protocol,
        deviations=texts(deviations),
        deviation_codes=codes(deviations),
        lineage=amendment,
        origins={name: paths.hint(path, run) for name, path in on_disk.items() if not kind.ships(path)},
        models=[_frozen(model, run, "chat" in choices) for model in ladder],
        panel=panel,
        settings=request.options.settings,
        files={name: sha256(file.data) for name, file in files.items()},
        source=source.current(),
    )


def _frozen(model: Model, run: Path, chat: bool) -> FrozenModel:
    """A model as the record keeps it. A folder is named by its path from the run, so that a project can move."""
    location = model.source.location
    if model.source.is_folder:
        location = paths.hint(Path(location), run)
    return FrozenModel(
        name=model.name,
        location=None if model.name == "rehearsal" else location,
        revision=model.source.revision,
        requested=model.source.requested,
        chat_template=changes.chat_template(model) if chat else None,
    )


def _departures(kind: Kind[D], design: D, ladder: list[Model]) -> tuple[str, list[Deviation]]:
    """The name that the run's protocol goes by, and how the run departs from the built-in study."""
    name = design.study.name
    if not kind.is_protocol:
        return name, [REHEARSAL for model in ladder if model.is_rehearsal] + kind.deviations(design)
    shipped = kind.built_in()
    settings, materials = changes.between(shipped, design)
    deviations = []
    if settings:
        if _letters(name) == _letters(shipped.study.name):  # a changed study may not pass for the built-in one
            name = f"custom study {digest(design.study.flat())[:6]}"
        deviations.append(other_study(f"Another study, not {shipped.study.name}", settings))
    for changed in materials:
        text = f"Other materials: the {changed} are not the shipped ones"
        deviations.append(Deviation(Code.OTHER_MATERIALS, text, about=(changed,)))
    deviations += _other_models(ladder, shipped.study.models)
    return name, deviations + kind.deviations(design)


def _letters(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"\W", "", name.casefold())


def _other_models(ladder: list[Model], planned: Sequence[str]) -> Iterator[Deviation]:
    """Disclose each model that is not the one that the protocol has at that step of the ladder."""
    for step, model in enumerate(ladder):
        spellings = (model.source.location, f"{model.source.location}@{model.source.revision}")
        if model.is_rehearsal:
            yield REHEARSAL
        elif step >= len(planned) or planned[step] not in spellings:
            yield note(f"Another model: {model.name}")


def default_name(registration: Registration, design: Design, ladder: list[Model], options: Options) -> str:
    """Name a run's folder after its content, so that repeating a command finds its earlier work."""
    named = registration.model_dump(include={"kind", "study", "choices", "protocol", "deviations"})
    if registration.lineage:
        named["parent"] = registration.lineage.parent
    models = [[model.name, model.source.revision] for model in ladder]
    where = [options.engine or "tree", bool(options.remote), bool(options.allow_reduced_precision)]
    content = digest([named, design.materials, models, where])
    model = re.sub(r"[^\w.-]+", "-", Path(ladder[0].source.location).name).strip("-")
    return f"{registration.kind}-{model}-{content[:6]}"
