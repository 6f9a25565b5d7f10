"""Read tables as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import Refusal, refuse_any
from .files import TextFile, visible

MAX_ROWS = 2_000
MAX_CELL = 500
_SEPARATORS = ",;\t|"


def column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", visible(text).casefold())


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    columns: Sequence[str]  # the layout that the header holds
    rows: dict[int, list[str]]  # by their number in a spreadsheet; as long as the header, with their white space
    problems: list[str]
    titles: list[str]  # the header, as it was typed


class NoHeader(Refusal):
    """The file has none of the layouts."""


def read_sheet(file: TextFile, *layouts: Sequence[str], most: int = MAX_ROWS, strict: bool = False) -> Sheet:
    """Titles above the header, blank rows and repeated headers are passed over. `strict` is about quotation marks."""
    text = file.text
    separator, start, titles, columns = _find_header(file, text, layouts)
    header, literal = [*map(column_name, titles)], strict and separator == "\t" and _quotes_are_text(text, start)
    every = (line.split("\t") for line in text.split("\n")) if literal else _rows(file, text, separator)
    rows, problems = {}, []
    for number, row in itertools.islice(enumerate(every, 1), start, None):
        # An unclosed quote swallows the rows after it into one cell, which would drop them silently.
        if any(
            line.count(separator) >= (len(columns) - 1 or len(header) // 2)
            for cell in row
            for line in cell.split("\n")[1:]
        ):
            raise Refusal(
                f"{file.path}: row {number} has an unclosed quotation mark. Close or remove it. "
                "If its cell is meant to hold lines that look like rows, save the table with another separator."
            )
        if not visible("".join(row)) or (column_name(row[0]) == header[0] and [*map(column_name, row)] == header):
            continue
        if visible("".join(row[len(header) :])):
            problems.append(f"row {number} has more cells than the header: quote any text with a separator in it")
        rows[number] = (row + [""] * len(header))[: len(header)]
        if len(rows) > most:
            raise Refusal(f"{file.path} is over the limit of {most} rows. Split it into several runs.")
    if strict and not literal:  # stored runs of the other kinds may hold such cells, and must still open
        _refuse_stray_quotes(file, text, separator, start)
    return Sheet(
        header, columns, rows, problems if rows else ["there are no rows below the header"], [*map(visible, titles)]
    )


def read_table(file: TextFile, *layouts: Sequence[str], optional: Sequence[str] = ()) -> dict[int, dict[str, str]]:
    """Rows by their number in a spreadsheet, with the columns of the first layout that the header holds."""
    sheet, table = read_sheet(file, *layouts), {}
    wanted = [*sheet.columns, *(name for name in optional if name in sheet.header)]
    problems = [*doubled(sheet.header, wanted), *sheet.problems]
    for number, row in sheet.rows.items():
        table[number] = {name: visible(row[sheet.header.index(name)]) for name in wanted}
        if empty := [name for name in sheet.columns if not table[number][name]]:
            problems.append(f"row {number} has no {', '.join(empty)}: fill it in, or delete the row")
        if any(len(cell) > MAX_CELL for cell in table[number].values()):
            problems.append(f"row {number} has a cell over the limit of {MAX_CELL} characters")
    refuse_any(f"{file.path} cannot be used:", problems)
    return table


def doubled(header: list[str], wanted: Sequence[str]) -> list[str]:
    return [f"the header has two columns named {name}" for name in wanted if header.count(name) > 1]


def _rows(file: TextFile, text: str, separator: str) -> Iterator[list[str]]:
    """Spaces before a cell are kept, unless they would hide that it is quoted."""
    padded, exact = (
        csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=skip) for skip in (True, False)
    )
    try:
        for row in padded:
            own = next(exact, [])
            yield own if [*map(str.strip, own)] == [*map(str.strip, row)] else row
    except csv.Error as error:
        raise Refusal(f"{file.path} is not a table ({error}). Look for an unclosed quotation mark.") from None


def _find_header(
    file: TextFile, text: str, layouts: Sequence[Sequence[str]]
) -> tuple[str, int, list[str], Sequence[str]]:
    """The separator, the header's index and cells, and the layout that it holds."""
    missing, opening = list(layouts[0]), text[:100_000]
    for separator in _SEPARATORS:
        above: list[int] = []
        for start, row in enumerate(itertools.islice(_rows(file, opening, separator), 100)):
            names = [*map(column_name, row)]
            filled = sum(map(bool, names))
            for columns in layouts:
                # A short layout's names may also be words in a row, but then more than titles would stand above it.
                is_placed = len(columns) > 2 or (len(above) <= 5 and max(above, default=0) < max(2, filled))
                if not (absent := [name for name in columns if name not in names]) and is_placed:
                    return "\t" if len(row) == 1 else separator, start, row, columns
                missing = min(missing, absent or missing, key=len)
            above += [max(filled, "".join(row).strip().count("\t") + 1)] * bool(filled)
    raise NoHeader(
        f"{file.path} has no header row with the column{'s' * (len(missing) > 1)} {', '.join(missing)}. "
        f"It needs: {','.join(layouts[0])}"
    )


def _quotes_are_text(text: str, start: int) -> bool:
    """In a tab-separated file, quotation marks belong to the text unless they stand as a program would put them."""
    below = text.split("\n", start)[-1]
    cells = re.findall(r'(?:^|(?<=\t))(?:("(?:[^"\t]|"")*")(?=\t|$)|([^\t\n]*))', below, re.M)
    quoted, bare = [own for own, _ in cells if own], [own for _, own in cells]
    if any('"' in cell for cell in bare) or not quoted:
        return True
    if '"' in below.partition("\n")[0] or any('""' in cell[1:-1] for cell in quoted):
        return False
    # Spreadsheets quote just the cells that hold a comma or a line break.
    return any("," in cell for cell in bare) or not all(re.search("[,\n]", cell) or cell == '""' for cell in quoted)


def _refuse_stray_quotes(file: TextFile, text: str, separator: str, start: int) -> None:
    """A cell that opens with a quotation mark, and goes on after the closing one, would silently lose both."""
    below = text.split("\n", start)[-1]
    reader = csv.reader(
        io.StringIO(re.sub('"[ \xa0]+(?![ \xa0"])', '"', below)),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for _ in reader:
            pass
    except csv.Error:
        raise Refusal(
            f"{file.path}: line {start + reader.line_num} has an unclosed quotation mark, or a cell that goes on after "
            'its closing one. Put the whole cell in quotation marks, and double those inside it: """Go,"" she said".'
        ) from None


def repeats(values: dict[int, str], what: str) -> list[str]:
    """A problem for each row whose value, in any letter case, stood in an earlier row."""
    first: dict[str, int] = {}
    return [
        f"row {number} repeats the {what} {value!r} of row {first[value.casefold()]}"
        for number, value in values.items()
        if first.setdefault(value.casefold(), number) != number
    ]
