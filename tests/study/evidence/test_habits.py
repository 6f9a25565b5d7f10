"""Ordinary habits that take a run away from its looks: copying, deleting, interrupting and changing machines."""

import re
import shutil
from pathlib import Path

import pytest
import xarray as xr

from patchstudy import study
from patchstudy.analysis.stats import hypotheses
from patchstudy.study.measure import loading
from patchstudy.study.record.folder import parts
from support import fail_on_call, load, ok, refused, throw, write

PAIRS = """family,base,source,base_answer,source_answer,split
guard,The {subject:guard} by the door,The {subject:guards} by the door,is,are,dev
pilot,The {subject:pilot} by the door,The {subject:pilots} by the door,is,are,dev
poet,The {subject:poet} by the door,The {subject:poets} by the door,is,are,test
dean,The {subject:dean} by the door,The {subject:deans} by the door,is,are,test
"""


@pytest.fixture
def gate(model):
    """Gate a study that names no site, and that nearly any model passes."""

    def run(path, on=None):
        write("study/pairs.csv", PAIRS)
        write("study/study.toml", "sites = []\n[gate]\nfraction = 0.01")
        return study.dev_gate(path, study="study", model=on or model()).path

    Path("study").mkdir()
    return run


def confirm(run, site="subject@1"):
    attrs = study.confirm(run, site=site).patching.attrs
    return attrs["evidence"], attrs["deviations"]


def interrupt_confirmation(run, monkeypatch):
    """Stop it once every batch is saved."""
    with monkeypatch.context() as patch:
        fail_on_call(patch, parts, "keep_scores", [1], throw(KeyboardInterrupt()))
        refused("confirm", "--run", run, "--site", "subject@1")


def test_a_confirmation_finished_from_its_scores_is_the_unbroken_one(tiny_passed, tiny_confirmed, monkeypatch):
    with monkeypatch.context() as patch:
        fail_on_call(patch, hypotheses, "with_verdicts", [1], throw(KeyboardInterrupt()))
        refused("confirm", "--run", tiny_passed)
    connections = fail_on_call(monkeypatch, loading, "connect", [], None)
    ok("confirm", "--run", tiny_passed)
    assert not connections
    xr.testing.assert_equal(load(tiny_passed, "confirmation"), load(tiny_confirmed, "confirmation"))
    assert "audit passed" in ok("audit", tiny_passed)


@pytest.mark.slow
def test_a_subspaces_confirmation_finishes_from_its_scores(gate, monkeypatch):
    run = gate("runs/a")
    shutil.copytree(run, "unbroken/a")
    flags = "--site", "subject@1", "--subspace", "mean"
    ok("confirm", "--run", "unbroken/a", *flags)
    ok("confirm", "--run", run, *flags, "--fit-only")
    with monkeypatch.context() as patch:
        fail_on_call(patch, hypotheses, "with_verdicts", [1], throw(KeyboardInterrupt()))
        refused("confirm", "--run", run, *flags)
    connections = fail_on_call(monkeypatch, loading, "connect", [], None)
    ok("confirm", "--run", run)
    assert not connections
    xr.testing.assert_equal(load(run, "confirmation"), load("unbroken/a", "confirmation"))
    assert "audit passed" in ok("audit", run)


def test_a_neighbours_look_is_remembered_on_each_model_of_its_ladder(gate, model, monkeypatch):
    Path("strict").mkdir()
    write("strict/pairs.csv", PAIRS)
    write("strict/study.toml", "sites = []\n[gate]\nfraction = 1.0")
    with monkeypatch.context() as patch:
        patch.setenv("PATCHSTUDY_LEDGER", "another-machine")
        ladder = study.dev_gate("runs/ladder", study="strict", model=[model(), model("gpt2")])
    assert ladder["development"].sizes["model"] == 2
    gate("runs/a")
    shutil.rmtree("runs")
    write("strict/pairs.csv", PAIRS.replace(",dev", ",was").replace(",test", ",dev").replace(",was", ",test"))
    assert "stamped exploratory" in ok("check", "--study", "strict", "--model", model("gpt2"))


def test_a_resumed_confirmation_adds_the_looks_that_the_ledger_missed(gate, monkeypatch):
    run = gate("first/a")
    shutil.copytree(run, "copy/a")
    with monkeypatch.context() as patch:
        patch.setenv("PATCHSTUDY_LEDGER", str(write("unusable", "not a ledger, " * 100)))
        interrupt_confirmation(run, monkeypatch)
    evidence, deviations = confirm(run)
    assert evidence == "confirmatory" and "not at hand" not in deviations
    shutil.rmtree("first")
    assert confirm("copy/a", "subject@2")[0] == "exploratory"


def test_a_map_is_disclosed_after_the_run_is_restored_from_an_earlier_copy(gate):
    run = gate("runs/a")
    shutil.copytree(run, "backup/a")
    study.map_sites(run)
    shutil.rmtree(run)
    evidence, deviations = confirm("backup/a")
    assert evidence == "confirmatory" and "with `map`" in deviations and "chosen after exploring" in deviations


def test_a_map_is_disclosed_if_its_ancestor_made_it_after_the_amendment_and_is_deleted(gate, model):
    parent = gate("first/a")
    study.amend(parent, "next", "a reason")
    study.map_sites(parent)
    shutil.rmtree("first")
    evidence, deviations = confirm(study.dev_gate("second/a", study="next", model=model()))
    assert evidence == "confirmatory" and "An ancestor's `map`" in deviations and "chosen after exploring" in deviations


def test_a_neighbours_map_from_another_machine_is_disclosed_after_it_is_deleted(gate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATCHSTUDY_LEDGER", "another-machine")
        study.map_sites(gate("runs/mapped"))
    run = gate("runs/a")
    shutil.rmtree("runs/mapped")
    evidence, deviations = confirm(run)
    assert evidence == "confirmatory" and "with `map`" in deviations and "chosen after exploring" in deviations


def test_a_map_made_after_the_site_was_frozen_did_not_choose_it(gate, monkeypatch):
    run = gate("runs/a")
    interrupt_confirmation(run, monkeypatch)
    study.map_sites(run)
    evidence, deviations = confirm(run)
    assert evidence == "confirmatory" and "`map` patched" in deviations and "chosen after exploring" not in deviations


def test_a_model_in_memory_is_named_by_its_hash(gate, model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = model("gpt2")
    loaded = study.load_model(AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))
    run = gate("runs/a")
    study.patch(loaded, "study/pairs.csv", "subject@1")
    assert re.search(r"in memory that is not at hand \(revision [0-9a-f]{8}\): poet", confirm(run)[1])
