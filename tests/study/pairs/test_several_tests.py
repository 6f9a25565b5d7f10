"""Several tests in one confirmation, and the hypotheses about them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.pairs import hypotheses as pair_hypotheses
from patchstudy.analysis.pairs import several, verify
from patchstudy.analysis.stats import hypotheses
from patchstudy.traces.engine import Engine
from support import (
    Page,
    append,
    events,
    fail_on_call,
    ok,
    pairs_study,
    refused,
    throw,
    tiny,
    write,
)

TESTS = """
[tests.early]
sites = ["subject@0"]

[tests.late]
sites = ["end@0"]
edit = "zero"

[tests.needed]
sites = ["subject.all@0"]
edit = "mean"

[tests.dosed]
sites = ["subject@0"]
edit = "steer"
dose = [2, 0.5]
subspace = "probe.npy"

[hypotheses.order]
test = "early"
minus = "needed"
contrast = "overall"
direction = "positive"

[hypotheses.most]
test = "early"
estimate = "share_recovered"
contrast = "near"
above = 0.8

[hypotheses.knows]
estimate = "baseline"
condition = "source"
contrast = "overall"
direction = "positive"

[hypotheses.selective]
test = "dosed"
dose = 2
estimate = "selectivity"
contrast = "overall"
direction = "positive"
"""


def planted_study(root):
    """A model in which a noun's number lies along one direction, and a study of it that names that direction."""
    direction, table = tiny.planted(root / "model")
    ok("init", root / "study", "--study", "pairs")
    write(root / "study/pairs.csv", table)
    np.save(root / "study/probe.npy", 3 * direction)
    append(root / "study/study.toml", TESTS)
    return "--study", root / "study", "--model", root / "model"


@pytest.fixture(scope="module")
def _tested(tmp_path_factory):
    root = tmp_path_factory.mktemp("tested")
    ok("register", "--run", root / "run", *planted_study(root))
    ok("dev-gate", "--run", root / "run")
    shutil.copytree(root / "run", root / "gated")
    ok("confirm", "--run", root / "run")
    return root


@pytest.fixture
def tested(_tested, tmp_path):
    return shutil.copytree(_tested, tmp_path / "tested") / "run"


@pytest.mark.slow
def test_each_test_has_the_numbers_that_it_has_alone(tested):
    together = analysis.open_run(tested).patching
    assert together["edit"].values.tolist() == ["swap", "zero", "mean", "steer"]
    assert together["kind"].values[0] == together["estimate"].values[0] == "cross"
    assert together.attrs["evidence"] == "confirmatory" and len(events(tested, "judged")) == 1
    flags = {"site": "subject.all@0", "edit": "mean"}
    write(tested.parent / "study/study.toml", "")
    alone = study.confirm(
        study.dev_gate("alone", model=tested.parent / "model", study=tested.parent / "study"), **flags
    ).patching
    needed = several.split(together)["needed"]
    xr.testing.assert_equal(needed, alone)
    assert together["log_odds"].sel(test="needed", dose=[0.5, 2]).isnull().all()
    assert analysis.contrasts(together)["effect_low"].equals(together["effect_low"])


def test_the_hypotheses_follow_the_planted_direction(tested):
    found = analysis.open_run(tested).patching
    assert (found["verdict"] == "supported").all()
    by_family = found["log_odds"].sel(kind="cross").mean("direction").groupby("family").mean()
    difference = by_family.sel(test="early", dose=1) - by_family.sel(test="needed", dose=1)
    assert found["hypothesis_mean"].sel(hypothesis="order") == pytest.approx(difference.mean().item())
    low, high = hypotheses.interval(difference.values, 4, found.attrs)
    assert [found[end].sel(hypothesis="order") for end in ("hypothesis_low", "hypothesis_high")] == pytest.approx(
        [low, high]
    )
    share = found["share_recovered"].sel(test="early", dose=1, contrast="near", estimate="cross").item()
    assert found["hypothesis_mean"].sel(hypothesis="most") == pytest.approx(share) and share == pytest.approx(
        1, abs=1e-3
    )
    margin = found["margin"].sel(test="early", condition="source").mean().item()
    assert found["hypothesis_mean"].sel(hypothesis="knows") == pytest.approx(margin)
    dosed = found["effect_mean"].sel(test="dosed", contrast="overall")
    assert (
        dosed.sel(dose=2, estimate="cross")
        > dosed.sel(dose=0.5, estimate="cross")
        > abs(dosed.sel(dose=0.5, estimate="placebo"))
    )


def test_the_preregistration_and_the_audit_cover_every_test(tested):
    text = (tested / "preregistration.md").read_text()
    assert all(f"The test “{name}” patches" in text for name in ("early", "late", "needed", "dosed"))
    assert "less that in the test “needed”" in text and "will be above 0.8" in text
    assert "ok     each subspace, mean or circuit was hashed" in ok("audit", tested)
    found = analysis.open_run(tested).patching
    for name in found["test"].values:
        wrong = found.copy(deep=True)
        wrong["patched_logp"].loc[{"test": name, "kind": "cross", "candidate": "base"}] += 1e-3
        assert {problem.partition(",")[0] for problem in verify.patching(wrong)} == {f"in {name}"}


@pytest.mark.slow
def test_the_report_the_export_and_the_power_cover_every_test(tested):
    text = Page(tested).text
    assert all(f"“{name}”: " in text for name in ("early", "late", "needed", "dosed"))
    ok("export", tested, "--out", "paper")
    long = pd.read_csv("paper/confirmation-long.csv").query("kind == 'cross'")
    assert long.groupby("test").size().to_dict() == {"early": 64, "late": 64, "needed": 64, "dosed": 128}
    assert Path("paper/methods.md").read_text().count("In the test “") == 4
    assert {"confirmation-tests_forest.pdf", "confirmation-dose_curve-dosed.pdf"} <= {
        each.name for each in Path("paper").iterdir()
    }
    assert "dosed, dose 2, overall" in ok("power", tested, "--effect", 1)


def test_the_figures_show_each_test_and_dose(tested):
    found = analysis.open_run(tested).patching
    rows_drawn = [label.get_text() for label in figures.tests_forest(found).axes[0].get_yticklabels()]
    assert [row.partition(",")[0] for row in rows_drawn] == ["early", "late", "needed", "dosed", "dosed"]
    curve = next(line for line in figures.dose_curve(found).axes[0].lines if line.get_label() == "steering")
    expected = found["effect_mean"].sel(test="dosed", contrast="overall", estimate="cross", dose=[0.5, 2])
    assert list(curve.get_xdata()) == [0.5, 2] and list(curve.get_ydata()) == expected.values.tolist()


def test_a_stopped_confirmation_resumes_to_the_same_numbers_without_the_users_files(tested, monkeypatch):
    gated = tested.with_name("gated")
    with monkeypatch.context() as patch:
        fail_on_call(patch, Engine, "score", [9], throw(KeyboardInterrupt()))
        assert "Interrupted" in refused("confirm", "--run", gated)
    assert events(gated, "started")[-1]["stage"] == "confirmation"
    shutil.rmtree(tested.with_name("study"))
    xr.testing.assert_equal(study.confirm(gated).patching, analysis.open_run(tested).patching)


def test_a_confirmation_takes_its_tests_as_they_were_frozen(tested):
    gated = tested.with_name("gated")
    assert "as they stand" in refused("confirm", "--run", gated, "--site", "end@0")
    assert "cannot override" in refused("confirm", "--run", gated, "--direction", "source_to_base")
    np.save(tested.with_name("study") / "probe.npy", np.ones(64))
    assert "probe.npy differs" in refused("confirm", "--run", gated)
    assert not [event for event in events(gated, "started") if event["stage"] != "development"]


def test_a_planted_null_difference_keeps_the_stated_error_rate(tested):
    """Both tests have a large, skewed effect that varies by family. Only its size tells them apart, by noise."""
    found, rng = analysis.open_run(tested).patching, np.random.default_rng(0)
    order = hypotheses.read(found)["order"]
    cells = {"test": ["early", "needed"], "dose": 1, "estimate": "cross", "contrast": "overall"}
    count = found.sizes["family_name"]
    samples = []
    for _ in range(60):
        effects = 3 * rng.exponential(size=count) + rng.normal(size=(2, count))
        found["family_effect"].loc[cells] = effects
        samples.append(pair_hypotheses.sample(found, order).values)
        assert samples[-1] == pytest.approx(effects[0] - effects[1])
    # The verdict is a function of that sample alone, so many more are drawn without the result around them.
    differences = np.concatenate([samples, -np.diff(rng.normal(size=(2, 1940, count)), axis=0)[0]])
    low, high = hypotheses.interval(differences, 1, found.attrs)
    assert 0.02 < np.mean((low > 0) | (high < 0)) <= 0.05


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('test = "nowhere"', "choose from one, two"),
        ("", "needs a test"),
        ('test = "one"\nminus = "one"', "from itself"),
        ('test = "one"\ncondition = "base"\nestimate = "necessity"', "not for a circuit"),
        ('test = "one"\nestimate = "baseline"', "takes no test"),
        ('test = "one"\nestimate = "selectivity"', "needs a subspace"),
        ('test = "one"\ndose = 1', "is not about steering"),
        ('test = "two"', "needs a dose: choose from 1, 2"),
    ],
)
def test_a_hypothesis_that_its_tests_cannot_serve_is_refused_at_registration(model, keys, words):
    tests = '[tests.one]\nsites = "end@1"\n[tests.two]\nsites = "end@1"\nedit = "steer"\ndose = [1, 2]\n'
    append(
        f"{pairs_study()}/study.toml", f'{tests}[hypotheses.h]\ncontrast = "overall"\ndirection = "positive"\n{keys}'
    )
    assert words in refused("register", "--study", "study", "--model", model())
