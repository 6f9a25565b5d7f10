"""How formats 1 and 2 read text. A run that was frozen in one of them goes on with the text that it was frozen with."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from .files import TextFile, readable
from .joins import Joint

# These are frozen, so they do not share the patterns of joins.py.
# A start that belongs to the word before: closing punctuation, a full stop but no decimal point, an English clitic,
# a closing quote, or a hyphen or dash and then a letter.

_CLOSES = re.compile(r"""[,;:!?)\]}%…”»]|\.(?!\d)|(?:n['’]t|['’](?:s|m|d|t|re|ve|ll))\b|['’](?!\w)|[-—][^\W\d]""", re.I)
# An end that the next word follows directly: an opening bracket or quote, or a hyphen or dash attached to a word.
_OPENS = re.compile(r"(?:[(\[{“‘«¿¡]|\w[-—])$")
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def prompt(text: str) -> str:
    """Read a prompt: line breaks are kept, and any other run of white space becomes one space."""
    return "\n".join(map(readable, text.split("\n"))).strip()


def answer(cell: str, row_is_padded: bool) -> str:
    """Read an answer: it gets a space, unless it begins with punctuation that the user put no space before."""
    text = readable(cell)
    is_punctuation = unicodedata.category(text[0]).startswith("P")
    if is_punctuation and (row_is_padded or not cell.startswith(" ")):
        return text
    return f" {text}"


def sentence(text: str) -> str:
    """Read a sentence: on one line, and without any backslash before an apostrophe."""
    return readable(text).replace("\\'", "'")


def joints(pieces: Iterable[str]) -> Iterator[Joint]:
    """Yield what goes before each region or word: a space, or nothing."""
    tail = ""  # the last two characters so far
    quotation_marks = 0
    for piece in pieces:
        is_spaced = tail and piece and not _attaches(tail, piece, in_quotes=quotation_marks % 2 == 1)
        space = " " if is_spaced else ""
        yield Joint(space)
        tail = (tail + space + piece)[-2:]
        quotation_marks += piece.count('"')


def _attaches(tail: str, piece: str, in_quotes: bool) -> bool:
    """Whether a piece follows the text before it with no space. `in_quotes` says that a straight quote is open."""
    if in_quotes and (tail in ('"', ' "') or re.match(r'"(?!\w)', piece)):
        return True
    if any(unicodedata.name(character, "").startswith(_UNSPACED) for character in (tail[-1], piece[0])):
        return True
    return bool(_CLOSES.match(piece) or _OPENS.search(tail))


def workbook(path: Path) -> TextFile:
    """Read a workbook as CSV, with each cell's stored value, whatever the sheet shows."""
    import pandas as pd

    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False)
    [sheet] = (sheet for sheet in sheets.values() if not sheet.empty)
    return TextFile(path, sheet.to_csv(index=False, header=False, lineterminator="\n").encode())
