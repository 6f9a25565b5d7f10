"""What the API's functions share: how their arguments are read, and how any failure becomes a Refusal."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import pydantic

from patchstudy.analysis import ResultError, Run
from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.traces.errors import EngineError

from ..errors import AGAIN, Refusal, TimeLimit, is_disk_full
from ..measure import loading
from ..measure.models import LoadedModel
from ..measure.options import Options
from ..record.folder.opened import Request

P = ParamSpec("P")
T = TypeVar("T")
Place = str | os.PathLike[str]


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Check the arguments' types, as the command line does, and raise only Refusal for a known cause."""
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, defer_build=True)
    checked = pydantic.validate_call(config=config)(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return checked(*args, **kwargs)
        except pydantic.ValidationError as error:
            if error.title not in (function.__name__, Options.__name__):
                raise
            faults = {each["loc"][0]: f"{each['input']!r:.60}: {each['msg']}" for each in error.errors()[::-1]}
            said = "; ".join(f"argument {name} = {fault}" for name, fault in faults.items())
            raise Refusal(f"{function.__name__}: {said}. See help(study.{function.__name__}).") from None
        except (EngineError, ResultError, TimeLimit, MemoryError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            raise Refusal(_message(error)) from (error if os.environ.get("PATCHSTUDY_DEBUG") else None)

    return wrapper


def _message(error: BaseException) -> str:
    if isinstance(error, TimeLimit):
        return f"{error} {AGAIN}"
    if isinstance(error, MemoryError):
        return f"Out of memory. Lower --batch-size, or use --device-map auto or a larger machine. {AGAIN}"
    if is_disk_full(error):
        return f"The disk is full. Free some space. {AGAIN}"
    return f"{error}. Check the path and its permissions." if isinstance(error, OSError) else str(error)


def path(place: Place | Run) -> Path:
    return place.path if isinstance(place, Run) else Path(place).expanduser()


def several(given: Any) -> list[Any]:
    """A repeatable flag takes one value or a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | range) else [given]


def is_module_and_tokenizer(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and hasattr(given[0], "parameters")


def _models(given: Any) -> list[str | LoadedModel]:
    if is_module_and_tokenizer(given):
        return [loading.borrow(*given)]
    if not all(isinstance(each, str | os.PathLike | LoadedModel) for each in several(given)):
        raise Refusal("model= takes a hub id, a folder, what load_model gave, or a list of those.")
    return [each if isinstance(each, LoadedModel) else os.fspath(each) for each in several(given)]


def options(given: dict[str, Any]) -> Options:
    return Options.model_validate(given | {"max_memory": several(given.get("max_memory")) or None})


def request(
    run: Place | Run | None,
    model: Any,
    study: Place | None,
    given: dict[str, Any],
    files: dict[str, Place | None] | None = None,
    choices: dict[str, Any] | None = None,
) -> Request:
    """None means not given."""
    return Request(
        run=None if run is None else path(run),
        models=_models(model),
        study=None if study is None else path(study),
        files={name: path(place) for name, place in (files or {}).items() if place is not None},
        choices={name: value for name, value in (choices or {}).items() if value is not None},
        options=options(given),
    )


@dataclass(frozen=True, repr=False)
class Findings:
    """What `check`, `audit` or `power` has to say. Print it, or let a notebook show it."""

    parts: Sequence[Part]

    def __repr__(self) -> str:
        return "\n".join(part.text if isinstance(part, Heading | Notice) else str(part) for part in self.parts)
