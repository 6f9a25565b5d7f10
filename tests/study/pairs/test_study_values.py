"""Whole studies from Python."""

import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from patchstudy import analysis, study
from patchstudy.study import Circuit, Hypothesis, Patch, Refusal, Study
from patchstudy.study.pairs.design import BUILT_IN, SHIPPED
from patchstudy.study.pairs.kind import PAIRS
from support import EQUAL_PAIRS, ok, refused, rows, write

TABLE = pd.DataFrame(rows(EQUAL_PAIRS))
TESTS = {"early": Patch("subject@2"), "late": Patch("subject@6"), "erased": Patch("subject@2", edit="mean")}
ORDER = {"order": Hypothesis(test="early", minus="late", direction="positive")}
UP = {"direction": "positive"}


def number(**keys):
    return Study(**{"pairs": TABLE, "tests": TESTS, "hypotheses": ORDER, "gate": {"fraction": 0.1}} | keys)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("values") / "run"
    gated = study.dev_gate(study.register(run=folder, study=number(models=model())))
    ok("confirm", "--run", gated.path)
    return analysis.open_run(folder)


def test_the_command_line_confirms_what_python_registered(run):
    assert not run.record["origins"] and "audit passed" in str(study.audit(run))
    [(name, verdict)] = run.verdicts.iterrows()
    by_family = run.patching["family_effect"].sel(contrast="overall", estimate="cross")
    assert verdict["mean"] == pytest.approx((by_family.sel(test="early") - by_family.sel(test="late")).mean().item())
    assert name == "order" and verdict["low"] < verdict["mean"] < verdict["high"]
    assert (verdict["verdict"], verdict["evidence"]) == (run.patching["verdict"].item(), "confirmatory")


def test_each_test_is_as_patch_would_give_it(run, model):
    confirmed = TABLE[TABLE["family"].isin(run.patching["family"].values)]
    table = TABLE.assign(split=np.where(TABLE.index.isin(confirmed.index), "confirmation", "train"))
    for name, pairs in (("early", confirmed), ("erased", table)):
        ours, alone = run.tests[name], study.patch(model(), pairs, TESTS[name])
        assert {name: each.dims for name, each in ours.items()} == {name: each.dims for name, each in alone.items()}
        assert ours.attrs["test_spec"] == alone.attrs["test_spec"] and ours["kind"].equals(alone["kind"])
        np.testing.assert_allclose(ours["log_odds"], alone["log_odds"], atol=1e-5)


def test_a_run_is_held_to_the_study_that_froze_it(run, model):
    mine = number(models=model())
    assert study.confirm(run, study=mine).results == run.results
    for other in (
        mine.replace(tests=TESTS | {"late": Patch("subject@5")}),
        mine.replace(tests=TESTS | {"late": Patch("subject@6", subspace=np.eye(1, 32))}),
        mine.replace(pairs=TABLE.replace("dentist", "baker")),
    ):
        with pytest.raises(Refusal, match="have changed since"):
            study.confirm(run, study=other)


def test_a_data_frame_starts_a_run_whose_map_is_the_one_asked_for(model):
    run = study.dev_gate(pairs=TABLE, model=model())
    with pytest.raises(analysis.ResultError, match="no map"):
        _ = run.map
    first = study.map_sites(run, region="end").map
    assert study.map_sites(run, region="subject").map["region"] == analysis.open_run(run.path).map["region"] != "end"
    xr.testing.assert_identical(study.map_sites(run, region="end").map, first)
    explored = study.explore(run, site=Patch("end@1", edit="zero"))
    assert explored.tests[""].attrs["edit"] == "zero"
    with pytest.raises(Refusal, match="says all of its test"):
        study.explore(run, site=Patch("end@1"), edit="zero")


@pytest.mark.parametrize("folder", [SHIPPED, *BUILT_IN.values()], ids=lambda folder: folder.name)
def test_a_shipped_study_is_written_as_it_was_read(folder):
    shipped = Study.read(folder)
    copy = shipped.write("copy")
    assert Study.read(copy) == shipped
    ours, theirs = (PAIRS.parse(PAIRS.gather(each), {}) for each in (copy, folder))
    assert (ours.study.flat(), ours.materials) == (theirs.study.flat(), theirs.materials)
    with pytest.raises(Refusal, match="nothing is ever overwritten"):
        shipped.write("copy")


SITES = st.lists(st.sampled_from(["subject@2", "End@1-3", "subject.all@embedding", "end@4.1.k"]), min_size=1)
SUBSPACES = st.sampled_from([None, {"method": "das", "rank": 2, "learning_rate": 0.1}, np.eye(2, 32), np.ones(32)])
PATCHES = st.one_of(
    st.builds(Patch, SITES, edit=st.sampled_from(["swap", "zero", "mean"]), subspace=SUBSPACES),
    st.builds(Patch, SITES, edit=st.just("steer"), dose=st.lists(st.floats(-9, 9), max_size=3)),
    st.builds(Patch, st.just("end@1.mlp"), to=st.sampled_from(["logits", ["3.1.V", "2.mlp"]])),
)
ANY_TEST = PATCHES | st.builds(Circuit, st.integers(1, 999), steps=st.integers(1, 9))
TEXT = st.text(max_size=30)


@given(
    tests=st.dictionaries(st.sampled_from(["a", "b-2", "é"]), ANY_TEST) | st.fixed_dictionaries({"": ANY_TEST}),
    question=TEXT,
    statements=st.dictionaries(TEXT, TEXT, max_size=2),
    seed=st.integers(0, 99),
)
def test_any_study_is_read_as_it_was_written(tests, question, statements, seed):
    hypotheses = {name: Hypothesis(statement=text, estimate="baseline", above=1) for name, text in statements.items()}
    mine = number(tests=tests, question=question, hypotheses=hypotheses, seeds={"bootstrap": seed}, models="gpt2")
    with tempfile.TemporaryDirectory() as folder:
        again = Study.read(mine.write(folder))
    assert again == mine and again.flat() == mine.flat() and again != mine.replace(name="Another")


def test_a_published_table_keeps_its_exact_text_when_it_is_written():
    words = ("poet", "dean", "guard", "pilot")
    pairs = [{"clean": f"The  {word} met", "corrupted": f"The  {word}s met"} for word in words]
    table = pd.DataFrame(pairs).assign(correct_idx=1, incorrect_idx=2)
    with pytest.raises(Refusal, match="idx_tokenizer"):
        Study(pairs=table).write("bare")
    mine = Study(pairs=table.assign(correct=" x", incorrect=" y"))
    assert PAIRS.implied(PAIRS.gather(mine.write("copy")))["text"] == "exact" and Study.read("copy") == mine


def test_an_amended_study_keeps_its_lineage(run):
    amended = Study.read(study.amend(run, "amended", "another site")).replace(tests=TESTS | {"late": Patch("end@5")})
    assert study.register("next", study=amended).record["lineage"]["reason"] == "another site"
    assert json.loads((amended.write("copy") / "lineage.json").read_text())["reason"] == "another site"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"hypotheses": {"h": Hypothesis(test="early", dose=2, **UP)}}, "has a dose"),
        ({"hypotheses": {"h": Hypothesis(test="early", estimate="selectivity", **UP)}}, "needs a subspace"),
        ({"hypotheses": {"h": Hypothesis(test="early", estimate="faithfulness", **UP)}}, "only a circuit"),
        ({"hypotheses": {"h": Hypothesis(test="soon", **UP)}}, "choose from early"),
        ({"hypotheses": {"h": Hypothesis(test="early", contrast="long", **UP)}}, "choose from overall"),
        ({"tests": {}, "sites": "end@1", "edit": "steer", "hypotheses": {"h": {"dose": 2, **UP}}}, "choose from 1"),
        ({"tests": TESTS | {"found": Circuit(9)}, "precision": "bfloat16"}, "cannot be checked in bfloat16"),
        ({"tests": TESTS | {"late": Patch("verb@6")}}, "verb: not a region"),
        (
            {"pairs": TABLE.drop(columns="source")},
            "no donor",
        ),
        ({"pairs": TABLE.replace("dentist", np.nan)}, "row 2"),
        ({"hypotheses": {"h": Hypothesis(estimate="basline", **UP)}}, "choose from cross"),
        ({"pairs": TABLE[:2]}, "two confirmation families"),
        ({"tests": TESTS | {"late": "subject@6"}}, "give a Patch"),
    ],
)
def test_a_study_that_cannot_be_confirmed_is_not_built(keys, words):
    with pytest.raises(Refusal, match=words):
        number(**keys)


def test_nor_is_it_frozen(model):
    folder = number().write("study")
    toml = (folder / "study.toml").read_text()
    for more, flags, words in (
        ('[hypotheses.h]\ntest = "early"\ndose = 2\ndirection = "positive"', [], "has a dose"),
        ("[tests.found]\ncircuit = 9", ["--precision", "bfloat16"], "cannot be checked in bfloat16"),
    ):
        write(folder / "study.toml", f"{toml}\n{more}")
        assert words in refused("dev-gate", "--run", "run", "--study", folder, "--model", model(), *flags)
        assert not Path("run").exists()


def test_a_notebook_shows_a_study_as_what_it_says():
    page = number(question="<i>Where?</i>")._repr_html_()
    for words in ("&lt;i&gt;Where?", "4 in 4 families", "mean ablation at subject@2", "less that in the test “late”"):
        assert words in page


def test_a_change_makes_another_study_or_is_refused():
    ioi = Study.read("ioi")
    zeroed = ioi.replace(edit="zero")
    assert zeroed.tests == {"": ioi.tests[""].replace(edit="zero")} != ioi.tests
    assert zeroed.model_copy(update={"sites": "end@9.9"}).as_written()["sites"] == ["end@9.9"]
    mine = number(hypotheses={}, seeds={"bootstrap": np.int64(1)})
    for table in (mine.hypotheses, mine.tests, mine.contrasts, Study(pairs=TABLE).hypotheses):
        with pytest.raises(Refusal, match="cannot be changed"):
            table["order"] = ORDER["order"]
    assert hash(pickle.loads(pickle.dumps(mine))) == hash(mine)


def test_a_data_frames_named_index_is_a_column():
    assert number(pairs=TABLE.set_index("family")) == number(pairs=TABLE.set_index("family", drop=False)) == number()


def test_a_value_in_the_wrong_place_is_refused():
    for call in (lambda: study.register(number()), lambda: study.register(study=TESTS["early"])):
        with pytest.raises(Refusal, match="give a Study as study="):
            call()
    with pytest.raises(Refusal, match="argument site"):
        study.explore(site=TESTS)


def test_what_explore_returns_has_its_own_tests_after_a_confirmation(run):
    assert study.explore(run, site=Patch("end@1", edit="zero")).tests[""].attrs["sites"] == "end@1"
