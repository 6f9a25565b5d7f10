"""The gate and the estimands, against published figures, planted effects and plain loops."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from patchstudy import analysis
from patchstudy.analysis.stats import power
from patchstudy.analysis.v4.sections import explain
from patchstudy.analysis.wording.parts import Notice
from support import load, ok, outside, refused

LABELS = {
    "family": list("abcdef"),
    "construction": ["active", "passive", "object_relative", "passive_relative"],
    "question": ["agent", "patient"],
    "reversal": [0, 1],
}
CANDIDATE = {"candidate": ["first", "second"]}
PATCH = {"direction": ["clean_to_gap", "gap_to_clean"], "kind": ["cross", "identity", "lexical", "random"]}
AGENT, SUBJECT = np.array([1, -1, -1, 1]), np.array([1, 1, -1, -1])
seeds = st.integers(0, 1000)


def noise(seed, **more):
    coords = LABELS | more | CANDIDATE
    return xr.DataArray(np.random.default_rng(seed).normal(-3, 1, [len(v) for v in coords.values()]), coords)


def scores(seed):
    return xr.Dataset(
        {"baseline_logp": noise(seed, condition=["clean", "gap"]), "patched_logp": noise(seed + 1, **PATCH)}
    )


def perfect():
    logp = xr.zeros_like(noise(0)) - 3
    logp.loc[{"candidate": "first"}] += np.outer(AGENT, [1, -1])[None, :, :, None]
    return logp


def families(*values):
    return xr.DataArray(list(values), {"family": [f"f{index:02}" for index in range(len(values))]})


@pytest.fixture
def authors():
    table = pd.read_csv(outside("v4/gemma-3-12b-pt-scores.csv"))
    named = table[["logp_candidate0", "logp_candidate1"]].values  # participant_a, then participant_b
    table[["first", "second"]] = np.where(table[["reversal"]] == 0, named, named[:, ::-1])
    table = table.rename(columns={"role": "question"}).set_index(list(LABELS))
    return table[["first", "second"]].to_xarray().to_dataarray("candidate")


def test_the_authors_scores_give_their_gate_table(authors):
    found = analysis.gate(authors)
    counts = found["families_correct"].sel(construction=LABELS["construction"], question=LABELS["question"])
    assert counts.values.tolist() == [[6, 6], [6, 6], [6, 6], [0, 5]]
    assert not found["passed"]


def test_the_diagnosis_finds_the_authors_position_bias(authors):
    said = list(explain(analysis.diagnose(authors)))
    assert "passive_relative drew the second participant 23 times in 24." in said
    [flag] = [part.text for part in said if isinstance(part, Notice)]
    assert flag.startswith("passive_relative/patient passes only through a position bias")


def test_the_authors_family_values_give_their_interval():
    """Figures from lucamattiazzi/garden_path_sentences."""
    published = {
        "trained": 0.25174464704468846,
        "called": 0.288627109490335,
        "helped": 0.43286203127354383,
        "painted": 0.20650214049965143,
        "photographed": 0.6277821040712297,
        "searched": 0.526697563007474,
    }
    found = analysis.bootstrap(xr.DataArray(list(published.values()), {"family": list(published)}))
    expected = [0.38903593256448704, 0.27160377862552804, 0.5147304392109314]
    assert [found[name].item() for name in ("mean", "low", "high")] == pytest.approx(expected, abs=1e-12)


def test_five_of_six_pass_and_a_tie_under_one_reversal_fails_a_family():
    logp, cell = perfect(), {"construction": "passive", "question": "agent"}
    logp.loc[{"family": "a", "reversal": 0, **cell}] = -3
    assert analysis.gate(logp)["passed"] and analysis.gate(logp)["families_correct"].sel(cell) == 5
    logp.loc[{"family": "b", "reversal": 1, **cell}] = -3
    assert not analysis.gate(logp)["passed"]
    assert not analysis.diagnose(perfect())["position_bias"].any()


def test_the_gate_refuses_other_labels_without_signs_and_a_subset_of_strata(failed):
    with pytest.raises(analysis.ResultError, match="not V4's"):
        analysis.gate(perfect().assign_coords(question=["who", "whom"]))
    with pytest.raises(analysis.ResultError, match="all 8 strata"):
        analysis.gate(load(failed, "development")["baseline_logp"].isel(construction=[0, 1]))


@given(seeds)
def test_contrasts_are_the_protocols_sentences(seed):
    dataset = scores(seed)
    before, after = (dataset[name].values[..., 0] - dataset[name].values[..., 1] for name in dataset.data_vars)
    found = analysis.contrasts(dataset)["family_effect"]
    for family, kind in itertools.product(range(6), range(4)):
        into_gap, into_clean = (after[family, ..., d, kind] - before[family, ..., 1 - d] for d in (0, 1))
        agent, patient = ((into_gap - into_clean) / 2).mean(axis=-1).T
        c, d = (agent + patient) / 2, (agent - patient) / 2
        expected = [c, c * SUBJECT, c * AGENT, c * [1, -1, 1, -1], d * AGENT]
        np.testing.assert_allclose(found.isel(family=family, estimate=kind), np.mean(expected, axis=1), atol=1e-12)
    np.testing.assert_allclose(found.sel(estimate="cross_minus_random"), found[0] - found[3])
    changed = (after > 0) != (before[..., ::-1, None] > 0)
    assert (analysis.flips(dataset).transpose("direction", "kind") == changed.sum(axis=(0, 1, 2, 3))).all()


@given(seeds)
def test_the_order_of_labels_changes_nothing(seed):
    dataset, rng = scores(seed), np.random.default_rng(seed)
    shuffled = dataset.isel({dim: rng.permutation(size) for dim, size in dataset.sizes.items()}).transpose(
        *sorted(dataset.dims)
    )
    expected = analysis.contrasts(dataset)
    xr.testing.assert_allclose(analysis.contrasts(shuffled).reindex_like(expected), expected)


@given(seeds, st.sampled_from(["baseline_logp", "patched_logp"]))
def test_a_missing_cell_is_an_error(seed, name):
    dataset = scores(0)
    dataset[name].values.flat[seed % dataset[name].size] = np.nan
    with pytest.raises(analysis.ResultError, match="missing cell at family="):
        analysis.contrasts(dataset)


@pytest.mark.parametrize("dim", ["construction", "question", "reversal", "direction", "condition", "kind"])
def test_a_missing_label_is_an_error(confirmed, dim):
    with pytest.raises(analysis.ResultError):
        analysis.contrasts(load(confirmed, "confirmation").isel({dim: slice(1, None)}))


@given(seeds)
def test_supplementary_statistics_are_scipys_and_a_count(seed):
    values = np.random.default_rng(seed).normal(0.5, 1, 6)
    found = analysis.supplementary(families(*values))
    assert (found["t_low"].item(), found["t_high"].item()) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    flipped = np.abs(np.array(list(itertools.product([1, -1], repeat=6))) @ values)
    assert found["sign_flip_p"].item() == pytest.approx((flipped >= abs(values.sum()) - 1e-12).mean())
    assert found["leave_one_out_low"].item() == pytest.approx(min(np.delete(values, i).mean() for i in range(6)))


def test_power_gives_the_textbook_sample_sizes():
    assert [power.families_needed(1, effect) for effect in (0.2, 0.5, 0.8)] == [199, 34, 15]


def test_the_chance_of_passing_matches_a_simulation():
    right = np.random.default_rng(0).random((20_000, 8, 6, 2)) < 0.95
    assert power.gate_chance(0.95) == pytest.approx((right.all(-1).sum(-1) >= 5).all(-1).mean(), abs=0.01)


def test_the_power_command(confirmed):
    assert power.families_needed(1, 0.5) == 34 and "35 for 0.5 nats" in ok(
        "power", "--values", "-1, 0, 1", "--effect", 0.5
    )
    assert "first_mention (cross): 3 for" in ok("power", confirmed)
    assert f"probability {power.gate_chance(0.95):.3f}" in ok("power", "--accuracy", 0.95)
    assert "from 0 to 1" in refused("power", "--accuracy", 95)
    assert "decimal points" in refused("power", "--values", "0,2; 0,4")


@pytest.mark.slow
def test_analysis_audit_and_report_load_no_torch(confirmed):
    program = f"""
import sys
import patchstudy.analysis, patchstudy.analysis.figures
from patchstudy.study.cli import app
for command in ("audit", "report"):
    assert not app([command, {str(confirmed)!r}], standalone_mode=False)
assert not {{"torch", "transformers", "nnsight"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
