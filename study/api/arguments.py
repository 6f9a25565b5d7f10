"""Turn a function's arguments into what the stages take. Throughout, None means not given."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from patchstudy.analysis import Run

from ..errors import Refusal
from ..inputs.files import MAX_LARGE_BYTES, TextFile
from ..inputs.flags import PatchFlags
from ..inputs.subspace import ARRAYS, METHODS, Directions, Flags
from ..kinds import located
from ..measure import loading
from ..measure.models import LoadedModel
from ..measure.options import Options
from ..pairs.design import TABLE
from ..record.folder.opened import Request
from .option import Place


def request(
    run: Run | Place | None,
    model: Any,
    study: Place | None,
    options: dict[str, Any],
    files: Mapping[str, Place | None] | None = None,
    choices: Mapping[str, Any] | None = None,
) -> Request:
    """Gather all that a call asks for. `files` replace a study's materials by name, and `choices` are frozen too."""
    models = _models(model)
    checked_options = stage_options(options)
    return Request(
        run=None if run is None else path(run),
        models=models,
        study=None if study is None else located(path(study)),
        files={name: path(place) for name, place in _given(files or {}).items()},
        choices=_given(choices or {}),
        options=checked_options,
    )


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def path(place: Run | Place) -> Path:
    """Give a run's folder, or a path with its `~` expanded."""
    return place.path if isinstance(place, Run) else Path(place).expanduser()


def several(given: Any) -> list[Any]:
    """Make a list of a repeatable option, which takes one value or several."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | range) else [given]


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


def gated_files(families: Place | None, demonstrations: Place | None, pairs: Place | None) -> dict[str, Place | None]:
    """Name the user's files after the materials of V4, or of minimal pairs, that they replace."""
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


def subspace(method: Place | None, rank: int | None, fit_on: str | None, seed: int | None) -> Flags:
    """Gather the options of a subspace that were given. A file of directions is read now."""
    return _given({"method": None if method is None else _method(method), "rank": rank, "fit_on": fit_on, "seed": seed})


def _method(given: Place) -> str | Directions:
    name = os.fspath(given).strip().lower()
    if name in METHODS:
        return name
    if not name.endswith(ARRAYS):
        raise Refusal(f"--subspace is {given!r:.80}. Give mean, das or none, or a .npy or .safetensors file.")
    return Directions.of(TextFile.read(path(given), MAX_LARGE_BYTES))


def patch_flags(
    sites: str | Sequence[str] | None,
    edit: str | None,
    doses: float | Sequence[float] | None,
    within: Flags,
    direction: str | None,
    to: str | Sequence[str] | None,
    circuit: int | Place | None,
    steps: int | None = None,
) -> PatchFlags:
    size_or_file = _circuit(circuit)
    if steps and not isinstance(size_or_file, int):
        raise Refusal("--steps is for a circuit that is given by its size. Add --circuit N, or leave it out.")
    return PatchFlags(several(sites), edit, several(doses), within, direction, several(to), size_or_file, steps)


def _circuit(given: int | Place | None) -> int | TextFile | None:
    """Read `circuit=` as a number of edges, or else as a file, which is read now."""
    if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,9}", given.strip()):
        given = int(given)
    if isinstance(given, str) and re.fullmatch(r"[0-9.,e_ ]+[%k]?", given.strip()) and not path(given).exists():
        raise Refusal(
            f"--circuit is {given!r:.40}. Give a whole number of edges, such as 324, or a .json file. "
            "`patchstudy check` says how many edges the model has."
        )
    if isinstance(given, int) and given < 1:
        raise Refusal("--circuit needs at least 1 edge.")
    return given if given is None or isinstance(given, int) else TextFile.read(path(given), MAX_LARGE_BYTES)
