"""A table with a word to a row may hold each text once for each reader."""

from pathlib import Path

import pytest

from patchstudy.study import Refusal
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.surprisal import items


def texts_by_word(header, lines):
    file = TextFile(Path("words.csv"), "\n".join([header, *lines]).encode())
    found = items.read(file, {"word_column": ["ia"], "group_column": ["trial"]})
    return [text.sentence.text for text in found.texts]


FERRY = list(enumerate(["The", "ferry", "left", "before", "sunrise."], 1))
RAIN = list(enumerate(["Rain", "fell", "on", "the", "roof."], 1))


@pytest.mark.parametrize(
    ("header", "lines"),
    [
        ("trial,x,n,ia", [f"1,{reader},{n},{word}" for reader in "ab" for n, word in FERRY]),
        ("trial,x,n,ia", [f"1,{reader},{n},{word}" for n, word in FERRY for reader in "ab"]),
        ("trial,n,ia", [f"1,{n},{word}" for n, word in [*FERRY, *FERRY[:2], *FERRY[3:]]]),
        ("trial,x,ia", [f"1,{reader},{word}" for reader in "ab" for _, word in FERRY]),
        (
            "trial,Subject,n,ia",
            [f"1,{who},{n},{word}" for who, text in (("a", FERRY), ("b", RAIN)) for n, word in text],
        ),
    ],
    ids=["end to end", "word by word", "a skipped word", "no numbers", "another text for each reader"],
)
def test_readers_copies_are_not_joined_as_one_text(header, lines):
    with pytest.raises(Refusal, match=r"several readers' copies.*--group-column"):
        texts_by_word(header, lines)


def test_a_story_numbered_by_sentence_and_a_text_that_repeats_itself_are_each_one_text():
    lines = [f"1,{number},{n},{word}" for number, text in enumerate([FERRY, RAIN]) for n, word in text]
    assert texts_by_word("trial,s,n,ia", lines) == ["The ferry left before sunrise. Rain fell on the roof."]
    lines = [f"1,{number},{len(word)},{word}" for number, (_, word) in enumerate(FERRY * 2)]
    assert texts_by_word("trial,n,length,ia", lines) == [" ".join(["The ferry left before sunrise."] * 2)]
