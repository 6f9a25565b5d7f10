"""Turn a function's arguments into what the stages take. Throughout, None means not given."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from patchstudy.analysis import Run
from patchstudy.analysis.spec.tests import Circuit, Patch
from patchstudy.analysis.spec.values import several

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.flags import Flags
from ..measure import loading
from ..measure.models import LoadedModel
from ..measure.options import Options
from ..pairs.design import TABLE, located
from ..pairs.kind import table_of
from ..pairs.study import Study
from ..record.folder.opened import Request
from .option import Place


def request(
    run: Run | Place | None,
    model: Any,
    study: Place | Study | None,
    options: dict[str, Any],
    files: Mapping[str, Place | TextFile | None] | None = None,
    choices: Mapping[str, Any] | None = None,
) -> Request:
    """Gather all that a call asks for. `files` replace a study's materials by name, and `choices` are frozen too."""
    models = _models(model)
    checked_options = stage_options(options)
    given = {name: each if isinstance(each, TextFile) else path(each) for name, each in _given(files or {}).items()}
    if isinstance(study, Study):
        if given:
            raise Refusal("A Study has its own pairs. Leave out pairs= and the like, or use its replace(pairs=…).")
        given = dict(study.as_files())
    return Request(
        run=None if run is None else path(run),
        models=models,
        study=None if study is None or isinstance(study, Study) else located(path(study)),
        files=given,
        choices=_given(choices or {}),
        options=checked_options,
    )


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def path(place: Run | Place) -> Path:
    """Give a run's folder, or a path with its `~` expanded."""
    return place.path if isinstance(place, Run) else Path(place).expanduser()


def is_module_and_tokenizer(given: Any) -> bool:
    """Tell a transformers model with its tokenizer from a ladder of two models."""
    return isinstance(given, tuple) and len(given) == 2 and hasattr(given[0], "parameters")


def _models(given: Any) -> list[str | LoadedModel]:
    """Read `model=` as a list of names and loaded models."""
    if is_module_and_tokenizer(given):
        return [loading.borrow(*given)]
    models: list[str | LoadedModel] = []
    for model in several(given):
        if isinstance(model, LoadedModel):
            models.append(model)
        elif isinstance(model, str | os.PathLike):
            models.append(os.fspath(model))
        else:
            raise Refusal("model= takes a hub id, a folder, what load_model gave, or a list of those.")
    return models


def stage_options(given: dict[str, Any]) -> Options:
    """Check a function's `**options`."""
    return Options.checked(given | {"max_memory": several(given.get("max_memory")) or None})


def gated_files(families: Place | None, demonstrations: Place | None, pairs: Any) -> dict[str, Any]:
    """Name the user's files after the materials of V4, or of minimal pairs, that they replace."""
    if not isinstance(pairs, str | os.PathLike | None):
        pairs = table_of(pairs)
    return {"families.csv": families, "demonstrations.txt": demonstrations, TABLE: pairs}


def address_files(facts: Place | None, wordings: Place | None) -> dict[str, Place | None]:
    """Name the user's files after the materials of the address study that they replace."""
    return {"facts.csv": facts, "wordings.txt": wordings}


def gated_choices(
    chat: bool | None,
    construction: str | Sequence[str] | None,
    text: str | None,
    precision: str | None,
    direction: str | None,
) -> dict[str, Any]:
    """Gather the choices that are frozen with a gated study. The constructions' order and case make no difference."""
    constructions = sorted({name.casefold() for name in several(construction)})
    return {
        "chat": chat,
        "construction": constructions or None,
        "text": text,
        "precision": precision,
        "direction": direction,
    }


def test_flags(sites: Any = None, circuit: int | Place | None = None, **others: Any) -> Flags:
    """Gather those of a test's options that were given. `sites` may be a whole test."""
    flags = {"test" if isinstance(sites, Patch | Circuit) else "sites": sites, "circuit": _circuit(circuit), **others}
    flags = {key: value for key, value in flags.items() if value is not None and value not in ([], ())}
    if "sites" in flags:
        flags["sites"] = several(sites)
    if "steps" in flags and not isinstance(flags.get("circuit"), int):
        raise Refusal("--steps is for a circuit that is given by its size. Add --circuit N, or leave it out.")
    return flags


def _circuit(given: int | Place | None) -> int | Place | None:
    """Read `circuit=` as a number of edges, if it is typed as one."""
    if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,9}", given.strip()):
        return int(given)
    if isinstance(given, str) and re.fullmatch(r"[0-9.,e_ ]+[%k]?", given.strip()) and not path(given).exists():
        raise Refusal(
            f"--circuit is {given!r:.40}. Give a whole number of edges, such as 324, or a .json file. "
            "`patchstudy check` says how many edges the model has."
        )
    return given
