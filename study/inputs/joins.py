"""The Text rule's joins: whether a space goes between one text and the next. docs/text.md states the rule."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .text import Rule

DIGITS_MEET = "digits meet digits"
_TAIL = 80  # characters before a join that can bear on it

# How Unicode's names begin, for the characters of scripts that put no spaces between words.
_UNSPACED = re.compile("CJK|HIRAGANA|(HALFWIDTH )?KATAKANA|IDEOGRAPHIC|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
_NUMBER = re.compile(r"-?[$£€¥]?\.?\d")  # how a number starts: 4, -4, $4 or .4
# The start of a text that belongs to the word before it.
_CLOSES = re.compile(
    r"""
      [,;:!?)\]}%…”»،؛؟।॥]                      # closing punctuation
    | \.(?!\d)                                  # a full stop, but no decimal point
    | n['’]t\b                                  # the clitic of don't
    | ['’](?:s|m|d|t|re|ve|ll)\b(?!['’])        # another English clitic, but no letter in quotes
    | ['’](?!\w)                                # a closing quote, or the apostrophe of boys'
    | [-—][^\W\d]                               # a hyphen or a dash, and then a letter
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The end of a text that the next word follows directly.
_OPENS = re.compile(
    r"""
    (?: [(\[{“‘«„¿¡]        # an opening bracket, quote or mark
      | \w[-–—/]            # a hyphen, dash or slash that is attached to a word
      | (?<![^\s(\[])'      # a straight single quote at the start, or after a space or an opening bracket
    )\Z
    """,
    re.VERBOSE,
)
# A last word that French or Italian shortens before a vowel: l', jusqu', dell', un'. Not a letter in quotes: 's'.
_ELIDES = re.compile(
    r"(?<![\w'’‘])(?:[cdjlmnst]|\w*qu|(?:a|da|de|ne|su|que|be)ll|un|quest|sant|cos|dov|com)['’]\Z", re.IGNORECASE
)
# The end of a text after which writers differ about a space.
_MAY_OPEN = re.compile(
    r"""
    (?: \S[=+*]         # an operator with no space before it, as in 2+2=
      | [_\#@\\/]       # a mark that may start a name or a path
      | [^\Ws]['’]      # an apostrophe after a letter or digit, but for the s of a plural
    )\Z
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Joint:
    """What goes between two texts."""

    space: str
    doubt: str = ""  # why the other spacing may be meant


def joints(pieces: Iterable[str], rule: Rule) -> Iterator[Joint]:
    """Yield what goes before each piece, when they are read as one text. Nothing goes before an empty one."""
    tail = ""  # the end of the text so far
    quotation_marks = 0  # the straight double ones in all of it
    for piece in pieces:
        joint = _joint(tail, piece, rule, in_quotes=quotation_marks % 2 == 1) if tail and piece else Joint("")
        yield joint
        tail = (tail + joint.space + piece)[-_TAIL:]
        quotation_marks += piece.count('"')


def _joint(before: str, after: str, rule: Rule, in_quotes: bool) -> Joint:
    """Decide what goes between two texts. `in_quotes` says that a straight double quote is still open."""
    if rule is Rule.EXACT:
        return Joint("")
    if rule is Rule.WORDS:
        return Joint("" if begins_with_punctuation(after) else " ")
    ends_the_quotation = in_quotes and re.match(r'"(?!\w)', after)  # a quote that no word follows directly
    if closes(after) or ends_the_quotation:
        return Joint("")
    if is_unspaced(before[-1]) or is_unspaced(after[0]):
        return Joint("", "" if _is_unspaced_text(before, after) else "a script without spaces meets one with them")
    if _ends_in_unclear_quote(before, in_quotes):
        return Joint(" ", "a space may or may not follow '\"'")
    if _opens(before, after) or (in_quotes and before.endswith('"')):
        return Joint("")
    return Joint(" ", _doubt(before, after))


def _ends_in_unclear_quote(text: str, in_quotes: bool) -> bool:
    """Whether a last straight double quote opens by their count and closes by its place, or the other way round.

    An inch mark upsets the count, and so does a passage that starts inside a quotation.
    """
    if not text.endswith('"'):
        return False
    return _last_mark_ends_a_word(text) if in_quotes else text[-2:-1].isspace()


def _opens(before: str, after: str) -> bool:
    """Whether `before` ends in an opening quote or bracket, a hyphen, an elision or a currency sign."""
    ends_in_currency = unicodedata.category(before[-1]) == "Sc"
    if ends_in_currency:
        follows_its_amount = re.search(r"\d ?.\Z", before)  # 5€ or 5 €
        return bool(_NUMBER.match(after) or not follows_its_amount)
    if _ELIDES.search(before):
        unaccented = unicodedata.normalize("NFD", after)[0]
        return unaccented.lower() in "aeiouyhœæ"
    if before[-1] in "“‘«" and _last_mark_ends_a_word(before):  # German closes with these: „Ja“ and »Ja«
        return False
    return bool(_OPENS.search(before))


def _last_mark_ends_a_word(text: str) -> bool:
    """Whether the last character directly follows a word or its punctuation, in a script that has spaces."""
    return bool(re.search(r"[\w.,!?…].\Z", text)) and not is_unspaced(text[-2])


def _doubt(before: str, after: str) -> str:
    """Say why `after`, which looks like a new word, may not be one. Empty if it plainly is."""
    if re.search(r"\d[.:]?\Z", before) and re.match(r"\.?\d", after):  # 17|48, 3.|14, 3|.14 or 12:|30
        return DIGITS_MEET
    if re.search(r"\d,\Z", before) and re.match(r"\d{3}\b", after):  # 1,|000
        return DIGITS_MEET
    if begins_with_punctuation(after):
        return f"{after[0]!r} may or may not follow a space"
    if _MAY_OPEN.search(before):
        return f"a space may or may not follow {before[-1]!r}"
    return ""


def _is_unspaced_text(before: str, after: str) -> bool:
    """Whether the join lies in text of a script without spaces, and not at one such word quoted in another script."""
    if is_unspaced(after[0]) and (is_unspaced(before[-1]) or begins_with_punctuation(after)):
        return True
    line = before.rpartition("\n")[2]
    is_mostly_unspaced = sum(map(is_unspaced, line)) > line.count(" ")
    return is_mostly_unspaced or _opens(before, after)


def begins_with_punctuation(text: str) -> bool:
    """Whether the first character is punctuation, other than a number's sign or decimal point."""
    return unicodedata.category(text[0]).startswith("P") and not _NUMBER.match(text)


def closes(text: str) -> bool:
    """Whether a text belongs to the word before it, as closing punctuation and clitics do."""
    return bool(_CLOSES.match(text))


def is_unspaced(character: str) -> bool:
    """Whether a character's script puts no spaces between words."""
    is_cjk_punctuation = "\u3001" <= character <= "\u303f"
    return is_cjk_punctuation or bool(_UNSPACED.match(unicodedata.name(character, "")))
