"""Read tables as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence

from ..errors import Refusal, refuse_any
from .files import TextFile, visible

MAX_ROWS = 2_000
MAX_CELL = 500
_SEPARATORS = ",;\t|"


def column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", visible(text).casefold())


def read_table(file: TextFile, *layouts: Sequence[str], optional: Sequence[str] = ()) -> dict[int, dict[str, str]]:
    """Rows by their number in a spreadsheet, with the columns of the first layout that the header holds.

    Titles above the header, blank rows, repeated headers and other columns are passed over.
    """
    rows, start, columns = _find_header(file, layouts)
    header = [column_name(cell) for cell in rows[start]]
    wanted = [*columns, *(name for name in optional if name in header)]
    problems = [f"the header has two columns named {name}" for name in wanted if header.count(name) > 1]
    table = {}
    for number, row in enumerate(rows[start + 1 :], start + 2):
        cells = [visible(cell) for cell in row]
        if not any(cells) or [column_name(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            problems.append(f"row {number} has more cells than the header: quote any text with a separator in it")
        cells += [""] * len(header)
        table[number] = {name: cells[header.index(name)] for name in wanted}
        if empty := [name for name in columns if not table[number][name]]:
            problems.append(f"row {number} has no {', '.join(empty)}: fill it in, or delete the row")
        if any(len(cell) > MAX_CELL for cell in table[number].values()):
            problems.append(f"row {number} has a cell over the limit of {MAX_CELL} characters")
        if len(table) > MAX_ROWS:
            raise Refusal(f"{file.path} is over the limit of {MAX_ROWS} rows. Split it into several runs.")
    if not table:
        problems.append("there are no rows below the header")
    refuse_any(f"{file.path} cannot be used:", problems)
    return table


def _find_header(file: TextFile, layouts: Sequence[Sequence[str]]) -> tuple[list[list[str]], int, Sequence[str]]:
    text, missing = file.text, list(layouts[0])
    for separator in _SEPARATORS:
        try:
            rows = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise Refusal(f"{file.path} is not a table ({error}). Look for an unclosed quotation mark.") from None
        for start, row in enumerate(rows[:100]):
            names = {column_name(cell) for cell in row}
            for columns in layouts:
                absent = [name for name in columns if name not in names]
                if not absent:
                    _refuse_unclosed_quotes(file, rows, start, separator, columns)
                    return rows, start, columns
                missing = min(missing, absent, key=len)
    raise Refusal(
        f"{file.path} has no header row with the column{'s' * (len(missing) > 1)} {', '.join(missing)}. "
        f"It needs: {','.join(layouts[0])}"
    )


def _refuse_unclosed_quotes(
    file: TextFile, rows: list[list[str]], start: int, separator: str, columns: Sequence[str]
) -> None:
    """An unclosed quote swallows the rows after it into one cell, which would drop them silently."""
    for number, row in enumerate(rows[start:], start + 1):
        if any(line.count(separator) >= len(columns) - 1 for cell in row for line in cell.split("\n")[1:]):
            raise Refusal(f"{file.path}: row {number} has an unclosed quotation mark. Close or remove it.")


def repeats(values: dict[int, str], what: str) -> list[str]:
    """A problem for each row whose value, in any letter case, stood in an earlier row."""
    first: dict[str, int] = {}
    return [
        f"row {number} repeats the {what} {value!r} of row {first[value.casefold()]}"
        for number, value in values.items()
        if first.setdefault(value.casefold(), number) != number
    ]
