"""The table of pairs. A row that cannot be used is kept with its fault, so that `check` can name them all."""

from __future__ import annotations

import functools
import re
import unicodedata
from dataclasses import dataclass, field

from patchstudy.analysis.pairs.effects import CONDITIONS, OVERALL

from ..errors import refuse_any
from ..inputs.files import TextFile, readable
from ..inputs.tables import Sheet, doubled, read_sheet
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
def read_pairs(file: TextFile) -> tuple[Pair, ...]:
    sheet, heading = read_sheet(file, COLUMNS, most=MAX_PAIRS, strict=True), f"{file.path} cannot be used:"
    columns = _columns(sheet)
    problems = [*doubled([*columns.values()], [*columns.values()]), *sheet.problems]
    refuse_any(heading, problems + _over(len(columns), MAX_COLUMNS, "columns"))
    rows = {row: {name: cells[index] for index, name in columns.items()} for row, cells in sheet.rows.items()}
    pairs = tuple(_pair(number, row, cells) for number, (row, cells) in enumerate(rows.items()))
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


def _pair(number: int, row: int, cells: dict[str, str]) -> Pair:
    names = readable(cells["family"]), readable(cells.get("construction", OVERALL))
    try:
        if any(len(cell) > MAX_CELL for cell in cells.values()) or max(map(len, names)) > MAX_NAME:
            raise Unusable(f"it is over the limit of {MAX_CELL:,} characters in a cell, or of {MAX_NAME} in a name")
        if empty := [name for name in (*COLUMNS, "construction") if name in cells and not readable(cells[name])]:
            raise Unusable(f"it has no {', '.join(empty)}: fill it in, or delete the row")
        if (split := readable(cells.get("split", "")).casefold()) not in _SPLITS:
            raise Unusable(f"its split is {split!r:.40}: write train, development or confirmation")
        others = {
            name: readable(cell) for name, cell in cells.items() if name not in (*COLUMNS, "construction", "split")
        }
        return Pair(number, row, *names, _SPLITS[split], _prompts(cells), _answers(cells), others)
    except Unusable as fault:
        return Pair(number, row, *names, fault=str(fault))


def _prompts(cells: dict[str, str]) -> dict[str, Marked]:
    prompts = {}
    for condition in CONDITIONS:
        try:
            prompts[condition] = unmark(cells[condition])
        except Unusable as fault:
            raise Unusable(f"its {condition} {fault}") from None
    base, source = prompts.values()
    if base.text == source.text:
        raise Unusable("its two prompts are identical")
    if alone := base.stops.keys() ^ source.stops.keys():
        raise Unusable(f"only one of its prompts marks the region {', '.join(sorted(alone))}")
    return prompts if base.stops else dict(zip(CONDITIONS, with_changed(base.text, source.text), strict=True))


def _answers(cells: dict[str, str]) -> dict[str, str]:
    """A space before punctuation is the user's own, unless the row's other cells are padded too."""
    padded, answers = any(cells[condition].startswith(" ") for condition in CONDITIONS), {}
    for condition in CONDITIONS:
        cell = cells[f"{condition}_answer"]
        joins = unicodedata.category(readable(cell)[0]).startswith("P") and (padded or not cell.startswith(" "))
        answers[condition] = readable(cell) if joins else f" {readable(cell)}"
    if len({*answers.values()}) == 1:
        raise Unusable("its two answers are identical")
    return answers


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
