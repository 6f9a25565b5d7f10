"""What every kind of study file has, and how one is read."""

from __future__ import annotations

import itertools
import os
import re
import tomllib
from collections.abc import Collection
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from patchstudy.analysis.spec.hypothesis import Hypothesis
from patchstudy.analysis.spec.values import FROZEN, FrozenDict, Invalid, Section, Value, several

from ..errors import Refusal
from .files import TextFile

FIELD = re.compile(r"\{([^{}]*)\}")  # {name} in a template
_KEY_PART = re.compile(r"""\.[ \t]*[\w"'-]""")  # a dot, and the start of a dotted key's next part
MAX_STUDY_BYTES = 200_000
MAX_TEXT = 10_000  # characters in one value
MAX_DEPTH = 100
MAX_HYPOTHESES = 50


class Tolerances(Section):
    identity: float = Field(default=1e-4, ge=0, le=1e-4)
    causal_prefix: float = Field(default=1e-5, ge=0, le=1e-5)
    engines: float = Field(default=1e-3, ge=0, le=1e-3)


class Settings(Value):
    name: str = Field(min_length=1, max_length=100)
    question: str = Field(default="", max_length=500)
    time_limit_minutes: float = Field(gt=0, le=10_000)
    models: tuple[str, ...] = ()
    tolerances: Tolerances = Tolerances()

    @pydantic.field_validator("models", mode="before")
    @classmethod
    def _names_or_folders(cls, given: Any) -> tuple[Any, ...]:
        return tuple(os.fspath(model) if isinstance(model, os.PathLike) else model for model in several(given))

    @classmethod
    def parse(cls, file: TextFile) -> Self:
        return cls.from_keys(read_toml(file), file)

    @classmethod
    def from_keys(cls, keys: dict[str, Any], file: TextFile) -> Self:
        """Build the settings that a study file has, and refuse with all its problems at once."""
        try:
            return cls(**keys)
        except Invalid as invalid:
            raise Invalid(f"{file.path} cannot be used:", invalid.problems) from None

    def flat(self) -> dict[str, Any]:
        """Give the settings by dotted key, such as `tolerances.identity`.

        A question or a precision that is not given is left out, so that older runs compare as they should.
        """
        not_given = {key for key in ("question", "precision") if not getattr(self, key, "")}
        return flattened(self.model_dump(exclude=not_given) | {"models": list(self.models)})

    def resolved(self) -> dict[str, Any]:
        """As `flat`, with one spelling for each value that has several, so that two files can be compared."""
        return self.flat()

    @property
    def stated(self) -> dict[str, Hypothesis]:
        """Its hypotheses, if its kind can have any."""
        return getattr(self, "hypotheses", {})


class Confirmable(Settings):
    """The settings of a study that ends in a confirmation."""

    hypotheses: Annotated[dict[str, Hypothesis], Field(max_length=MAX_HYPOTHESES), FROZEN] = FrozenDict()

    def hypothesis_problems(self, contrasts: Collection[str], estimates: Collection[str]) -> list[str]:
        """Give a problem for each hypothesis that names a contrast or an estimate other than these."""
        problems = []
        for name, hypothesis in self.hypotheses.items():
            for key, known in (("contrast", contrasts), ("estimate", estimates)):
                given = getattr(hypothesis, key)
                if given not in known:
                    problems.append(f"hypotheses.{name}.{key} = {given!r:.80}: choose from {', '.join(known)}")
        return problems


def read_toml(file: TextFile) -> dict[str, Any]:
    """Parse a study file, and refuse one that is too large or too deeply nested.

    Some limits come before the parser, since its time and memory grow as the square of a key's parts.
    """
    if len(file.data) > MAX_STUDY_BYTES:
        raise Refusal(f"{file.path} is over the limit of {MAX_STUDY_BYTES // 1000} KB for a study file. Shorten it.")
    too_deep = Refusal(f"{file.path} has keys, lists or tables nested past the limit of {MAX_DEPTH}. Flatten them.")
    if any(len(_KEY_PART.findall(line)) > MAX_DEPTH for line in file.text.split("\n")):
        raise too_deep
    try:
        settings = tomllib.loads(file.text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(f'{file.path} is not valid TOML: {error}. Text needs straight "quotes".') from None
    values: list[tuple[str, Any, int]] = [(key, value, 1) for key, value in settings.items()]
    for key, value, depth in values:  # the list grows as tables and lists are opened
        if depth > MAX_DEPTH:
            raise too_deep
        if isinstance(value, str) and len(value) > MAX_TEXT:
            raise Refusal(f"{file.path}: {key:.80} is over the limit of {MAX_TEXT:,} characters. Shorten it.")
        if isinstance(value, dict):
            values += [(f"{key:.80}.{name}", inner, depth + 1) for name, inner in value.items()]
        elif isinstance(value, list):
            values += [(key, inner, depth + 1) for inner in value]
    return settings


def flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Compare two flattened study files, key by key."""
    found = []
    for key in old | new:
        if key not in old:
            found.append(f"{_outermost(key, old)} added")
        elif key not in new:
            found.append(f"{_outermost(key, new)} removed")
        elif old[key] != new[key]:
            found.append(f"{key}: {old[key]!r} → {new[key]!r}")
    return list(dict.fromkeys(found))


def _outermost(key: str, others: dict[str, Any]) -> str:
    """Give the outermost table round a dotted key that the other file lacks, or else the key itself.

    So a whole table that was added or removed is named once.
    """
    for table in itertools.accumulate(key.split("."), "{}.{}".format):  # a, a.b, a.b.c
        if not any(other.startswith(f"{table}.") for other in others):
            return table
    return key
