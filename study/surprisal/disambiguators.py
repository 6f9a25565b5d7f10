"""Garden-path pairs: which characters of each sentence the cost compares."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from patchstudy.analysis.surprisal.layout import AMBIGUITY

from ..inputs.joins import is_unspaced
from ..inputs.tables import MAX_CELL, repeats
from .rows import Rows
from .text import Items, Pair, Sentence, Text, of_text

# The columns of the two layouts: patchstudy's, and the SAP benchmark's.
OWN = ["item", "construction", "ambiguous", "unambiguous", "disambiguator"]
SAP = ["item", "condition", "ambiguous", "unambiguous", "disambpositionamb", "disambpositionunamb"]
_PUNCTUATION = ".,;:!?\"'“”‘’()[]«»…—–。、，！？"
# Any white space, and then a word up to the next space or dash. A dash before its first letter does not end it.
_FIRST_WORD = re.compile(r"\s*(\S*?\w\S*?|\S*?)(?=\s|[—–]|--|$)")
_WHOLE_NUMBER = re.compile(r"\d{1,9}([.,]00?)?")  # 7, or as a spreadsheet may write it: 7.0 or 7,00

Span = tuple[int, int]  # the characters at which a stretch of text starts and stops


def word_at(sentence: Sentence, start: int, stop: int | None = None) -> Span:
    """Find the word from `start` to the next space or dash, or to `stop`, without the punctuation at either end."""
    piece = _FIRST_WORD.match(sentence.text[start:stop])
    assert piece
    core = piece[1].strip(_PUNCTUATION) or piece[1]
    first = start + piece.start(1) + piece[1].index(core)
    return first, first + len(core)


def with_critical_spans(sentences: Sequence[Sentence], spans: Sequence[Span]) -> list[Sentence]:
    """Give a pair's two sentences their critical spans. Raises ValueError if those cannot be compared.

    Each span takes in its word's punctuation, if that is the same in both.
    """
    one, other = _spelt(sentences, spans)
    if sentences[0].text == sentences[1].text:
        raise ValueError("the two sentences are identical")
    if one.casefold() != other.casefold():
        raise ValueError(f"the disambiguating word is {one!r} in one sentence and {other!r} in the other")
    wholes = [_whole(sentence.text, span) for sentence, span in zip(sentences, spans, strict=True)]
    one_whole, other_whole = (word.casefold() for word in _spelt(sentences, wholes))
    adds_only_punctuation = one_whole.strip(_PUNCTUATION) == one.casefold().strip(_PUNCTUATION)
    if one_whole == other_whole and adds_only_punctuation:
        spans = wholes
    if any(start == 0 for start, _ in spans):
        raise ValueError("the disambiguating word cannot be the first")
    return [replace(sentence, critical=span) for sentence, span in zip(sentences, spans, strict=True)]


def _spelt(sentences: Sequence[Sentence], spans: Sequence[Span]) -> list[str]:
    """Give the text of each sentence's span."""
    return [sentence.text[start:stop] for sentence, (start, stop) in zip(sentences, spans, strict=True)]


def _whole(text: str, span: Span) -> Span:
    """The span, widened to the white space on either side."""
    text = re.sub(r"\s", " ", text)
    return text.rfind(" ", 0, span[0]) + 1, (text + " ").index(" ", span[1])


def _find(sentence: Sentence, disambiguator: str) -> Span:
    """Find the disambiguator's first word. Any words after it only tell which is meant. Raises ValueError."""
    text = sentence.text
    pattern = _pattern(disambiguator)
    tried = (pattern.match(text, at) for at in range(len(text)))  # at every character, since matches may overlap
    matches = [match for match in tried if match]
    found = [match for match in matches if _is_between_spaces(text, match)]
    if not found:  # it may stand beside a dash, or in a script with no spaces
        found = [match for match in matches if _splits_no_word(text, match)]
    if len(found) != 1:
        fix = "add the words after it until it is unique" if found else "check its spelling"
        raise ValueError(f"the disambiguator {disambiguator!r} is {len(found)} times in {text!r}: {fix}")
    return found[0].span(1)


def _pattern(disambiguator: str) -> re.Pattern[str]:
    """Match these words in any letter case, with either apostrophe and any marks between. Group 1 is the first."""
    words = [word.strip(_PUNCTUATION) or word for word in disambiguator.replace("\\'", "'").split()]
    first, *rest = (re.sub("['’]", "['’]", re.escape(word)) for word in words)
    return re.compile(r"\W+".join([f"({first})", *rest]), re.IGNORECASE)


def _is_between_spaces(text: str, match: re.Match[str]) -> bool:
    """Whether only punctuation stands between a match and the white space on either side."""
    start, stop = _whole(text, match.span())
    beside = text[start : match.start()] + text[match.end() : stop]
    return all(character.isspace() or character in _PUNCTUATION for character in beside)


def _splits_no_word(text: str, match: re.Match[str]) -> bool:
    """Whether no letter or digit touches a match, but for those of a script without spaces."""
    beside = text[: match.start()][-1:] + text[match.end() :][:1]
    return all(not character.isalnum() or is_unspaced(character) for character in beside)


def _sap(row: dict[str, str], sentences: Sequence[Sentence]) -> tuple[str, int, list[Span]]:
    """Read a SAP row's construction, its item, and the word at each sentence's position. Raises ValueError."""
    numbers = [row[name] for name in ("item", "disambpositionamb", "disambpositionunamb")]
    for text in numbers:
        if not _WHOLE_NUMBER.fullmatch(text):
            raise ValueError(f"the item and both positions must be whole numbers, which {text!r} is not")
    item, *positions = (int(re.split("[.,]", text)[0]) for text in numbers)
    spans = []
    for sentence, position in zip(sentences, positions, strict=True):
        if not 1 <= position <= len(sentence.words):
            raise ValueError("a position lies outside its sentence; words count from 1")
        word_starts = (0, *sentence.word_ends)
        spans.append(word_at(sentence, word_starts[position - 1]))
    # The published conditions end in _UAMB, although each row holds both sentences.
    construction = re.sub("_U?AMB$", "", row["condition"].upper())
    return construction, item, spans


def read_pairs(rows: Rows) -> Items:
    """Read a table with a garden-path pair in each row, in either layout. Refuses with every problem at once."""
    texts: list[Text] = []
    pairs: dict[int, Pair] = {}
    problems = []
    item: int | str
    for number, row in rows.complete_rows(rows.layout).items():
        sentences = [of_text(rows.text(number, name), rows.rule) for name in AMBIGUITY]
        try:
            if any(len(row[name]) > MAX_CELL for name in rows.layout):
                raise ValueError(f"a cell is over the limit of {MAX_CELL} characters")
            if rows.layout == OWN:
                construction, item = row["construction"], row["item"]
                spans = [_find(sentence, row["disambiguator"]) for sentence in sentences]
            else:
                construction, item, spans = _sap(row, sentences)
            sentences = with_critical_spans(sentences, spans)
        except ValueError as problem:
            problems.append(f"row {number}: {problem}")
            continue
        pair = Pair(construction, item, (len(texts), len(texts) + 1))
        pairs[number] = pair
        columns = rows.result_columns(number, reserved="ambiguity")
        for ambiguity, sentence in zip(AMBIGUITY, sentences, strict=True):
            texts.append(Text(pair.name, sentence, columns | {"ambiguity": ambiguity}))
    problems += repeats({number: pair.name for number, pair in pairs.items()}, "label")
    problems += _case_clashes("construction", {pair.construction for pair in pairs.values()})
    problems += _case_clashes("item", {str(pair.item) for pair in pairs.values()})
    rows.refuse(problems)
    return Items(texts, pairs=[*pairs.values()])


def _case_clashes(label: str, spellings: set[str]) -> list[str]:
    """Give a problem if some of a label's values differ only in letter case."""
    counts = Counter(spelling.casefold() for spelling in spellings)
    clashes = sorted(spelling for spelling in spellings if counts[spelling.casefold()] > 1)
    if not clashes:
        return []
    return [f"the {label}s {', '.join(clashes)} differ only in letter case: spell each one way"]
