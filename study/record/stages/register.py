"""What is written down about a new run: its name, its models, and how it departs from the built-in study."""

from __future__ import annotations

import re
import secrets
from pathlib import Path
from typing import Any

from patchstudy.analysis.deviations import REHEARSAL, Code, Deviation, codes, note, other_study, texts
from patchstudy.analysis.runs.registration import FrozenModel, Registration
from patchstudy.analysis.runs.run import sha256
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.options import Options

from ..evidence import lineage
from ..folder import changes, paths, source
from ..folder.source import digest
from ..kind import D, Design, Kind


def register(
    kind: Kind[D],
    files: dict[str, TextFile],
    choices: dict[str, Any],
    design: D,
    ladder: list[Model],
    options: Options,
    run: Path,
    panel: dict[str, str],
) -> Registration:
    protocol, deviations = _departures(kind, design, ladder)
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
        origins={name: paths.hint(file.path, run) for name, file in files.items() if not kind.ships(file.path)},
        models=[_frozen(model, run, "chat" in choices) for model in ladder],
        panel=panel,
        settings=options.settings,
        files={name: sha256(file.data) for name, file in files.items()},
        source=source.current(),
    )


def _frozen(model: Model, run: Path, chat: bool) -> FrozenModel:
    own = model.source
    location = paths.hint(Path(own.location), run) if own.is_folder else own.location
    return FrozenModel(
        name=model.name,
        location=None if model.name == "rehearsal" else location,
        revision=own.revision,
        requested=own.requested,
        chat_template=changes.chat_template(model) if chat else None,
    )


def _departures(kind: Kind[D], design: D, ladder: list[Model]) -> tuple[str, list[Deviation]]:
    """The protocol's name, and the deviations."""
    name, deviations = design.study.name, []
    if not kind.is_protocol:
        return name, [REHEARSAL for model in ladder if model.is_rehearsal] + kind.deviations(design)
    shipped = kind.built_in()
    settings, materials = changes.between(shipped, design)
    if settings:
        if re.sub(r"\W", "", name.casefold()) == re.sub(r"\W", "", shipped.study.name.casefold()):
            name = f"custom study {digest(design.study.flat())[:6]}"
        deviations.append(other_study(f"Another study, not {shipped.study.name}", settings))
    for changed in materials:
        text = f"Other materials: the {changed} are not the shipped ones"
        deviations.append(Deviation(Code.OTHER_MATERIALS, text, about=(changed,)))
    for index, model in enumerate(ladder):
        own = {model.source.location, f"{model.source.location}@{model.source.revision}"}
        if model.is_rehearsal:
            deviations.append(REHEARSAL)
        elif not own & set(shipped.study.models[index : index + 1]):
            deviations.append(note(f"Another model: {model.name}"))
    return name, deviations + kind.deviations(design)


def default_name(registration: Registration, design: Design, ladder: list[Model], options: Options) -> str:
    """After the run's content, so that repeating a command finds its earlier work."""
    named = registration.model_dump(include={"kind", "study", "choices", "protocol", "deviations"})
    if registration.lineage:
        named["parent"] = registration.lineage.parent
    models = [[model.name, model.source.revision] for model in ladder]
    where = [options.engine or "tree", bool(options.remote), bool(options.allow_reduced_precision)]
    content = digest([named, design.materials, models, where])
    model = re.sub(r"[^\w.-]+", "-", Path(ladder[0].source.location).name).strip("-")
    return f"{registration.kind}-{model}-{content[:6]}"
