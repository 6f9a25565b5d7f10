"""Figures at a paper's sizes, and in a user's own axes."""

import io
import warnings

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.plots import fonts
from support import PAIRS, load, write


@pytest.mark.slow
def test_every_figure_fits_a_column_in_8_point_text_and_draws_in_given_axes(confirmed, paired, addressed):
    surprised = study.run_surprisal(model="rehearsal", items=write("items.csv", PAIRS), patch=[1, 2])
    drawn = [
        (load(confirmed, "development"), "gate_grid gate_margins"),
        (load(confirmed, "confirmation"), "forest effects_by_cell"),
        (load(paired, "development"), "pair_margins"),
        (load(paired, "map"), "map_heatmaps"),
        (load(addressed, "address"), "depth_curves transfer_maps"),
        (surprised["surprisal"], "garden_path_cost"),
        (surprised["patches"], "surprisal_patches"),
    ]
    settings = dict(matplotlib.rcParams)
    for dataset, name in ((dataset, name) for dataset, names in drawn for name in names.split()):
        figure, pdf = getattr(figures, name)(dataset, size=3.25), io.BytesIO()
        figure.savefig(pdf, format="pdf")
        assert b"/Type3" not in pdf.getvalue() and b"/FontFile2" in pdf.getvalue() and figure.get_figwidth() == 3.25
        assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} == {8}, name
        box = figure.get_tightbbox()
        assert box.x0 > -0.01 and box.x1 < 3.26, name
        ax, beside = Figure().subplots(1, 2)
        assert getattr(figures, name)(dataset, ax=ax) is ax.figure and ax.has_data() and not beside.has_data()
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.parametrize("kept", [{"region": [0]}, {"layer": [1]}, {"layer": [3, 0, 2]}])
def test_a_map_of_one_region_or_of_some_blocks_fills_each_cell_and_no_other(paired, kept):
    whole = load(paired, "map")
    part = whole.assign(effect_mean=whole["effect_mean"] * 0 + 1).isel(kept)
    figure, image = figures.map_heatmaps(part), io.BytesIO()
    figure.savefig(image, format="rgba", dpi=figure.dpi)
    pixels = np.frombuffer(image.getvalue(), np.uint8).reshape(-1, int(figure.bbox.width), 4)[::-1]
    for block in range(part["layer"].values.min(), part["layer"].values.max() + 1):
        for x, y in figure.axes[0].transData.transform([(block - 0.4, -0.3), (block + 0.4, 0.3)]).astype(int):
            assert (pixels[y, x, 1] < 50) == (block in part["layer"].values)  # the scale's dark red


def test_a_size_may_have_a_height_and_axes_must_suit_the_panels(confirmed):
    patching, axes = load(confirmed, "confirmation"), Figure().subplots(1, 3)
    assert figures.forest(patching, size=(4, 5)).get_size_inches().tolist() == [4, 5]
    figures.effects_by_cell(patching, ax=axes[1:])
    assert [axis.get_title() for axis in axes] == ["", "agent question", "patient question"]
    with pytest.raises(analysis.ResultError, match="2 panels"):
        figures.effects_by_cell(patching, ax=axes)


@pytest.mark.parametrize("outlier", [1, -40, 5000])
def test_an_outlier_stays_in_view_and_squashes_nothing(confirmed, outlier):
    patching = load(confirmed, "confirmation")
    patching["family_effect"][0, 0, 0] = outlier
    [axis] = figures.forest(patching).axes
    zero, usual, far = (axis.transData - axis.transAxes).transform([(0, 0), (1, 0), (outlier, 0)])[:, 0]
    assert usual - zero > 0.25 and 0 < far < 1
    assert ("logarithmic" in axis.get_xlabel()) == (outlier != 1)


def test_any_script_is_drawn_or_spelt_out_with_no_warning(confirmed):
    names = ["主語の効果", "주어", "कर्ता", "$x^$", "\U0010fffd"]
    patching = load(confirmed, "confirmation").assign_coords(contrast=names).assign_attrs(protocol="研究")
    with warnings.catch_warnings(action="error"):
        (figure := figures.forest(patching)).savefig(io.BytesIO(), format="pdf")
    shown = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert shown[3:] == [r"\$x^\$", "<U+10FFFD>"] and len(np.unique(shown)) == 5
    assert shown[0].startswith("主" if fonts.family_for("主") else "<U+4E3B>")
