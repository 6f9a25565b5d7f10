"""Read a patch's keys, as users give them. Each function raises a ValueError that says what the key takes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import Refusal
from .code import Code
from .edits import EDITS, Edit, OwnEdit
from .files import ARRAYS, Directions, VectorFile, read_named
from .outcomes import LOG_ODDS, OUTCOMES, Outcome, OwnOutcome
from .sites import REGION
from .subspace import METHODS, Subspace
from .values import plain


@contextmanager
def as_a_fault() -> Iterator[None]:
    """Have a refusal listed among the faults of the value that is being built."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(refusal) from None


def edit(given: Any) -> Edit:
    if isinstance(given, Edit):
        return given
    return EDITS.get(str(given).strip().lower()) or OwnEdit.of(_code(given, EDITS))


def outcome(given: Any) -> Outcome:
    if isinstance(given, Outcome):
        return given
    name = str(given).strip().lower()
    if name == LOG_ODDS.with_one_answer:
        return LOG_ODDS
    return OUTCOMES.get(name) or OwnOutcome.of(_code(given, OUTCOMES))


def _code(given: Any, built_in: Mapping[str, object]) -> Code:
    if isinstance(given, Code):
        return given
    if callable(given):
        return Code.of_function(given)
    if code := Code.named(str(given)):
        return code
    raise ValueError(f"choose from {', '.join(built_in)}, or give your own function as mine.py:name")


def keys(given: Any) -> str:
    region = "".join(str("" if given is None else given).lower().split())
    if region and not (isinstance(given, str | int) and re.fullmatch(REGION, region)):
        raise ValueError("give one region, as in a site, such as subject.all; or bos")
    return region


def vector(given: Any) -> VectorFile | None:
    if given is None or isinstance(given, VectorFile):
        return given
    if isinstance(plain(given), list | tuple):
        return VectorFile.of_array(plain(given))
    if not str(given).strip().lower().endswith(ARRAYS):
        raise ValueError("give a .npy or .safetensors file")
    return VectorFile.of(*read_named(given))


def subspace(given: Any) -> Subspace | Directions | None:
    if given is None or isinstance(given, Subspace | Directions):
        return given
    if isinstance(given, dict):
        return Subspace.model_validate(given)
    if isinstance(plain(given), list | tuple):
        return Directions.of_array([plain(row) for row in plain(given)])
    name = str(given).strip().lower()
    if name in METHODS:
        return None if name == "none" else Subspace.model_validate({"method": name})
    if not name.endswith(ARRAYS):
        raise ValueError("give mean, das or none, or a .npy or .safetensors file")
    return Directions.of(*read_named(given))


def given(edit: Any) -> dict[str, Any]:
    """The keys of one given edit, from its table or from a text such as "zero:end@9.9"."""
    if isinstance(edit, dict):
        return edit
    name, colon, site = str(edit).rpartition(":")
    if not (isinstance(edit, str) and colon):
        raise ValueError("give an edit with its site, as in zero:end@9.9 or, with more keys, as a Patch or a table")
    if name.strip().lower() == "knockout":
        raise ValueError("a given knockout needs its keys, so give it as a Patch or, in a study file, as a table")
    return {"sites": site, "edit": name}
