"""The command line's shared flags, and the one place where an error becomes a message."""

import errno
import functools
import inspect
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .errors import Refusal, TimeLimit
from .options import Options

NewRun = Annotated[Path | None, Option("--run", help="The run folder. By default, one under runs/.")]
GatedRun = Annotated[Path | None, Option("--run", help="The gate's run folder. By default, the latest gate's.")]
AnyRun = Annotated[Path, Argument(help="A run folder.")]
Latest = Annotated[bool, Option("--latest", help="Make later commands default to this --run.")]
Ladder = Annotated[
    list[str] | None, Option("--model", help="A hub id[@revision], a folder or `rehearsal`. Repeat for a ladder.")
]
OneModel = Annotated[str | None, Option("--model", help="A hub id[@revision] or a folder.")]
StudyFile = Annotated[Path | None, Option("--study", help="A study file or its folder, as `init` writes.")]
Families = Annotated[Path | None, Option("--families", help="A CSV file of families.")]
Demonstrations = Annotated[Path | None, Option("--demonstrations", help="The text placed before each item.")]


class Engine(StrEnum):
    tree = "tree"
    literal = "literal"


_OPTIONS = {
    "engine": Annotated[Engine | None, Option(help="tree (the default), or one forward per candidate.")],
    "remote": Annotated[bool | None, Option("--remote/--local", help="Run on the NDIF server at NDIF_HOST.")],
    "device": Annotated[str | None, Option(help="cpu or cuda[:N]. By default, CUDA where there is one.")],
    "device_map": Annotated[str | None, Option(help="`auto` spreads the model over GPUs, memory and disk.")],
    "max_memory": Annotated[list[str] | None, Option(help="A device map's limit, as 0=70GiB or cpu=30GB.")],
    "batch_size": Annotated[int | None, Option(min=1, max=64, help="Families in one forward, or one remote job.")],
    "allow_reduced_precision": Annotated[
        bool | None, Option("--allow-reduced-precision", help="Go on below float32, stamped exploratory.")
    ],
    "disclose": Annotated[str | None, Option(help="Why patchstudy's source changed since the run was frozen.")],
}


def runs_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `options` parameter by the flags that make one."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _OPTIONS}
        given |= {"engine": given["engine"] and given["engine"].value, "max_memory": given["max_memory"] or None}
        command(options=Options(**given), **arguments)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [inspect.Parameter(name, keyword, default=None, annotation=flag) for name, flag in _OPTIONS.items()]
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return wrapper


def explained(command: Callable[..., None]) -> Callable[..., None]:
    """End in one message and a non-zero status, never a traceback."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (Exception, KeyboardInterrupt, TimeLimit) as error:
            if os.environ.get("PATCHSTUDY_DEBUG") or isinstance(error, BrokenPipeError):
                raise
            print(f"patchstudy: {_message(error)}", file=sys.stderr)
            raise typer.Exit(130 if isinstance(error, KeyboardInterrupt) else 1) from None

    return wrapper


def _message(error: BaseException) -> str:
    from patchstudy.analysis import ResultError
    from patchstudy.traces.job import EngineError

    again = "Finished work is saved, and the same command continues."
    if isinstance(error, Refusal | EngineError | ResultError):
        return str(error)
    if isinstance(error, KeyboardInterrupt | TimeLimit):
        return f"{str(error) or 'Interrupted.'} {again}"
    if isinstance(error, MemoryError):
        return f"Out of memory. Lower --batch-size, or use --device-map auto or a larger machine. {again}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full. Free some space. {again}"
    if isinstance(error, OSError):
        return f"{error}. Check the path and its permissions."
    return f"Unexpected {type(error).__name__}: {error}. Set PATCHSTUDY_DEBUG=1 for a traceback to report."
