"""A value is placed by its labels, never by its position."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchstudy.study.measure.cells import Cells

CELLS = [({"word": word, "layer": layer}, f"{word}{layer}") for word, layer in itertools.product("abc", [7, 3])]


@given(st.permutations(CELLS))
def test_the_order_of_the_cells_changes_no_value(cells):
    array = Cells(cells).array("name")
    assert all(array.sel(labels) == value for labels, value in CELLS)
    assert Cells(cells).at(Cells(CELLS)).values == [value for _, value in CELLS]


def test_a_missing_or_repeated_cell_is_an_error():
    with pytest.raises(ValueError, match="1 cells are missing"):
        Cells(CELLS[1:]).array("name")
    with pytest.raises(ValueError, match="do not tell its cells apart"):
        Cells([*CELLS[1:], CELLS[1]]).array("name")
    assert Cells(CELLS[1:]).array("name", fill="", sparse=True).sel(word="a", layer=7) == ""
