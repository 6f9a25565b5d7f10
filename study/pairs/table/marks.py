"""A prompt's regions: marked as {name:text}, or else the stretch in which two prompts differ."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from patchstudy.study.inputs import format2
from patchstudy.study.inputs.files import UNSEEN, readable
from patchstudy.study.inputs.text import Cell, Rule, content, words_of

END = "end"
CHANGED = "changed"
_STOP = "\0"  # stands at each region's end while the marks are removed, since no text file holds a NUL
# A doubled brace, a whole {name:text}, or else a stray brace.
_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]*):(?P<text>[^{}]*)\}|[{}]")


class Unusable(Exception):
    """Why one pair cannot be used."""


@dataclass(frozen=True, slots=True)
class Marked:
    text: str
    stops: dict[str, int]  # the character at which each region ends


def unmark(cell: Cell, rule: Rule) -> Marked:
    """Give a prompt's text without its marks, and where each marked region ends. Raises Unusable or Unclear."""
    written = cell.text if rule is Rule.FORMAT_2 else content(cell, rule)
    names: list[str] = []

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
        # The region ends before any white space or unseen characters at the end of its text.
        return re.sub(rf"[\s{UNSEEN}]*$", lambda blank: _STOP + blank[0], text, count=1)

    with_stops = _BRACES.sub(replace, written)
    if rule is Rule.FORMAT_2:
        with_stops = format2.prompt(with_stops)
    pieces = with_stops.split(_STOP)
    stops = itertools.accumulate(len(piece) for piece in pieces[:-1])
    return Marked("".join(pieces), dict(zip(names, stops, strict=True)))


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
    """Give two unmarked prompts the region `changed`, which runs to the last word in which they differ.

    If one prompt only adds words, the other's region ends before them.
    """
    base_words = words_of(base)
    source_words = words_of(source)
    if not (base_words and source_words):
        raise Unusable("one of its prompts is only white space")
    same_start = _count_shared(base_words, source_words)
    same_end = _count_shared(base_words[same_start:][::-1], source_words[same_start:][::-1])
    same_end = min(same_end, len(base_words) - 1, len(source_words) - 1)  # a region has at least one word
    last = -same_end - 1
    return Marked(base, {CHANGED: base_words[last].end()}), Marked(source, {CHANGED: source_words[last].end()})


def _count_shared(words: list[re.Match[str]], others: list[re.Match[str]]) -> int:
    """Count the words with which both lists begin."""
    for count, (word, other) in enumerate(zip(words, others, strict=False)):
        if word[0] != other[0]:
            return count
    return min(len(words), len(others))
