"""A subspace through each command: what is frozen, what is refused, and what the audit and the report say."""

import shutil
from pathlib import Path

import pytest
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures, subspaces
from patchstudy.study.measure.fits import folds
from patchstudy.study.record.folder.parts import Parts
from patchstudy.traces import kernel
from patchstudy.traces.gradients import das
from support import MINIMAL_PAIRS, Page, append, events, fail_on_call, load, ok, pairs_study, refused, rows, throw

BRIEF = '[subspace]\nmethod = "das"\nsteps = 25\n'


@pytest.fixture
def gate(model):
    def gated(name="run", table=MINIMAL_PAIRS, settings=""):
        append(Path(pairs_study(f"{name}-study", table), "study.toml"), settings)
        ok("dev-gate", "--run", name, "--study", f"{name}-study", "--model", model())
        return name

    return gated


def with_splits(*splits):
    """By family: guard, pilot, poet, dean, boxer and cousin."""
    header, *lines = MINIMAL_PAIRS.splitlines()
    sides = dict(zip(dict.fromkeys(line.split(",")[0] for line in lines), splits, strict=True))
    return "\n".join([f"{header},split", *(f"{line},{sides[line.split(',')[0]]}" for line in lines)]) + "\n"


def test_the_subspace_is_hashed_before_any_score_and_cannot_change(gate, monkeypatch):
    run, flags = gate(), ["--site", "subject@1", "--subspace", "Mean", "--fit-on", "long"]
    assert "alone tests nothing" in ok("confirm", *flags, "--fit-only")
    with monkeypatch.context() as patch:
        fail_on_call(patch, Parts, "save", [1], throw(KeyboardInterrupt()))
        refused("confirm", *flags)
    assert events(run, "started")[-1]["request"]["subspace_sha256"] == events(run, "result")[-1]["sha256"]
    for change in (["--subspace", "none"], ["--subspace", "das"], ["--fit-on", "short"], ["--site", "end@1"]):
        assert "at subject@1, within the mean-difference direction fitted on “long”" in refused("confirm", *change)
    assert "with the mean-difference direction" in ok("confirm")
    found, fit = load(run, "confirmation"), load(run, "subspace")
    assert analysis.open_run(run).results == ["development", "subspace", "confirmation"]
    assert found.attrs["evidence"] == "confirmatory" and "subspace was given to `confirm`" in found.attrs["deviations"]
    assert found["kind"].values.tolist() == ["cross", "identity", "random"]
    assert {*fit["family"].values[fit["fitted"][0]]} == {*load(run, "development")["family"].values}
    assert all({"units", "long_name"} <= {*own.attrs} for each in (found, fit) for own in each.data_vars.values())
    assert "fitted on no family that it tests" in ok("audit", run)
    assert "subspace" not in study.explore(run)["exploration"].attrs


def test_a_check_that_compared_nothing_is_not_reported_as_passed(gate):
    run = study.explore(gate(), site="subject@1", subspace="mean")
    applied = {
        name: [run[name].attrs[check] >= 0 for check in ("engine_difference", "state_difference")]
        for name in run.results
    }
    assert applied == {"development": [True, False], "subspace": [False, True], "exploration": [True, True]}


@pytest.mark.slow
def test_another_subspace_at_the_same_site_is_a_second_look(gate):
    def stamp(name, *flags):
        ok("confirm", "--run", gate(name), "--site", "subject@1", *flags)
        return load(name, "confirmation").attrs["evidence"]

    assert [stamp(name, "--subspace", "mean") for name in ("first", "same")] == ["confirmatory"] * 2
    assert stamp("whole") == stamp("other", "--subspace", "mean", "--fit-on", "long") == "exploratory"


@pytest.mark.slow
def test_training_families_are_seen_and_one_that_repeats_a_scored_pair_is_left_out(gate):
    table = with_splits("train", "train", "dev", "dev", "test", "test")
    table += table.splitlines()[-1].replace("cousin,", "copy,", 1).replace(",test", ",train")
    run = study.explore(gate(table=table), site="subject@1", subspace="mean")
    assert run["subspace"]["family"].values[run["subspace"]["fitted"][0]].tolist() == ["guard", "pilot"]
    run = study.confirm(run, site="subject@1", subspace="mean")
    assert run.results.count("subspace") == 1 and run["confirmation"].attrs["subspace_result"] == "subspace"
    other = study.confirm(gate("other", with_splits("test", "test", "dev", "dev", "dev", "dev")), site="end@1")
    assert other["confirmation"].attrs["evidence"] == "exploratory"


def test_the_audit_finds_a_family_that_was_both_fitted_and_scored(gate, monkeypatch):
    run = gate()
    monkeypatch.setattr(folds, "apart", lambda name, _, held_out: folds.Fold(name, *[frozenset(held_out)] * 2))
    assert "a fitted family is also held out" in refused("explore", "--site", "end@1", "--subspace", "mean")
    monkeypatch.setattr(subspaces, "beyond", lambda *_: [])
    ok("explore", "--site", "end@1", "--subspace", "mean")
    assert "scored families that it was fitted on" in refused("audit", run)


def test_a_changed_subspace_file_stops_the_confirmation(gate):
    ok("confirm", "--run", gate(), "--site", "end@1", "--subspace", "mean", "--fit-only")
    fit = load("run", "subspace")
    fit.assign(basis=-fit["basis"]).to_netcdf("run/subspace.nc")
    assert "subspace.nc is missing or has changed" in refused("confirm", "--site", "end@1", "--subspace", "mean")


@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_same_subspace(gate, monkeypatch):
    monkeypatch.setattr(das, "TRUNK_TOKENS", 60)  # so that it resumes inside one trunk of several
    shutil.copytree(gate(settings=BRIEF), "unbroken")
    flags = "--site", "subject@1", "--site", "end@4.1", "--fit-on", "long"
    ok("explore", "--run", "unbroken", *flags)
    calls = fail_on_call(monkeypatch, kernel, "run_training_batch", [14, 27], throw(KeyboardInterrupt()))
    for _ in range(2):
        refused("explore", "--run", "run", *flags)
    ok("explore", "--run", "run", *flags)
    assert len(calls) == 14 + 13 + 5
    for name in ("subspace", "exploration"):
        xr.testing.assert_equal(load("run", name), load("unbroken", name))


def test_what_cannot_be_fitted_is_refused_before_any_work(gate):
    run, typed = gate(), MINIMAL_PAIRS.replace(",note", ",base_type")
    for flags, cause in {
        "--rank 2": "--rank is for a subspace",
        "--fit-only": "--fit-only is for a subspace",
        "--subspace mean --rank 2": "its rank is 1",
        "--subspace das --rank 0": "rank = 0",
        "--subspace das --rank 9": "end@1.0 has 8 units",
        "--subspace das --fit-on middle": "Choose from: short, long",
        "--subspace das --site end@9": "from 0 to 7",
        "--subspace das --remote": "no job was sent",
    }.items():
        assert cause in refused("confirm", "--site", "end@1.0", *flags.split())
    assert len(events(run, "started")) == 1
    assert "give each pair one of two" in refused("map", "--run", gate("typed", typed), "--subspace", "mean")


def test_a_site_where_the_prompts_do_not_differ_has_no_direction(model):
    table = [
        row | {side: row[side].replace("The", "{start:The}", 1) for side in ("base", "source")}
        for row in rows(MINIMAL_PAIRS)
    ]
    for method in ("mean", "das"):
        found = study.patch(model(), table[:4], "start@1", subspace=method)
        assert abs(found["log_odds"]).max() < 1e-4 and bool(found["basis"].fillna(0).any()) == (method == "das")
    assert found["loss"].isnull().all()


@pytest.mark.slow
def test_a_registered_subspace_is_confirmed_reported_and_exported(model):
    folder = Path(pairs_study())
    append(folder / "study.toml", BRIEF)
    (folder / "study.toml").write_text((folder / "study.toml").read_text().replace("sites = []", 'sites = ["end@5"]'))
    run = study.register("run", model=model(), study=folder)
    assert "U is a DAS direction" in (run.path / "preregistration.md").read_text()
    study.map_sites(study.dev_gate(run), region="subject", subspace="das")
    found = study.confirm(run).patching
    assert "chosen after" not in found.attrs["deviations"] and found["transfer_mean"].shape == (3, 2)
    page = Page("run")
    assert (
        "Selectivity" in page.first and "DAS direction" in page.first and "need not be one that the model" in page.text
    )
    names = {path.name for path in study.export(run)}
    assert {"confirmation-transfer_matrix.pdf", "confirmation-projections.pdf", "subspace-training_curves.pdf"} < names
    assert figures.transfer_matrix(found, size=3.25).get_tightbbox().x1 < 3.26
    whole = study.confirm(study.dev_gate("whole", model=model(), study=folder), subspace="none")
    assert "the study file names a DAS direction" in whole.patching.attrs["deviations"]
    assert "patches the whole state" in refused("compare", "run", "whole")
