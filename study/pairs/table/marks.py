"""A prompt's regions: marked as {name:text}, or else the stretch in which two prompts differ."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from patchstudy.study.inputs import format2
from patchstudy.study.inputs.files import UNSEEN, readable
from patchstudy.study.inputs.text import Cell, Rule, content, words_of

END, CHANGED = "end", "changed"
_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]*):(?P<text>[^{}]*)\}|[{}]")


class Unusable(Exception):
    """Why one pair cannot be used."""


@dataclass(frozen=True, slots=True)
class Marked:
    text: str
    stops: dict[str, int]  # the character at which each region ends


def unmark(cell: Cell, rule: Rule) -> Marked:
    """A prompt's text without its marks. Raises Unusable or Unclear."""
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
        name, text = found["name"].strip().lower(), found["text"]
        if not re.fullmatch(r"\w{1,40}", name) or name == END:
            raise Unusable(f"names a region {name!r:.50}: use letters, digits and _, and any name but {END}")
        if name in names or not readable(text):
            raise Unusable(f"marks the region {name} {'twice' if name in names else 'around no text'}")
        names.append(name)
        if rule is not Rule.EXACT:
            text = _without_padding(text, written[: found.start()], written[found.end() :])
        return re.sub(rf"[\s{UNSEEN}]*$", "\0\\g<0>", text, count=1)  # no text file holds a NUL

    with_stops = _BRACES.sub(replace, written)
    pieces = (format2.prompt(with_stops) if rule is Rule.FORMAT_2 else with_stops).split("\0")
    return Marked("".join(pieces), {name: len("".join(pieces[: index + 1])) for index, name in enumerate(names)})


def _without_padding(text: str, before: str, after: str) -> str:
    """A space just inside a brace, as in `the {subject: key}`, is part of the mark if one stands outside it too."""
    if not before[-1:].strip():
        text = text.lstrip(" ")
    if not after[:1].strip():
        text = text.rstrip(" ")
    return text


def with_changed(base: str, source: str) -> tuple[Marked, Marked]:
    """The stretch runs to the last word that differs. If one prompt only adds words, the other's ends before them."""
    one, other = words = [words_of(text) for text in (base, source)]
    same = len(os.path.commonprefix([[word[0] for word in own] for own in words]))  # noqa: RUF071
    tail = len(os.path.commonprefix([[word[0] for word in own[same:][::-1]] for own in words]))  # noqa: RUF071
    if not (one and other):
        raise Unusable("one of its prompts is only white space")
    tail = min(tail, len(one) - 1, len(other) - 1)
    return Marked(base, {CHANGED: one[-tail - 1].end()}), Marked(source, {CHANGED: other[-tail - 1].end()})
