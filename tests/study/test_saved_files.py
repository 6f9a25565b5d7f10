"""Cells as workbooks, tables and JSON hold them, before the Text rule joins them."""

import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from patchstudy import study
from patchstudy.analysis.formats import Rules
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.text import Rule
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.table.rows import read_pairs
from patchstudy.study.surprisal import items
from support import saved

COLUMNS = ["family", "base", "source", "base_answer", "source_answer"]


def workbook(*answers):
    book = openpyxl.Workbook()
    book.active.append([*COLUMNS, "added"])
    for number, (value, number_format) in enumerate(answers, 2):
        book.active.append([f"f{number}", "It is", "It was", value, "x", datetime.date(2024, 3, 1)])
        book.active.cell(number, 4).number_format = number_format
        book.active.cell(number, 6).number_format = "mm-dd-yy"
    book.save("pairs.xlsx")
    return PAIRS.parse(PAIRS.gather(given={"pairs.csv": Path("pairs.xlsx")}), {}).pairs


def test_a_workbooks_cells_are_read_as_it_shows_them():
    day = datetime.datetime(2024, 3, 1, 16, 5)
    shown = {
        (True, "General"): "TRUE",
        (0.1 + 0.2, "General"): "0.3",
        (0.5, "0%"): "50%",
        (0.125, "0.0%"): "12.5%",
        (7, "000"): "007",
        (1.1, "0.00"): "1.10",
        (2.5, "0"): "3",
        (-1234.5, '"$"#,##0.00'): "-$1,234.50",
        (day, "mmmm d"): "March 1",
        (day, "ddd, dd/mm/yy"): "Fri, 01/03/24",
        (day, "[$-409]d\\-mmm\\-yyyy;@"): "1-Mar-2024",
        (day.time(), "h:mm"): "16:05",
        (day.time(), "h:mm AM/PM"): "4:05 PM",
    }
    assert [str(pair.answers["base"]).strip() for pair in workbook(*shown)] == [*shown.values()]


@pytest.mark.parametrize("cell", [(datetime.date(2024, 3, 1), "mm-dd-yy"), (0.5, "# ?/?"), ("#NAME?", "General")])
def test_a_cell_whose_look_cannot_be_told_is_named_if_it_is_scored(cell):
    [pair] = workbook(cell)
    assert "the cell D2" in pair.fault and "Retype it as text" in pair.fault


def test_a_padded_cell_of_several_lines_costs_later_rows_no_spaces():
    data = (",".join(COLUMNS) + '\nf, "a\nb",c,x,y\ng, d,e, x, y\n').encode()
    later = read_pairs(TextFile(Path("pairs.csv"), data), Rule.EXACT).pairs[1]
    assert (later.prompts["base"].text, str(later.answers["base"])) == (" d", " x")


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_title_may_have_several_lines(delimiter):
    data = saved([["My pairs\nof May\n"], COLUMNS, ["f", "It is", "They are", "a", "b"]], delimiter=delimiter)
    [pair] = read_pairs(TextFile(Path("pairs.csv"), data.encode())).pairs
    assert (pair.row, pair.fault, pair.prompts["base"].text) == (3, "", "It is")


def sentences_of(content, format_version=3, **choices):
    file = TextFile(Path("a.csv"), content.encode(), Rules.of(format_version))
    return [text.sentence.text for text in items.read(file, choices).texts]


def test_a_quoted_space_is_stray_only_if_a_label_has_one_too():
    pair = {"good_sentence": " A b", "bad_sentence": " B a"}
    with pytest.raises(study.Refusal, match="quoted with a space at its edge"):
        sentences_of(json.dumps(pair))
    assert sentences_of(json.dumps(pair | {"id": " 1"})) == ["A b", "B a"]


def test_a_missing_value_is_not_the_word_nan():
    assert sentences_of(json.dumps({"r1": "He", "r2": np.nan, "r3": "left"})) == ["He left"]


def test_half_of_a_character_is_refused_by_its_line():
    assert sentences_of(json.dumps({"text": "Nice 😀"})) == ["Nice 😀"]
    with pytest.raises(study.Refusal, match="line 1 has half of a character"):
        sentences_of('{"text": "Nice \\ud83d"}')


def test_lone_quotes_round_a_word_are_never_dropped():
    with pytest.raises(study.Refusal, match="if those quotation marks are text"):
        sentences_of('word\nHe\nsaid\n"\ngo\n"\nnow\n', text="words")
    assert sentences_of('position\tword\n1\tsaid\n2\t"\n3\tgo\n4\t"\n') == ['said "go"']


def test_a_number_with_no_format_is_read_in_full_or_refused():
    small, third, long = workbook((0.00001, "General"), (1 / 3, "General"), (123456789012, "General"))
    assert str(small.answers["base"]) == " 0.00001"
    assert "the cell D3" in third.fault and "the cell D4" in long.fault


def test_a_workbooks_carriage_return_is_a_line_break():
    [pair] = workbook(("one_x000D_\ntwo", "General"))
    assert str(pair.answers["base"]) == " one\ntwo"


def test_format_2_drops_one_backslash_before_an_apostrophe():
    header = ["item", "condition", "ambiguous", "unambiguous", "disambPositionAmb", "disambPositionUnamb"]
    content = saved([header, [1, "c", r"A cat it\\'s", r"B cat it\'s", 2, 2]])
    assert sentences_of(content, format_version=2) == [r"A cat it\'s", "B cat it's"]


def test_format_2_keeps_a_row_that_it_took_for_text():
    content = '"My\ntexts"\ntext\nA b\n'
    assert sentences_of(content, format_version=2) == ['texts"', "A b"]
    assert sentences_of(content) == ["A b"]
