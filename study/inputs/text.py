"""The Text rule: what a cell's text is, and how one text is joined to the next. docs/text.md states it."""

from __future__ import annotations

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from .files import UNSEEN, TextFile

CHOICES = "add --text exact to score it as it is written, or --text words to take it as separate words"
DIGITS_MEET = "digits meet digits"
# What corpora write for a tokenizer's special tokens.
MARKER = re.compile(r"<(?:/?s|bos|eos|unk|pad|\|endoftext\|)>", re.IGNORECASE)
END_MARKER = re.compile(r"(?:<eos>|</s>|<\|endoftext\|>)\Z", re.IGNORECASE)

_UNSPACED = re.compile("CJK|HIRAGANA|(HALFWIDTH )?KATAKANA|IDEOGRAPHIC|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
_NUMBER = re.compile(r"-?[$£€¥]?\.?\d")
_CLITIC = r"(?:n['’]t|['’](?:s|m|d|t|re|ve|ll))\b"
_CLOSES = re.compile(rf"[,;:!?)\]}}%…”»،؛؟।॥]|\.(?!\d)|{_CLITIC}|['’](?!\w)|[-—][^\W\d]", re.IGNORECASE)
_OPENS = re.compile(r"(?:[(\[{“‘«„¿¡]|\w[-—/]|(?<![^\s(\[])')\Z")
_ELIDES = re.compile(
    r"\b(?:[cdjlmnst]|\w*qu|(?:a|da|de|ne|su|que|be)ll|un|quest|sant|cos|dov|com)['’]\Z", re.IGNORECASE
)
_TAIL = 80  # characters before a join that can bear on it
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+|\S")  # in Thai, Lao, kana and Han, a character
_MOST_KEYS = 60


class Rule(StrEnum):
    EXACT = "exact"
    WORDS = "words"
    DEFAULT = "default"
    FORMAT_2 = "format 2"  # for runs that were frozen before there was a choice

    @classmethod
    def of(cls, file: TextFile, choices: Mapping[str, Any]) -> Rule:
        return cls.FORMAT_2 if file.format_version < 3 else cls(choices.get("text", cls.DEFAULT))


class Unclear(Exception):
    """Why a cell's text cannot be told, and the remedy."""


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    is_quoted: bool = False  # so that a space at its edge may be meant
    fault: str = ""  # why it cannot serve as text


@dataclass(frozen=True, slots=True)
class Joint:
    """What goes between two texts."""

    space: str
    doubt: str = ""  # why the other spacing may be meant


def content(cell: Cell, rule: Rule) -> str:
    """A prompt's or a sentence's text. Raises Unclear."""
    if cell.fault:
        raise Unclear(cell.fault)
    if rule is Rule.EXACT:
        return cell.text
    text = as_it_looks(cell.text)
    inner = text.strip()
    edges = text.replace(inner, "", 1)
    if rule is Rule.DEFAULT and "\n" in edges:
        raise Unclear(f"a line break stands at its edge: {CHOICES}")
    if rule is Rule.DEFAULT and cell.is_quoted and inner and edges:
        raise Unclear(f"it is quoted with a space at its edge: {CHOICES}")
    return inner


def as_it_looks(text: str) -> str:
    """Without the differences that nobody can see: unseen characters, no-break spaces and how accents are stored."""
    text = re.sub(f"[{UNSEEN}]", "", text)
    text = re.sub("[\xa0\u2007\u202f]", " ", text)
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text))


def joints(pieces: Iterable[str], rule: Rule) -> Iterator[Joint]:
    """What goes before each piece, when they are read as one text. Nothing goes before an empty one."""
    tail, quotation_marks = "", 0
    for piece in pieces:
        joint = _joint(tail, piece, rule, in_quotes=quotation_marks % 2 == 1) if tail and piece else Joint("")
        yield joint
        tail = (tail + joint.space + piece)[-_TAIL:]
        quotation_marks += piece.count('"')


def _joint(before: str, after: str, rule: Rule, in_quotes: bool) -> Joint:
    if rule is Rule.EXACT:
        return Joint("")
    if rule is Rule.WORDS:
        return Joint("" if begins_with_punctuation(after) else " ")
    if closes(after) or (in_quotes and re.match(r'"(?!\w)', after)):
        return Joint("")
    if is_unspaced(before[-1]) or is_unspaced(after[0]):
        return Joint("", "" if _is_unspaced_text(before, after) else "a script without spaces meets one with them")
    if _opens(before, after) or (in_quotes and before.endswith('"')):
        return Joint("")
    return Joint(" ", _doubt(before, after))


def _opens(before: str, after: str) -> bool:
    """Whether the text ends in an opening quote or bracket, a hyphen, an elision or a currency sign."""
    if unicodedata.category(before[-1]) == "Sc":
        follows_its_amount = re.search(r"\d ?.\Z", before)
        return bool(_NUMBER.match(after) or not follows_its_amount)
    if _ELIDES.search(before):
        return unicodedata.normalize("NFD", after)[0].lower() in "aeiouyhœæ"
    return bool(_OPENS.search(before))


def _doubt(before: str, after: str) -> str:
    """Why what looks like a new word may not be one."""
    if re.search(r"\d[.:]?\Z", before) and re.match(r"\.?\d", after):
        return DIGITS_MEET
    if re.search(r"\d,\Z", before) and re.match(r"\d{3}\b", after):
        return DIGITS_MEET
    if begins_with_punctuation(after):
        return f"{after[0]!r} may or may not follow a space"
    if re.search(r"(?:\S[=+*]|[_#@\\/]|[^\Ws]['’])\Z", before):
        return f"a space may or may not follow {before[-1]!r}"
    return ""


def _is_unspaced_text(before: str, after: str) -> bool:
    """As opposed to one word of such a script, quoted in another."""
    if is_unspaced(after[0]) and (is_unspaced(before[-1]) or begins_with_punctuation(after)):
        return True
    line = before.rpartition("\n")[2]
    return sum(map(is_unspaced, line)) > line.count(" ") or _opens(before, after)


def begins_with_punctuation(text: str) -> bool:
    """A number's sign or decimal point is none."""
    return unicodedata.category(text[0]).startswith("P") and not _NUMBER.match(text)


def closes(text: str) -> bool:
    """Whether it belongs to the word before it, as closing punctuation and clitics do."""
    return bool(_CLOSES.match(text))


def is_unspaced(character: str) -> bool:
    """Whether its script puts no spaces between words."""
    is_cjk_punctuation = "\u3001" <= character <= "\u303f"
    return is_cjk_punctuation or bool(_UNSPACED.match(unicodedata.name(character, "")))


def opening_keys(text: str) -> list[str]:
    """A hash of the text's first word, of its first two, and so on, whatever its spacing and letter case."""
    digest, keys = hashlib.sha256(), []
    for word in itertools.islice(_WORD.finditer(text.casefold()), _MOST_KEYS):
        digest.update(f"{word[0]} ".encode())
        keys.append(digest.hexdigest()[:16])
    return keys


def words_of(text: str) -> list[re.Match[str]]:
    """Its words and marks."""
    return [*_WORD.finditer(text)]
