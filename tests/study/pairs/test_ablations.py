"""What an ablation's share is of, what a span's mean is, and what a result says of both."""

import numpy as np
import pandas as pd
import pytest

from patchstudy import study
from patchstudy.analysis.results import result_type
from support import ROOT, append, edit, ok, pairs_study, reference, rows, tiny
from support.mechanisms import Experiment, Site

OVERALL = {"contrast": "overall", "estimate": "cross"}
TESTS = """
[tests.swapped]
sites = ["subject@0"]

[tests.erased]
sites = ["subject@0"]
edit = "mean"

[hypotheses.most]
test = "erased"
estimate = "share_recovered"
contrast = "overall"
above = 0.8

[hypotheses.alike]
test = "swapped"
minus = "erased"
estimate = "share_recovered"
contrast = "overall"
direction = "positive"
smallest_effect = 0.01
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model that reads number only from the subject's state after block 0, and some of its pairs."""
    folder = tmp_path_factory.mktemp("planted") / "model"
    _, table = tiny.planted(folder)
    return study.load_model(folder), pd.DataFrame(rows(table)[:24])


def finding(result):
    return " ".join(result_type(result).finding(result).sentences)


def with_one_answer(table):
    return table.drop(columns=["base_answer", "source_answer"]).assign(answer="are")


@pytest.mark.parametrize("edit_name", ["zero", "mean"])
@pytest.mark.parametrize("answers", [pd.DataFrame.copy, with_one_answer])
def test_a_complete_knock_out_has_a_share_of_1(planted, edit_name, answers):
    model, table = planted
    found = study.patch(model, answers(table), "subject@0", edit=edit_name)
    assert found["share_recovered"].sel(OVERALL).item() == pytest.approx(1, abs=1e-4)
    assert "That removed 100% (100% to 100%) of the" in finding(found)


def test_a_table_with_no_source_has_a_share_of_its_margin(planted):
    model, table = planted
    found = study.patch(model, table.drop(columns="source"), "subject@0", edit="zero")
    after = found["patched_logp"].sel(kind="zero").diff("candidate").mean()
    before = found["baseline_logp"].diff("candidate").mean()
    assert found["share_recovered"].sel(OVERALL).item() == pytest.approx(1 - after.item() / before.item())


def test_with_one_answer_each_prompts_loss_is_given_and_one_prompt_alone_has_no_share(planted):
    model, table = planted
    table = with_one_answer(table)
    found = study.patch(model, table, "end@1", edit="zero")
    uniform = -np.log(model.checkpoint.vocabulary)  # which a last state of zero gives
    base, source = (found["baseline_logp"].mean(["pair", "candidate"]) - uniform).values
    said = finding(found).replace("−", "-")
    assert f"cost the answer {base:.2f} nats" in said and f"after the base and {source:.2f} (" in said
    assert "toward" not in said
    alone = study.patch(model, table, "end@1", edit="zero", direction="source_to_base")
    assert alone["share_recovered"].isnull().all() and "removed" not in finding(alone)


def test_a_registered_share_is_judged_by_its_own_tests_divisor(planted):
    model, table = planted
    folder = pairs_study(table=table.to_csv(index=False))
    edit(f"{folder}/study.toml", "difference = { short = 1, long = -1 }", "")
    append(f"{folder}/study.toml", TESTS)
    run = study.confirm(study.dev_gate("run", model=model, study=folder))
    assert run.patching["verdict"].values.tolist() == ["supported", "equivalent to zero"]
    assert run.patching["hypothesis_mean"].values == pytest.approx([1, 0], abs=1e-4)
    assert "“erased” removed 100%" in finding(run.patching) and "audit passed" in ok("audit", "run")
    run = study.map_sites(run, region="subject", edit="zero")
    assert run[run.current]["share_recovered"].sel(**OVERALL, layer=0).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("engine", ["tree", "literal"])
def test_a_spans_mean_is_by_token_over_spans_as_long_or_else_pooled(model, engine):
    """The spans have two, three or four tokens, and only the last base has four."""
    fitting = [("owner guard", "poet guard baker"), ("dean poet", "guard dean"), ("poet dean owner", "dean pupil")]
    scored = [("owner pilot", "dean guard boxer"), ("poet dean guard client", "guard sailor")]
    table = [
        {"family": base, "split": split, "base_answer": "surgeon", "source_answer": "night dentist"}
        | {"base": f"The {{subject:{base}}} paid the poet", "source": f"The {{subject:{source}}} paid the poet"}
        for split, subjects in (("train", fitting), ("dev", scored))
        for base, source in subjects
    ]
    sites = [Site("subject.all", 1), Site("prompt.all", 2, "head", 1)]
    found = study.patch(model(), table, [str(site) for site in sites], edit="mean", engine=engine)
    hooks = Experiment(reference.Hooked(model()), sites, "mean")
    for number in found["pair"].values:
        for direction in found["direction"].values:
            expected = [hooks.effect(table[number], direction, kind, table[:3]) for kind in ("cross", "random")]
            effects = found["log_odds"].sel(pair=number, direction=direction, kind=["mean", "random"])
            assert effects.values == pytest.approx(expected, abs=1e-4)
    assert "in 1 of 4 prompts, no fitting prompt has as many tokens in subject.all" in found.attrs["deviations"]
    assert "the edit of prompt.all ends with the prompt" in found.attrs["deviations"]
    assert "the edit of subject.all" not in found.attrs["deviations"]


def test_steering_within_a_files_direction_says_that_it_does_not_add_it(planted):
    loaded, table = planted
    np.save("v.npy", np.ones(64, np.float32))
    found = study.patch(loaded, table, "subject@0", edit="steer", dose=np.linspace(1, 2, 2), subspace="v.npy")
    added = 2 * abs(found["mean_difference"].sum("unit")).mean().item() / 8
    assert "by the mean difference, projected onto the direction in v.npy" in finding(found)
    assert f"had a mean L2 norm of {added:.2f}" in finding(found)


@pytest.mark.slow
def test_wang_et_als_26_heads_keep_most_of_the_margin():
    """Wang et al. (2023) mean-ablate every other head, within a template, and keep 87%."""
    kept = "0.1 0.10 2.2 3.0 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10 9.0 9.6 9.7 9.9 10.0 10.1 10.2 10.6 10.7 10.10 11.2"
    kept += " 11.9 11.10"
    heads = [f"{layer}.{head}" for layer in range(12) for head in range(12)]
    table = pd.read_csv(ROOT / "study" / "pairs" / "ioi" / "pairs.csv")
    template = table[table["construction"] == table["construction"][0]]
    sites = [f"prompt.all@{head}" for head in heads if head not in kept.split()]
    found = study.patch("openai-community/gpt2", template, sites, edit="mean", direction="source_to_base")
    assert len(sites) == 118 and 1 - found["share_recovered"].sel(OVERALL).item() > 0.8


def test_a_mean_of_prompts_that_all_have_one_answer_gets_a_warning(model):
    rows = [{"base": f"The {{subject:{noun}}} by it", "base_answer": "is", "source_answer": "are"} for noun in "abcd"]
    assert "may remove nothing" in study.patch(model(), rows, "subject@1", edit="mean").attrs["deviations"]
    rows[0] |= {"base_answer": "are", "source_answer": "is"}
    assert "may remove nothing" not in study.patch(model(), rows, "subject@1", edit="mean").attrs["deviations"]
