"""Which kind of file an items file is, and the texts in it. docs/surprisal.md lists the kinds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..inputs.tables import NoHeader, column_name
from . import disambiguators, suites
from .rows import Rows
from .text import Items, Sentence, Text, cleaned, joined

MAX_TEXTS, MAX_CHARACTERS = 100_000, 1_000_000  # in a file; in a text
COLUMN_FLAGS = ("sentence_column", "word_column", "group_column", "region_column")
_PAIRS = [disambiguators.OWN, disambiguators.SAP]
_JUDGED, _WIDE = ["sentence_good", "sentence_bad"], ["item_number", "condition_name"]
_SENTENCES = ("sentence", "sentences", "stimulus", "text")
_REGION = re.compile(r"(?:r|reg|region)_?\d+")
_FIRST_REGIONS = [[f"{stem}{number}" for number in (1, 2)] for stem in ("r", "reg", "region", "region_")]
_LAYOUTS = [*_PAIRS, *suites.LONG, _JUDGED, *_FIRST_REGIONS, ["word"], *([name] for name in _SENTENCES), _WIDE]
_GROUPS = ("item", "item_number", "item_id", "story", "story_id", "passage", "text_id", "sentence_id", "sent_id")
_CONDITIONS = ("condition", "condition_name", "construction", "ambiguity")
_ORDERS = ("zone", "position", "word_pos", "word_position", "word_number", "word_id", "word_index")


def is_plain_text(file: TextFile) -> bool:
    """Its name is no table's, and neither a header nor separators without spaces say otherwise."""
    lines = [line.strip() for line in file.text[:100_000].split("\n") if line.strip()]
    if file.path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json", ".jsonl") or not lines or lines[0][0] == "{":
        return False
    separated = sum(bool(re.search(r'\t|(?<!\d)[,;|]"?\w|[,;|]"?[^\W\d]', line)) for line in lines)
    is_header = column_name(lines[0]) in ("word", *_SENTENCES) or any(
        "unambiguous" in each.lower().split(", ") for each in lines
    )
    return not (is_header or separated > len(lines) / 2)


def read(file: TextFile, choices: Mapping[str, Any]) -> Items:
    named = {flag: [*map(column_name, choices.get(flag, []))] for flag in COLUMN_FLAGS}
    if sum(map(bool, (choices.get("lines"), *(own for flag, own in named.items() if flag != "group_column")))) > 1:
        raise Refusal("Give only one of --lines, --sentence-column, --word-column and --region-column.")
    if choices.get("lines"):
        lines = ((number, cleaned(line)) for number, line in enumerate(file.text.split("\n"), 1))
        found = Items([Text(f"line {number}", Sentence(line)) for number, line in lines if line])
    elif file.text.lstrip().startswith("{") and not re.match(r'\s*\{(?!.*"items").*\}[ \t]*$', file.text, re.M):
        found = suites.read_json(file)
    else:
        found = _read_table(file, named)
    return within_limits(found, str(file.path))


def within_limits(items: Items, name: str) -> Items:
    problems = [
        f"{text.name} is over the limit of {MAX_CHARACTERS:,} characters"
        for text in items.texts
        if len(text.sentence.text) > MAX_CHARACTERS
    ]
    if not 0 < len(items.texts) <= MAX_TEXTS:
        problems.append(f"it has {len(items.texts):,} texts, and must have from 1 to the limit of {MAX_TEXTS:,}")
    refuse_any(f"{name} cannot be used:", problems)
    return items


def _read_table(file: TextFile, named: dict[str, list[str]]) -> Items:
    sentences, words, groups, regions = named.values()
    try:
        rows = Rows.read(file, [asked] if (asked := sentences or words or regions) else _LAYOUTS)
    except NoHeader:
        lack = f"It lacks one of the columns {', '.join(asked)}" if asked else "No column of it says where its text is"
        raise _unclear(file, lack) from None
    if rows.layout in _PAIRS and not asked:
        return disambiguators.read_pairs(rows)
    if rows.layout in suites.LONG and not asked:
        return suites.read_long(rows)
    if not asked and (rows.layout in _FIRST_REGIONS or rows.layout == _WIDE):
        others = [name for name in rows.header if name and name not in _WIDE]
        regions = (
            others
            if rows.layout == _WIDE
            else sorted(filter(_REGION.fullmatch, others), key=lambda name: int(re.sub(r"\D", "", name)))
        )
    if regions:
        return suites.read_wide(rows, regions)
    rivals = [] if asked or rows.layout == _JUDGED else rows.among("word", *_SENTENCES)
    with_prose = [
        name
        for name in rivals
        if name == "word" or any(" " in row[rows.header.index(name)] for row in rows.cells.values())
    ]
    if len(with_prose) > 1:
        raise _unclear(file, f"Its text could be in {' or '.join(map(rows.title, with_prose))}")
    if words or (rows.layout == ["word"] and not asked):
        return _words(file, rows, rows.layout[0], groups)
    if groups:
        raise Refusal("--group-column is for a table with one word to a row. Add --word-column, or leave it out.")
    return _sentences(rows, with_prose or rows.layout)


def _unclear(file: TextFile, cause: str) -> Refusal:
    lines = [line.strip() for line in file.text[:100_000].split("\n")[:100] if line.strip(" ,;|\t")]
    header = next((line for line in lines if re.search(r"\w\W*[,;|\t]\W*\w", line)), "".join(lines[:1]))
    return Refusal(
        f"{file.path}: {cause[0].lower()}{cause[1:]}. The header that was found is {header[:300]!r}. "
        "Name the columns:\n"
        "  --sentence-column NAME                    a sentence to a row; repeat it for several\n"
        "  --word-column NAME --group-column NAME    a word to a row, and what tells its text\n"
        "  --region-column NAME                      a region to a column; repeat it, in order\n"
        "  --lines                                   no header, and a sentence to a line\n"
        f"Garden-path pairs need the header {','.join(disambiguators.OWN)}"
    )


def _sentences(rows: Rows, columns: Sequence[str]) -> Items:
    texts: list[Text] = []
    judged, identical = [], []
    for number, row in rows.filled(columns).items():
        for name in columns:
            which = {"version": rows.title(name)} if len(columns) > 1 else {}
            texts.append(Text(f"row {number}", Sentence(cleaned(row[name])), rows.own(number, *which) | which))
        if columns == _JUDGED:
            judged.append((row.get("uid") or "all", len(texts) - 2, len(texts) - 1))
            identical += [str(number)] * (texts[-1].sentence == texts[-2].sentence)
    note = f"Warning: the two sentences are identical, and so count as wrong, in row {', '.join(identical[:12])}"
    return Items(texts, judged=judged, notes=[note + ", …" * (len(identical) > 12)] * bool(identical))


def _words(file: TextFile, rows: Rows, word: str, groups: list[str]) -> Items:
    order = rows.among(*_ORDERS)[:1]
    if missing := [name for name in groups if name not in rows.header]:
        raise _unclear(file, f"It lacks the column {missing[0]}")
    groups = groups or [name for name in rows.among(*_GROUPS, *_SENTENCES, *_CONDITIONS) if name != word]
    if not groups and {*rows.header} - {word, *order, ""}:
        raise _unclear(file, "No column of it says which text each word is in")
    passages: dict[tuple[str, ...], list[int]] = {}
    filled = rows.filled([word, *order, *groups[:1]])
    for number, row in filled.items():
        passages.setdefault(tuple(row[name] for name in groups), []).append(number)
    texts, notes = [], []
    for key, numbers in passages.items():
        name = (
            ", ".join(f"{rows.title(column)} {value}" for column, value in zip(groups, key, strict=True)) or "the text"
        )
        numbers, has_gap = (
            _in_order(rows, name, {n: filled[n][order[0]] for n in numbers}) if order else (numbers, False)
        )
        if not order and any(
            later > earlier + 1 and earlier + 1 in filled for earlier, later in itertools.pairwise(numbers)
        ):
            rows.refuse(
                [f"the words of {name} do not stand together: add a column named position, or a --group-column"]
            )
        notes += (
            [f"Warning: the {rows.title(order[0])} of {name} skips numbers, so words may be missing"] if has_gap else []
        )
        text, ends = joined(filled[number][word] for number in numbers)
        own = [rows.own(number) for number in numbers]
        texts.append(
            Text(name, Sentence(text, given_ends=ends), {}, {key: [row[key] for row in own] for key in own[0]})
        )
    return Items(texts, notes=notes[:12])


def _in_order(rows: Rows, name: str, places: dict[int, str]) -> tuple[list[int], bool]:
    """The rows by their place in the text, and whether any place is skipped."""
    by_place: dict[int, int] = {}
    for number, place in places.items():
        if (
            not re.fullmatch(r"-?\d{1,9}([.,]\d+)?(E\+?0?\d)?", place, re.I)
            or (value := float(place.replace(",", "."))) % 1
        ):
            raise Refusal(f"{rows.path}: {place!r:.40}, in row {number}, is not a word's number. Correct it.")
        if (first := by_place.setdefault(int(value), number)) != number:
            remedy = "Keep one row for each word, or name every column that tells texts apart, with --group-column"
            rows.refuse([f"rows {first} and {number} are both word {place} of {name}. {remedy}"])
    return [by_place[place] for place in sorted(by_place)], max(by_place) - min(by_place) >= len(by_place)
