"""An items file's table, from separated values or from JSON lines."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile, readable
from ..inputs.tables import NoHeader, column_name, doubled, read_sheet

MAX_ROWS, MAX_COLUMNS = 500_000, 200


@dataclass(frozen=True)
class Rows:
    path: Path
    layout: Sequence[str]  # the columns that say what kind of table it is
    titles: list[str]  # the header, as it was typed
    cells: dict[int, list[str]]  # by the row's number in a spreadsheet

    @classmethod
    def read(cls, file: TextFile, layouts: Sequence[Sequence[str]]) -> Rows:
        """Raises NoHeader if it has none of the layouts."""
        if file.text.lstrip().startswith("{"):
            titles, cells = _json_lines(file)
            if not (fitting := [each for each in layouts if {*each} <= {*map(column_name, titles)}]):
                raise NoHeader(f"{file.path} lacks the keys {', '.join(layouts[0])}.")
            layout, problems = fitting[0], []
        else:
            sheet = read_sheet(file, *layouts, most=MAX_ROWS, strict=True)
            layout, titles, cells, problems = sheet.columns, sheet.titles, sheet.rows, sheet.problems
        if sum(map(bool, titles)) > MAX_COLUMNS:
            raise Refusal(f"{file.path} is over the limit of {MAX_COLUMNS} columns. Delete some.")
        rows = cls(file.path, layout, titles, {number: [*map(readable, own)] for number, own in cells.items()})
        rows.refuse([*doubled(rows.header, layout), *problems])
        return rows

    @cached_property
    def header(self) -> list[str]:
        return [*map(column_name, self.titles)]

    @cached_property
    def _own_names(self) -> dict[int, str]:
        """Repeated and unnamed columns are named as pandas names them. An empty, unnamed one is left out."""
        names, seen = {}, Counter[str]()
        for index, title in enumerate(self.titles):
            if title or any(row[index] for row in self.cells.values()):
                names[index] = f"{title}.{seen[title]}" if title and seen[title] else title or f"Unnamed: {index}"
                seen[title] += 1
        return names

    def own(self, number: int, taken: str = "") -> dict[str, str]:
        """A row under the file's own names, but for one that the caller needs for a column of its own."""
        row = self.cells[number]
        return {f"column_{name}" if name == taken else name: row[index] for index, name in self._own_names.items()}

    def among(self, *names: str) -> list[str]:
        return [name for name in names if name in self.header]

    def title(self, name: str) -> str:
        return self.titles[self.header.index(name)]

    def filled(self, needed: Sequence[str]) -> dict[int, dict[str, str]]:
        """Each row by `column_name`, without any notes below the table. One that lacks a needed cell is refused."""
        found = {number: dict(zip(self.header[::-1], own[::-1], strict=True)) for number, own in self.cells.items()}
        numbers = [*found]
        counts = [sum(map(bool, self.cells[number])) for number in numbers]
        end = max((index + 1 for index, count in enumerate(counts) if count > 1), default=len(numbers))
        problems = []
        if end < len(numbers) and numbers[end] > numbers[end - 1] + 1:  # lone cells, set apart by a blank row
            for number in numbers[end:]:
                row = found.pop(number)
                if all(row[name] for name in needed):
                    problems.append(f"row {number} looks like a note below the table: delete it, or fill in its row")
        problems += [
            f"row {number} has no {', '.join(map(self.title, empty))}: fill it in, or delete the row if it is a note"
            for number, row in found.items()
            if (empty := [name for name in needed if not row[name]])
        ]
        self.refuse(problems)
        return found

    def refuse(self, problems: Sequence[str]) -> None:
        refuse_any(f"{self.path} cannot be used:", problems)


def _json_lines(file: TextFile) -> tuple[list[str], dict[int, list[str]]]:
    lines = {}
    for number, line in enumerate(file.text.split("\n"), 1):
        try:
            if line.strip():
                lines[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise Refusal(f"{file.path}: line {number} is not valid JSON. Each line must be one object.") from None
    titles = [*dict.fromkeys(key for own in lines.values() for key in own)]
    if len(titles) > MAX_COLUMNS or len(lines) > MAX_ROWS:
        raise Refusal(f"{file.path} is over the limit of {MAX_COLUMNS} keys or {MAX_ROWS:,} lines. Split it.")
    return titles, {n: ["" if own.get(key) is None else str(own[key]) for key in titles] for n, own in lines.items()}
