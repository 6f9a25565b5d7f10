"""An Excel workbook's one sheet as CSV, with each cell as the sheet shows it."""

from __future__ import annotations

import csv
import datetime
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from ..errors import Refusal
from .excel_formats import UnknownFormat, show_date, show_number

Place = tuple[int, int]  # a row's number from 1, and a column's index from 0


def as_csv(path: Path, data: bytes, limit: int) -> tuple[bytes, dict[Place, str]]:
    """Give the sheet as CSV of up to `limit` bytes, and what is wrong with each cell whose look cannot be told.

    Such a cell holds its stored value.
    """
    text = io.StringIO()
    faults = {}
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(_rows(path, data, limit), 1):
        cells = []
        for index, cell in enumerate(row):
            try:
                cells.append(_shown(cell))
            except UnknownFormat:
                cells.append(str(cell.value))
                faults[number, index] = (
                    f"the cell {cell.coordinate} is not text, and what Excel shows there cannot be told "
                    f'({cell.value}, as {cell.number_format}). Retype it as text, or save the sheet as "CSV UTF-8"'
                )
        writer.writerow(cells)
    encoded = text.getvalue().encode()
    if len(encoded) > limit:
        raise Refusal(f"{path} holds over the limit of {limit // 10**6} MB of text. Is it the right file?")
    return encoded, faults


def _rows(path: Path, data: bytes, limit: int) -> list[list[Any]]:
    """Read the cells of the one sheet that has any, in rows of equal length."""
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > 10 * limit:
            raise Refusal(f"{path} unpacks to over the limit of {limit // 10**5} MB. Is it the right file?")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that we do not use
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = {sheet.title: _filled_rows(sheet) for sheet in book.worksheets}
    except (zipfile.BadZipFile, ValueError, KeyError, OSError, SyntaxError):
        raise Refusal(f'{path} is not an Excel workbook. Save it again as .xlsx, or as "CSV UTF-8".') from None
    filled = {name: rows for name, rows in sheets.items() if rows}
    if len(filled) != 1:
        raise Refusal(f"{path} must have one sheet with cells, and has: {', '.join(filled) or 'none'}. Keep just one.")
    [rows] = filled.values()
    width = max(map(len, rows))
    if width * len(rows) > limit:
        raise Refusal(f"{path} spans over the limit of {limit:,} cells. Delete any that lie far from the table.")
    return [row + [EMPTY_CELL] * (width - len(row)) for row in rows]


def _filled_rows(sheet: Any) -> list[list[Any]]:
    """Read a sheet's rows, without the empty cells to the right of each, or the empty rows below the last."""
    sheet.reset_dimensions()  # some programs write the wrong ones
    rows = [list(row) for row in sheet.rows]
    for row in rows:
        while row and row[-1].value in (None, ""):
            row.pop()
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _shown(cell: Any) -> str:
    """Give the text that Excel shows in a cell. Raises UnknownFormat."""
    if cell.data_type == "e":  # an error, such as #NAME?
        raise UnknownFormat
    match cell.value:
        case None:
            return ""
        case str():
            return re.sub("_x000D_\n?", "\n", cell.value)  # how Excel stores a carriage return
        case bool():
            return str(cell.value).upper()
        case int() | float():
            return show_number(cell.value, cell.number_format)
        case datetime.datetime():
            return show_date(cell.value, cell.number_format)
        case datetime.time():
            return show_date(datetime.datetime.combine(datetime.date.min, cell.value), cell.number_format)
    raise UnknownFormat
