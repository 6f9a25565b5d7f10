"""What the values of a study have in common: they are frozen, compare by value, and are checked when built."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pydantic

from ..errors import Refusal, with_problems

# For a setting that is a word, which may be typed in any letter case.
IN_ANY_CASE = pydantic.BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def plain(given: Any) -> Any:
    """An array, a Series or a tensor as a list, and one of their numbers as Python's own. Anything else as it is."""
    return given.tolist() if hasattr(type(given), "tolist") else given


def several(given: Any) -> tuple[Any, ...]:
    """The values of a key that takes one or several."""
    given = plain(given)
    if given is None:
        return ()
    return tuple(map(plain, given)) if isinstance(given, list | tuple | range) else (given,)


ONE_OR_SEVERAL = pydantic.BeforeValidator(several)


class FrozenDict(dict[str, Any]):
    """A table of a value. A change in place would escape the value's checks, and might never reach its files."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Refusal("A study cannot be changed. Make another, as in mine.replace(tests=mine.tests | {…}).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


FROZEN = pydantic.AfterValidator(FrozenDict)


class Invalid(Refusal, ValueError):
    """A value cannot be built. As a ValueError, it is listed by pydantic among the faults of any that holds it."""

    def __init__(self, heading: str, problems: Sequence[str] = ()) -> None:
        super().__init__(with_problems(heading, problems))
        self.problems = problems


class Section(pydantic.BaseModel):
    """One table of a study file."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, strict=True, arbitrary_types_allowed=True
    )

    # Keys that are left out of a dump unless they are given, so that runs which predate them compare as they should.
    optional: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_plain_numbers(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        return {key: value.item() if isinstance(value, np.generic) else value for key, value in keys.items()}

    @pydantic.model_serializer(mode="wrap")
    def _without_optional(self, dump: Any) -> dict[str, Any]:
        return {
            key: value for key, value in dump(self).items() if key not in self.optional or key in self.model_fields_set
        }


class Value(Section):
    """A table that users may also build in Python, with its keys as keywords."""

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
            problems = list(self.problems())
        except pydantic.ValidationError as error:
            problems = [problem for fault in error.errors() for problem in _explained(fault)]
        if problems:
            raise Invalid(f"This {type(self).__name__.lower()} cannot be used:", problems)

    def problems(self) -> Iterable[str]:
        """The faults that involve more than one key."""
        return ()

    @property
    def set_keys(self) -> dict[str, Any]:
        """The keys that were given, and so not left to their defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """A copy with these keys changed. It is checked like any other."""
        return type(self)(**self.set_keys | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return self.replace(**update or {})  # since pydantic's own would check nothing

    def as_written(self) -> dict[str, Any]:
        """Its table in a study file."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return self.as_written().items()

    def _repr_html_(self) -> str:
        return html_table(self.summary())

    def summary(self) -> dict[str, str]:
        """What it says, as the rows that a notebook shows."""
        return {type(self).__name__: str(self)}


def html_table(rows: Mapping[str, str]) -> str:
    """Headed rows, for a notebook. Their text stays text, and MathJax leaves it alone."""
    row = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'
    cells = "".join(row.format(html.escape(key), html.escape(value)) for key, value in rows.items())
    return f'<table class="tex2jax_ignore">{cells}</table>'


def _explained(fault: Any) -> list[str]:
    """Word one of pydantic's errors for the author of a study."""
    key = ".".join(part for part in fault["loc"] if isinstance(part, str))  # without any index in a list
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, Invalid):
        # The test whose name is empty has its keys at the top of the file.
        return [f"{key}.{problem}".removeprefix("tests..") for problem in cause.problems]
    if fault["type"] == "missing":
        return [f"{key} is missing: add it (a file from `patchstudy init` shows each key)"]
    if fault["type"] == "dict_type" and key in ("hypotheses", "tests"):
        return [f"{key}: give each a name, as in [{key}.my_name] or, in Python, in a dict"]
    if fault["type"] == "extra_forbidden" and key in ("rank", "fit_on", "seed"):
        return [f'{key} belongs to a subspace: in Python, subspace={{"method": "das", "{key}": …}}']
    if fault["type"] == "extra_forbidden":
        return [f"{key} is not a setting: check its spelling and letter case, or delete it"]
    return [f"{key} = {fault['input']!r:.80}: {fault['msg'].removeprefix('Value error, ')}"]
