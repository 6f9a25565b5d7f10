"""Garden-path pairs: which characters of each sentence the cost compares."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from patchstudy.analysis.surprisal.layout import AMBIGUITY

from ..inputs.tables import MAX_CELL, repeats
from ..inputs.text import is_unspaced
from .rows import Rows
from .text import Items, Pair, Sentence, Text, of_text

OWN = ["item", "construction", "ambiguous", "unambiguous", "disambiguator"]
SAP = ["item", "condition", "ambiguous", "unambiguous", "disambpositionamb", "disambpositionunamb"]
_PUNCTUATION = ".,;:!?\"'“”‘’()[]«»…—–。、，！？"

Span = tuple[int, int]


def word_at(sentence: Sentence, start: int, stop: int | None = None) -> Span:
    """From `start` to the next space or dash, or to `stop`, without the punctuation at either end."""
    piece = re.match(r"\s*(\S*?\w\S*?|\S*?)(?=\s|[—–]|--|$)", sentence.text[start:stop])
    assert piece
    core = piece[1].strip(_PUNCTUATION) or piece[1]
    first = start + piece.start(1) + piece[1].index(core)
    return first, first + len(core)


def marked(sentences: Sequence[Sentence], spans: Sequence[Span]) -> list[Sentence]:
    """With the whole word as the critical span, if its punctuation is the same in both. Raises ValueError."""
    one, other = (each.text[start:stop] for each, (start, stop) in zip(sentences, spans, strict=True))
    if sentences[0].text == sentences[1].text:
        raise ValueError("the two sentences are identical")
    if one.casefold() != other.casefold():
        raise ValueError(f"the disambiguating word is {one!r} in one sentence and {other!r} in the other")
    wholes = [_whole(each.text, span) for each, span in zip(sentences, spans, strict=True)]
    words = {each.text[start:stop].casefold() for each, (start, stop) in zip(sentences, wholes, strict=True)}
    if len(words) == 1 and words.pop().strip(_PUNCTUATION) == one.casefold().strip(_PUNCTUATION):
        spans = wholes
    if any(start == 0 for start, _ in spans):
        raise ValueError("the disambiguating word cannot be the first")
    return [replace(each, critical=span) for each, span in zip(sentences, spans, strict=True)]


def _whole(text: str, span: Span) -> Span:
    """The span, widened to the white space on either side."""
    text = re.sub(r"\s", " ", text)
    return text.rfind(" ", 0, span[0]) + 1, (text + " ").index(" ", span[1])


def _find(sentence: Sentence, disambiguator: str) -> Span:
    """Its first word. The words after that serve only to tell which is meant."""
    words = [word.strip(_PUNCTUATION) or word for word in disambiguator.replace("\\'", "'").split()]
    first, *rest = (re.sub("['’]", "['’]", re.escape(word)) for word in words)
    pattern = re.compile(f"({first})" + "".join(rf"\W+{word}" for word in rest), re.I)
    text = sentence.text
    every = [match for at in range(len(text)) if (match := pattern.match(text, at))]
    spaced = [each for each in every if not re.search(rf"[^\s{re.escape(_PUNCTUATION)}]", _beside(text, each, True))]
    # Where none is a whole word, one may stand beside a dash, or in a script with no spaces.
    found = spaced or [each for each in every if all(not c.isalnum() or is_unspaced(c) for c in _beside(text, each))]
    if len(found) != 1:
        fix = "add the words after it until it is unique" if found else "check its spelling"
        raise ValueError(f"the disambiguator {disambiguator!r} is {len(found)} times in {text!r}: {fix}")
    return found[0].span(1)


def _beside(text: str, match: re.Match[str], to_the_spaces: bool = False) -> str:
    start, stop = _whole(text, match.span()) if to_the_spaces else (max(match.start() - 1, 0), match.end() + 1)
    return text[start : match.start()] + text[match.end() : stop]


def _sap(row: dict[str, str], sentences: Sequence[Sentence]) -> tuple[str, int, list[Span]]:
    numbers = [row[name] for name in ("item", *SAP[-2:])]
    if wrong := [text for text in numbers if not re.fullmatch(r"\d{1,9}([.,]00?)?", text)]:
        raise ValueError(f"the item and both positions must be whole numbers, which {wrong[0]!r} is not")
    item, *positions = (int(re.split("[.,]", text)[0]) for text in numbers)
    places = [*zip(sentences, positions, strict=True)]
    if not all(1 <= at <= len(each.words) for each, at in places):
        raise ValueError("a position lies outside its sentence; words count from 1")
    # The published conditions end in _UAMB, although each row holds both sentences.
    construction = re.sub("_U?AMB$", "", row["condition"].upper())
    return construction, item, [word_at(each, (0, *each.word_ends)[at - 1]) for each, at in places]


def read_pairs(rows: Rows) -> Items:
    texts: list[Text] = []
    pairs: dict[int, Pair] = {}
    problems = []
    for number, row in rows.filled(rows.layout).items():
        sentences = [of_text(rows.text(number, name), rows.rule) for name in AMBIGUITY]
        try:
            if any(len(row[name]) > MAX_CELL for name in rows.layout):
                raise ValueError(f"a cell is over the limit of {MAX_CELL} characters")
            if rows.layout == OWN:
                construction, item = row["construction"], row["item"]
                spans = [_find(each, row["disambiguator"]) for each in sentences]
            else:
                construction, item, spans = _sap(row, sentences)  # type: ignore[assignment]
            sentences = marked(sentences, spans)
        except ValueError as problem:
            problems.append(f"row {number}: {problem}")
            continue
        pairs[number] = pair = Pair(construction, item, (len(texts), len(texts) + 1))
        own = rows.own(number, taken="ambiguity")
        texts += [
            Text(pair.name, each, own | {"ambiguity": name}) for name, each in zip(AMBIGUITY, sentences, strict=True)
        ]
    problems += repeats({number: pair.name for number, pair in pairs.items()}, "label")
    for label in ("construction", "item"):
        spellings = {str(getattr(pair, label)) for pair in pairs.values()}
        counts = Counter(spelling.casefold() for spelling in spellings)
        if clashes := sorted(spelling for spelling in spellings if counts[spelling.casefold()] > 1):
            problems.append(f"the {label}s {', '.join(clashes)} differ only in letter case: spell each one way")
    rows.refuse(problems)
    return Items(texts, pairs=[*pairs.values()])
