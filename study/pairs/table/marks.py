"""A prompt's regions: marked as {name:text}, or else the stretch in which two prompts differ."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from patchstudy.study.inputs import format2
from patchstudy.study.inputs.files import UNSEEN, readable
from patchstudy.study.inputs.text import Cell, Rule, content, words_of

END = "end"
CHANGED = "changed"
PROMPT = "prompt"  # all of it, unless the table marks a region of this name
_STOP = "\0"  # stands at each region's end while the marks are removed, since no text file holds a NUL
# A doubled brace, a whole {name:text}, or else a stray brace.
_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]*):(?P<text>[^{}]*)\}|[{}]")


class Unusable(Exception):
    """Why one pair cannot be used."""


@dataclass(frozen=True, slots=True)
class Marked:
    text: str
    stops: dict[str, int]  # the character at which each region ends
    starts: dict[str, int]  # and that at which it begins

    def moved(self, text: str, place_of: Callable[[int], int]) -> Marked:
        """The same regions in another text. `place_of` gives where a character of this one is in that."""
        stops = {region: place_of(stop - 1) + 1 for region, stop in self.stops.items()}
        return Marked(text, stops, {region: place_of(start) for region, start in self.starts.items()})

    @property
    def longer_regions(self) -> dict[str, int]:
        """Where each region begins that is not just the word in which it ends."""
        words = {region: re.search(r"\S*\Z", self.text[:stop]) for region, stop in self.stops.items()}
        return {
            region: self.starts[region]
            for region, word in words.items()
            if word and region != CHANGED and self.starts[region] != word.start()
        }


def unmark(cell: Cell, rule: Rule) -> Marked:
    """Give a prompt's text without its marks, and where each marked region ends. Raises Unusable or Unclear."""
    written = cell.text if rule is Rule.FORMAT_2 else content(cell, rule)
    names: list[str] = []
    lengths: list[int] = []  # of each region, without the white space at its edges

    def replace(found: re.Match[str]) -> str:
        if found[0] in ("{{", "}}"):
            return found[0][0]
        if found["name"] is None:
            raise Unusable(
                f"has an unclosed, nested or unnamed region at {written[max(0, found.start() - 10) :][:30]!r}: "
                "write {name:text}, or double a brace that belongs to the text"
            )
        name = found["name"].strip().lower()
        text = found["text"]
        if not re.fullmatch(r"\w{1,40}", name) or name == END:
            raise Unusable(f"names a region {name!r:.50}: use letters, digits and _, and any name but {END}")
        if name in names or not readable(text):
            raise Unusable(f"marks the region {name} {'twice' if name in names else 'around no text'}")
        names.append(name)
        if rule is not Rule.EXACT:
            text = _without_padding(text, written[: found.start()], written[found.end() :])
        inner = re.sub(rf"^[\s{UNSEEN}]+|[\s{UNSEEN}]+$", "", text)
        lengths.append(len(format2.prompt(inner) if rule is Rule.FORMAT_2 else inner))
        # The region ends before any white space or unseen characters at the end of its text.
        return re.sub(rf"[\s{UNSEEN}]*$", lambda blank: _STOP + blank[0], text, count=1)

    with_stops = _BRACES.sub(replace, written)
    if rule is Rule.FORMAT_2:
        with_stops = format2.prompt(with_stops)
    pieces = with_stops.split(_STOP)
    stops = dict(zip(names, itertools.accumulate(len(piece) for piece in pieces[:-1]), strict=True))
    starts = {name: stops[name] - length for name, length in zip(names, lengths, strict=True)}
    return Marked("".join(pieces), stops, starts)


def _without_padding(text: str, before: str, after: str) -> str:
    """Drop the spaces just inside a region's braces, as in `the {subject: key}`, where one stands outside too.

    `before` and `after` are the prompt on either side of the braces. Several spaces that start a line are its indent.
    """
    is_indented = before.endswith("\n") and text.startswith("  ")
    if not before[-1:].strip() and not is_indented:
        text = text.lstrip(" ")
    if not after[:1].strip():
        text = text.rstrip(" ")
    return text


def with_changed(base: str, source: str) -> tuple[Marked, Marked]:
    """Give two unmarked prompts the region `changed`, from the first word in which they differ to the last.

    If one prompt only adds words, the other's region ends before them.
    """
    base_words = words_of(base)
    source_words = words_of(source)
    if not (base_words and source_words):
        raise Unusable("one of its prompts is only white space")
    same_start = _count_shared(base_words, source_words)
    same_end = _count_shared(base_words[same_start:][::-1], source_words[same_start:][::-1])
    same_end = min(same_end, len(base_words) - 1, len(source_words) - 1)  # a region has at least one word

    def marked(text: str, words: list[re.Match[str]]) -> Marked:
        last = len(words) - same_end - 1
        return Marked(text, {CHANGED: words[last].end()}, {CHANGED: words[min(same_start, last)].start()})

    return marked(base, base_words), marked(source, source_words)


def _count_shared(words: list[re.Match[str]], others: list[re.Match[str]]) -> int:
    """Count the words with which both lists begin."""
    for count, (word, other) in enumerate(zip(words, others, strict=False)):
        if word[0] != other[0]:
            return count
    return min(len(words), len(others))
