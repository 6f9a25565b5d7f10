"""Make a function of the API public: its arguments are checked, and any known failure becomes a Refusal."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

import pydantic
from pandas import DataFrame
from pydantic import InstanceOf
from xarray import Dataset

from patchstudy.analysis import ResultError, Run
from patchstudy.analysis.spec.tests import Circuit, Patch, Read
from patchstudy.analysis.spec.values import plain
from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.traces.errors import EngineError

from ..errors import AGAIN, ProcessLost, Refusal, TimeLimit, is_disk_full
from ..measure.models import LoadedModel
from ..measure.options import Options, declaration, type_to_check
from ..pairs.study import Study


@dataclass(frozen=True, repr=False)
class Findings:
    """What `check`, `audit` or `power` has to say. Print it, or let a notebook show it."""

    parts: Sequence[Part]

    def __repr__(self) -> str:
        return "\n".join(part.text if isinstance(part, Heading | Notice) else str(part) for part in self.parts)


# The signatures name these types in quotes, because importing them would slow `patchstudy --help`.
_QUOTED_TYPES: dict[str, Any] = {each.__name__: each for each in (Run, Findings, LoadedModel, Dataset, DataFrame)}
# Or else pydantic would try to build one from any dict.
_QUOTED_TYPES |= {"Study": InstanceOf[Study], "Test": InstanceOf[Patch] | InstanceOf[Read] | InstanceOf[Circuit]}


@functools.cache
def public(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a function as users get it: with its arguments checked and documented, raising Refusal for known causes."""
    annotations = get_type_hints(function, localns=_QUOTED_TYPES, include_extras=True)
    typed = _with_types(function, {name: type_to_check(annotation) for name, annotation in annotations.items()})
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, defer_build=True)
    checked = pydantic.validate_call(config=config)(typed)

    @functools.wraps(typed)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return checked(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})
        except pydantic.ValidationError as error:
            if error.title not in (function.__qualname__, Options.__name__):
                raise
            raise Refusal(_wrong_arguments(function.__name__, error)) from None
        except BrokenPipeError:
            raise
        except (EngineError, ResultError, TimeLimit, ProcessLost, MemoryError, OSError) as error:
            cause = error if os.environ.get("PATCHSTUDY_DEBUG") else None
            raise Refusal(_message(error)) from cause

    wrapper.__doc__ = _documentation(function, annotations)
    wrapper.__module__ = "patchstudy.study"  # where pickle looks for it
    return wrapper


def _with_types(function: Callable[..., Any], types: dict[str, Any]) -> Callable[..., Any]:
    """Give a function that calls this one, and shows these types to pydantic and to `help()`."""

    @functools.wraps(function)
    def typed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    parameters = inspect.signature(function).parameters
    retyped = [parameter.replace(annotation=types[name]) for name, parameter in parameters.items()]
    typed.__signature__ = inspect.Signature(retyped, return_annotation=types["return"])  # type: ignore[attr-defined]
    typed.__annotations__ = types
    return typed


def _documentation(function: Callable[..., Any], annotations: dict[str, Any]) -> str:
    """Give the function's docstring, followed by the help of each of its options."""
    if "options" in annotations:
        annotations = annotations | Options.__annotations__
    lines = [inspect.getdoc(function) or "", "", "Options:"]
    for name, annotation in annotations.items():
        _, option = declaration(annotation)
        if option:
            lines.append(f"    {name}: {option.help}")
    return "\n".join(lines)


def _wrong_arguments(function_name: str, error: pydantic.ValidationError) -> str:
    """Say what is wrong with each argument. Of several faults in one argument, only the first is told."""
    faults = {}
    for fault in reversed(error.errors()):
        argument = fault["loc"][0]
        faults[argument] = f"argument {argument} = {fault['input']!r:.60}: {fault['msg']}"
        if isinstance(fault["input"], Study | Patch | Read | Circuit):
            faults[argument] = f"argument {argument} takes no such value: give a Study as study=, and a test as site="
    return f"{function_name}: {'; '.join(faults.values())}. See help(study.{function_name})."


def _message(error: BaseException) -> str:
    """Word a known failure, with its remedy."""
    if isinstance(error, TimeLimit | ProcessLost):
        return f"{error} {AGAIN}"
    if isinstance(error, MemoryError):
        return f"Out of memory. Use --device-map auto, --remote or a larger machine. {AGAIN}"
    if is_disk_full(error):
        return f"The disk is full. Free some space. {AGAIN}"
    if isinstance(error, OSError):
        return f"{error}. Check the path and its permissions."
    return str(error)
