"""Hashes by which a text is known again in another study. Ledgers hold them, so none may change."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable

from . import format2
from .text import MARKER, words_of

_MOST_WORDS = 2_500  # of a text, whose openings get keys. Few prompts within a cell's limit have more.
_WORDS_IN_FORMAT_3 = 60  # whose ledgers knew a longer text by just so many
_NUMBERED = re.compile(r"[^\W\d]|(?P<stem>[^\W\d]*?)[\W_]*\d+(?:[\W_]+\d+)*[\W_]*[^\W\d]?")


def digest(content: object) -> str:
    """The key of a JSON value."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def of_prompts(*texts: str) -> str:
    """The key of some prompts together, whatever their order, letter case and spacing."""
    return digest(sorted(format2.prompt(text).casefold() for text in texts))


def of_prompt(text: str) -> list[str]:
    """The keys of one prompt: as it is written and, if it spells out a BOS, without that."""
    marker = MARKER.match(text)
    return [of_prompts(text), of_prompts(text[marker.end() :])] if marker else [of_prompts(text)]


def of_openings(text: str) -> list[str]:
    """The keys of a text's first word, of its first two, and so on, whatever its spacing and letter case."""
    marker = MARKER.match(text)
    so_far = hashlib.sha256()
    keys = []
    for count, word in enumerate(words_of(text[marker.end() if marker else 0 :].casefold())[:_MOST_WORDS], 1):
        so_far.update(f"{word[0]} ".encode())
        if count == _WORDS_IN_FORMAT_3:  # so that only an older look has the key that may stand for a longer text
            so_far.update(b"\0")
        keys.append(so_far.hexdigest()[:16])
    return keys


def as_an_opening(text: str) -> list[str]:
    """The keys that `of_openings` gives, or once gave, to any text that opens with this one."""
    words = [f"{word[0]} " for word in words_of(text.casefold())[:_WORDS_IN_FORMAT_3]]
    in_format_3 = hashlib.sha256("".join(words).encode()).hexdigest()[:16]
    return [*dict.fromkeys([*of_openings(text)[-1:], in_format_3])]


def numbered(families: Iterable[str]) -> set[str]:
    """Those of a table's families whose names only count them, and so may be another table's too.

    3, 12b and c are such names. So is item_3 beside item_4, but not author_3 beside pilot_4.
    """
    matches = {name: _NUMBERED.fullmatch(name.casefold()) for name in families}
    stems = {name: match["stem"] or "" for name, match in matches.items() if match}
    counts = Counter(stems.values())
    return {name for name, stem in stems.items() if len(stem) < 2 or counts[stem] > 1}
