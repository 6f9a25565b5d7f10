"""What a stage was asked for, against the run's history: its result's name, and whether the run has that result."""

from __future__ import annotations

from typing import Any

from patchstudy.analysis import stamps
from patchstudy.analysis.runs.history import Published, Started
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.models import Model

from ..folder.run_folder import RunFolder
from ..kind import Stage


def require_as_chosen(folder: RunFolder, stage: Stage[Any]) -> None:
    """Refuse a confirmation at other sites, or in another subspace, than the one that this run has started."""
    chosen = folder.chosen
    if stage.evidence != "confirmatory" or not chosen:
        return
    asked = stage.request or {}
    has_same_subspace = chosen.get("subspace") == asked.get("subspace")
    if has_same_subspace and all(chosen.get(key) == value for key, value in asked.items()):
        return
    within = f"with {stamps.subspace_in_words(chosen['subspace'])}" if "subspace" in chosen else "with the whole state"
    raise Refusal(
        f"The confirmation in {folder.path} is frozen at {', '.join(chosen['sites'])}, {within}, and that cannot "
        "be changed. Leave out --site and the subspace's flags. `explore` tries others on the development families."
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
