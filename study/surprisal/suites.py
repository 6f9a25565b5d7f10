"""SyntaxGym's suites, as JSON or as a table with a row for each region, and tables with a column for each region."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pydantic

from patchstudy.analysis.deviations import note, warning
from patchstudy.analysis.surprisal import predictions
from patchstudy.analysis.surprisal.measures import METRICS

from ..errors import Refusal, refuse_any
from ..inputs.files import TextFile, readable
from ..inputs.tables import MAX_CELL, MAX_ROWS
from ..inputs.text import Cell, Rule, Unclear
from .disambiguators import with_critical_spans, word_at
from .rows import Rows
from .text import Items, Pair, Suite, Text, of_regions, text_of

LONG = [
    [item, condition, region, "content"]
    for item, condition in (("item_number", "condition_name"), ("item", "condition"))
    for region in ("region_number", "region")
]
_RELATIONS = {"greaterthan": ">", "lessthan": "<", "equals": "="}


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
    metric: str | list[str] = "sum"


class _Published(pydantic.BaseModel):
    meta: _Meta
    region_meta: dict[int, str]
    predictions: list[dict | str] | None = pydantic.Field(default=None, max_length=100)
    items: list[_Item] = pydantic.Field(min_length=1, max_length=MAX_ROWS)


def read_json(file: TextFile, rule: Rule) -> Items:
    """A suite in SyntaxGym's JSON."""
    heading = f"{file.path} cannot be used as a SyntaxGym suite:"
    published = _parsed(file, heading)
    numbers = [*range(1, len(published.region_meta) + 1)]
    problems = [] if sorted(published.region_meta) == numbers else ["region_meta must number its regions from 1"]
    texts, labels = [], []
    for item in published.items:
        for condition in item.conditions:
            texts.append(_text(file, item, condition, rule))
            labels.append((str(item.item_number), condition.condition_name))
            has_its_regions = sorted(region.region_number for region in condition.regions) == numbers
            if not (has_its_regions and texts[-1].sentence.words):
                problems.append(f"item {', '.join(labels[-1])}, needs regions 1 to {len(numbers)}, and text")
    metric = _metric(published.meta)
    if metric not in METRICS:
        problems.append(f"its metric is {metric!r:.60}: choose one of {', '.join(METRICS)}")
    refuse_any(heading, problems + _gaps(labels))
    found = _suite_with_word_regions(
        published.meta.name, [readable(published.region_meta[number]) for number in numbers], texts, labels
    )
    assert found.suite
    conditions = [*next(iter(found.suite.items.values()))]
    formulas, notes = [], []
    for number, formula in enumerate(map(_formula, published.predictions or []), 1):
        if fault := predictions.fault(formula, conditions, len(numbers)):
            notes.append(warning(f"prediction {number} was not evaluated, since {fault}"))
        else:
            formulas.append(formula)
    return replace(found, suite=replace(found.suite, metric=metric, predictions=formulas), notes=notes)


def _parsed(file: TextFile, heading: str) -> _Published:
    """Refuses a file that is no JSON, or that lacks a suite's structure."""
    try:
        published = _Published.model_validate_json(file.verbatim)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            said = first["ctx"]["error"].replace("recursion limit exceeded", "nested past the limit of 200")
            raise Refusal(f"{file.path} is not valid JSON: {said}.") from None
        refuse_any(heading, [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()])
    return published


def _text(file: TextFile, item: _Item, condition: _Condition, rule: Rule) -> Text:
    """One condition of one item, with its regions joined."""
    name = f"item {item.item_number}"
    regions = sorted(condition.regions, key=lambda region: region.region_number)
    try:
        contents = [text_of(Cell(region.content), rule) for region in regions]
    except Unclear as doubt:
        raise Refusal(f"{file.path}: a region of {name} is unclear, since {doubt}.") from None
    columns = {"item_number": str(item.item_number), "condition_name": condition.condition_name}
    return Text(name, of_regions(contents, rule, is_published=True), columns)


def _metric(meta: _Meta) -> str:
    """The one metric to use. Of several, that is the sum if it is among them.

    Several without the sum are joined into a name that `read_json` refuses.
    """
    named = [name.casefold() for name in ([meta.metric] if isinstance(meta.metric, str) else meta.metric)]
    return "sum" if "sum" in named or "all" in named else " and ".join(named)


def _formula(prediction: dict | str) -> str:
    """A prediction as a formula. Early suites give a region, two conditions and a relation."""
    if isinstance(prediction, str) or "formula" in prediction:
        return " ".join(str(prediction if isinstance(prediction, str) else prediction["formula"]).split())
    one, other = (f"({prediction.get('region_number')};%{prediction.get(f'{side}_operand')}%)" for side in "lr")
    return f"{one} {_RELATIONS.get(str(prediction.get('relation')), '?')} {other}"


def _gaps(labels: Sequence[tuple[str, str]]) -> list[str]:
    """A problem for each item that does not have the first item's conditions, once each."""
    by_item: dict[str, list[str]] = {}
    for item, condition in labels:
        by_item.setdefault(item, []).append(condition)
    conditions = [*dict.fromkeys(by_item[labels[0][0]])]
    return [
        f"item {item} needs each of the conditions {', '.join(conditions)} once"
        for item, found in by_item.items()
        if sorted(found) != sorted(conditions)
    ]


def _suite_with_word_regions(
    name: str, regions: list[str], texts: list[Text], labels: Sequence[tuple[str, str]]
) -> Items:
    """The texts as a suite, with each word's region."""
    # Regions that share a name get their number after it.
    regions = [title if regions.count(title) == 1 else f"{title} ({number})" for number, title in enumerate(regions, 1)]
    with_regions = []
    for text in texts:
        sentence = text.sentence
        region_of_each_word = []
        for word, previous_end in zip(sentence.words, (0, *sentence.word_ends), strict=False):
            start = sentence.text.index(word, previous_end)  # past the white space before it
            regions_ended = sum(end <= start for end in sentence.region_ends)
            region_of_each_word.append(regions[regions_ended])
        with_regions.append(replace(text, word_columns={"region": region_of_each_word}))
    return as_suite(name, regions, with_regions, labels)


def as_suite(name: str, regions: list[str], texts: list[Text], labels: Sequence[tuple[str, str]]) -> Items:
    """The texts make a suite if every item has every condition. `labels` has each text's item and condition."""
    items: dict[str, dict[str, int]] = {}
    for number, (item, condition) in enumerate(labels):
        items.setdefault(item, {})[condition] = number
    if gaps := _gaps(labels):
        return Items(texts, notes=[note(f"There are no means by region, since {gaps[0]}")])
    return Items(texts, suite=Suite(name, regions, items))


def read_long(rows: Rows) -> Items:
    """A table with a row for each region of each item and condition."""
    item, condition, region, content = rows.layout
    contents: dict[tuple[str, str], dict[str, str]] = {}  # by item and condition, and then by region
    names, problems = {}, []
    for number, row in rows.complete_rows([item, condition, region]).items():
        by_region = contents.setdefault((row[item], row[condition]), {})
        if row[region] in by_region:
            problems.append(f"row {number} repeats region {row[region]} of item {row[item]}, {row[condition]}")
        by_region[row[region]] = rows.piece(number, content)
        names[row[region]] = row.get("region_name") or row[region]
    is_numbered = all(map(str.isdecimal, names))
    order = sorted(names, key=int) if is_numbered else [*names]
    texts = []
    for labels, by_region in contents.items():
        given = sorted(by_region, key=order.index) if is_numbered else [*by_region]
        if given != order:
            needed = f"a row for each of the regions {', '.join(order)}, in order, even if it is empty"
            problems.append(f"item {', '.join(labels)}, needs {needed}")
        sentence = of_regions([by_region.get(name, "") for name in order], rows.rule, is_published=True)
        texts.append(
            Text(f"item {labels[0]}", sentence, {rows.title(item): labels[0], rows.title(condition): labels[1]})
        )
    rows.refuse(problems + [f"{text.name} has a condition with no text" for text in texts if not text.sentence.words])
    return _suite_with_word_regions("regions", [names[name] for name in order], texts, [*contents])


def read_wide(rows: Rows, regions: Sequence[str]) -> Items:
    """A table with a column for each of these regions. Without an item or a condition, each row is an item."""
    item = next(iter(rows.columns_present("item", "item_number")), None)
    condition = next(iter(rows.columns_present("condition", "condition_name")), None)
    texts, labels = [], []
    for number, row in rows.complete_rows([name for name in (item, condition) if name]).items():
        try:
            sentence = of_regions([rows.piece(number, name) for name in regions], rows.rule)
        except Unclear as doubt:
            raise Refusal(f"{rows.path}: row {number} is unclear, since {doubt}.") from None
        texts.append(Text(f"row {number}", sentence, rows.result_columns(number, reserved="region")))
        labels.append((row[item] if item else str(len(texts)), row[condition] if condition else "all"))
    rows.refuse([f"{text.name} has no text in any region" for text in texts if not text.sentence.words])
    return _suite_with_word_regions("regions", [*map(rows.title, regions)], texts, labels)


def pair_conditions(items: Items, ambiguous: str | None, unambiguous: str | None, critical: int | str | None) -> Items:
    """Make a garden-path pair of two conditions in each item. The first word of `critical` is its disambiguator."""
    if not (suite := items.suite):
        raise Refusal("--ambiguous, --unambiguous and --critical-region are only for suites, with items and regions.")
    conditions = list(next(iter(suite.items.values())))  # every item has the same ones
    names = [name.casefold() for name in suite.regions]
    region = critical if isinstance(critical, int) else 0
    if isinstance(critical, str) and critical.casefold() in names:
        region = names.index(critical.casefold()) + 1
    if len({ambiguous, unambiguous} & {*conditions}) < 2 or not 1 <= region <= len(suite.regions):
        raise Refusal(
            f"Give --ambiguous and --unambiguous, from {', '.join(conditions)}, "
            f"and --critical-region, from 1 to {len(suite.regions)} or by its name: {', '.join(suite.regions)}."
        )
    texts, pairs, problems = [*items.texts], [], []
    for item, numbers in suite.items.items():
        pairs.append(pair := Pair(suite.name, item, (numbers[str(ambiguous)], numbers[str(unambiguous)])))
        sentences = [texts[number].sentence for number in pair.texts]
        try:
            if not all(each.regions[region - 1][:1].strip(".,;:!?") for each in sentences):
                raise ValueError(f"region {region} does not start with a word")
            spans = []
            for sentence in sentences:
                bounds = (0, *sentence.region_ends)
                spans.append(word_at(sentence, bounds[region - 1], bounds[region]))
            for number, sentence in zip(pair.texts, with_critical_spans(sentences, spans), strict=True):
                texts[number] = replace(texts[number], sentence=sentence)
        except ValueError as problem:
            problems.append(f"item {item}: {problem}")
    refuse_any("These conditions cannot be paired:", problems)
    return replace(items, texts=texts, pairs=pairs)
