"""An Excel workbook's one sheet as CSV, with each cell as the sheet shows it."""

from __future__ import annotations

import csv
import datetime
import io
import re
import warnings
import zipfile
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from ..errors import Refusal

Place = tuple[int, int]  # a row's number from 1, and a column's index from 0

_LITERAL = r'"[^"]*"|\\.|[ $£€¥()+-]'
_NUMBER_FORMAT = re.compile(
    rf"(?P<before>(?:{_LITERAL})*)(?P<whole>[#,]*0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)(?P<after>(?:{_LITERAL})*)"
)
_DATE_PART = re.compile(r'AM/PM|"[^"]*"|\\.|([ymdhs])\1*|.', re.IGNORECASE)
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")  # Excel shows these two as the reader's own computer writes dates
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


class _UnknownFormat(Exception):
    """What the cell shows cannot be told from the file."""


def as_csv(path: Path, data: bytes, limit: int) -> tuple[bytes, dict[Place, str]]:
    """The sheet, and what is wrong with each cell whose look cannot be told. Such a cell holds its stored value."""
    text, faults = io.StringIO(), {}
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(_rows(path, data, limit), 1):
        cells = []
        for index, cell in enumerate(row):
            try:
                cells.append(_shown(cell))
            except _UnknownFormat:
                cells.append(str(cell.value))
                faults[number, index] = (
                    f"the cell {cell.coordinate} is not text, and what Excel shows there cannot be told "
                    f'({cell.value}, as {cell.number_format}). Retype it as text, or save the sheet as "CSV UTF-8"'
                )
        writer.writerow(cells)
    if len(encoded := text.getvalue().encode()) > limit:
        raise Refusal(f"{path} holds over the limit of {limit // 10**6} MB of text. Is it the right file?")
    return encoded, faults


def _rows(path: Path, data: bytes, limit: int) -> list[list[Any]]:
    """The cells of the one sheet that has any, in rows of equal length."""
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
    """Without the empty cells to the right of each row, or the empty rows below the last."""
    sheet.reset_dimensions()  # some programs write the wrong ones
    rows = [list(row) for row in sheet.rows]
    for row in rows:
        while row and row[-1].value in (None, ""):
            row.pop()
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _shown(cell: Any) -> str:
    if cell.data_type == "e":  # such as #NAME?
        raise _UnknownFormat
    match cell.value:
        case None:
            return ""
        case str():
            return cell.value
        case bool():
            return str(cell.value).upper()
        case int() | float():
            return _number(cell.value, cell.number_format)
        case datetime.datetime():
            return _date(cell.value, cell.number_format)
        case datetime.time():
            return _date(datetime.datetime.combine(datetime.date.min, cell.value), cell.number_format)
    raise _UnknownFormat


def _number(value: float, number_format: str) -> str:
    plain = f"{value:.15G}"  # Excel keeps 15 digits
    if number_format.lower() in ("general", "@"):
        return plain
    if not (parts := _NUMBER_FORMAT.fullmatch(number_format)):
        raise _UnknownFormat
    number = Decimal(plain) * (100 if parts["percent"] else 1)
    decimals = len(parts["decimals"] or "")
    rounded = abs(number).scaleb(decimals).to_integral_value(ROUND_HALF_UP).scaleb(-decimals)
    width = parts["whole"].count("0") + (decimals + 1 if decimals else 0)
    grouping = "," if "," in parts["whole"] else ""
    digits = format(rounded, f"0{width}{grouping}.{decimals}f")
    sign = "-" if number < 0 and rounded else ""
    return sign + _unquoted(parts["before"]) + digits + parts["percent"] + _unquoted(parts["after"])


def _date(value: datetime.datetime, number_format: str) -> str:
    if number_format in _LOCAL_DATES:
        raise _UnknownFormat
    number_format = number_format.removesuffix(";@").removeprefix("[$-409]")  # which says that it is in English
    parts = [part[0] for part in _DATE_PART.finditer(number_format)]
    codes = [part.lower() for part in parts]
    month, day = _MONTHS.split()[value.month - 1], _DAYS.split()[value.weekday()]
    hour = (value.hour - 1) % 12 + 1 if "am/pm" in codes else value.hour
    words = {"yyyy": str(value.year), "yy": f"{value.year % 100:02}", "am/pm": "AM" if value.hour < 12 else "PM"}
    words |= {"mmmm": month, "mmm": month[:3], "dddd": day, "ddd": day[:3]}
    numbers = {"m": value.month, "d": value.day, "h": hour, "s": value.second}
    shown = ""
    for index, (part, code) in enumerate(zip(parts, codes, strict=True)):
        if code in words:
            shown += words[code]
        elif code[0] in numbers and len(code) <= 2:
            number = value.minute if _means_minutes(codes, index) else numbers[code[0]]
            shown += str(number).zfill(len(code))
        elif part[0] in '"\\ ,.:/-':
            shown += _unquoted(part)
        else:
            raise _UnknownFormat
    return shown


def _means_minutes(codes: list[str], index: int) -> bool:
    """An `m` is the month, unless it follows the hours or comes before the seconds."""
    before = [code[0] for code in codes[:index] if code.isalpha()]
    after = [code[0] for code in codes[index + 1 :] if code.isalpha()]
    return codes[index][0] == "m" and (before[-1:] == ["h"] or after[:1] == ["s"])


def _unquoted(literal: str) -> str:
    return re.sub(r'"([^"]*)"|\\(.)', lambda found: found[1] or found[2] or "", literal)
