"""Text files, kept byte for byte and read as UTF-8."""

from __future__ import annotations

import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from ..errors import Refusal

MAX_BYTES = 5_000_000
MAX_LARGE_BYTES = 20_000_000  # a table of pairs, and what a run derives from one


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
        return cls(path, data)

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


def visible(text: str) -> str:
    """Remove what cannot be seen on screen but changes the tokens."""
    return " ".join(re.sub("[\u200b\ufeff]", "", text).split())
