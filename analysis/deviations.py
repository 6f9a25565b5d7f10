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
    FAILED_GATE = auto()  # of an earlier run, on some of these families and on this model
    SECOND_LOOK = auto()
    REDUCED_PRECISION = auto()


_SEVERITIES = {
    Code.WARNING: Severity.WARNING,
    Code.OTHER_SITE: Severity.WARNING,
    Code.FAILED_GATE: Severity.WARNING,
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
    """A deviation that is only disclosed."""
    return Deviation(Code.NOTE, text)


def warning(text: str) -> Deviation:
    """A deviation that changes how the numbers are to be read."""
    return Deviation(Code.WARNING, f"Warning: {text}")


def other_study(opening: str, changes: Sequence[str]) -> Deviation:
    """The deviation of a study file that differs from a built-in one. Each change begins with its key."""
    # A key's table is its first word, as "gate" is of "gate.fraction".
    tables = dict.fromkeys(re.split(r"\W", change)[0] for change in changes)
    return Deviation(Code.OTHER_STUDY, f"{opening}: {'; '.join(changes)}", tuple(filter(None, tables)))


def spoil(deviations: Iterable[Deviation]) -> bool:
    """Whether any of them makes a confirmation exploratory."""
    return any(deviation.severity is Severity.SPOILS for deviation in deviations)


def texts(deviations: Iterable[Deviation]) -> list[str]:
    return [deviation.text for deviation in deviations]


def codes(deviations: Iterable[Deviation]) -> list[str]:
    """The deviations' codes as they are stored: each one, and after it whatever its deviation is about."""
    return [" ".join([deviation.code, *deviation.about]) for deviation in deviations]


def read(texts: Sequence[str], codes: Sequence[str] | None) -> list[Deviation]:
    """Rebuild deviations from their two stored lists. Formats 1 and 2 have only the sentences."""
    if codes is None or len(codes) != len(texts):
        return [_from_an_older_format(text) for text in texts]
    found = []
    for text, stored in zip(texts, codes, strict=True):
        code, *about = stored.split()
        found.append(Deviation(Code(code), text, tuple(about)))
    return found


def of(attrs: Mapping[Any, Any]) -> list[Deviation]:
    """The deviations of a result with these attributes."""
    return read(_lines(attrs.get("deviations", "")), _lines(attrs.get("deviation_codes", "")))


def as_attrs(deviations: Iterable[Deviation]) -> dict[str, str]:
    """The attributes that store deviations in a result: each deviation once, and one to a line."""
    distinct = [*dict.fromkeys(deviations)]
    return {
        "deviations": "\n".join(text.replace("\n", " ") for text in texts(distinct)) or "none",
        "deviation_codes": "\n".join(codes(distinct)) or "none",
    }


def _lines(attribute: Any) -> list[str]:
    """The lines of a stored attribute, in which "none" stands for no lines."""
    return [line for line in str(attribute).split("\n") if line not in ("none", "")]


def _from_an_older_format(text: str) -> Deviation:
    """Tell a deviation's code from its words, since formats 1 and 2 store nothing else."""
    if text == REHEARSAL.text:
        return REHEARSAL
    if text.startswith(("Another study, not", "Not the built-in study")):
        # The first word of each change, which follows the opening's colon or a semicolon.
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
    for opening, code in openings.items():
        if text.startswith(opening):
            return Deviation(code, text)
    return note(text)
