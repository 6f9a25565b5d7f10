"""Read tables as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from patchstudy.analysis.formats import Rules

from ..errors import Refusal, refuse_any
from . import quotes
from .files import TextFile, visible
from .text import Cell
from .workbook import Place

MAX_ROWS = 2_000
MAX_CELL = 500
_SEPARATORS = ",;\t|"


def column_name(text: str) -> str:
    """Give a title as columns are named here: in lower case, with _ for each run of spaces, hyphens and _."""
    return re.sub(r"[\s_-]+", "_", visible(text).casefold())


@dataclass(frozen=True)
class Sheet:
    """A table as it was read, before any meaning is given to its columns."""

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


class _Header(NamedTuple):
    separator: str
    rows_above: int
    lines_above: int  # more than the rows, if a title has several lines
    titles: list[str]
    layout: Sequence[str]


def read_sheet(
    file: TextFile, *layouts: Sequence[str], most: int = MAX_ROWS, prose: bool = False, verbatim: bool = False
) -> Sheet:
    """Read a table of up to `most` rows, whose header holds one of the `layouts`: each a list of column names.

    Titles above the header, blank rows and repeated headers are passed over. Cells of `prose` may hold quotation marks
    of their own. `verbatim` keeps their line endings and accents as stored.
    """
    found = _find_header(file, layouts)
    header = [column_name(title) for title in found.titles]
    numbered = enumerate(_every_row(file, found, prose, verbatim), 1)
    # Older runs were frozen with the header's row as one like any other, passed over only if it repeats the header.
    skipped = found.rows_above + 1 if file.rules.parses_tables_strictly else found.rows_above
    rows = {}
    quoted: set[Place] = set()
    problems = []
    for number, (row, written) in itertools.islice(numbered, skipped, None):
        if not visible("".join(row)) or _repeats_the_header(row, header, file.rules):
            continue
        if visible("".join(row[len(header) :])):
            problems.append(f"row {number} has more cells than the header: quote any text with a separator in it")
        rows[number] = (row + [""] * len(header))[: len(header)]
        quoted.update((number, index) for index in quotes.with_edge_spaces(row, written))
        if len(rows) > most:
            raise Refusal(f"{file.path} is over the limit of {most} rows. Split it into several runs.")
    if not rows:
        problems.append("there are no rows below the header")
    titles = [visible(title) for title in found.titles]
    return Sheet(header, found.layout, rows, problems, titles, quoted, dict(file.faults))


def has_header(file: TextFile, *layouts: Sequence[str]) -> bool:
    """Whether a file has a header that holds one of the `layouts`."""
    try:
        _find_header(file, layouts)
    except NoHeader:
        return False
    return True


def _every_row(file: TextFile, header: _Header, prose: bool, verbatim: bool) -> Iterator[tuple[list[str], str]]:
    """Split the whole file into rows. Each comes with its source, which is empty where quotes enclose no cells."""
    text = file.text
    first_line = header.lines_above if file.rules.parses_tables_strictly else header.rows_above
    table = text.split("\n", first_line)[-1]
    lines = io.StringIO(file.verbatim if verbatim else text, newline="").readlines()
    if prose and header.separator == "\t" and quotes.are_text(table, file.rules):
        blanks_for_titles = [""] * header.rows_above
        return ((line.rstrip("\r\n").split("\t"), "") for line in blanks_for_titles + lines[first_line:])
    if file.rules.parses_tables_strictly:  # older runs were frozen with what the lenient parser made of such cells
        quotes.refuse_stray(file, table, header.separator, header.rows_above)
    return _parse(file, lines, header.separator)


def _repeats_the_header(row: list[str], header: list[str], rules: Rules) -> bool:
    """Whether a row is the header again. In a table of one column, a row that has the header's word is text."""
    if rules.parses_tables_strictly and sum(map(bool, header)) == 1:
        return False
    return column_name(row[0]) == header[0] and [*map(column_name, row)] == header


def read_table(file: TextFile, *layouts: Sequence[str], optional: Sequence[str] = ()) -> dict[int, dict[str, str]]:
    """Read a table of short cells, and refuse with all its problems at once.

    Gives the rows by their number in a spreadsheet. Each has the columns of the first layout that the header holds,
    which must be filled in, and any of the `optional` ones.
    """
    sheet = read_sheet(file, *layouts)
    wanted = [*sheet.columns, *(name for name in optional if name in sheet.header)]
    problems = [*doubled(sheet.header, wanted), *sheet.problems]
    table = {}
    for number in sheet.rows:
        cells = {name: sheet.cell(number, sheet.header.index(name)) for name in wanted}
        row = {name: visible(cell.text) for name, cell in cells.items()}
        empty = [name for name in sheet.columns if not row[name]]
        if empty:
            problems.append(f"row {number} has no {', '.join(empty)}: fill it in, or delete the row")
        problems += [cell.fault for cell in cells.values() if cell.fault]
        if any(len(text) > MAX_CELL for text in row.values()):
            problems.append(f"row {number} has a cell over the limit of {MAX_CELL} characters")
        table[number] = row
    refuse_any(f"{file.path} cannot be used:", problems)
    return table


def doubled(header: list[str], wanted: Sequence[str]) -> list[str]:
    """Give a problem for each wanted column that the header has more than once."""
    return [f"the header has two columns named {name}" for name in wanted if header.count(name) > 1]


def _parse(file: TextFile, lines: list[str], separator: str) -> Iterator[tuple[list[str], str]]:
    """Yield each row's cells, and the row as it is written.

    The parser sees that the cell in `a, "b"` is quoted only if it skips the spaces before cells. So each row is parsed
    both ways, and keeps its spaces if they are all that differs.
    """
    skipping = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    keeping = csv.reader(lines, delimiter=separator)
    first_line = 0
    try:
        for row in skipping:
            row_lines = lines[first_line : skipping.line_num]
            if file.rules.parses_tables_strictly:  # older runs were frozen with one reader, which may fall out of step
                keeping = csv.reader(row_lines, delimiter=separator)
            with_spaces = next(keeping, [])
            is_same = [cell.strip() for cell in with_spaces] == [cell.strip() for cell in row]
            yield (with_spaces if is_same else row), "".join(row_lines)
            first_line = skipping.line_num
    except csv.Error as error:
        raise Refusal(f"{file.path} is not a table ({error}). Look for an unclosed quotation mark.") from None


def _find_header(file: TextFile, layouts: Sequence[Sequence[str]]) -> _Header:
    """Try each separator on the first rows, until one row holds a layout. Raises NoHeader."""
    opening = io.StringIO(file.text[:100_000]).readlines()
    fewest_missing = list(layouts[0])
    for separator in _SEPARATORS:
        widths_above: list[int] = []  # how many cells each earlier row fills, if any
        lines_above = 0
        for index, (row, written) in enumerate(itertools.islice(_parse(file, opening, separator), 100)):
            names = [column_name(cell) for cell in row]
            width = sum(map(bool, names))
            only_titles_above = len(widths_above) <= 5 and max(widths_above, default=0) < max(2, width)
            for layout in layouts:
                missing = [name for name in layout if name not in names]
                # A short layout's names may also be words in a row, but then more than titles would stand above it.
                if not missing and (len(layout) > 2 or only_titles_above):
                    # One column is read as tab-separated, so that its text may hold commas.
                    return _Header("\t" if len(row) == 1 else separator, index, lines_above, row, layout)
                if 0 < len(missing) < len(fewest_missing):
                    fewest_missing = missing
            lines_above += written.count("\n")
            if width:
                width_by_tabs = "".join(row).strip().count("\t") + 1
                widths_above.append(max(width, width_by_tabs))
    columns = "columns" if len(fewest_missing) > 1 else "column"
    raise NoHeader(
        f"{file.path} has no header row with the {columns} {', '.join(fewest_missing)}. "
        f"It needs: {','.join(layouts[0])}"
    )


def repeats(values: dict[int, str], what: str) -> list[str]:
    """Give a problem for each row whose value, in any letter case, stood in an earlier row."""
    first_rows: dict[str, int] = {}
    problems = []
    for number, value in values.items():
        first_row = first_rows.setdefault(value.casefold(), number)
        if first_row != number:
            problems.append(f"row {number} repeats the {what} {value!r} of row {first_row}")
    return problems
