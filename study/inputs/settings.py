"""What every kind of study file has, and how one is read."""

from __future__ import annotations

import itertools
import re
import tomllib
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from ..errors import Refusal, refuse_any
from .files import TextFile

FIELD = re.compile(r"\{([^{}]*)\}")  # {name} in a template
_KEY_PART = re.compile(r"""\.[ \t]*[\w"'-]""")  # a dot, and the start of a dotted key's next part
MAX_STUDY_BYTES = 200_000
MAX_TEXT = 10_000  # characters in one value
MAX_DEPTH = 100
MAX_HYPOTHESES = 50
# For a setting that is a word, which may be typed in any letter case.
IN_ANY_CASE = pydantic.BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Section(pydantic.BaseModel):
    """One table of a study file."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, strict=True)
    # Keys that are left out of a dump unless they are given, so that runs which predate them compare as they should.
    optional: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_serializer(mode="wrap")
    def _without_optional(self, dump: Any) -> dict[str, Any]:
        return {
            key: value for key, value in dump(self).items() if key not in self.optional or key in self.model_fields_set
        }


class Tolerances(Section):
    identity: float = Field(default=1e-4, ge=0, le=1e-4)
    causal_prefix: float = Field(default=1e-5, ge=0, le=1e-5)
    engines: float = Field(default=1e-3, ge=0, le=1e-3)


class Hypothesis(Section):
    statement: str = Field(default="", max_length=500)
    contrast: str
    estimate: Annotated[str, IN_ANY_CASE] = "cross"
    direction: Annotated[Literal["positive", "negative"], IN_ANY_CASE]
    smallest_effect: float | None = Field(default=None, gt=0)


class Settings(Section):
    name: str = Field(min_length=1, max_length=100)
    question: str = Field(default="", max_length=500)
    time_limit_minutes: float = Field(gt=0, le=10_000)
    models: list[str] = []
    tolerances: Tolerances = Tolerances()

    def problems(self) -> list[str]:
        """List the faults that involve more than one key."""
        return []

    @classmethod
    def parse(cls, file: TextFile) -> Self:
        """Read a study file, and refuse with all its problems at once."""
        try:
            settings = cls.model_validate(read_toml(file))
            problems = settings.problems()
        except pydantic.ValidationError as error:
            problems = [_explain(problem) for problem in error.errors()]
        refuse_any(f"{file.path} cannot be used:", problems)
        return settings

    def flat(self) -> dict[str, Any]:
        """Give the settings by dotted key, such as `tolerances.identity`.

        A question, precision or subspace that is not given is left out, so that older runs compare as they should.
        """
        not_given = {key for key in ("question", "precision", "subspace") if not getattr(self, key, "")}
        return _flatten(self.model_dump(exclude=not_given))

    def resolved(self) -> dict[str, Any]:
        """As `flat`, with one spelling for each value that has several, so that two files can be compared."""
        return self.flat()

    @property
    def stated(self) -> dict[str, dict[str, Any]]:
        """Its hypotheses."""
        return self.model_dump().get("hypotheses", {})


class Confirmable(Settings):
    """The settings of a study that ends in a confirmation."""

    hypotheses: dict[str, Hypothesis] = Field(default_factory=dict, max_length=MAX_HYPOTHESES)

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


def _explain(problem: Any) -> str:
    """Word one of pydantic's errors for the author of a study file."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is missing: add it (`patchstudy init` writes a complete file)"
    if problem["type"] == "dict_type" and key == "hypotheses":
        return "hypotheses: give each a name, and a table of its own, as in [hypotheses.my_name]"
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a setting: check its spelling and letter case, or delete it"
    return f"{key} = {problem['input']!r:.80}: {problem['msg'].removeprefix('Value error, ')}"


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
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
