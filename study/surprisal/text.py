"""Sentences as a reader sees them, and what an items file makes of them."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..inputs.files import readable

_CLOSES = re.compile(r"""[,;:!?)\]}%…”»]|\.(?!\d)|(?:n['’]t|['’](?:s|m|d|t|re|ve|ll))\b|['’](?!\w)|[-—][^\W\d]""", re.I)
_OPENS = re.compile(r"(?:[(\[{“‘«¿¡]|\w[-—])$")
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def cleaned(text: str) -> str:
    """Some of the SAP benchmark's sentences have a stray backslash, which its own scores leave out."""
    return readable(text).replace("\\'", "'")


def is_unspaced(character: str) -> bool:
    """Its script puts no spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED)


def joined(pieces: Iterable[str]) -> tuple[str, tuple[int, ...]]:
    """Regions or words as natural text, and where each ends. An empty one adds nothing."""
    parts, ends, length, tail, quotes = [], [], 0, "", 0
    for piece in map(cleaned, pieces):
        if piece:
            space = " " * bool(tail and not _attaches(tail, piece, in_quotes=quotes % 2 == 1))
            parts.append(space + piece)
            length, tail, quotes = length + len(parts[-1]), (tail + parts[-1])[-2:], quotes + piece.count('"')
        ends.append(length)
    return "".join(parts), tuple(ends)


def _attaches(tail: str, piece: str, in_quotes: bool) -> bool:
    if in_quotes and (tail in ('"', ' "') or re.match(r'"(?!\w)', piece)):
        return True
    return bool(_CLOSES.match(piece) or _OPENS.search(tail)) or is_unspaced(tail[-1]) or is_unspaced(piece[0])


@dataclass(frozen=True, slots=True)
class Sentence:
    """Or a passage. Places count characters."""

    text: str
    region_ends: tuple[int, ...] = ()
    given_ends: tuple[int, ...] = ()  # of its words, if the file had one to a row
    critical: tuple[int, ...] = ()  # in a pair: where its disambiguator starts and stops

    @property
    def word_ends(self) -> tuple[int, ...]:
        return self.given_ends or tuple(word.end() for word in re.finditer(r"\S+", self.text))

    @property
    def words(self) -> list[str]:
        return self._between(self.word_ends)

    @property
    def regions(self) -> list[str]:
        return self._between(self.region_ends)

    @property
    def critical_word(self) -> int:
        return sum(end <= self.critical[0] for end in self.word_ends)

    def _between(self, ends: tuple[int, ...]) -> list[str]:
        return [self.text[start:stop].strip() for start, stop in itertools.pairwise((0, *ends))]


@dataclass(frozen=True, slots=True)
class Text:
    name: str  # for messages
    sentence: Sentence
    columns: dict[str, str] = field(default_factory=dict)  # the file's own
    word_columns: dict[str, list[str]] = field(default_factory=dict)  # those with a value for each word


@dataclass(frozen=True)
class Pair:
    construction: str
    item: int | str
    texts: tuple[int, ...]  # the numbers of the ambiguous one and of the unambiguous one

    @property
    def labels(self) -> dict[str, Any]:
        return {"construction": self.construction, "item": self.item}

    @property
    def name(self) -> str:
        return f"{self.construction} item {self.item}"


@dataclass(frozen=True)
class Suite:
    name: str
    regions: list[str]
    items: dict[str, dict[str, int]]  # each text's number, by item and condition
    metric: str = "sum"
    predictions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Items:
    """Texts in the file's order, and whatever relates them."""

    texts: list[Text]
    pairs: list[Pair] = field(default_factory=list)
    suite: Suite | None = None
    judged: list[tuple[str, int, int]] = field(default_factory=list)  # a paradigm, its good text and its bad one
    notes: list[str] = field(default_factory=list)  # what a reader of the results must be told
