"""A prompt's regions: marked as {name:text}, or else the stretch in which two prompts differ."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from ..inputs.files import UNSEEN, readable

END, CHANGED = "end", "changed"
_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]*):(?P<text>[^{}]*)\}|[{}]")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: a character counts as a word
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")


class Unusable(Exception):
    """Why one pair cannot be used."""


@dataclass(frozen=True, slots=True)
class Marked:
    text: str
    stops: dict[str, int]  # the character at which each region ends


def unmark(cell: str) -> Marked:
    """Line breaks are kept. Any other run of white space becomes one space."""
    names: list[str] = []

    def replace(found: re.Match[str]) -> str:
        if found[0] in ("{{", "}}"):
            return found[0][0]
        if found["name"] is None:
            raise Unusable(
                f"has an unclosed, nested or unnamed region at {cell[max(0, found.start() - 10) :][:30]!r}: "
                "write {name:text}, or double a brace that belongs to the text"
            )
        name, text = found["name"].strip().lower(), found["text"]
        if not re.fullmatch(r"\w{1,40}", name) or name == END:
            raise Unusable(f"names a region {name!r:.50}: use letters, digits and _, and any name but {END}")
        if name in names or not readable(text):
            raise Unusable(f"marks the region {name} {'twice' if name in names else 'around no text'}")
        names.append(name)
        return re.sub(rf"[\s{UNSEEN}]*$", "\0\\g<0>", text, count=1)  # no text file holds a NUL

    pieces = "\n".join(map(readable, _BRACES.sub(replace, cell).split("\n"))).strip().split("\0")
    return Marked("".join(pieces), {name: len("".join(pieces[: index + 1])) for index, name in enumerate(names)})


def with_changed(base: str, source: str) -> tuple[Marked, Marked]:
    """The stretch runs to the last word that differs. If one prompt only adds words, the other's ends before them."""
    one, other = words = [[*_WORD.finditer(text)] for text in (base, source)]
    same = len(os.path.commonprefix([[word[0] for word in own] for own in words]))  # noqa: RUF071
    tail = len(os.path.commonprefix([[word[0] for word in own[same:][::-1]] for own in words]))  # noqa: RUF071
    tail = min(tail, len(one) - 1, len(other) - 1)
    return Marked(base, {CHANGED: one[-tail - 1].end()}), Marked(source, {CHANGED: other[-tail - 1].end()})
