"""Numbers and dates as Excel shows them, given a cell's number format such as `0.0%` or `mmmm d`."""

from __future__ import annotations

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal

# Text that a format shows as it is: in quotes, after a backslash, or one of the signs that need neither.
_LITERAL = r'"[^"]*"|\\.|[ $£€¥()+-]'
_NUMBER_FORMAT = re.compile(
    rf"(?P<before>(?:{_LITERAL})*)"
    r"(?P<whole>[#,]*0+)"  # each 0 is a digit that is always shown, and a comma groups thousands
    r"(?:\.(?P<decimals>0+))?"
    r"(?P<percent>%?)"
    rf"(?P<after>(?:{_LITERAL})*)"
)
# One part of a date's format: AM/PM, quoted or escaped text, a run of one letter such as yyyy, or any other character.
_DATE_PART = re.compile(r'AM/PM|"[^"]*"|\\.|([ymdhs])\1*|.', re.IGNORECASE)
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")  # Excel shows these two as the reader's own computer writes dates
_MOST_GENERAL = 11  # characters. Excel rounds a longer number with no format, by its column's width.
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


class UnknownFormat(Exception):
    """What the cell shows cannot be told from the file."""


def show_number(value: float, number_format: str) -> str:
    """Write a number in a format. Raises UnknownFormat."""
    plain = f"{value:.15G}"  # Excel keeps 15 digits
    if number_format.lower() in ("general", "@"):
        in_full = format(Decimal(plain), "f")
        if len(in_full.lstrip("-")) > _MOST_GENERAL:
            raise UnknownFormat
        return in_full
    parts = _NUMBER_FORMAT.fullmatch(number_format)
    if not parts:
        raise UnknownFormat
    number = Decimal(plain) * (100 if parts["percent"] else 1)
    decimals = len(parts["decimals"] or "")
    rounded = abs(number).scaleb(decimals).to_integral_value(ROUND_HALF_UP).scaleb(-decimals)
    width = parts["whole"].count("0") + (decimals + 1 if decimals else 0)
    grouping = "," if "," in parts["whole"] else ""
    digits = format(rounded, f"0{width}{grouping}.{decimals}f")
    sign = "-" if number < 0 and rounded else ""
    return sign + _unquoted(parts["before"]) + digits + parts["percent"] + _unquoted(parts["after"])


def show_date(value: datetime.datetime, number_format: str) -> str:
    """Write a date or a time in a format. Raises UnknownFormat."""
    if number_format in _LOCAL_DATES:
        raise UnknownFormat
    number_format = number_format.removesuffix(";@").removeprefix("[$-409]")  # which says that it is in English
    parts = [part[0] for part in _DATE_PART.finditer(number_format)]
    codes = [part.lower() for part in parts]
    words = _date_words(value)
    hour = (value.hour - 1) % 12 + 1 if "am/pm" in codes else value.hour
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
            raise UnknownFormat
    return shown


def _date_words(value: datetime.datetime) -> dict[str, str]:
    """Give what is shown for each code that means the same wherever it stands."""
    month = _MONTHS.split()[value.month - 1]
    day = _DAYS.split()[value.weekday()]
    return {
        "yyyy": str(value.year),
        "yy": f"{value.year % 100:02}",
        "mmmm": month,
        "mmm": month[:3],
        "dddd": day,
        "ddd": day[:3],
        "am/pm": "AM" if value.hour < 12 else "PM",
    }


def _means_minutes(codes: list[str], index: int) -> bool:
    """Whether a code is an `m` that follows the hours or comes before the seconds. Any other `m` is the month."""
    before = [code[0] for code in codes[:index] if code.isalpha()]
    after = [code[0] for code in codes[index + 1 :] if code.isalpha()]
    return codes[index][0] == "m" and (before[-1:] == ["h"] or after[:1] == ["s"])


def _unquoted(literal: str) -> str:
    """Remove the quotes round a format's literal text, and the backslash before an escaped character."""
    return re.sub(r'"([^"]*)"|\\(.)', lambda found: found[1] or found[2] or "", literal)
