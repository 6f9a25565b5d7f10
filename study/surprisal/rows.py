"""An items file's table, from separated values or from JSON lines."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from patchstudy.analysis.columns import free_names

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile, readable
from ..inputs.tables import NoHeader, Sheet, column_name, doubled, read_sheet
from ..inputs.text import Cell, Rule, Unclear
from .text import text_of

MAX_ROWS = 500_000
MAX_COLUMNS = 200
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # a surrogate that JSON's parser found no partner for


@dataclass(frozen=True)
class Rows:
    """A table whose cells can be read as text for the model, by the rule, or as labels."""

    path: Path
    sheet: Sheet
    cells: dict[int, list[str]]  # as labels, by the row's number in a spreadsheet
    rule: Rule

    @classmethod
    def read(cls, file: TextFile, layouts: Sequence[Sequence[str]], rule: Rule) -> Rows:
        """Read a table that has one of the layouts: each a list of column names. Raises NoHeader if it has none."""
        if file.text.lstrip().startswith("{"):
            sheet = _json_lines(file, layouts, rule)
        else:
            sheet = read_sheet(file, *layouts, most=MAX_ROWS, prose=True, verbatim=rule is Rule.EXACT)
        if sum(map(bool, sheet.titles)) > MAX_COLUMNS:
            raise Refusal(f"{file.path} is over the limit of {MAX_COLUMNS} columns. Delete some.")
        labels = {number: [*map(readable, row)] for number, row in sheet.rows.items()}
        rows = cls(file.path, sheet, labels, rule)
        rows.refuse([*doubled(rows.header, rows.layout), *sheet.problems])
        return rows

    @property
    def layout(self) -> Sequence[str]:
        """The columns that say what kind of table it is."""
        return self.sheet.columns

    @property
    def header(self) -> list[str]:
        return self.sheet.header

    def text(self, number: int, column: str) -> str:
        """Read a cell as a sentence or a passage."""
        cell = self.sheet.cell(number, self.header.index(column))
        if self._is_padded(number):
            cell = replace(cell, is_quoted=False)
        return self._read(cell, number, column)

    def _is_padded(self, number: int) -> bool:
        """Whether all of a row's filled cells have white space at an edge, a label among them. Then it is stray."""
        cells = zip(self.header, self.sheet.rows[number], strict=True)
        filled = [(name, text) for name, text in cells if text.strip()]
        has_label = any(name == "item" or name not in self.layout for name, _ in filled)
        return len(filled) > 1 and has_label and all(text != text.strip() for _, text in filled)

    def piece(self, number: int, column: str) -> str:
        """Read a cell as a word or a region, whose spacing comes from the join."""
        cell = self.sheet.cell(number, self.header.index(column))
        # To the parser, a quote, a word and a quote on three lines are one cell. Trimming it would lose the quotes.
        is_between_lone_quotes = len(self.header) == 1 and cell.text.startswith("\n") and cell.text.endswith("\n")
        if is_between_lone_quotes and self.rule is Rule.WORDS:
            remedy = "if those quotation marks are text, save the table with tabs and a column of positions"
            self.refuse([f"row {number} has a word of several lines, {cell.text!r:.40}: {remedy}"])
        return self._read(replace(cell, is_quoted=False), number, column)

    def _read(self, cell: Cell, number: int, column: str) -> str:
        """Give a cell's text by the rule, or refuse with its row and column."""
        try:
            text = text_of(cell, self.rule)
        except Unclear as doubt:
            raise Refusal(f"{self.path}: the {self.title(column)} in row {number} is unclear, since {doubt}.") from None
        return text.replace("\\'", "'") if self._has_stray_backslashes else text

    @cached_property
    def _has_stray_backslashes(self) -> bool:
        """Whether this is a SAP benchmark file. Its own scores leave out the backslashes before its apostrophes."""
        if self.rule in (Rule.EXACT, Rule.FORMAT_2):  # the one keeps them, and the other drops them in every file
            return False
        return any(name.startswith("disambposition") for name in self.header)

    @cached_property
    def _carried_names(self) -> dict[int, str]:
        """The name under which each column goes into the results, by its index.

        Repeated and unnamed columns are named as pandas names them. An empty, unnamed one is left out.
        """
        names = {}
        seen = Counter[str]()
        for index, title in enumerate(self.sheet.titles):
            if title:
                names[index] = f"{title}.{seen[title]}" if seen[title] else title
                seen[title] += 1
            elif any(row[index] for row in self.cells.values()):
                names[index] = f"Unnamed: {index}"
        return names

    def result_columns(self, number: int, reserved: str = "") -> dict[str, str]:
        """Give a row as it is carried into the results, by the file's column names. A `reserved` name is changed."""
        row = {name: self._carried_cell(number, index) for index, name in self._carried_names.items()}
        if reserved not in row:
            return row
        return dict(zip(free_names(row, [reserved]), row.values(), strict=True))

    def _carried_cell(self, number: int, index: int) -> str:
        """Give a cell as it goes into the results: as a label, unless it has several lines."""
        written = self.sheet.rows[number][index].strip()
        return written if "\n" in written and self.rule is not Rule.FORMAT_2 else self.cells[number][index]

    def columns_present(self, *names: str) -> list[str]:
        """Give those of the names that the header has."""
        return [name for name in names if name in self.header]

    def title(self, name: str) -> str:
        return self.sheet.titles[self.header.index(name)]

    def complete_rows(self, needed: Sequence[str]) -> dict[int, dict[str, str]]:
        """Give each row's labels by `column_name`, without any notes below the table.

        Refuses a row that lacks a needed cell, and a note that has them all and so may be meant as a row.
        """
        # Backwards, so that the first of two columns with one name is kept.
        found = {number: dict(zip(self.header[::-1], row[::-1], strict=True)) for number, row in self.cells.items()}
        problems = []
        for number in self._notes():
            note = found.pop(number)
            if all(note[name] for name in needed):
                problems.append(f"row {number} looks like a note below the table: delete it, or fill in its row")
        for number, row in found.items():
            empty = [self.title(name) for name in needed if not row[name]]
            if empty:
                problems.append(
                    f"row {number} has no {', '.join(empty)}: fill it in, or delete the row if it is a note"
                )
        self.refuse(problems)
        return found

    def _notes(self) -> list[int]:
        """Find the rows that are notes below the table: lone cells, set apart from it by a blank row."""
        full_rows = [number for number, row in self.cells.items() if sum(map(bool, row)) > 1]
        if not full_rows or full_rows[-1] + 1 in self.cells:
            return []
        return [number for number in self.cells if number > full_rows[-1]]

    def refuse(self, problems: Sequence[str]) -> None:
        refuse_any(f"{self.path} cannot be used:", problems)


def _json_lines(file: TextFile, layouts: Sequence[Sequence[str]], rule: Rule) -> Sheet:
    """Read a JSON object on each line as a table, with a column for each key. Raises NoHeader."""
    objects = _json_objects(file, rule)
    titles = [*dict.fromkeys(key for entry in objects.values() for key in entry)]
    if len(titles) > MAX_COLUMNS or len(objects) > MAX_ROWS:
        raise Refusal(f"{file.path} is over the limit of {MAX_COLUMNS} keys or {MAX_ROWS:,} lines. Split it.")
    header = [column_name(title) for title in titles]
    fitting = [layout for layout in layouts if set(layout) <= set(header)]
    if not fitting:
        raise NoHeader(f"{file.path} lacks the keys {', '.join(layouts[0])}.")
    rows = {}
    quoted = set()
    faults = {}
    for number, entry in objects.items():
        values = [entry.get(key) for key in titles]
        rows[number] = ["" if value is None else str(value) for value in values]
        for index, value in enumerate(values):
            if isinstance(value, list | dict):
                faults[number, index] = "it is a list or an object, and not text: join its words"
            elif isinstance(value, str) and value != value.strip():
                quoted.add((number, index))
    return Sheet(header, fitting[0], rows, [], titles, quoted, faults)


def _json_objects(file: TextFile, rule: Rule) -> dict[int, dict[str, Any]]:
    """Parse each line that is not blank, by its number."""
    options: dict[str, Any] = {}
    if rule is not Rule.FORMAT_2:
        options["parse_float"] = str  # or else the item 1.10 would become 1.1
        options["parse_constant"] = lambda name: None if name == "NaN" else float(name)  # NaN is a missing value
    text = file.verbatim if rule is Rule.EXACT else file.text
    objects = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            objects[number] = {**json.loads(line, **options)}
        except (ValueError, TypeError, RecursionError):
            raise Refusal(f"{file.path}: line {number} is not valid JSON. Each line must be one object.") from None
        if rule is not Rule.FORMAT_2 and any(
            _HALF_A_CHARACTER.search(str(value)) for value in objects[number].values()
        ):
            raise Refusal(f"{file.path}: line {number} has half of a character, such as a cut emoji. Delete it.")
    return objects
