"""A table that was published in another layout, as ours. A run keeps only this CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.files import MAX_LARGE_BYTES, TextFile

Row = dict[str, str]  # by our columns' names


@dataclass(frozen=True)
class Converted(TextFile):
    """Its text is exactly what its authors' code gives a model."""

    direction: str = ""  # the only one that has a meaning, if its source has no answer of its own
    presumes_gpt2: bool = False  # its `idx_tokenizer` is ours, since the file did not say whose ids it has

    @classmethod
    def of(cls, path: Path, rows: Sequence[Row], direction: str = "", presumes_gpt2: bool = False) -> Converted:
        table = io.StringIO()
        columns = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        data = table.getvalue().encode()
        if len(data) > MAX_LARGE_BYTES:
            raise Refusal(f"{path} is over the limit of {MAX_LARGE_BYTES // 10**6} MB as a table. Keep fewer pairs.")
        return cls(path, data, direction=direction, presumes_gpt2=presumes_gpt2)


def unmarked(text: str) -> str:
    """A prompt's cell that marks no region: its braces are doubled."""
    return text.replace("{", "{{").replace("}", "}}")
