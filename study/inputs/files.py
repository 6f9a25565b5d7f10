"""Text files, kept byte for byte and read as UTF-8."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from patchstudy.analysis.formats import TODAY, Rules
from patchstudy.analysis.spec.files import MAX_LARGE_BYTES as MAX_LARGE_BYTES
from patchstudy.analysis.spec.files import read_bytes

from ..errors import Refusal
from . import workbook

MAX_BYTES = 5_000_000
# Control characters, soft hyphens and direction marks. Joiners stay, since Persian and emoji spell with them.
UNSEEN = "\x01-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"


@dataclass(frozen=True)
class TextFile:
    """A file's bytes, with the path that messages call it by."""

    path: Path
    data: bytes
    rules: Rules = TODAY  # by which it is read: those of the run that froze it
    faults: tuple[tuple[workbook.Place, str], ...] = ()  # a workbook's cells that cannot serve as text

    @classmethod
    def read(cls, path: Path, limit: int = MAX_BYTES) -> TextFile:
        """Read a file of up to `limit` bytes. A workbook becomes CSV."""
        data = read_bytes(path, limit)
        if path.suffix.lower() != ".xlsx":
            return cls(path, data)
        sheet, faults = workbook.as_csv(path, data, limit)
        return cls(path, sheet, faults=tuple(faults.items()))

    @property
    def verbatim(self) -> str:
        """The text, character for character, but for any byte-order mark. Refuses what is not UTF-8."""
        try:
            text = self.data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise Refusal(
                f'{self.path} is not UTF-8 text. Save it again as "CSV UTF-8" in Excel, '
                "or with the encoding UTF-8 in a text editor."
            )
        return text

    @property
    def text(self) -> str:
        """The text, with one kind of line ending, and one way of storing accents."""
        return unicodedata.normalize("NFC", self.verbatim.replace("\r\n", "\n").replace("\r", "\n"))

    @property
    def lines(self) -> list[str]:
        return [visible(line) for line in self.text.split("\n")]


def visible(text: str) -> str:
    """Remove zero-width spaces and byte-order marks, trim the text, and make each run of white space one space."""
    return " ".join(re.sub("[\u200b\ufeff]", "", text).split())


def readable(text: str) -> str:
    """Do as `visible` does, but remove every unseen character, and compose accents.

    V4 and ADDRESS keep to `visible`, since their stored runs were split by what it gives.
    """
    return unicodedata.normalize("NFC", " ".join(re.sub(f"[{UNSEEN}]", "", text).split()))
