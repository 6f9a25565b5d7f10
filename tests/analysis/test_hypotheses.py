"""Verdicts, against scipy, a simulation and a planted effect."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from patchstudy import study
from patchstudy.analysis.stats import hypotheses, power
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.record.folder.run_folder import RunFolder
from support import HYPOTHESES, MINIMAL_PAIRS, Page, append, edit, load, ok, pairs_study, refused


def judged(values, direction="positive", smallest=None):
    """The verdict on each row of family values, as hypotheses of one study."""
    names = [f"c{index}" for index in range(len(values))]
    effect = xr.DataArray(
        np.array([values], float), {"estimate": ["cross"], "contrast": names}, ["estimate", "contrast", "family"]
    )
    dataset = xr.Dataset({"family_effect": effect}, attrs={"tolerance_identity": 1e-4})
    plan = study.Hypothesis(direction=direction, smallest_effect=smallest)
    return hypotheses.with_verdicts(dataset, {name: plan.replace(contrast=name) for name in names})


@pytest.mark.parametrize(
    ("values", "direction", "smallest", "verdict"),
    [
        ([1, 1.1, 0.9], "positive", None, "supported"),
        ([1, 1.1, 0.9], "positive", 1.2, "supported"),
        ([1, 1.1, 0.9], "positive", 1.3, "equivalent to zero"),
        ([1, 1.1, 0.9], "negative", None, "contradicted"),
        ([-1, -1.1, -0.9], "negative", 0.5, "supported"),
        ([-1, -1.1, -0.9], "positive", None, "contradicted"),
        ([1, -1, 0.5], "positive", 0.5, "inconclusive"),
        ([1e-6, 1.1e-6, 0.9e-6], "positive", None, "inconclusive"),
        ([0, 0, 0], "negative", None, "inconclusive"),
        ([0, 0, 0], "negative", 0.1, "equivalent to zero"),
        ([5, np.nan, np.nan], "positive", 9, "inconclusive"),
        ([np.nan] * 3, "positive", None, "inconclusive"),
    ],
)
def test_each_verdict(values, direction, smallest, verdict):
    assert judged([values], direction, smallest)["verdict"].item() == verdict


def test_a_verdict_is_scipys_t_test_with_bonferronis_correction():
    values = np.random.default_rng(0).normal(0.9, 1, (40, 12))
    found, test = judged(values), stats.ttest_1samp(values, 0, axis=1)
    np.testing.assert_allclose(
        found[["hypothesis_low", "hypothesis_high"]].to_dataarray(), test.confidence_interval(1 - 0.05 / 40)
    )
    supported = (found["verdict"] == "supported").values
    assert supported.tolist() == (test.pvalue < 0.05 / 40).tolist() and 0 < supported.sum() < (test.pvalue < 0.05).sum()


@pytest.mark.parametrize("families", [6, 12, 48])
def test_error_rates_and_power_are_as_stated(families):
    def supported(effect):
        values = np.random.default_rng(families).normal(effect, 1, (10_000, 3, families))
        return (
            np.vectorize(hypotheses.verdict, [object])(*hypotheses.interval(values, 3, {}), "positive", 0)
            == "supported"
        )

    assert supported(0).any(axis=1).mean() == pytest.approx(0.025, abs=0.005)
    assert supported(power.detectable(families, hypotheses.level(3))).mean() == pytest.approx(0.8, abs=0.01)


def test_the_planted_effect_gets_its_verdicts_but_v4_gets_none(confirmed):
    assert "verdict" not in load(confirmed, "confirmation")
    file = study.init("study") / "study.toml"
    planted = 'first = { contrast = "first_mention", direction = "positive", smallest_effect = 0.5 }'
    wrong = 'last = { contrast = "first_mention", direction = "negative" }'
    absent = 'agent = { contrast = "semantic_agent", direction = "positive", smallest_effect = 0.5 }'
    append(file, "\n".join(["[hypotheses]", planted, wrong, absent]))
    assert "V4 forbids binary claims" in refused("check", "--study", "study", "--model", "rehearsal")
    edit(file, 'name = "V4"', 'name = "Mine"')
    run = study.confirm(study.dev_gate(study="study", model="rehearsal"))
    assert run.patching["verdict"].values.tolist() == ["supported", "contradicted", "equivalent to zero"]
    assert "below 0 contradicted" in Page(run.path).first and "audit passed" in ok("audit", run.path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"overall"', '"all"', "choose from overall, short, long, difference"),
        ('"cross_minus_random"', '"identity"', "choose from cross, cross_minus_random"),
        ('"negative"', '"down"', "'positive' or 'negative'"),
        ("= 500", "= -1", "greater than 0"),
        ('direction = "Positive"', "", "hypotheses.moves.direction is missing"),
        (HYPOTHESES, '[[hypotheses]]\ncontrast = "overall"', "[hypotheses.my_name]"),
    ],
)
def test_a_faulty_hypothesis_is_refused_with_its_cause(old, new, cause):
    append(Path(pairs_study(), "study.toml"), HYPOTHESES.replace(old, new))
    assert cause in refused("register", "--study", "study", "--model", "rehearsal")


def test_only_a_confirmation_is_judged_and_no_hypothesis_is_dropped(model):
    append(Path(pairs_study(table=MINIMAL_PAIRS.replace(",note", ",verdict")), "study.toml"), HYPOTHESES)
    assert "alike.contrast" in refused("dev-gate", "--study", "study", "--model", model(), "--construction", "long")
    run = study.explore(study.dev_gate(study="study", model=model()), site="end@2")
    assert "hypothesis" not in run.patching.dims
    found = study.confirm(run, site="end@2").patching
    assert found["verdict"].dims == ("hypothesis",) and found["column_verdict"].dims == ("pair",)


def test_the_audit_holds_verdicts_to_the_scores_and_to_the_frozen_hypotheses(paired):
    dataset = load(paired, "confirmation")
    stated = RunFolder(paired).design(PAIRS).study.stated
    assert hypotheses.problems(dataset, stated) == [] and hypotheses.problems(dataset, {})
    for name, value in {"verdict": "supported", "predicted_direction": "negative", "hypothesis_low": 0.0}.items():
        changed = dataset.assign({name: ("hypothesis", [value] * 2)})
        assert name in hypotheses.problems(changed, stated)[0]
