"""What one test may ask for: sites, edits, directions and subspaces from a file, and what is refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from patchstudy import study
from patchstudy.traces.engine import Engine
from support import (
    MINIMAL_PAIRS,
    Page,
    append,
    edit,
    fail_on_call,
    ok,
    pairs_study,
    refused,
    rows,
    tiny,
    write,
)


def test_directions_given_to_confirm_are_kept_with_the_run(model):
    run = study.dev_gate("run", model=model(), study=pairs_study())
    directions = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
    safetensors.numpy.save_file({"decoder": directions}, "rows.safetensors")
    found = study.confirm(run, site="subject@1", edit="zero", subspace="rows.safetensors").patching
    assert found.attrs["rank"] == 2 and found["kind"].values[0] == "zero"
    np.save("other.npy", directions[:1])
    assert "the 2 directions in rows.safetensors" in refused("confirm", "--run", "run", "--subspace", "other.npy")
    assert "with zero ablation" in refused("confirm", "--run", "run", "--edit", "mean")
    Path("rows.safetensors").unlink()
    assert "audit passed" in ok("audit", "run")
    [kept] = Path("run/frozen/attached").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1] + b"\1")
    assert "has changed since it was frozen" in refused("audit", "run")


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.ones((2, 32)), "lies in the span"),
        (np.zeros(32), "is zero"),
        (np.full(32, np.nan), "finite numbers"),
        (np.eye(32)[:, :2], "If it is a dictionary, save only the rows.*transpose it"),
        (np.ones(31), "have 31 units, and the state at subject@1 has 32"),
        (np.array([print], object), "cannot be read as an array"),
    ],
)
def test_directions_that_cannot_serve_are_refused(model, array, words):
    np.save("probe.npy", array)
    with pytest.raises(study.Refusal, match=words):
        study.patch(model(), rows(MINIMAL_PAIRS), "subject@1", subspace="probe.npy")


NO_SOURCE = [{key: cell for key, cell in row.items() if key != "source"} for row in rows(MINIMAL_PAIRS)]
ONE_ANSWER = [{"base": row["base"], "source": row["source"], "answer": "left"} for row in rows(MINIMAL_PAIRS)]


@pytest.mark.parametrize(
    ("table", "sites", "options", "words"),
    [
        (None, "subject.all@1", {}, r"row 3 \(pair 1, guard\): a swap of subject.all needs as many tokens"),
        (None, ["subject.all@1", "subject@0-2"], {"edit": "zero"}, "subject@1 and subject.all@1 are one token"),
        (None, "subject@3-1", {}, "from the lower to the higher"),
        (None, "subject@1.2.k", {}, "key-value heads of .* run from 0 to 1"),
        (None, "subject.last@1", {}, "is not a site"),
        (None, "-30@1", {}, "has no token -30"),
        (None, "subject@1", {"dose": 2}, "--dose is for steering"),
        (None, "subject@1", {"edit": "steer", "dose": float("inf")}, "finite number"),
        (None, "subject@1", {"edit": "steer", "subspace": "mean"}, "that subspace changes nothing"),
        (NO_SOURCE, "subject@1", {}, "a swap has no donor"),
        (NO_SOURCE, "subject@1", {"edit": "steer"}, "steering has no donor"),
        (NO_SOURCE, "subject@1", {"edit": "zero", "subspace": "mean"}, "no difference to fit"),
        (NO_SOURCE, "subject@1", {"edit": "zero", "direction": "base_to_source"}, "has no source"),
        (ONE_ANSWER, "subject@1", {"subspace": "das"}, "one answer for both prompts"),
    ],
)
def test_what_has_no_meaning_is_refused_before_any_score(model, monkeypatch, table, sites, options, words):
    calls = fail_on_call(monkeypatch, Engine, "score", [], None)
    with pytest.raises(study.Refusal, match=words):
        study.patch(model(), table or rows(MINIMAL_PAIRS), sites, **options)
    assert not calls


@pytest.mark.parametrize(
    ("site", "edit_name", "reason"),
    [
        ("prompt.first@2", "swap", "do not differ until after it"),
        ("prompt.first@2", "steer", "do not differ until after it"),
        ("prompt.first@2", "mean", "every prompt has the same state"),
        ("prompt.first@2", "zero", None),
        ("subject@7.1.q", "swap", "no later block"),
        ("subject@7", "zero", "no later block"),
        ("subject@7.1.k", "swap", None),
        ("subject@6-7", "swap", None),
        ("other@embedding", "zero", None),
        ("-1@embedding", "swap", "the same tokens"),
    ],
)
def test_whether_a_site_is_idle_depends_on_the_edit_and_the_component(model, site, edit_name, reason):
    short = [row for row in rows(MINIMAL_PAIRS) if row["construction"] == "short"]
    folder = pairs_study(table=pd.DataFrame(short).to_csv(index=False))
    edit(f"{folder}/study.toml", "difference = { short = 1, long = -1 }", "")
    edit(f"{folder}/study.toml", "sites = []", f'sites = ["{site}"]\nedit = "{edit_name}"')
    shown = ok("check", "--study", folder, "--model", model())
    assert reason in shown if reason else "would refuse" not in shown
    moved = abs(study.patch(model(), short, site, edit=edit_name)["log_odds"].isel(kind=0)).max()
    assert (moved < 1e-4) == bool(reason)


def test_one_direction_is_gated_and_patched_alone(model):
    run = study.dev_gate("run", model=model(), study=pairs_study(), direction="base_to_source")
    gate = run["development"].squeeze("model")
    assert gate["prompts"].sum() == gate.sizes["pair"]
    assert gate["prompts_correct"].sum() == (gate["margin"].sel(condition="source") > 0).sum()
    assert "tested only the recipients of base_to_source" in refused(
        "confirm", "--run", "run", "--site", "end@1", "--direction", "both"
    )


def test_a_table_with_no_source_confirms_its_behaviour_with_no_patch():
    _, table = tiny.planted(Path("model"))
    ok("init", "study", "--study", "pairs")
    write("study/pairs.csv", pd.DataFrame(rows(table)).drop(columns="source").to_csv(index=False))
    append("study/study.toml", '[hypotheses.knows]\nestimate = "baseline"\ncontrast = "overall"\nabove = 0.1\n')
    run = study.confirm(study.dev_gate(study.register("run", study="study", model="model")))
    found = run["confirmation"]
    assert found["verdict"].item() == "supported" and found["hypothesis_mean"] == pytest.approx(
        found["margin"].mean().item()
    )
    assert "audit passed" in ok("audit", "run") and "above 0.1 supported" in Page("run").first


def test_in_one_direction_a_family_is_known_by_its_recipient(model):
    """An ablation reads no source, so another source, or none, makes no new test of it."""
    study.confirm(study.dev_gate("first", model=model(), study=pairs_study()), site="end@1", edit="zero")
    renamed = [row | {"family": f"{row['family']} again"} for row in NO_SOURCE]
    shown = ok("check", "--study", pairs_study("other", pd.DataFrame(renamed).to_csv(index=False)), "--model", model())
    assert "would be stamped exploratory" in shown

    twins = [
        row | {"family": f"copy {number}", "source": f"{row['source']} and"}
        for number, row in enumerate(rows(MINIMAL_PAIRS))
    ]
    table = rows(MINIMAL_PAIRS)[:2] + twins[:2]
    counts = [
        study.patch(model(), table, "end@1", edit="zero", direction=way)["families"][0]
        for way in ("both", "source_to_base")
    ]
    assert counts == [3, 1]


def test_a_reversed_pair_is_turned_however_its_sets_are_ordered(model):
    first, second = ({key: row[key] for key in ("base", "source")} for row in rows(MINIMAL_PAIRS)[::2][:2])
    table = [
        first | {"base_answers": "is|was", "source_answers": "are|by"},
        second | {"base_answers": "by|are", "source_answers": "was|is"},
    ]
    assert study.patch(model(), table, "subject@1", edit="steer")["turned"].values.tolist() == [False, True]


def test_another_spelling_of_the_same_sites_is_no_change(model):
    file = Path(pairs_study(), "study.toml")
    edit(file, "sites = []", 'sites = ["subject@1-2"]')
    run = study.confirm(study.dev_gate("run", model=model(), study="study"))
    edit(file, '["subject@1-2"]', '["Subject@2", "subject @ 1"]')
    assert study.confirm(run, site=["subject@2", "subject@1"]).results == ["development", "confirmation"]
    assert "cannot be changed" in refused("confirm", "--run", "run", "--site", "subject@2")
