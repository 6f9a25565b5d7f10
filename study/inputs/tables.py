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
from .text import Cell
from .workbook import Place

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
    quoted: set[Place]  # the cells with white space at an edge, inside their quotation marks
    faults: dict[Place, str]  # a workbook's cells that cannot serve as text

    def cell(self, row: int, index: int) -> Cell:
        return Cell(self.rows[row][index], (row, index) in self.quoted, self.faults.get((row, index), ""))


class NoHeader(Refusal):
    """The file has none of the layouts."""


def read_sheet(
    file: TextFile, *layouts: Sequence[str], most: int = MAX_ROWS, prose: bool = False, verbatim: bool = False
) -> Sheet:
    """Titles above the header, blank rows and repeated headers are passed over.

    Cells of `prose` may hold quotation marks of their own. `verbatim` keeps their line endings and accents as stored.
    """
    text = file.text
    separator, start, titles, columns = _find_header(file, text, layouts)
    header, below = [*map(column_name, titles)], text.split("\n", start)[-1]
    lines = io.StringIO(file.verbatim if verbatim else text, newline="").readlines()
    if prose and separator == "\t" and _quotes_are_text(below, file.format_version):
        every: Iterator[tuple[list[str], str]] = ((line.rstrip("\r\n").split("\t"), "") for line in lines)
    else:
        every = _rows(file, lines, separator)
        if file.format_version >= 3:  # older runs were frozen with what the lenient parser made of such cells
            _refuse_stray_quotes(file, below, separator, start)
    rows, quoted, problems = {}, set[Place](), []
    for number, (row, written) in itertools.islice(enumerate(every, 1), start + 1, None):
        if not visible("".join(row)) or _repeats_the_header(row, header, file.format_version):
            continue
        if visible("".join(row[len(header) :])):
            problems.append(f"row {number} has more cells than the header: quote any text with a separator in it")
        rows[number] = (row + [""] * len(header))[: len(header)]
        quoted.update((number, index) for index in _quoted_with_spaces(row, written))
        if len(rows) > most:
            raise Refusal(f"{file.path} is over the limit of {most} rows. Split it into several runs.")
    if not rows:
        problems.append("there are no rows below the header")
    return Sheet(header, columns, rows, problems, [*map(visible, titles)], quoted, dict(file.faults))


def _repeats_the_header(row: list[str], header: list[str], format_version: int) -> bool:
    """In a table of one column, a row that has the header's word is text."""
    if format_version >= 3 and sum(map(bool, header)) == 1:
        return False
    return column_name(row[0]) == header[0] and [*map(column_name, row)] == header


def _quoted_with_spaces(row: list[str], written: str) -> list[int]:
    spaced = ((index, cell.replace('"', '""')) for index, cell in enumerate(row) if cell != cell.strip())
    return [index for index, cell in spaced if f'"{cell}"' in written]


def read_table(file: TextFile, *layouts: Sequence[str], optional: Sequence[str] = ()) -> dict[int, dict[str, str]]:
    """Rows by their number in a spreadsheet, with the columns of the first layout that the header holds."""
    sheet, table = read_sheet(file, *layouts), {}
    wanted = [*sheet.columns, *(name for name in optional if name in sheet.header)]
    problems = [*doubled(sheet.header, wanted), *sheet.problems]
    for number, row in sheet.rows.items():
        table[number] = {name: visible(row[sheet.header.index(name)]) for name in wanted}
        if empty := [name for name in sheet.columns if not table[number][name]]:
            problems.append(f"row {number} has no {', '.join(empty)}: fill it in, or delete the row")
        problems += filter(None, (sheet.cell(number, sheet.header.index(name)).fault for name in wanted))
        if any(len(cell) > MAX_CELL for cell in table[number].values()):
            problems.append(f"row {number} has a cell over the limit of {MAX_CELL} characters")
    refuse_any(f"{file.path} cannot be used:", problems)
    return table


def doubled(header: list[str], wanted: Sequence[str]) -> list[str]:
    return [f"the header has two columns named {name}" for name in wanted if header.count(name) > 1]


def _rows(file: TextFile, lines: list[str], separator: str) -> Iterator[tuple[list[str], str]]:
    """Each row's cells, and the row as it is written. Spaces before a cell are kept, unless it is quoted."""
    padded, exact = (csv.reader(lines, delimiter=separator, skipinitialspace=skip) for skip in (True, False))
    first_line = 0
    try:
        for row in padded:
            with_spaces = next(exact, [])
            is_same = [*map(str.strip, with_spaces)] == [*map(str.strip, row)]
            yield with_spaces if is_same else row, "".join(lines[first_line : padded.line_num])
            first_line = padded.line_num
    except csv.Error as error:
        raise Refusal(f"{file.path} is not a table ({error}). Look for an unclosed quotation mark.") from None


def _find_header(
    file: TextFile, text: str, layouts: Sequence[Sequence[str]]
) -> tuple[str, int, list[str], Sequence[str]]:
    """The separator, the header's index and cells, and the layout that it holds."""
    missing, opening = list(layouts[0]), io.StringIO(text[:100_000]).readlines()
    for separator in _SEPARATORS:
        above: list[int] = []
        for start, (row, _) in enumerate(itertools.islice(_rows(file, opening, separator), 100)):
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


def _quotes_are_text(table: str, format_version: int) -> bool:
    """In a tab-separated file, quotation marks belong to the text unless they stand as a program would put them."""
    if format_version >= 3 and _has_cells_of_several_lines(table):
        return False
    cells = re.findall(r'(?:^|(?<=\t))(?:("(?:[^"\t]|"")*")(?=\t|$)|([^\t\n]*))', table, re.M)
    quoted, bare = [cell for cell, _ in cells if cell], [cell for _, cell in cells]
    if any('"' in cell for cell in bare) or not quoted:
        return True
    if '"' in table.partition("\n")[0] or any('""' in cell[1:-1] for cell in quoted):
        return False
    # Spreadsheets quote just the cells that hold a comma or a line break.
    return any("," in cell for cell in bare) or not all(re.search("[,\n]", cell) or cell == '""' for cell in quoted)


def _has_cells_of_several_lines(table: str) -> bool:
    """Whether its lines have unequal numbers of tabs, and yet the parser finds rows of equal length."""
    if len({line.count("\t") for line in table.split("\n") if line}) == 1:
        return False
    try:
        return len({len(row) for row in csv.reader(io.StringIO(table), delimiter="\t", strict=True) if row}) == 1
    except csv.Error:
        return False


def _refuse_stray_quotes(file: TextFile, table: str, separator: str, start: int) -> None:
    """The lenient parser would drop such marks, or swallow the rows after one, without a word."""
    unpadded = re.sub('"[ \xa0]+(?![ \xa0"])', '"', table)
    reader = csv.reader(io.StringIO(unpadded), delimiter=separator, skipinitialspace=True, strict=True)
    rows_read = 0
    try:
        for _ in reader:
            rows_read += 1
    except csv.Error:
        raise Refusal(
            f"{file.path}: row {start + rows_read + 1} has an unclosed quotation mark, or a cell that goes on after "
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
