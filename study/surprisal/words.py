"""Tables with a word to a row, as reading-time corpora have them, with any regions and conditions."""

from __future__ import annotations

import graphlib
import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from patchstudy.analysis.deviations import note, warning
from patchstudy.analysis.formats import Rules

from ..errors import Refusal
from ..inputs.text import Rule
from . import copies, suites
from .rows import Rows
from .text import Items, Text, of_words

_ITEMS = ("item", "item_number", "item_id", "story", "story_id", "passage", "text_id", "sentence_id", "sent_id")
_ITEMS_BY_INDEX = ("sent_index", "sentence_index")
CONDITIONS = ("condition", "condition_name", "construction", "ambiguity")
GROUPS = (*_ITEMS, *_ITEMS_BY_INDEX)
ORDERS = ("zone", "position", "word_pos", "word_position", "word_number", "word_id", "word_index")
_REGIONS = ("region", "region_name")
_MOST_NOTES = 12


def group_columns(rows: Rows, word: str, sentences: Sequence[str]) -> list[str]:
    """The columns that tell one text from another."""
    items = _ITEMS if rows.rule is Rule.FORMAT_2 else GROUPS
    return [name for name in rows.columns_present(*items, *sentences, *CONDITIONS) if name != word]


def read(rows: Rows, word: str, groups: list[str], rules: Rules) -> Items:
    order = rows.columns_present(*ORDERS)[:1]
    filled = rows.complete_rows([word, *order, *groups[:1]])
    if rows.rule is not Rule.FORMAT_2:
        for column in rows.columns_present(*GROUPS, *CONDITIONS):
            _require_one_spelling(rows, column, {number: row[column] for number, row in filled.items()})
    passages: dict[tuple[str, ...], list[int]] = {}
    for number, row in filled.items():
        passages.setdefault(tuple(row[name] for name in groups), []).append(number)
    texts, notes = [], []
    for key, numbers in passages.items():
        labels = [f"{rows.title(column)} {value}" for column, value in zip(groups, key, strict=True)]
        name = ", ".join(labels) or "the text"
        if order:
            numbers, has_gap = _in_order(rows, name, {number: filled[number][order[0]] for number in numbers})
            if has_gap:
                notes.append(warning(f"the {rows.title(order[0])} of {name} skips numbers, so words may be missing"))
        elif any(later > earlier + 1 and earlier + 1 in filled for earlier, later in itertools.pairwise(numbers)):
            remedy = "add a column named position, or a --group-column"
            rows.refuse([f"the words of {name} do not stand together: {remedy}"])
        if not order and rules.refuses_unclear_inputs:
            _require_one_copy(rows, name, word, [filled[number] for number in numbers])
        sentence = of_words([_word(rows, number, word) for number in numbers], rows.rule)
        by_word = [rows.result_columns(number) for number in numbers]
        texts.append(Text(name, sentence, {}, {column: [row[column] for row in by_word] for column in by_word[0]}))
    found = Items(texts, notes=notes[:_MOST_NOTES])
    if rows.rule is Rule.FORMAT_2 or not rows.columns_present(*_REGIONS):
        return found
    return _with_regions(rows, found, [dict(zip(groups, key, strict=True)) for key in passages])


def _require_one_copy(rows: Rows, name: str, word: str, by_word: list[dict[str, str]]) -> None:
    """Readers' copies would be joined as one text, in which every later copy is easy to predict."""
    columns = {column: [row[column] for row in by_word] for column in rows.header if column != word}
    if sign := copies.sign_of_copies([row[word] for row in by_word], columns):
        problem = f"{name} seems to hold several readers' copies, since {sign}"
        remedy = "Add the readers' column with --group-column or, if it is one text, number its words as position"
        rows.refuse([f"{problem}. {remedy}"])


def _require_one_spelling(rows: Rows, column: str, labels: dict[int, str]) -> None:
    """A label that is spelt in two ways would cut a text in two."""
    first_rows = {label: number for number, label in reversed(labels.items())}
    spellings: dict[str, str] = {}
    for label, number in first_rows.items():
        other = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label:
            both = f"{label!r:.40} in row {number}, and {other!r:.40} in row {first_rows[other]}"
            rows.refuse([f"the {rows.title(column)} is {both}: spell them alike, or tell them apart by more"])


def _word(rows: Rows, number: int, column: str) -> str:
    word = rows.piece(number, column)
    if "\n" in word and rows.rule is not Rule.EXACT:
        remedy = "if those quotation marks are text, save the table with tabs and a column of positions"
        rows.refuse([f"row {number} has a word of several lines, {word!r:.40}: {remedy}"])
    return word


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


def _with_regions(rows: Rows, items: Items, groups: list[dict[str, str]]) -> Items:
    """The texts as a suite, if their regions come in one order."""
    title = rows.title(rows.columns_present(*_REGIONS)[0])
    labels = [text.word_columns[title] for text in items.texts]
    if not (regions := _common_order(labels)):
        cause = f"There are no means by region, since {title} does not divide the texts into stretches in one order"
        return replace(items, notes=[*items.notes, note(cause)])
    texts = []
    for text, by_word in zip(items.texts, labels, strict=True):
        last_ends = dict(zip(by_word, text.sentence.word_ends, strict=True))
        ends = itertools.accumulate((last_ends.get(region, 0) for region in regions), max)
        texts.append(replace(text, sentence=replace(text.sentence, region_ends=tuple(ends))))
    found = suites.as_suite("regions", regions, texts, [*map(_item_and_condition, groups)])
    return replace(found, notes=items.notes + found.notes)


def _common_order(labels: list[list[str]]) -> list[str]:
    """The regions in order, given the region of each word in each text.

    There are none if a word lacks a region, or if two texts order them differently.
    """
    earlier: dict[str, set[str]] = {region: set() for by_word in labels for region in by_word}
    for by_word in labels:
        for region, following in itertools.pairwise(by_word):
            if region != following:
                earlier[following].add(region)
    try:
        order = [
            *graphlib.TopologicalSorter({region: sorted(before) for region, before in earlier.items()}).static_order()
        ]
    except graphlib.CycleError:
        return []
    return [] if "" in order else order


def _item_and_condition(group: dict[str, str]) -> tuple[str, str]:
    item = [value for column, value in group.items() if column in GROUPS]
    others = [value for column, value in group.items() if column not in CONDITIONS]
    condition = [value for column, value in group.items() if column in CONDITIONS]
    return " ".join(item or others) or "1", " ".join(condition) or "all"
