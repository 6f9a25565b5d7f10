"""An items file's table, from separated values or from JSON lines."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from patchstudy.analysis.columns import free_names

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile, readable
from ..inputs.tables import NoHeader, Sheet, column_name, doubled, read_sheet
from ..inputs.text import Cell, Rule, Unclear
from .text import text_of

MAX_ROWS, MAX_COLUMNS = 500_000, 200


@dataclass(frozen=True)
class Rows:
    path: Path
    sheet: Sheet
    cells: dict[int, list[str]]  # as labels, by the row's number in a spreadsheet
    rule: Rule

    @classmethod
    def read(cls, file: TextFile, layouts: Sequence[Sequence[str]], rule: Rule) -> Rows:
        """Raises NoHeader if it has none of the layouts."""
        if file.text.lstrip().startswith("{"):
            sheet = _json_lines(file, layouts, rule)
        else:
            sheet = read_sheet(file, *layouts, most=MAX_ROWS, prose=True, verbatim=rule is Rule.EXACT)
        if sum(map(bool, sheet.titles)) > MAX_COLUMNS:
            raise Refusal(f"{file.path} is over the limit of {MAX_COLUMNS} columns. Delete some.")
        rows = cls(file.path, sheet, {number: [*map(readable, row)] for number, row in sheet.rows.items()}, rule)
        rows.refuse([*doubled(rows.header, rows.layout), *sheet.problems])
        return rows

    @property
    def layout(self) -> Sequence[str]:
        """The columns that say what kind of table it is."""
        return self.sheet.columns

    @property
    def header(self) -> list[str]:
        return self.sheet.header

    @property
    def titles(self) -> list[str]:
        """The header, as it was typed."""
        return self.sheet.titles

    def text(self, number: int, column: str) -> str:
        """A sentence or a passage."""
        cell = self.sheet.cell(number, self.header.index(column))
        filled = [text for text in self.sheet.rows[number] if text.strip()]
        if len(filled) > 1 and all(text != text.strip() for text in filled):  # so the spaces are plainly stray
            cell = replace(cell, is_quoted=False)
        return self._read(cell, number, column)

    def piece(self, number: int, column: str) -> str:
        """A word or a region, whose spacing comes from the join."""
        cell = self.sheet.cell(number, self.header.index(column))
        return self._read(replace(cell, is_quoted=False), number, column)

    def _read(self, cell: Cell, number: int, column: str) -> str:
        try:
            text = text_of(cell, self.rule)
        except Unclear as doubt:
            raise Refusal(f"{self.path}: the {self.title(column)} in row {number} is unclear, since {doubt}.") from None
        return text.replace("\\'", "'") if self._has_stray_backslashes else text

    @cached_property
    def _has_stray_backslashes(self) -> bool:
        """The SAP benchmark's files do, and its own scores leave them out."""
        return self.rule is not Rule.EXACT and any(name.startswith("disambposition") for name in self.header)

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
        row = {name: self._carried(number, index) for index, name in self._own_names.items()}
        return dict(zip(free_names(row, [taken]), row.values(), strict=True)) if taken in row else row

    def _carried(self, number: int, index: int) -> str:
        written = self.sheet.rows[number][index].strip()
        return written if "\n" in written and self.rule is not Rule.FORMAT_2 else self.cells[number][index]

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


def _json_lines(file: TextFile, layouts: Sequence[Sequence[str]], rule: Rule) -> Sheet:
    as_written = None if rule is Rule.FORMAT_2 else str  # or else the item 1.10 would become 1.1
    lines = {}
    for number, line in enumerate((file.verbatim if rule is Rule.EXACT else file.text).split("\n"), 1):
        try:
            if line.strip():
                lines[number] = {**json.loads(line, parse_float=as_written)}
        except (ValueError, TypeError, RecursionError):
            raise Refusal(f"{file.path}: line {number} is not valid JSON. Each line must be one object.") from None
    titles = [*dict.fromkeys(key for line in lines.values() for key in line)]
    if len(titles) > MAX_COLUMNS or len(lines) > MAX_ROWS:
        raise Refusal(f"{file.path} is over the limit of {MAX_COLUMNS} keys or {MAX_ROWS:,} lines. Split it.")
    header = [*map(column_name, titles)]
    if not (fitting := [layout for layout in layouts if {*layout} <= {*header}]):
        raise NoHeader(f"{file.path} lacks the keys {', '.join(layouts[0])}.")
    rows, quoted, faults = {}, set(), {}
    for number, entry in lines.items():
        values = [entry.get(key) for key in titles]
        rows[number] = ["" if value is None else str(value) for value in values]
        for index, value in enumerate(values):
            if isinstance(value, list | dict):
                faults[number, index] = "it is a list or an object, and not text: join its words"
            elif isinstance(value, str) and value != value.strip():
                quoted.add((number, index))
    return Sheet(header, fitting[0], rows, [], titles, quoted, faults)
