"""Which kind of file an items file is, and the texts in it. docs/surprisal.md lists the kinds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from patchstudy.analysis.deviations import warning

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile
from ..inputs.tables import NoHeader, column_name
from ..inputs.text import Cell, Rule, Unclear
from . import disambiguators, suites, words
from .rows import Rows
from .text import Items, Text, of_text, text_of, unread_marker

MAX_TEXTS, MAX_CHARACTERS = 100_000, 1_000_000  # in a file; in a text
COLUMN_FLAGS = ("sentence_column", "word_column", "group_column", "region_column")
_PAIRS = [disambiguators.OWN, disambiguators.SAP]
_BLIMP, _GOOD_AND_BAD = ["sentence_good", "sentence_bad"], ["good_sentence", "bad_sentence"]
_WIDE = ["item_number", "condition_name"]
_SENTENCES = ("sentence", "sentences", "stimulus", "text")
_REGION = re.compile(r"(?:r|reg|region)_?\d+")
_FIRST_REGIONS = [[f"{stem}{number}" for number in (1, 2)] for stem in ("r", "reg", "region", "region_")]
_SEPARATED = re.compile(r'\t|(?<!\d)[,;|]"?\w|[,;|]"?[^\W\d]')  # a separator with no space after it, but not in 1,000
_JSON_LINE = re.compile(r'\s*\{(?!.*"items").*\}[ \t]*$', re.MULTILINE)  # a whole object on one line, and no suite
_MOST_NAMED = 12
_ONE_COLUMN = [[name] for name in ("word", *_SENTENCES)]


def is_plain_text(file: TextFile) -> bool:
    """Whether the file has a sentence to a line, and is neither a table nor JSON."""
    lines = [line.strip() for line in file.text[:100_000].split("\n") if line.strip()]
    if file.path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json", ".jsonl") or not lines or lines[0][0] == "{":
        return False
    has_one_column = column_name(lines[0]) in ("word", *_SENTENCES)
    has_a_spaced_header = any("unambiguous" in line.lower().split(", ") for line in lines)
    is_separated = sum(bool(_SEPARATED.search(line)) for line in lines) > len(lines) / 2
    return not (has_one_column or has_a_spaced_header or is_separated)


def read(file: TextFile, choices: Mapping[str, Any]) -> Items:
    """The file's texts, by the layout that the choices name or else that the file shows."""
    named = {flag: [*map(column_name, choices.get(flag, []))] for flag in COLUMN_FLAGS}
    layouts = [choices.get("lines"), named["sentence_column"], named["word_column"], named["region_column"]]
    if sum(map(bool, layouts)) > 1:
        raise Refusal("Give only one of --lines, --sentence-column, --word-column and --region-column.")
    rule = Rule.of(file, choices)
    if choices.get("lines"):
        lines = re.split("\r\n?|\n", file.verbatim)
        texts = (of_cell(f"line {number}", Cell(line), rule) for number, line in enumerate(lines, 1))
        found = Items([text for text in texts if text.sentence.text.strip()])
    elif file.text.lstrip().startswith("{") and not _JSON_LINE.match(file.text):
        found = suites.read_json(file, rule)
    else:
        found = _read_table(file, named, rule)
    return checked(found, str(file.path), rule)


def of_cell(name: str, cell: Cell, rule: Rule) -> Text:
    """One line of a file, or one string from a notebook, as a text."""
    try:
        return Text(name, of_text(text_of(cell, rule), rule))
    except Unclear as doubt:
        raise Refusal(f"{name.capitalize()} is unclear, since {doubt}.") from None


def checked(items: Items, name: str, rule: Rule) -> Items:
    """The same items. Refuses what is over a limit, and special tokens' names within a text."""
    problems = []
    for text in items.texts:
        if len(text.sentence.text) > MAX_CHARACTERS:
            problems.append(f"{text.name} is over the limit of {MAX_CHARACTERS:,} characters")
        elif marker := unread_marker(text.sentence, rule):
            remedy = "delete it, or add --text exact if it is text"
            problems.append(f"{text.name} has {marker}, a special token, other than at the text's end: {remedy}")
    if not 0 < len(items.texts) <= MAX_TEXTS:
        problems.append(f"it has {len(items.texts):,} texts, and must have from 1 to the limit of {MAX_TEXTS:,}")
    refuse_any(f"{name} cannot be used:", problems)
    return items


def _read_table(file: TextFile, named: dict[str, list[str]], rule: Rule) -> Items:
    """`named` has the columns that each of `COLUMN_FLAGS` names."""
    word, groups, regions = named["word_column"], named["group_column"], named["region_column"]
    asked = named["sentence_column"] or word or regions
    judged = [_BLIMP] if rule is Rule.FORMAT_2 else [_BLIMP, _GOOD_AND_BAD]
    layouts = [asked] if asked else [*_PAIRS, *suites.LONG, *judged, *_FIRST_REGIONS, *_ONE_COLUMN, _WIDE]
    try:
        rows = Rows.read(file, layouts, rule)
    except NoHeader:
        lack = f"It lacks one of the columns {', '.join(asked)}" if asked else "No column of it says where its text is"
        raise _unclear(file, lack) from None
    if not asked:
        if rows.layout in _PAIRS:
            return disambiguators.read_pairs(rows)
        if rows.layout in suites.LONG:
            return suites.read_long(rows)
        regions = _region_columns(rows)
    if regions:
        return suites.read_wide(rows, regions)
    is_judged = rows.layout in judged
    prose = [] if asked or is_judged else _columns_of_prose(rows)
    if len(prose) > 1:
        raise _unclear(file, f"Its text could be in {' or '.join(map(rows.title, prose))}")
    if word or (rows.layout == ["word"] and not asked):
        return _words(file, rows, rows.layout[0], groups)
    if groups:
        raise Refusal("--group-column is for a table with one word to a row. Add --word-column, or leave it out.")
    return _sentences(rows, prose or rows.layout, is_judged)


def _region_columns(rows: Rows) -> list[str]:
    """The columns that hold regions, in order, if the table has a column for each."""
    others = [name for name in rows.header if name and name not in _WIDE]
    if rows.layout == _WIDE:
        return others
    if rows.layout in _FIRST_REGIONS:
        return sorted(filter(_REGION.fullmatch, others), key=lambda name: int(re.sub(r"\D", "", name)))
    return []


def _columns_of_prose(rows: Rows) -> list[str]:
    """The columns that may hold the text. One named `sentence` with no space in any cell holds only labels."""

    def has_spaces(name: str) -> bool:
        return any(" " in row[rows.header.index(name)] for row in rows.cells.values())

    return [name for name in rows.columns_present("word", *_SENTENCES) if name == "word" or has_spaces(name)]


def _unclear(file: TextFile, cause: str) -> Refusal:
    """A refusal that shows the file's likeliest header, and the flags that name its columns."""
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


def _sentences(rows: Rows, columns: Sequence[str], is_judged: bool) -> Items:
    """A text for each of these columns in each row. If the table `is_judged`, row is a good one and a bad one."""
    texts: list[Text] = []
    judged, identical = [], []
    for number, row in rows.complete_rows(columns).items():
        for name in columns:
            which = {"version": rows.title(name)} if len(columns) > 1 else {}
            sentence = of_text(rows.text(number, name), rows.rule)
            texts.append(Text(f"row {number}", sentence, rows.result_columns(number, *which) | which))
        if is_judged:
            judged.append((row.get("uid") or "all", len(texts) - 2, len(texts) - 1))
            if texts[-1].sentence == texts[-2].sentence:
                identical.append(str(number))
    if not identical:
        return Items(texts, judged=judged)
    named = ", ".join(identical[:_MOST_NAMED]) + (", …" if len(identical) > _MOST_NAMED else "")
    return Items(
        texts, judged=judged, notes=[warning(f"the two sentences are identical, and so count as wrong, in row {named}")]
    )


def _words(file: TextFile, rows: Rows, word: str, groups: list[str]) -> Items:
    """The texts of a table with a word to a row, grouped by these columns or else by the usual ones."""
    if missing := [name for name in groups if name not in rows.header]:
        raise _unclear(file, f"It lacks the column {missing[0]}")
    groups = groups or words.group_columns(rows, word, _SENTENCES)
    if not groups and {*rows.header} - {word, *rows.columns_present(*words.ORDERS)[:1], ""}:
        raise _unclear(file, "No column of it says which text each word is in")
    return words.read(rows, word, groups, file.rules)
