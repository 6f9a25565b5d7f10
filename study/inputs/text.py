"""The Text rule: what a cell's text is, and what its words are. docs/text.md states it, and joins.py has the joins."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from .files import UNSEEN, TextFile

CHOICES = "add --text exact to score it as it is written, or --text words to take it as separate words"
# What corpora write for a tokenizer's special tokens.
MARKER = re.compile(r"<(?:/?s|bos|eos|unk|pad|\|endoftext\|)>", re.IGNORECASE)
END_MARKER = re.compile(r"(?:<eos>|</s>|<\|endoftext\|>)\Z", re.IGNORECASE)

# A run of letters and digits, or any other single character. In Thai, Lao, kana and Han each character stands alone.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+|\S")


class Rule(StrEnum):
    """How text is read and joined: the choice of --text."""

    EXACT = "exact"
    WORDS = "words"
    DEFAULT = "default"
    FORMAT_2 = "format 2"  # for runs that were frozen before there was a choice

    @classmethod
    def of(cls, file: TextFile, choices: Mapping[str, Any]) -> Rule:
        """Give the rule for a file: the user's choice, unless an older run froze the file."""
        return cls(choices.get("text", cls.DEFAULT)) if file.rules.has_text_rule else cls.FORMAT_2


class Unclear(Exception):
    """Why a cell's text cannot be told, and the remedy."""


@dataclass(frozen=True, slots=True)
class Cell:
    """A table's cell as it was written, with any white space."""

    text: str
    is_quoted: bool = False  # so that a space at its edge may be meant
    fault: str = ""  # why it cannot serve as text


def content(cell: Cell, rule: Rule) -> str:
    """Give the text of a prompt's or a sentence's cell. Raises Unclear if white space at its edge may be meant."""
    if cell.fault:
        raise Unclear(cell.fault)
    if rule is Rule.EXACT:
        return cell.text
    text = as_it_looks(cell.text)
    inner = text.strip()
    edges = text.replace(inner, "", 1)  # the white space before it and after it
    if rule is Rule.DEFAULT and "\n" in edges:
        raise Unclear(f"a line break stands at its edge: {CHOICES}")
    if rule is Rule.DEFAULT and cell.is_quoted and inner and edges:
        raise Unclear(f"it is quoted with a space at its edge: {CHOICES}")
    return inner


def as_it_looks(text: str) -> str:
    """Remove the differences that nobody can see, including how line endings and accents are stored."""
    text = re.sub(f"[{UNSEEN}]", "", text)
    text = re.sub("[\xa0\u2007\u202f]", " ", text)  # no-break spaces
    text = re.sub("\r\n?", "\n", text)
    return unicodedata.normalize("NFC", text)


def words_of(text: str) -> list[re.Match[str]]:
    """Find a text's words, and each mark between them."""
    return [*_WORD.finditer(text)]
