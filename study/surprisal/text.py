"""Sentences as a reader sees them, and what an items file makes of them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from patchstudy.analysis.deviations import Deviation

from ..inputs import format2
from ..inputs.joins import DIGITS_MEET, Joint, closes, is_unspaced, joints
from ..inputs.text import CHOICES, END_MARKER, MARKER, Cell, Rule, Unclear, content


@dataclass(frozen=True, slots=True)
class Sentence:
    """A sentence or a passage, with the characters at which its words and regions end."""

    text: str
    region_ends: tuple[int, ...] = ()
    given_ends: tuple[int, ...] = ()  # of its words, where spaces do not tell them
    critical: tuple[int, ...] = ()  # in a pair: where its disambiguator starts and stops
    end_marker: str = ""  # its last word, if that stands for the end of the text

    @property
    def word_ends(self) -> tuple[int, ...]:
        return self.given_ends or _word_ends(self.text)

    @property
    def words(self) -> list[str]:
        return self._between(self.word_ends)

    @property
    def regions(self) -> list[str]:
        return self._between(self.region_ends)

    @property
    def critical_word(self) -> int:
        """The index of the word in which the disambiguator starts."""
        return sum(end <= self.critical[0] for end in self.word_ends)

    def _between(self, ends: tuple[int, ...]) -> list[str]:
        return [self.text[start:stop].strip() for start, stop in itertools.pairwise((0, *ends))]


@dataclass(frozen=True, slots=True)
class Text:
    """A sentence to be scored, with what the items file says about it."""

    name: str  # for messages
    sentence: Sentence
    columns: dict[str, str] = field(default_factory=dict)  # the file's own
    word_columns: dict[str, list[str]] = field(default_factory=dict)  # those with a value for each word


@dataclass(frozen=True)
class Pair:
    """A garden-path sentence and its unambiguous twin."""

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
    """Texts with the same regions, in which every item has every condition."""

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
    notes: list[Deviation] = field(default_factory=list)  # what a reader of the results must be told


def text_of(cell: Cell, rule: Rule) -> str:
    """Give a cell's text by the rule. Raises Unclear."""
    return format2.sentence(cell.text) if rule is Rule.FORMAT_2 else content(cell, rule)


def of_text(text: str, rule: Rule) -> Sentence:
    """Make a sentence of running text. Any end marker is a word of its own."""
    marker = _end_marker(text, rule)
    if not marker:
        return Sentence(text)
    return Sentence(text, given_ends=_word_ends(text, [_end_before(marker, text)]), end_marker=marker)


def _end_before(marker: str, text: str) -> int:
    """Find where the last word before a text's end marker ends."""
    return len(text.removesuffix(marker).rstrip())


def of_words(words: Sequence[str], rule: Rule) -> Sentence:
    """Join words into a sentence, in which each stays one word."""
    text, ends, _ = _joined(words, rule)
    return Sentence(text, given_ends=ends, end_marker=_end_marker(text, rule))


def of_regions(regions: Sequence[str], rule: Rule, is_published: bool = False) -> Sentence:
    """Join regions into a sentence.

    Raises Unclear where digits meet, since a region may hold part of a number. It cannot if its layout `is_published`
    as one of whole words.
    """
    text, ends, between = _joined(regions, rule)
    if not is_published and any(joint.doubt == DIGITS_MEET for joint in between):
        raise Unclear(f"{DIGITS_MEET} where two of its regions join: {CHOICES}")
    if rule is Rule.FORMAT_2:
        return Sentence(text, ends)
    marker = _end_marker(text, rule)
    # A region starts a word even with no space before it, unless it only finishes the word before.
    breaks = [end for end in ends if text[end : end + 1].strip() and not _finishes_a_word(text, end)]
    if marker:
        breaks.append(_end_before(marker, text))
    return Sentence(text, ends, _word_ends(text, breaks), end_marker=marker)


def unread_marker(sentence: Sentence, rule: Rule) -> str:
    """A special token's name that would be scored as its spelling, if there is one."""
    found = MARKER.search(sentence.text.removesuffix(sentence.end_marker))
    return found[0] if found and rule in (Rule.DEFAULT, Rule.WORDS) else ""


def _joined(pieces: Sequence[str], rule: Rule) -> tuple[str, tuple[int, ...], list[Joint]]:
    """Join regions or words. Gives the text, where each piece ends, and what went before each."""
    between = [*(format2.joints(pieces) if rule is Rule.FORMAT_2 else joints(pieces, rule))]
    spaced = [joint.space + piece for joint, piece in zip(between, pieces, strict=True)]
    return "".join(spaced), tuple(itertools.accumulate(map(len, spaced))), between


def _finishes_a_word(text: str, at: int) -> bool:
    """Whether what starts at this character belongs to the word before it, as a comma or a clitic does."""
    return closes(text[at : at + 5]) and not is_unspaced(text[at - 1])


def _word_ends(text: str, breaks: Sequence[int] = ()) -> tuple[int, ...]:
    """Find where words end: at white space, and at the `breaks` within words. The last has any white space after it."""
    ends = {word.end() for word in re.finditer(r"\S+", text)}
    ends.update(at for at in breaks if text[:at][-1:].strip())
    return (*sorted(ends)[:-1], len(text)) if ends else ()


def _end_marker(text: str, rule: Rule) -> str:
    """Give the name, such as <eos>, that follows a text's words and stands for its end. Empty if there is none."""
    found = END_MARKER.search(text)
    return found[0] if found and text[: found.start()].strip() and rule in (Rule.DEFAULT, Rule.WORDS) else ""
