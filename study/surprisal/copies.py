"""Telling one text from several readers' copies of it, in a table with a word to a row."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

_OF_READERS = re.compile(
    r"(sub|subj|subject|participant|reader|worker|pp|recording_session)_?(id|nr|no|num|number|label)?"
)


def sign_of_copies(words: Sequence[str], columns: Mapping[str, Sequence[str]]) -> str:
    """Why these words look like copies of a text, end to end or word by word, or "" if they do not.

    `columns` has each other column's cells, by its name. A story whose words are numbered anew in each sentence is
    no copy, and nor is a text that repeats itself while no column says who read it.
    """
    varying = {name: cells for name, cells in columns.items() if len(set(cells)) > 1}
    readers = [name for name in varying if _OF_READERS.fullmatch(name)]
    for name, cells in varying.items():
        if _counts_again(cells) and (readers or _has_the_same_words(cells, words)):
            return f"its {name} numbers the words more than once"
    for name, cells in varying.items():
        by_label: dict[str, list[str]] = {}
        for label, word in zip(cells, words, strict=True):
            by_label.setdefault(label, []).append(word)
        first, *others = by_label.values()
        if len(set(first)) > 1 and all(other == first for other in others):
            return f"it has the same words for each {name}"
    return ""


def _counts_again(cells: Sequence[str]) -> bool:
    """Whether a column counts words, and gives some number twice: its rows mostly go up by one, or stay."""
    if not all(re.fullmatch(r"-?\d{1,9}([.,]0+)?", cell) for cell in cells):
        return False
    numbers = [round(float(cell.replace(",", "."))) for cell in cells]
    steps = [later - earlier for earlier, later in itertools.pairwise(numbers) if later != earlier]
    return 2 < len(set(numbers)) < len(numbers) and steps.count(1) > len(steps) / 2


def _has_the_same_words(numbers: Sequence[str], words: Sequence[str]) -> bool:
    """Whether a number that comes again mostly has the word that it had at first."""
    first_words: dict[str, str] = {}
    are_the_same = []
    for number, word in zip(numbers, words, strict=True):
        if number in first_words:
            are_the_same.append(first_words[number] == word)
        first_words.setdefault(number, word)
    return sum(are_the_same) > len(are_the_same) / 2
