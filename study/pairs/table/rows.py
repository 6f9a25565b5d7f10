"""The table of pairs. A row that cannot be used is kept with its fault, so that `check` can name them all."""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from patchstudy.analysis.formats import Rules
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.pairs.tasks import CONDITIONS
from patchstudy.study.errors import refuse_any
from patchstudy.study.inputs.files import TextFile, readable
from patchstudy.study.inputs.tables import Sheet, doubled, read_sheet
from patchstudy.study.inputs.text import Cell, Rule, Unclear, as_it_looks

from .answers import Answer, read_answers, require_one_reading
from .marks import Marked, Unusable, unmark, with_changed

COLUMNS = ("family", "base", "source", "base_answer", "source_answer")
ONE_ANSWER = "answer"  # the column, and the candidate, of a continuation that has no rival
_TWO_ANSWERS = [
    (f"base_{one}{ids}", f"source_{other}{ids}")
    for ids in ("", "_idx")
    for one, other in itertools.product(("answer", "answers"), repeat=2)
]
_ONE_ANSWER = [(ONE_ANSWER,), ("answers",), ("answer_idx",)]
# The columns that a table may have. The first that it has are read, and any others are its labels.
LAYOUTS = [
    *(("family", *CONDITIONS, *answers) for answers in [*_TWO_ANSWERS, *_ONE_ANSWER]),
    *(("family", "base", *answers) for answers in [*_TWO_ANSWERS, *_ONE_ANSWER]),
]
MAX_PAIRS = 20_000
MAX_CELL = 10_000  # characters
MAX_NAME = 200  # characters
MAX_COLUMNS = 50
MAX_CONSTRUCTIONS = 100
MAX_REGIONS = 32
# What a `split` cell may hold, and the side that it means.
_SPLITS = {"train": "train", "development": "development", "confirmation": "confirmation"}
_SPLITS |= {"dev": "development", "test": "confirmation", "": ""}


@dataclass(frozen=True, slots=True)
class Pair:
    number: int  # from 0
    row: int  # in a spreadsheet
    family: str
    construction: str
    split: str = ""  # if the table gives one
    prompts: dict[str, Marked] = field(default_factory=dict)  # by condition; a table may have no source
    answers: dict[str, Answer] = field(default_factory=dict)  # by condition, or else the `ONE_ANSWER`
    others: dict[str, str] = field(default_factory=dict)
    fault: str = ""
    cells: dict[str, str] = field(default_factory=dict)  # its row as it was written, for a user's function

    @property
    def name(self) -> str:
        """What messages call it."""
        family = f", {self.family:.40}" if self.family else ""
        return f"row {self.row} (pair {self.number}{family})"

    @property
    def regions(self) -> list[str]:
        """The names of its regions."""
        return [*self.prompts["base"].stops] if self.prompts else []


@dataclass(frozen=True)
class Table:
    pairs: tuple[Pair, ...]
    conditions: list[str]  # that have prompts
    candidates: list[str]  # the names of its answers


@functools.lru_cache(maxsize=4)  # a command reads the same table for each rule that it applies
def read_pairs(file: TextFile, rule: Rule = Rule.DEFAULT) -> Table:
    """Read a pair from each row. Refuses what is wrong with the table as a whole, but no single row."""
    sheet = read_sheet(file, *LAYOUTS, most=MAX_PAIRS, prose=True, verbatim=rule is Rule.EXACT)
    columns = _columns(sheet)
    names = list(columns.values())
    heading = f"{file.path} cannot be used:"
    answer_columns = _answer_columns(sheet.columns)
    problems = [*doubled(names, names), *sheet.problems, *_over(len(columns), MAX_COLUMNS, "columns")]
    refuse_any(heading, [*problems, *_misspelt(names, sheet.columns)])
    pairs = []
    for number, row in enumerate(sheet.rows):
        cells = {name: sheet.cell(row, index) for index, name in columns.items()}
        pairs.append(_pair(number, row, cells, sheet.columns, rule, file.rules))
    refuse_any(heading, _between_rows([pair for pair in pairs if not pair.fault]))
    return Table(tuple(pairs), [name for name in CONDITIONS if name in sheet.columns], list(answer_columns))


def _misspelt(names: list[str], layout: Sequence[str]) -> Iterator[str]:
    """Name a column which suggests that the table was meant to have a fuller layout than it has."""
    others = [name for name in names if name not in layout]
    if "source" not in layout and (alike := difflib.get_close_matches("source", others)):
        yield f"it has no column source, but has {alike[0]}: if that is the source, name it so, or else rename it"
    if len(_answer_columns(layout)) == 1:
        for name in filter(re.compile("(base|source)_answer").match, others):
            yield f"it has {name} beside {layout[-1]}: give each prompt an answer, or one to both"


def _answer_columns(layout: Sequence[str]) -> dict[str, str]:
    """The column of each answer in a layout, by the answer's name."""
    columns = [name for name in layout if "answer" in name]
    return dict(zip(CONDITIONS if len(columns) == 2 else [ONE_ANSWER], columns, strict=True))


def _columns(sheet: Sheet) -> dict[int, str]:
    """Name, by its index, each column that is required or holds anything, in a way that netCDF accepts."""
    columns = {}
    for index, name in enumerate(sheet.header):
        if name in sheet.columns or any(cells[index].strip() for cells in sheet.rows.values()):
            short = name[: MAX_NAME // 4]  # a character may take four bytes
            columns[index] = re.sub(r"\W", "_", short) or f"column_{index + 1}"
    return columns


def _pair(number: int, row: int, cells: dict[str, Cell], layout: Sequence[str], rule: Rule, rules: Rules) -> Pair:
    """Read one row. If it cannot be used, the pair has only its names and its fault."""
    labels = {name: readable(cell.text) for name, cell in cells.items()}
    family = labels["family"]
    construction = labels.get("construction", OVERALL)
    split = labels.get("split", "").casefold()
    try:
        if any(len(cell.text) > MAX_CELL for cell in cells.values()) or max(len(family), len(construction)) > MAX_NAME:
            raise Unusable(f"it is over the limit of {MAX_CELL:,} characters in a cell, or of {MAX_NAME} in a name")
        empty = [name for name in (*layout, "construction") if name in cells and _is_empty(name, cells, rule)]
        if empty:
            blank = ", unless its white space is meant: then add --text exact" if cells[empty[0]].text else ""
            raise Unusable(f"it has no {', '.join(empty)}: fill it in, or delete the row{blank}")
        if split not in _SPLITS:
            raise Unusable(f"its split is {split!r:.40}: write train, development or confirmation")
        prompts = _prompts(cells, rule)
        if rules.refuses_unclear_inputs:
            for column in _answer_columns(layout).values():
                require_one_reading(cells[column], column)
        answers = read_answers(cells, _answer_columns(layout), prompts, rule)
    except Unusable as fault:
        return Pair(number, row, family, construction, fault=str(fault))
    written = labels | {name: cells[name].text for name in layout[1:] if rule is Rule.EXACT}
    others = {name: label for name, label in labels.items() if name not in (*layout, "construction", "split")}
    return Pair(number, row, family, construction, _SPLITS[split], prompts, answers, others, cells=written)


def _is_empty(name: str, cells: dict[str, Cell], rule: Rule) -> bool:
    """Whether a cell holds nothing to read. Under the exact rule, white space is an answer like any other."""
    if rule is Rule.EXACT and name.endswith(("answer", "answers")):
        return not cells[name].text
    return not readable(cells[name].text)


def _prompts(cells: dict[str, Cell], rule: Rule) -> dict[str, Marked]:
    """Read a row's prompts by condition, with the regions that they mark or else `changed`. Raises Unusable."""
    prompts = {}
    for condition in filter(cells.__contains__, CONDITIONS):
        cell = cells[condition]
        if _edges(cell) == _edges(cells["family"]):  # every cell is padded alike, so the spaces are plainly stray
            cell = replace(cell, is_quoted=False)
        try:
            prompts[condition] = unmark(cell, rule)
        except Unusable as fault:
            raise Unusable(f"its {condition} {fault}") from None
        except Unclear as doubt:
            raise Unusable(f"its {condition} is unclear, since {doubt}") from None
    if len(prompts) == 1:
        return prompts
    base, source = prompts.values()
    if base.text == source.text:
        raise Unusable("its two prompts are identical")
    alone = base.stops.keys() ^ source.stops.keys()
    if alone:
        raise Unusable(f"only one of its prompts marks the region {', '.join(sorted(alone))}")
    if base.stops:
        return prompts
    return dict(zip(CONDITIONS, with_changed(base.text, source.text), strict=True))


def _edges(cell: Cell) -> tuple[str, str]:
    """The white space before its text, and after it."""
    text = as_it_looks(cell.text)
    return text.removesuffix(text.lstrip()), text.removeprefix(text.rstrip())


def _between_rows(pairs: list[Pair]) -> list[str]:
    """List what is wrong among usable pairs: a name spelt in two ways, a family on two sides, or too many names."""
    problems = []
    first_named: dict[tuple[str, str], Pair] = {}  # by column, and name in lower case
    first_placed: dict[str, Pair] = {}  # by family
    for pair in pairs:
        for column in ("family", "construction"):
            name = getattr(pair, column)
            first = first_named.setdefault((column, name.casefold()), pair)
            if name != getattr(first, column):
                problems.append(
                    f"the {column} {getattr(first, column)!r} of row {first.row} is {name!r} in row {pair.row}: "
                    "spell them alike, or tell them apart by more than letter case"
                )
        if not pair.split:
            continue
        first = first_placed.setdefault(pair.family, pair)
        if pair.split != first.split:
            problems.append(
                f"the family {pair.family!r} is {first.split} in row {first.row} and {pair.split} in row {pair.row}: "
                "a family stands on one side of the split"
            )
    constructions = {pair.construction for pair in pairs}
    if OVERALL in constructions and len(constructions) > 1:
        problems.append(f"a construction is named {OVERALL}, which is the contrast over all of them: rename it")
    regions = {region for pair in pairs for region in pair.regions}
    problems += _over(len(constructions), MAX_CONSTRUCTIONS, "constructions")
    return problems + _over(len(regions), MAX_REGIONS, "regions")


def _over(count: int, limit: int, what: str) -> list[str]:
    return [f"it has {count} {what}, over the limit of {limit}"] if count > limit else []
