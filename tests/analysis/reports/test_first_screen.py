"""What opens a report of several tests, and what its export adds."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.pairs import hypotheses as pair_hypotheses
from patchstudy.analysis.pairs import unpatched
from patchstudy.analysis.reports import export
from patchstudy.analysis.reports.answer import answer
from patchstudy.analysis.reports.page import page
from patchstudy.analysis.results import describe
from patchstudy.analysis.stats import hypotheses
from patchstudy.analysis.wording.markup import escaped, markdown
from patchstudy.analysis.wording.parts import Plot
from patchstudy.study import Circuit, Hypothesis, Patch, Study
from support import EQUAL_PAIRS, Page, rows, write

TESTS = {
    "swap": Patch("subject@2"),
    "steered": Patch("subject@1", edit="steer", dose=[1, 2]),
    "erased": Patch("subject@1", edit="zero"),
    "found": Circuit(600, steps=1),
}
ABOUT = [
    {"estimate": "baseline"},
    {"test": "swap", "contrast": "a"},
    {"test": "steered", "dose": 2, "estimate": "cross_minus_random"},
    {"test": "found", "estimate": "faithfulness"},
    {"test": "found", "estimate": "necessity"},
    {"test": "erased", "estimate": "share_recovered", "minus": "swap"},
    {"test": "swap", "minus": "erased", "contrast": "difference"},
    {"estimate": "baseline", "condition": "source"},
]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    table = pd.DataFrame(rows(EQUAL_PAIRS)).assign(construction="a")
    other = table.replace({"^The": "No"}, regex=True).assign(construction="b")
    statement = "In a user's own few words, this is what was predicted."
    mine = Study(
        question="Where is it?",
        pairs=pd.concat([table, other]),
        models=model(),
        gate={"fraction": 0.01},
        tests=TESTS,
        contrasts={"difference": {"a": 1, "b": -1}},
        hypotheses={f"h{at}": Hypothesis(statement=statement, above=0, **keys) for at, keys in enumerate(ABOUT[:4])},
    )
    return analysis.open_run(study.confirm(study.dev_gate(tmp_path_factory.mktemp("first") / "run", study=mine)).path)


class Judged(analysis.Run):
    """A run as it would be with other hypotheses."""

    def __init__(self, run, stated):
        super().__init__(run.path)
        self.confirmation = hypotheses.with_verdicts(
            run.patching.drop_dims("hypothesis"), stated, pair_hypotheses.sample
        )

    @property
    def results(self):
        return ["confirmation"]

    def __getitem__(self, _):
        return self.confirmation


def texts(figure):
    return [" ".join(text.get_text().split()) for text in figure.findobj(Text)]


HYPOTHESES = st.builds(
    lambda about, **keys: Hypothesis(**about, **keys),
    st.sampled_from(ABOUT),
    statement=st.text("ab <*_|&", max_size=20).map(lambda text: " ".join(text.split())),
    direction=st.sampled_from(["positive", "negative"]),
    above=st.sampled_from([0, -0.5, 0.8]),
    smallest_effect=st.sampled_from([None, 0.1, 100]),
)


@settings(max_examples=6)
@given(st.lists(HYPOTHESES, min_size=1, max_size=12))
@pytest.mark.slow
def test_every_hypothesis_is_in_the_table_the_main_figure_and_results_md(run, drawn):
    stated = {f"claim{chr(97 + number)}": hypothesis for number, hypothesis in enumerate(drawn)}
    judged = Judged(run, stated)
    said, result = answer(judged), judged.confirmation
    first = Page(file=write("page.html", page(said, [], []))).first
    lines = markdown(export._results(judged, said)).splitlines()
    figure = figures.main_figure(result)
    drawn_at = {
        label.get_text().split("\n")[0]: (axis, row)
        for axis in figure.axes
        for row, label in enumerate(axis.get_yticklabels())
    }
    for name, hypothesis in stated.items():
        cell = result.sel(hypothesis=name)
        verdict, mean = cell["verdict"].item(), cell["hypothesis_mean"].item()
        in_the_table = first[first.index(name) :].split("claim")[1]
        line = next(line for line in lines if line.startswith(f"| {name} |"))
        assert hypothesis.statement in in_the_table and verdict in in_the_table
        assert escaped(hypothesis.statement) in line and verdict in line
        if not np.isnan(mean):
            shown = re.search(r"\| (−?[\d.]+)( nats)? \(", line)[1]
            assert float(shown.replace("−", "-")) == pytest.approx(mean, abs=0.005) and shown in in_the_table
        axis, row = drawn_at[name]
        threshold, interval, point = (each.get_xdata() for each in axis.lines[3 * row : 3 * row + 3])
        expected = [hypothesis.above, cell["hypothesis_low"], cell["hypothesis_high"], mean]
        np.testing.assert_array_equal([threshold[0], *interval, *point], expected)


def test_a_study_with_no_hypotheses_has_a_row_for_each_test(run):
    result = run.patching.drop_dims("hypothesis")
    table = answer(Judged(run, {})).finding.table.frame
    assert table["name"].tolist() == list(TESTS) and "at the dose 2" in table["what was measured"][1]
    assert {*TESTS} <= {*texts(figures.main_figure(result))}


def test_no_figure_or_first_screen_calls_an_edit_cross(run):
    erased = texts(figures.forest(run.tests["erased"]))
    assert "zero ablation" in erased and "random control" in erased
    others = texts(figures.tests_forest(run.patching)) + texts(figures.dose_curve(run.patching))
    assert not [text for text in erased + others if "cross" in text]
    assert "In a user's own few words" in run._repr_html_() and "cross" not in run._repr_html_()


def test_cell_means_are_those_of_the_unpatched_scores(run):
    odds = analysis.tidy(run.tests["swap"], "baseline_logp").pivot_table(
        "baseline_logp", ["construction", "condition", "family"], "candidate"
    )
    expected = (odds["base"] - odds["source"]).groupby(["construction", "condition"]).mean() * np.tile([1, -1], 2)
    np.testing.assert_allclose(unpatched.means(run.patching)["mean"], expected)


@pytest.mark.slow
def test_the_report_and_the_export_give_each_test_a_figure(run):
    report = Page(file=study.report(run, out="out"))
    assert "`" not in report.text and "cross" not in report.first and "subject@" not in report.first
    names = {path.name for path in study.export(run, out="out", figures="svg")}
    for stem in ("main", "forest-swap", "dose_curve-steered", "forest-erased", "circuit_measures-found"):
        stem = stem if stem == "main" else f"confirmation-{stem}"
        assert {f"{stem}.svg", f"{stem}-one-column.svg", f"{stem}-caption.txt"} <= names
        caption, drawing = Path(f"out/{stem}-caption.txt").read_text(), Path(f"out/{stem}.svg").read_text()
        assert "The gate asks for 1.0%" in caption and "gate asks" not in drawing and "confirmatory" in drawing
    for plot in (part for part in describe(run.patching, full=True) if isinstance(part, Plot)):
        figure = figures.draw(plot, 3.25)
        figure.draw_without_rendering()
        assert figure.get_tightbbox().x0 > -0.01 and figure.get_tightbbox().x1 < 3.26, plot.name
    baselines = pd.read_csv("out/confirmation-baseline_logp.csv")
    assert len(baselines) == run.tests["swap"]["baseline_logp"].size and "test" not in baselines
