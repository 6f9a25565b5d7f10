"""Deviations: what a result must disclose. Each has a sentence for the reader, and a code for the program.

A stored result or record keeps the sentences and the codes as two lists, in the same order.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

_LONGEST = 160  # characters, past which a list of changes is left out of a brief form


class Severity(Enum):
    DISCLOSED = auto()  # the reader is told
    WARNING = auto()  # it changes how the numbers are to be read
    SPOILS = auto()  # it also makes a confirmation exploratory


class Code(StrEnum):
    NOTE = auto()  # any disclosure that needs no code of its own
    WARNING = auto()  # any such warning
    REHEARSAL = auto()
    OTHER_STUDY = auto()  # its text ends with a colon and a list of changes
    OTHER_MATERIALS = auto()
    OTHER_SITE = auto()  # than the study file names; or another subspace
    SCORED_ELSEWHERE = auto()  # in a way that spoils nothing. Its text ends with a colon and a list of families.
    SECOND_LOOK = auto()
    REDUCED_PRECISION = auto()


_SEVERITIES = {
    Code.WARNING: Severity.WARNING,
    Code.OTHER_SITE: Severity.WARNING,
    Code.SECOND_LOOK: Severity.SPOILS,
    Code.REDUCED_PRECISION: Severity.SPOILS,
}


@dataclass(frozen=True)
class Deviation:
    code: Code
    text: str
    about: tuple[str, ...] = ()  # for other materials or another study: the materials, or the tables, that differ

    @property
    def severity(self) -> Severity:
        return _SEVERITIES.get(self.code, Severity.DISCLOSED)

    @property
    def is_warning(self) -> bool:
        return self.severity is not Severity.DISCLOSED

    @property
    def brief(self) -> str:
        """The text without a long list of changes or of families, which the record and the methods give in full."""
        if self.code is Code.OTHER_STUDY and len(self.text) > _LONGEST:
            return self.text.partition(": ")[0]
        if self.code is Code.SCORED_ELSEWHERE:
            return self.text.rpartition(": ")[0]
        return self.text

    @property
    def in_full(self) -> list[str]:
        """The text, with a line for each change if it lists the changes from a built-in study."""
        if self.code is not Code.OTHER_STUDY:
            return [self.text]
        opening, _, changes = self.text.partition(": ")
        return [f"{opening}: {change}" for change in changes.split("; ")]


REHEARSAL = Deviation(
    Code.REHEARSAL, "Another model: the rehearsal. This is a dry run, and no evidence about language models"
)


def note(text: str) -> Deviation:
    return Deviation(Code.NOTE, text)


def warning(text: str) -> Deviation:
    return Deviation(Code.WARNING, f"Warning: {text}")


def other_study(opening: str, changes: Sequence[str]) -> Deviation:
    """`changes` each begin with the key that was changed."""
    tables = dict.fromkeys(re.split(r"\W", change)[0] for change in changes)
    return Deviation(Code.OTHER_STUDY, f"{opening}: {'; '.join(changes)}", tuple(filter(None, tables)))


def spoil(deviations: Iterable[Deviation]) -> bool:
    """Whether any of them makes a confirmation exploratory."""
    return any(deviation.severity is Severity.SPOILS for deviation in deviations)


def texts(deviations: Iterable[Deviation]) -> list[str]:
    return [deviation.text for deviation in deviations]


def codes(deviations: Iterable[Deviation]) -> list[str]:
    """As they are stored: each code, and after it whatever its deviation is about."""
    return [" ".join([deviation.code, *deviation.about]) for deviation in deviations]


def read(texts: Sequence[str], codes: Sequence[str] | None) -> list[Deviation]:
    """From the two stored lists. Formats 1 and 2 have only the sentences."""
    if codes is None or len(codes) != len(texts):
        return [_from_an_older_format(text) for text in texts]
    stored = zip(texts, map(str.split, codes), strict=True)
    return [Deviation(Code(code), text, tuple(about)) for text, (code, *about) in stored]


def of(attrs: Mapping[Any, Any]) -> list[Deviation]:
    """Those of a result with these attributes."""
    return read(_lines(attrs.get("deviations", "")), _lines(attrs.get("deviation_codes", "")))


def as_attrs(deviations: Iterable[Deviation]) -> dict[str, str]:
    """For a result: each once, and one to a line."""
    distinct = [*dict.fromkeys(deviations)]
    return {
        "deviations": "\n".join(text.replace("\n", " ") for text in texts(distinct)) or "none",
        "deviation_codes": "\n".join(codes(distinct)) or "none",
    }


def _lines(attribute: Any) -> list[str]:
    return [line for line in str(attribute).split("\n") if line not in ("none", "")]


def _from_an_older_format(text: str) -> Deviation:
    """Formats 1 and 2 told a deviation's meaning by its words. This is the one place that still does."""
    if text == REHEARSAL.text:
        return REHEARSAL
    if text.startswith(("Another study, not", "Not the built-in study")):
        tables = re.findall(r"(?:: |; )(\w+)", text)
        return Deviation(Code.OTHER_STUDY, text, tuple(dict.fromkeys(tables)))
    if materials := re.fullmatch(r"Other materials: the (\w+) are not the shipped ones", text):
        return Deviation(Code.OTHER_MATERIALS, text, (materials[1],))
    if text.startswith("The run ") and " scored these families " in text:
        return Deviation(Code.SCORED_ELSEWHERE, text)
    if "; the study file names " in text:
        return Deviation(Code.OTHER_SITE, text)
    openings = {
        "Confirmation families": Code.SECOND_LOOK,
        "Reduced precision": Code.REDUCED_PRECISION,
        "Warning": Code.WARNING,
    }
    return Deviation(next((code for opening, code in openings.items() if text.startswith(opening)), Code.NOTE), text)
