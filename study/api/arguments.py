"""Turn a function's arguments into what the stages take. Throughout, None means not given."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from patchstudy.analysis import Run
from patchstudy.analysis.spec import units
from patchstudy.analysis.spec.tests import Test
from patchstudy.analysis.spec.values import plain, several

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
from . import option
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


def _taken(options: dict[str, Any], group: Iterable[str]) -> dict[str, Any]:
    """Take a group's options out of a function's `**options`, and give those that have a value."""
    return _given({name: options.pop(name, None) for name in group})


def gated_request(
    run: Run | Place | None,
    model: Any,
    study: Place | Study | None,
    options: dict[str, Any],
    files: Mapping[str, Place | None] | None = None,
) -> Request:
    """As `request`, with any materials and choices of V4, or of minimal pairs, that are among the options."""
    materials = _taken(options, option.MATERIALS)
    if not isinstance(materials.get("pairs", ""), str | os.PathLike):
        materials["pairs"] = table_of(materials["pairs"])
    names = {"families": "families.csv", "demonstrations": "demonstrations.txt", "pairs": TABLE}
    given = {names[key]: place for key, place in materials.items()}
    choices = gated_choices(options)
    return request(run, model, study, options, {**given, **(files or {})}, choices)


def address_files(facts: Place | None, wordings: Place | None) -> dict[str, Place | None]:
    """Name the user's files after the materials of the address study that they replace."""
    return {"facts.csv": facts, "wordings.txt": wordings}


def gated_choices(options: dict[str, Any]) -> dict[str, Any]:
    """Take the choices that are frozen with a gated study. The constructions' order and case make no difference."""
    choices = _taken(options, option.CHOICES)
    constructions = sorted({name.casefold() for name in several(choices.get("construction"))})
    return choices | {"construction": constructions or None}


def test_flags(options: dict[str, Any], sites: Any = None, circuit: Any = None, steps: int | None = None) -> Flags:
    """Take the options that describe a test. `sites` may be a whole test."""
    where = {"test": sites} if isinstance(sites, Test) else {"sites": several(sites)}
    flags = _taken(options, option.PATCH | option.CIRCUIT)
    flags |= _given(where | {"circuit": _circuit(plain(circuit), flags.get("of")), "steps": steps})
    flags = {key: value for key, value in flags.items() if key == "circuit" or value not in ([], ())}
    if "steps" in flags and not isinstance(flags.get("circuit"), int):
        raise Refusal("--steps is for a circuit that is given by its size. Add --circuit N, or leave it out.")
    return flags


def _circuit(given: Any, of: str | None) -> Any:
    """Read `circuit=` as a size, if it is typed as one. A lone head looks like a mistyped size, unless `of` says so."""
    if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,9}", given.strip()):
        return int(given)
    if isinstance(given, str) and units.are_names(given) and (of == units.HEADS or given.count(".") > 1):
        return given
    if isinstance(given, str) and re.fullmatch(r"[0-9.,e_ ]+[%k]?", given.strip()) and not path(given).exists():
        raise Refusal(
            f"--circuit is {given!r:.40}. Give a whole number of edges, such as 324, a .json file, or one "
            "head with --of heads. `patchstudy check` says how many edges the model has."
        )
    return given
