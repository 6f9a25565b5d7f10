"""Sentences to score: from patchstudy's own CSV, the SAP benchmark's CSV, or a SyntaxGym suite."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import pydantic

from patchstudy.analysis.surprisal.measures import AMBIGUITY

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile, visible
from ..inputs.tables import MAX_CELL, MAX_ROWS, read_table, repeats

_OWN = ["item", "construction", "ambiguous", "unambiguous", "disambiguator"]
_SAP = ["item", "condition", "ambiguous", "unambiguous", "disambpositionamb", "disambpositionunamb"]
_PUNCTUATION = ".,;:!?\"'“”‘’()"


@dataclass(frozen=True)
class Sentence:
    text: str
    region_ends: tuple[int, ...] = ()  # in characters; only a suite has regions

    @property
    def words(self) -> list[str]:
        return self.text.split(" ")

    @property
    def regions(self) -> list[str]:
        return [self.text[start:stop].strip() for start, stop in itertools.pairwise((0, *self.region_ends))]

    @property
    def word_ends(self) -> list[int]:
        return [word.end() for word in re.finditer(r"\S+", self.text)]


@dataclass(frozen=True)
class Pair:
    construction: str
    item: int | str
    sentences: tuple[Sentence, ...]  # ambiguous, then unambiguous
    critical: tuple[int, ...]  # the disambiguating word of each, from 0

    @property
    def labels(self) -> dict[str, Any]:
        return {"construction": self.construction, "item": self.item}

    @property
    def name(self) -> str:
        return f"{self.construction} item {self.item}"


@dataclass(frozen=True)
class Suite:
    name: str
    regions: list[str]
    items: dict[str, dict[str, Sentence]]  # by item and condition

    @property
    def conditions(self) -> list[str]:
        return list(next(iter(self.items.values())))

    def paired(self, ambiguous: str | None, unambiguous: str | None, region: int | None) -> list[Pair]:
        """Two of the conditions as pairs, disambiguated by the first word of a region."""
        if (
            len({ambiguous, unambiguous} & set(self.conditions)) < 2
            or not region
            or not 1 <= region <= len(self.regions)
        ):
            raise Refusal(
                f"Give --ambiguous and --unambiguous, from {', '.join(self.conditions)}, "
                f"and --critical-region, from 1 to {len(self.regions)}."
            )
        pairs, problems = [], []
        for item, conditions in self.items.items():
            sentences = conditions[str(ambiguous)], conditions[str(unambiguous)]
            bounds = [(0, *sentence.region_ends)[region - 1 : region + 1] for sentence in sentences]
            if any(not s.text[a:b] or (a and s.text[a] != " ") for s, (a, b) in zip(sentences, bounds, strict=True)):
                problems.append(f"item {item}: region {region} does not start with a word")
            critical = tuple(len(s.text[:a].split()) for s, (a, _) in zip(sentences, bounds, strict=True))
            pairs.append(Pair(self.name, item, sentences, critical))
        refuse_any(
            "These conditions cannot be paired:", problems or [p for pair in pairs for p in _mismatch(pair, pair.name)]
        )
        return pairs


def _bare(word: str) -> str:
    return word.strip(_PUNCTUATION).casefold()


def _mismatch(pair: Pair, where: str) -> list[str]:
    one, other = (sentence.words[at] for sentence, at in zip(pair.sentences, pair.critical, strict=True))
    if _bare(one) != _bare(other):
        return [f"{where}: the disambiguating word is {one!r} in one sentence and {other!r} in the other"]
    return [f"{where}: the disambiguating word cannot be the first"] if 0 in pair.critical else []


def read_pairs(file: TextFile) -> list[Pair]:
    table, pairs, problems = read_table(file, _OWN, _SAP), {}, []
    for number, row in table.items():
        sentences = tuple(Sentence(row[name]) for name in AMBIGUITY)
        try:
            pairs[number] = _own(row, sentences) if "disambiguator" in row else _sap(row, sentences)
            problems += _mismatch(pairs[number], f"row {number}")
        except ValueError as problem:
            problems.append(f"row {number}: {problem}")
    problems += repeats({number: pair.name for number, pair in pairs.items()}, "label")
    for label in ("construction", "item"):
        spellings = {str(getattr(pair, label)) for pair in pairs.values()}
        counts = Counter(spelling.casefold() for spelling in spellings)
        if clashes := sorted(spelling for spelling in spellings if counts[spelling.casefold()] > 1):
            problems.append(f"the {label}s {', '.join(clashes)} differ only in letter case: spell each one way")
    refuse_any(f"{file.path} cannot be used:", problems)
    return list(pairs.values())


def _own(row: dict[str, str], sentences: tuple[Sentence, ...]) -> Pair:
    wanted, critical = [_bare(word) for word in row["disambiguator"].split()], []
    for sentence in sentences:
        words = [_bare(word) for word in sentence.words]
        found = [at for at in range(len(words)) if words[at : at + len(wanted)] == wanted]
        if len(found) != 1:
            fix = "add the words after it until it is unique" if found else "check its spelling"
            raise ValueError(
                f"the disambiguator {row['disambiguator']!r} is {len(found)} times in {sentence.text!r}: {fix}"
            )
        critical += found
    return Pair(row["construction"], row["item"], sentences, tuple(critical))


def _sap(row: dict[str, str], sentences: tuple[Sentence, ...]) -> Pair:
    numbers = [row[name] for name in ("item", *_SAP[-2:])]
    if wrong := [text for text in numbers if not re.fullmatch(r"\d{1,9}([.,]00?)?", text)]:
        raise ValueError(f"the item and both positions must be whole numbers, which {wrong[0]!r} is not")
    item, *positions = (int(re.split("[.,]", text)[0]) for text in numbers)
    if not all(1 <= at <= len(sentence.words) for at, sentence in zip(positions, sentences, strict=True)):
        raise ValueError("a position lies outside its sentence; words count from 1")
    # The published conditions end in _UAMB, although each row holds both sentences.
    construction = re.sub("_U?AMB$", "", row["condition"].upper())
    return Pair(construction, item, sentences, tuple(at - 1 for at in positions))


class _Region(pydantic.BaseModel):
    region_number: int
    content: str = pydantic.Field(max_length=MAX_CELL)


class _Condition(pydantic.BaseModel):
    condition_name: str
    regions: list[_Region]


class _Item(pydantic.BaseModel):
    item_number: int
    conditions: list[_Condition] = pydantic.Field(min_length=1, max_length=32)


class _Meta(pydantic.BaseModel):
    name: str


class _Published(pydantic.BaseModel):
    meta: _Meta
    region_meta: dict[int, str]
    items: list[_Item] = pydantic.Field(min_length=1, max_length=MAX_ROWS)


def read_suite(file: TextFile) -> Suite:
    heading = f"{file.path} cannot be used as a SyntaxGym suite:"
    try:
        suite = _Published.model_validate_json(file.text)
    except pydantic.ValidationError as error:
        if error.errors()[0]["type"] == "json_invalid":
            said = error.errors()[0]["ctx"]["error"].replace("recursion limit exceeded", "nested past the limit of 200")
            raise Refusal(f"{file.path} is not valid JSON: {said}.") from None
        refuse_any(heading, [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()])
    numbers, first = ([*range(1, len(suite.region_meta) + 1)], [c.condition_name for c in suite.items[0].conditions])
    problems = [] if sorted(suite.region_meta) == numbers else ["region_meta must number its regions from 1"]
    items: dict[str, dict[str, Sentence]] = {}
    for item in suite.items:
        label = str(item.item_number)
        if label in items:
            problems.append(f"item {label} comes twice")
        if sorted(condition.condition_name for condition in item.conditions) != sorted(set(first)):
            problems.append(f"item {label} needs each of the conditions {', '.join(first)} once")
        items[label] = {}
        for condition in item.conditions:
            regions = sorted(condition.regions, key=lambda region: region.region_number)
            sentence = items[label][condition.condition_name] = _join([region.content for region in regions])
            if [region.region_number for region in regions] != numbers or not sentence.text:
                problems.append(
                    f"item {label}, {condition.condition_name}, needs regions 1 to {len(numbers)}, and text"
                )
    refuse_any(heading, problems)
    names = [visible(suite.region_meta[number]) for number in numbers]
    regions_ = [name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names, 1)]
    return Suite(suite.meta.name, regions_, items)


def _join(regions: list[str]) -> Sentence:
    """One space between regions, and none before punctuation. An empty region adds nothing."""
    text, ends = "", []
    for content in map(visible, regions):
        text += " " * bool(text and content and content[0] not in ",.;:!?") + content
        ends.append(len(text))
    return Sentence(text, tuple(ends))
