"""A pair's answers as they are scored: each with, or without, a space before it."""

from __future__ import annotations

import re
from dataclasses import replace

from patchstudy.analysis.pairs.effects import CONDITIONS
from patchstudy.study.inputs import format2
from patchstudy.study.inputs.joins import begins_with_punctuation, joints
from patchstudy.study.inputs.text import (
    CHOICES,
    Cell,
    Rule,
    Unclear,
    as_it_looks,
    content,
)

from .marks import Marked, Unusable

IS_A_LIST = "is a list, and a prompt has one answer: give each a row of its own"
# A list, as Python, NumPy, JSON and R write one.
_LIST = re.compile(
    r"""
      (?!\([^,]*\)\Z)                           # not ("a"), which has no comma to make it a tuple
      c?[\[({] \s* (["']).*\1 \s*,?\s* [\])}]   # quoted texts in any brackets: ['a' 'b'], ('a',) or c("a")
    | [\[{] [^,]+,.+ [\]}]                      # anything with a comma, in square brackets or braces: [1, 2]
    """,
    re.DOTALL | re.VERBOSE,
)


def spaced_answers(cells: dict[str, Cell], prompts: dict[str, Marked], rule: Rule) -> dict[str, str]:
    """Give a row's two answers by condition, each with any space before it. Raises Unusable.

    An answer is spaced by its own prompt, and is the same after both. A row is padded if a prompt has a space before
    it, as in a table typed with `, ` between cells. A space before an answer then means nothing.
    """
    row_is_padded = any(cells[condition].text.startswith(" ") for condition in CONDITIONS)
    written = {condition: cells[f"{condition}_answer"] for condition in CONDITIONS}
    if rule is Rule.FORMAT_2:
        answers = {condition: format2.answer(cell.text, row_is_padded) for condition, cell in written.items()}
    else:
        answers = {}
        for condition, cell in written.items():
            if _LIST.fullmatch(cell.text.strip()):
                raise Unusable(f"its {condition}_answer {IS_A_LIST}")
            try:
                answers[condition] = _spaced(cell, prompts[condition].text, rule, row_is_padded)
            except Unclear as doubt:
                raise Unusable(f"its {condition}_answer is unclear, since {doubt}") from None
        if rule is Rule.DEFAULT:
            _require_spaced_alike(written, answers, row_is_padded)
    if len({*answers.values()}) == 1:
        raise Unusable("its two answers are identical")
    return answers


def _spaced(cell: Cell, prompt: str, rule: Rule, row_is_padded: bool) -> str:
    """Give one answer with the space that the user wrote, or else that its prompt calls for. Raises Unclear."""
    answer = content(replace(cell, is_quoted=False), rule)
    if rule is Rule.DEFAULT and not row_is_padded:
        indent = as_it_looks(cell.text).partition(answer)[0]
        if indent == " ":  # the user has spaced it
            return indent + answer
        if indent and cell.is_quoted:
            raise Unclear(f"it is quoted with an indent: {CHOICES}")
    _, joint = joints([prompt, answer], rule)
    if joint.doubt:
        raise Unclear(f"{joint.doubt} where {answer!r:.40} follows {prompt[-20:]!r}: {CHOICES}")
    return joint.space + answer


def _require_spaced_alike(written: dict[str, Cell], answers: dict[str, str], row_is_padded: bool) -> None:
    """Raise Unusable if one answer is attached punctuation, and the other has a space that the user did not write.

    That space would be a guess.
    """
    attached = [answer for answer in answers.values() if begins_with_punctuation(answer)]
    spaced_by_us = [
        answer
        for condition, answer in answers.items()
        if answer.startswith(" ") and (row_is_padded or not written[condition].text.startswith(" "))
    ]
    if attached and spaced_by_us:
        both = f"{attached[0]!r:.40} and {spaced_by_us[0]!r:.40}"
        raise Unusable(f"its answers would be spaced differently, as {both}: {CHOICES}")
