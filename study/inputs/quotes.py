"""Quotation marks in a table: whether they enclose its cells or belong to its text, and which are stray."""

from __future__ import annotations

import csv
import io
import re

from patchstudy.analysis.formats import Rules

from ..errors import Refusal
from .files import TextFile

# One cell of a tab-separated table. It gives two groups, of which one is empty.
_CELL = re.compile(
    r"""
    (?:^|(?<=\t))                           # at a line's start, or after a tab
    (?: ("(?:[^"\t]|"")*")(?=\t|$)          # wholly in quotes, with those inside it doubled
      | ([^\t\n]*)                          # or else bare
    )
    """,
    re.MULTILINE | re.VERBOSE,
)
_PADDED_QUOTE = re.compile('"[ \xa0]+(?![ \xa0"])')  # a quote and all the spaces after it, unless a quote follows


def are_text(table: str, rules: Rules) -> bool:
    """Whether a tab-separated table's quotation marks belong to its text. `table` starts at the header.

    They do, unless they stand as a program would put them round cells.
    """
    if rules.parses_tables_strictly and _has_cells_of_several_lines(table):
        return False
    cells = _CELL.findall(table)
    quoted = [cell for cell, _ in cells if cell]
    bare = [cell for _, cell in cells]
    if not quoted or any('"' in cell for cell in bare):
        return True
    header = table.partition("\n")[0]
    if '"' in header or any('""' in cell[1:-1] for cell in quoted):
        return False
    # Spreadsheets quote just the cells that hold a comma or a line break.
    all_quoted_need_it = all(re.search("[,\n]", cell) or cell == '""' for cell in quoted)
    a_bare_one_needs_it = any("," in cell for cell in bare)
    return a_bare_one_needs_it or not all_quoted_need_it


def _has_cells_of_several_lines(table: str) -> bool:
    """Whether a table's lines have unequal numbers of tabs, and yet the parser finds rows of equal length."""
    tab_counts = {line.count("\t") for line in table.split("\n") if line}
    if len(tab_counts) == 1:
        return False
    try:
        row_lengths = {len(row) for row in csv.reader(io.StringIO(table), delimiter="\t", strict=True) if row}
    except csv.Error:
        return False
    return len(row_lengths) == 1


def with_edge_spaces(row: list[str], written: str) -> list[int]:
    """Give the indices of the cells that have white space at an edge, inside quotes. `written` is the row's source."""
    indices = []
    for index, cell in enumerate(row):
        escaped = cell.replace('"', '""')
        if cell != cell.strip() and f'"{escaped}"' in written:
            indices.append(index)
    return indices


def refuse_stray(file: TextFile, table: str, separator: str, start: int) -> None:
    """Refuse a quote that is never closed, or a cell that goes on after its closing one.

    The lenient parser would drop such marks, or swallow the rows after one, without a word.
    `table` starts at the header, which has `start` rows above it.
    """
    unpadded = _PADDED_QUOTE.sub('"', table)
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
