"""The table of pairs. A row that cannot be used is kept with its fault, so that `check` can name them all."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field, replace

from patchstudy.analysis.pairs.effects import CONDITIONS, OVERALL
from patchstudy.study.errors import refuse_any
from patchstudy.study.inputs.files import TextFile, readable
from patchstudy.study.inputs.tables import Sheet, doubled, read_sheet
from patchstudy.study.inputs.text import Cell, Rule, Unclear, as_it_looks

from .answers import spaced_answers
from .marks import Marked, Unusable, unmark, with_changed

COLUMNS = ("family", "base", "source", "base_answer", "source_answer")
MAX_PAIRS, MAX_CELL, MAX_NAME = 20_000, 10_000, 200
MAX_COLUMNS, MAX_CONSTRUCTIONS, MAX_REGIONS = 50, 100, 32
_SPLITS = {"train": "train", "development": "development", "confirmation": "confirmation"}
_SPLITS |= {"dev": "development", "test": "confirmation", "": ""}


@dataclass(frozen=True, slots=True)
class Pair:
    number: int  # from 0
    row: int  # in a spreadsheet
    family: str
    construction: str
    split: str = ""  # if the table gives one
    prompts: dict[str, Marked] = field(default_factory=dict)  # by condition, as are the answers
    answers: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    fault: str = ""

    @property
    def name(self) -> str:
        return f"row {self.row} (pair {self.number}{f', {self.family:.40}' if self.family else ''})"

    @property
    def regions(self) -> list[str]:
        """Those that it marks."""
        return [*self.prompts["base"].stops] if self.prompts else []


@functools.lru_cache(maxsize=4)  # a command reads the same table for each rule that it applies
def read_pairs(file: TextFile, rule: Rule = Rule.DEFAULT) -> tuple[Pair, ...]:
    sheet = read_sheet(file, COLUMNS, most=MAX_PAIRS, prose=True, verbatim=rule is Rule.EXACT)
    columns, heading = _columns(sheet), f"{file.path} cannot be used:"
    problems = [*doubled([*columns.values()], [*columns.values()]), *sheet.problems]
    refuse_any(heading, problems + _over(len(columns), MAX_COLUMNS, "columns"))
    pairs = tuple(
        _pair(number, row, {name: sheet.cell(row, index) for index, name in columns.items()}, rule)
        for number, row in enumerate(sheet.rows)
    )
    refuse_any(heading, _between_rows(pairs))
    return pairs


def _columns(sheet: Sheet) -> dict[int, str]:
    """Each column that holds anything, under a name that netCDF accepts."""
    filled = [any(cells[index].strip() for cells in sheet.rows.values()) for index in range(len(sheet.header))]
    return {
        index: re.sub(r"\W", "_", name[: MAX_NAME // 4]) or f"column_{index + 1}"
        for index, name in enumerate(sheet.header)
        if filled[index] or name in COLUMNS
    }


def _pair(number: int, row: int, cells: dict[str, Cell], rule: Rule) -> Pair:
    labels = {name: readable(cell.text) for name, cell in cells.items()}
    names = labels["family"], labels.get("construction", OVERALL)
    try:
        if any(len(cell.text) > MAX_CELL for cell in cells.values()) or max(map(len, names)) > MAX_NAME:
            raise Unusable(f"it is over the limit of {MAX_CELL:,} characters in a cell, or of {MAX_NAME} in a name")
        if empty := [name for name in (*COLUMNS, "construction") if name in cells and _is_empty(name, cells, rule)]:
            blank = ", unless its white space is meant: then add --text exact" if cells[empty[0]].text else ""
            raise Unusable(f"it has no {', '.join(empty)}: fill it in, or delete the row{blank}")
        if (split := labels.get("split", "").casefold()) not in _SPLITS:
            raise Unusable(f"its split is {split!r:.40}: write train, development or confirmation")
        others = {name: label for name, label in labels.items() if name not in (*COLUMNS, "construction", "split")}
        prompts = _prompts(cells, rule)
        return Pair(number, row, *names, _SPLITS[split], prompts, spaced_answers(cells, prompts, rule), others)
    except Unusable as fault:
        return Pair(number, row, *names, fault=str(fault))


def _is_empty(name: str, cells: dict[str, Cell], rule: Rule) -> bool:
    """Under the exact rule, white space is an answer like any other."""
    if rule is Rule.EXACT and name.endswith("_answer"):
        return not cells[name].text
    return not readable(cells[name].text)


def _prompts(cells: dict[str, Cell], rule: Rule) -> dict[str, Marked]:
    prompts = {}
    for condition in CONDITIONS:
        cell = cells[condition]
        if _edges(cell) == _edges(cells["family"]):  # every cell is padded alike, so the spaces are plainly stray
            cell = replace(cell, is_quoted=False)
        try:
            prompts[condition] = unmark(cell, rule)
        except Unusable as fault:
            raise Unusable(f"its {condition} {fault}") from None
        except Unclear as doubt:
            raise Unusable(f"its {condition} is unclear, since {doubt}") from None
    base, source = prompts.values()
    if base.text == source.text:
        raise Unusable("its two prompts are identical")
    if alone := base.stops.keys() ^ source.stops.keys():
        raise Unusable(f"only one of its prompts marks the region {', '.join(sorted(alone))}")
    return prompts if base.stops else dict(zip(CONDITIONS, with_changed(base.text, source.text), strict=True))


def _edges(cell: Cell) -> tuple[str, str]:
    """The white space before its text, and after it."""
    text = as_it_looks(cell.text)
    return text.removesuffix(text.lstrip()), text.removeprefix(text.rstrip())


def _between_rows(pairs: tuple[Pair, ...]) -> list[str]:
    problems, usable = [], [pair for pair in pairs if not pair.fault]
    spellings: dict[tuple[str, str], Pair] = {}
    placed: dict[str, Pair] = {}
    for pair in usable:
        for column in ("family", "construction"):
            name = getattr(pair, column)
            if name != getattr(first := spellings.setdefault((column, name.casefold()), pair), column):
                problems.append(
                    f"the {column} {getattr(first, column)!r} of row {first.row} is {name!r} in row {pair.row}: "
                    "spell them alike, or tell them apart by more than letter case"
                )
        if pair.split and pair.split != (first := placed.setdefault(pair.family, pair)).split:
            problems.append(
                f"the family {pair.family!r} is {first.split} in row {first.row} and {pair.split} in row {pair.row}: "
                "a family stands on one side of the split"
            )
    constructions = {pair.construction for pair in usable}
    if OVERALL in constructions and len(constructions) > 1:
        problems.append(f"a construction is named {OVERALL}, which is the contrast over all of them: rename it")
    problems += _over(len(constructions), MAX_CONSTRUCTIONS, "constructions")
    return problems + _over(len({region for pair in usable for region in pair.regions}), MAX_REGIONS, "regions")


def _over(count: int, limit: int, what: str) -> list[str]:
    return [f"it has {count} {what}, over the limit of {limit}"] if count > limit else []
