"""Run a user's function, if they trust it. This is the one place that executes their code."""

from __future__ import annotations

import math
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from patchstudy.analysis.spec.code import Code
from patchstudy.traces.job.functions import Function

from ..errors import Refusal
from .options import Options
from .processes import teams

if TYPE_CHECKING:
    from torch import Tensor


class FunctionFailed(Refusal):
    """A user's function raised an error, or gave what cannot be used."""


class NotFinite(FunctionFailed):
    pass


def _note_of(code: Code) -> Path:
    """The file that says that the user trusts this code. It is never beside a ledger, which others may write to."""
    return platformdirs.user_state_path("patchstudy") / "trusted-code" / code.sha256


def trust(functions: Iterable[Code]) -> None:
    """Note that the user froze, named or trusted these."""
    for code in functions:
        if not code.live:
            _note_of(code).parent.mkdir(parents=True, exist_ok=True)
            _note_of(code).touch()


def require_runnable(functions: Iterable[Code], options: Options) -> None:
    """Refuse code that cannot run where it is asked to, and code that the user has neither given nor trusted."""
    for code in functions:
        if options.remote:
            raise Refusal(f"Your function {code.function} cannot run on a server, so no job was sent. Add --local.")
        if code.live and teams.are_several(options):  # another process would import its module afresh
            raise Refusal(
                f"Other processes cannot be sure to run your function {code.function} as it is here. "
                "Name it in its file, as mine.py:name, or leave out workers=."
            )
        if code.is_the_callers or options.trust_code:
            trust([code])
        elif not _note_of(code).exists():
            raise Refusal(
                f"This study runs {code.described}, which you did not freeze. It could do anything that you can. "
                "Read it, under frozen/ in the run's folder, and then add --trust-code."
            )


def outcome(code: Code, row: Mapping[str, Any], key: str, where: str) -> Function:
    """The user's outcome for one recipient, as the kernel calls it. `key` tells that from the study's others."""

    def call(logp: Tensor) -> float:
        with _blamed(code, where):
            value = _loaded(code)(logp, deepcopy(row))
        try:
            number = float(None if isinstance(value, str) else value)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):
            raise FunctionFailed(f"{_opening(code, where)} it gave {value!r:.60}, which is not one number.") from None
        if not math.isfinite(number):
            raise NotFinite(f"{_opening(code, where)} it gave {number}, which is not a finite number.")
        return number

    return Function(f"{code.sha256} {code.function} {key}", call)


def edit(code: Code, key: str, where: str) -> Function:
    """The user's edit of one recipient, likewise. It gets copies, and so may change them in place."""

    def call(state: Tensor, donor: Tensor | None) -> Tensor:
        with _blamed(code, where):
            given = _loaded(code)(state.clone(), None if donor is None else donor.clone())
        if getattr(given, "shape", None) != state.shape:
            gave = f"the shape {tuple(given.shape)}" if hasattr(given, "shape") else f"{given!r:.60}"
            raise FunctionFailed(
                f"{_opening(code, where)} it gave {gave}, and must give the new state, of {tuple(state.shape)}."
            )
        new = given.to(state) if isinstance(given, type(state)) else state.new_tensor(given)
        if not new.isfinite().all():
            raise NotFinite(f"{_opening(code, where)} it gave a state that is not all finite numbers.")
        return new

    return Function(f"{code.sha256} {code.function} {key}", call)


def _loaded(code: Code) -> Callable[..., Any]:
    return code.live or getattr(_module(code.sha256, code.name, code.data), code.function)


@cache
def _module(sha256: str, name: str, data: bytes) -> types.ModuleType:
    """Run a file once. It has no path, so nothing is written beside it."""
    module = types.ModuleType(f"patchstudy_code_{sha256}")
    sys.modules[module.__name__] = module  # where dataclasses look
    exec(compile(data, name, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _blamed(code: Code, where: str) -> Iterator[None]:
    """Turn any error of a user's function into a message that names it, its line and the pair."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == code.name]
        line = f" (line {lines[-1]} of {code.name})" if lines else ""
        raise FunctionFailed(f"{_opening(code, where)} {type(error).__name__}: {error!s:.300}{line}.") from error


def _opening(code: Code, where: str) -> str:
    return f"Your function {code.function} failed on {where}:"
