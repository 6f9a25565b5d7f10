"""Text files, kept byte for byte and read as UTF-8."""

from __future__ import annotations

import io
import re
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ..errors import Refusal

MAX_BYTES = 5_000_000
MAX_LARGE_BYTES = 20_000_000  # a table of pairs or of sentences, and what a run derives from one
# Control characters, soft hyphens and direction marks. Joiners stay, since Persian and emoji spell with them.
UNSEEN = "\x01-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"


@dataclass(frozen=True)
class TextFile:
    path: Path
    data: bytes

    @classmethod
    def read(cls, path: Path, limit: int = MAX_BYTES) -> TextFile:
        try:
            with path.open("rb") as file:
                data = file.read(limit + 1)
        except OSError as error:
            raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if len(data) > limit:
            raise Refusal(f"{path} is over the limit of {limit // 10**6} MB. Is it the right file?")
        return cls(path, _sheet_as_csv(path, data, limit) if path.suffix.lower() == ".xlsx" else data)

    @property
    def text(self) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8-sig").read()
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise Refusal(
                f'{self.path} is not UTF-8 text. Save it again as "CSV UTF-8" in Excel, '
                "or with the encoding UTF-8 in a text editor."
            )
        return unicodedata.normalize("NFC", text)

    @property
    def lines(self) -> list[str]:
        return [visible(line) for line in self.text.split("\n")]


def _sheet_as_csv(path: Path, data: bytes, limit: int) -> bytes:
    """A workbook is frozen as the text of its one sheet."""
    import pandas as pd

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > 10 * limit:
            raise Refusal(f"{path} unpacks to over the limit of {limit // 10**5} MB. Is it the right file?")
        sheets = pd.read_excel(io.BytesIO(data), sheet_name=None, header=None, dtype=str, na_filter=False)
    except (zipfile.BadZipFile, ValueError, KeyError, OSError, SyntaxError):
        raise Refusal(f'{path} is not an Excel workbook. Save it again as .xlsx, or as "CSV UTF-8".') from None
    if len(filled := {name: sheet for name, sheet in sheets.items() if not sheet.empty}) != 1:
        raise Refusal(f"{path} must have one sheet with cells, and has: {', '.join(filled) or 'none'}. Keep just one.")
    [sheet] = filled.values()
    if len(text := sheet.to_csv(index=False, header=False, lineterminator="\n").encode()) > limit:
        raise Refusal(f"{path} holds over the limit of {limit // 10**6} MB of text. Is it the right file?")
    return text


def visible(text: str) -> str:
    """Remove what cannot be seen on screen but changes the tokens."""
    return " ".join(re.sub("[\u200b\ufeff]", "", text).split())


def readable(text: str) -> str:
    """The same, thoroughly. V4 and ADDRESS keep to `visible`, since their stored runs were split by what it gives."""
    return unicodedata.normalize("NFC", " ".join(re.sub(f"[{UNSEEN}]", "", text).split()))
