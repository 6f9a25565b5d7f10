"""The user's own functions: frozen, trusted, tried first, and never run by a reader."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

from patchstudy import analysis, study
from patchstudy.study import Hypothesis, Patch, Refusal, Study
from patchstudy.study.measure import code
from patchstudy.study.pairs.passes import jobs
from support import EQUAL_PAIRS, append, edit, events, ok, pairs_study, refused, rows, write

ROWS = rows(EQUAL_PAIRS)
SCALE = 2
# It leaves a mark whenever it is imported.
MINE = """import pathlib
pathlib.Path("imported").touch()


def entropy(logp, pair):
    return -(logp.exp() @ logp)


def halve(state, donor):
    state /= 2
    return state
"""
STUDY = """
[tests.mine]
sites = ["subject@1"]
outcome = "mine.py:entropy"
given = ["mine.py:halve:end@0.mlp", { sites = ["subject.first@0"], edit = "steer", vector = "v.npy", dose = 2 }]
"""


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    code._module.cache_clear()


def gated(model, source=MINE, tests=STUDY):
    folder = pairs_study(table=EQUAL_PAIRS)
    edit(f"{folder}/study.toml", "difference = { short", "# difference = { short")
    write(f"{folder}/mine.py", source)
    np.save(f"{folder}/v.npy", np.ones(32))
    append(f"{folder}/study.toml", tests)
    ok("register", "--run", "run", "--study", folder, "--model", model)
    ok("dev-gate", "--run", "run")
    return folder


def entropy(logp, pair):
    return -(np.e ** logp.numpy() * logp.numpy()).sum()


def test_a_notebooks_outcome_is_registered_and_then_confirmed_from_the_command_line(shallow_model, monkeypatch):
    mine = Study(
        pairs=ROWS,
        models=[str(shallow_model())],
        gate={"fraction": 0.01},
        tests={"mine": Patch("subject@1", edit="zero", outcome=entropy)},
        hypotheses={"rises": Hypothesis(direction="positive", condition="base")},
    )
    assert Study.read(mine.write("written")) == mine
    study.register(run="run", study=mine)
    with monkeypatch.context() as changed:
        changed.setattr(entropy, "__code__", (lambda logp, pair: 0).__code__)
        ok("dev-gate", "--run", "run")
        ok("confirm", "--run", "run")
    found = analysis.open_run("run").tests["mine"]
    expected = study.patch(shallow_model(), ROWS, Patch("subject@1", edit="zero", outcome=entropy))["entropy"]
    assert found.attrs["evidence"] == "confirmatory" and abs(expected).max() > 1e-3
    assert found["entropy"].values == pytest.approx(expected.sel(pair=found["pair"]).values, abs=1e-4)
    assert mine.files[0].sha256[:12] in Path("run/preregistration.md").read_text()


@pytest.mark.slow
def test_a_changed_file_changes_nothing_and_no_reader_imports_it(shallow_model):
    folder = gated(shallow_model())
    ok("check", "--run", "run")
    assert not Path("imported").exists()
    before = study.explore("run").tests["mine"]["entropy"]
    write(f"{folder}/mine.py", MINE.replace("-(logp.exp() @ logp)", "0"))
    code._module.cache_clear()
    run = study.confirm("run")
    assert abs(run.tests["mine"]["entropy"]).max() > 1e-3 and abs(before).max() > 1e-3

    Path("imported").unlink()
    code._module.cache_clear()
    for command in (["check", "--run"], ["audit"], ["report"], ["export"], ["power"], ["compare", "run"]):
        if command[0] == "compare":
            ok("dev-gate", "--run", "other", "--study", "run/frozen", "--model", shallow_model("gpt2"))
        ok(*command, "other" if command[0] == "compare" else "run")
    assert analysis.open_run("run").tests["mine"].attrs["outcome"] == "mine.py:entropy"
    assert not Path("imported").exists()


def test_a_colleagues_run_needs_trust_which_its_record_cannot_give(shallow_model, monkeypatch, tmp_path):
    gated(shallow_model())
    ok("explore", "--run", "run", "--site", "end@1", "--trust-code")
    assert "trust_code" not in Path("run/history.jsonl").read_text() + json.dumps(
        analysis.open_run("run").registration.settings
    )
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    assert "--trust-code" in refused("explore", "--run", "run") and "--trust-code" in refused("confirm", "--run", "run")
    assert not Path("imported").exists()
    ok("explore", "--run", "run", "--trust-code")
    ok("confirm", "--run", "run")  # which is now noted
    assert "cannot run on a server" in refused(
        "explore", "--run", "run", "--site", "end@2", "--outcome", "study/mine.py:entropy", "--remote"
    )


@pytest.mark.parametrize(
    "body, cause",
    [
        ("return 1 / (pair['family'] != '{held_back}')", r"ZeroDivisionError.*line 2 of mine.py"),
        ("return logp", "not one number"),
        ("return '1'", "not one number"),
        ("return float('nan')", "not a finite number"),
        ("return __import__('random').random()", "two results"),
    ],
)
def test_a_faulty_function_is_named_and_spends_and_freezes_nothing(shallow_model, body, cause):
    run = study.dev_gate(model=shallow_model(), study=Study(pairs=ROWS, gate={"fraction": 0.01}))
    held_back = next(row["family"] for row in ROWS if row["family"] not in run["development"]["family"])
    write("mine.py", f"def mine(logp, pair):\n    {body.format(held_back=held_back)}\n")
    with pytest.raises(Refusal, match=f"Your function mine.*{cause}.*no family was scored") as raised:
        study.confirm(run, site="subject@1", outcome="mine.py:mine")
    assert "Zero" not in cause or held_back in str(raised.value)
    write("mine.py", "def mine(logp, pair):\n    return logp[5]\n")
    assert study.confirm(run, site="subject@1", outcome="mine.py:mine").patching.attrs["evidence"] == "confirmatory"


def test_an_error_past_the_trial_names_its_pair_and_loses_no_saved_work(shallow_model, monkeypatch):
    source = """import json, pathlib

def mine(state, donor):
    if pathlib.Path("broken").exists() and list(pathlib.Path("run/parts").rglob("exploration/*.npz")):
        raise OSError("the disk is gone")
    return donor
"""
    monkeypatch.setattr(jobs, "PROMPT_TOKENS", 1)
    gated(shallow_model(), source, '[tests.mine]\nsites = ["subject@1"]\nedit = "mine.py:mine"\n')
    write("broken", "")
    message = refused("explore", "--run", "run", "--batch-size", 1)
    assert "Your function mine failed on the base of row" in message and "the disk is gone" in message
    assert len([each for each in events("run", "saved") if each["stage"] == "exploration"]) == 1
    Path("broken").unlink()
    found = study.explore("run", batch_size=1).tests["mine"]
    assert len([each for each in events("run", "saved") if each["stage"] == "exploration"]) == 2
    swapped = study.explore("run", site="subject@1").patching
    assert found["log_odds"].values == pytest.approx(swapped["log_odds"].values, abs=1e-4)


def scaled(logp, pair):
    return SCALE * logp[5]


@pytest.mark.parametrize(
    "function, cause",
    [(scaled, "uses SCALE"), (lambda logp, pair: 2 * logp[5], "def"), (functools.partial(scaled), "def")],
)
def test_a_function_that_cannot_stand_alone_runs_in_a_notebook_and_is_not_frozen(shallow_model, function, cause):
    test = Patch("subject@1", outcome=function)
    assert study.patch(shallow_model(), ROWS, test)["baseline_value"].notnull().all()
    with pytest.raises(Refusal, match=f"cannot be frozen.*{cause}"):
        Study(pairs=ROWS, tests={"mine": test})
    with pytest.raises(Refusal, match="cannot be frozen"):
        study.explore(study.dev_gate(model=shallow_model(), pairs=ROWS), site=test)


@pytest.mark.parametrize(
    "source, cause",
    [
        ("def other(logp, pair): ...", "has no function mine. It has: other"),
        ("def mine(logp): ...", "two arguments"),
        ("def mine(logp, pair)", "not valid Python"),
        ("import helpers\ndef mine(logp, pair): ...", "only mine.py is frozen"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_unread(shallow_model, source, cause):
    write("helpers.py", "")
    write("mine.py", source)
    with pytest.raises(Refusal, match=cause):
        Patch("end@1", outcome="mine.py:mine")
    write("study.toml", 'sites = ["end@1"]\noutcome = "mine.py:mine"\n')
    write("pairs.csv", EQUAL_PAIRS)
    assert cause in refused("register", "--study", "study.toml", "--model", shallow_model())
