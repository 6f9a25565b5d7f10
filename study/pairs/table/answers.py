"""A pair's answers as they are scored: each one text or a set of them, with or without a space; or token ids."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from dataclasses import dataclass, replace

from patchstudy.analysis.pairs.tasks import CONDITIONS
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

MAX_MEMBERS = 1_000  # of a set
# A list, as Python, NumPy, JSON and R write one.
_LIST = re.compile(
    r"""
      (?!\([^,]*\)\Z)                           # not ("a"), which has no comma to make it a tuple
      c?[\[({] \s* ["'].*["'] \s*,?\s* [\])}]   # quoted texts in any brackets: ['a' 'b'], ('a',) or c("a")
    | [\[{] [^,]+,.+ [\]}]                      # anything with a comma, in square brackets or braces: [1, 2]
    """,
    re.DOTALL | re.VERBOSE,
)
# One with a comma between each two texts. Python would silently join NumPy's ['a' 'b'] into one.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PYTHON_LIST = re.compile(rf"[\[(]\s*{_QUOTED}(?:\s*,\s*{_QUOTED})*\s*,?\s*[\])]")
# What may part the members of a set, where a column does not expect it.
_IN_ONE_ANSWER = re.compile(r"(?<=[^|])\|(?=[^|])|(?<=[^\W\d]) ?/ ?(?=[^\W\d])")
_IN_A_SET = re.compile(r"(?<=\S) ?[,;/\n]\s*(?=\S)")


@dataclass(frozen=True, slots=True)
class Answer:
    """What may follow a prompt: any of some texts, or else of some tokens."""

    members: tuple[str, ...] = ()
    ids: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "|".join([*self.members, *map(str, self.ids)])


def read_answers(
    cells: dict[str, Cell], columns: dict[str, str], prompts: dict[str, Marked], rule: Rule
) -> dict[str, Answer]:
    """Read a row's answers. `columns` names the cell of each: the base's and the source's, or the one `answer`.

    An answer is spaced by its own prompt, or else by the base, and is the same after both. A row is padded if a prompt
    has a space before it, as in a table typed with `, ` between cells. A space before an answer then means nothing.
    Raises Unusable.
    """
    row_is_padded = any(cells[condition].text.startswith(" ") for condition in CONDITIONS if condition in cells)
    answers = {}
    spacings: list[tuple[Cell, str]] = []  # each member as it was written, and as it is scored
    for name, column in columns.items():
        cell = cells[column]
        prompt = prompts.get(name, prompts["base"]).text
        if rule is Rule.FORMAT_2:
            answers[name] = Answer((format2.answer(cell.text, row_is_padded),))
        elif column.endswith("_idx"):
            answers[name] = Answer(ids=_ids(cell, column))
        else:
            written = _members(cell, column, rule)
            try:
                spaced = [_spaced(member, prompt, rule, row_is_padded) for member in written]
            except Unclear as doubt:
                raise Unusable(f"its {column} is unclear, since {doubt}") from None
            spacings += zip(written, spaced, strict=True)
            answers[name] = Answer(tuple(dict.fromkeys(spaced)))
    if rule is Rule.DEFAULT:
        _require_spaced_alike(spacings, row_is_padded)
    if len(answers) == 2:
        _require_distinct(*answers.values())
    return answers


def require_one_reading(cell: Cell, column: str) -> None:
    """Raise Unusable if a cell would be read as one answer, and may be meant as a set: `is|was` under `answer`."""
    text = cell.text.strip()
    is_of_sets = column.endswith("answers")
    if column.endswith("_idx") or _is_a_list(text, column) or (is_of_sets and "|" in text):
        return
    members = [member.strip() for member in (_IN_A_SET if is_of_sets else _IN_ONE_ANSWER).split(text)]
    if len(members) > 1:
        as_a_set, as_one = (json.dumps(each, ensure_ascii=False) for each in (members, [text]))
        raise Unusable(
            f"its {column} is {text!r:.60}, which may be a set of {len(members)} answers or one answer: "
            f"write {as_a_set:.80} for the set, or {as_one:.80} for the one"
        )


def _is_a_list(text: str, column: str) -> bool:
    return bool(_LIST.fullmatch(text)) or (column.endswith("answers") and text.startswith("[") and text.endswith("]"))


def _members(cell: Cell, column: str, rule: Rule) -> list[Cell]:
    """The answers in a cell: those of a list, those between bars in a column of sets, or else the cell itself."""
    text = cell.text.strip()
    if _is_a_list(text, column):
        members = _listed(text, column)
    elif column.endswith("answers"):
        members = cell.text.split("|")
        if rule is not Rule.EXACT:  # as in "birds | animals"
            members = [member.strip() for member in members]
    else:
        return [cell]
    if not members or not all(member if rule is Rule.EXACT else member.strip() for member in members):
        raise Unusable(f"its {column} has an empty answer")
    if len(members) > MAX_MEMBERS:
        raise Unusable(f"its {column} is over the limit of {MAX_MEMBERS:,} answers")
    return [replace(cell, text=member) for member in members]


def _listed(text: str, column: str) -> list[str]:
    """The members of a JSON list or of a Python one. Numbers keep their spelling."""
    try:
        members = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        members = None
    if members is None and _PYTHON_LIST.fullmatch(text):
        with contextlib.suppress(ValueError, SyntaxError):
            members = list(ast.literal_eval(text))
    if not isinstance(members, list) or not all(isinstance(member, str) for member in members):
        raise Unusable(f"""its {column} is a list that cannot be read: write it as ["one", "another"]""")
    return members


def _ids(cell: Cell, column: str) -> tuple[int, ...]:
    """The token ids in a cell: one, or a list, or several between bars."""
    text = cell.text.strip()
    if re.fullmatch("[0-9]{1,3},[0-9]{3}", text):
        either = f"write {text.replace(',', '')} or [{text}]"
        raise Unusable(f"its {column} is {text!r}, which may be one token id or two: {either}")
    members = re.split("[,|]", text.removeprefix("[").removesuffix("]"))
    numbers = [member.strip().removesuffix(".0") for member in members]  # as pandas writes a column with a gap
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
        raise Unusable(f"its {column} is {cell.text!r:.40}, which is not a token id or a list of them")
    if len(numbers) > MAX_MEMBERS:
        raise Unusable(f"its {column} is over the limit of {MAX_MEMBERS:,} answers")
    return tuple(dict.fromkeys(map(int, numbers)))


def _require_distinct(one: Answer, other: Answer) -> None:
    """Raise Unusable if two answers are the same, or share a member."""
    if one == other:
        raise Unusable("its two answers are identical")
    shared: list[object] = [member for member in one.members if member in other.members]
    shared += [token for token in one.ids if token in other.ids]
    if shared:
        raise Unusable(f"its two sets of answers overlap, in {shared[0]!r:.40}")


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


def _require_spaced_alike(spacings: list[tuple[Cell, str]], row_is_padded: bool) -> None:
    """Raise Unusable if one answer is attached punctuation, and the other has a space that the user did not write.

    That space would be a guess.
    """
    attached = [answer for _, answer in spacings if begins_with_punctuation(answer)]
    spaced_by_us = [
        answer
        for written, answer in spacings
        if answer.startswith(" ") and (row_is_padded or not written.text.startswith(" "))
    ]
    if attached and spaced_by_us:
        both = f"{attached[0]!r:.40} and {spaced_by_us[0]!r:.40}"
        raise Unusable(f"its answers would be spaced differently, as {both}: {CHOICES}")
