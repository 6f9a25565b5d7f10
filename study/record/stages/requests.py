"""What a stage was asked for, against the run's history: its result's name, and whether the run has that result."""

from __future__ import annotations

from typing import Any

from patchstudy.analysis import stamps
from patchstudy.analysis.runs.history import Published, Started
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.models import Model

from ..folder.run_folder import RunFolder
from ..kind import Stage


def naming(key: str, result: str, sha256: str) -> dict[str, str]:
    """The entries by which a request, or a result's attributes, name the fit that a stage has under `key`."""
    return {f"{key}_result": result, f"{key}_sha256": sha256}


def fits_named(request: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The inverse of `naming`: for each key, the fit's result and its hash."""
    keys = [name.removesuffix("_result") for name in request if name.endswith("_result")]
    return {key: (request[f"{key}_result"], request[f"{key}_sha256"]) for key in keys}


def require_as_chosen(folder: RunFolder, stage: Stage[Any]) -> None:
    """Refuse a confirmation that patches otherwise than the one that this run has started."""
    chosen = folder.chosen
    if stage.evidence != "confirmatory" or not chosen:
        return
    # Until its fits have run, a stage's request does not name them.
    of_fits = {name: chosen[name] for key in fits_named(chosen) for name in naming(key, "", "")}
    if of_fits | (stage.request or {}) == chosen:
        return
    raise Refusal(
        f"The confirmation in {folder.path} is frozen {stamps.request_in_words(chosen)}, and that cannot be changed. "
        "Leave out --site, --edit, --circuit and the like. `explore` tries others on the development families."
    )


def result_name(folder: RunFolder, stage: Stage[Any], model: Model) -> str:
    """Name a stage's result. An exploratory stage keeps one for each request and model: map, map-2 and so on."""
    require_as_chosen(folder, stage)
    if stage.evidence != "exploratory":
        return stage.name
    taken = {}
    for event in folder.events.of(Started):
        if event.stage.split("-")[0] == stage.name:
            taken[event.stage] = (event.model, event.request or {})
    for name, asked in taken.items():
        if asked == (model.name, stage.request or {}):
            return name
    return f"{stage.name}-{len(taken) + 1}" if taken else stage.name


def has_result(folder: RunFolder, stage: Stage[Any], model: Model) -> bool:
    """Whether the stage is finished, as a whole or for this model."""
    published = folder.events.of(Published, result_name(folder, stage, model))
    return any(event.final or event.model == model.name for event in published)
