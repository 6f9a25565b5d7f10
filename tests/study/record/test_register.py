"""The preregistration, and what ties a result to it."""

import hashlib
import shutil
from pathlib import Path

import pytest

from patchstudy import analysis, study
from patchstudy.study.measure import loading
from patchstudy.study.record.folder.run_folder import RunFolder
from patchstudy.traces import devices
from support import Page, append, edit, events, fail_on_call, load, ok, pairs_study, refused, small_study, throw


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_it_needs_no_weights_and_no_memory_and_then_the_gate_needs_no_flag(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loading, "connect", None)
        patch.setattr(devices, "free_memory", lambda _: 0)
        assert "dev-gate --run run" in ok("register", "--run", "run", "--model", "rehearsal")
    text = Path("run/preregistration.md").read_text()
    assert "None gets a verdict" in text and "5 of the 6 development" in text and "1.43 standard deviations" in text
    assert Page("run").first.count("Registered (a rehearsal)") == 1
    run = study.confirm(study.dev_gate("run"))
    for side in ("development", "confirmation"):
        assert f"The 6 {side} families: {', '.join(run[side]['family'].values)}." in text
    assert f"block {run.patching.attrs['layer']} of rehearsal" in text
    hashed = [Path("run/record.json"), *(Path("run/frozen") / name for name in run.record["files"])]
    assert all(sha256(file) in text for file in hashed) and run.patching.attrs["revision"] in text
    ok("register", "--run", "run")
    assert Path("run/preregistration.md").read_text() == text and len(events("run", "registered")) == 1
    assert run.patching.attrs["preregistration"] == sha256("run/preregistration.md")
    assert "ok     preregistration.md came before" in ok("audit", "run")


def test_it_states_the_hypotheses_and_their_power(paired):
    text = (paired / "preregistration.md").read_text()
    for words in (
        "The patch moves the answer.",
        "will be negative",
        "interest is 500",
        "97.5% interval",
        "will be given to confirm",
        "+1 short",
    ):
        assert words in text
    for name, families in load(paired, "confirmation")["hypothesis_families"].to_series().items():
        assert f"| {name} | {families} |" in text


@pytest.mark.parametrize("spoil", [lambda file: append(file, "An afterthought."), Path.unlink])
def test_a_changed_preregistration_stops_the_run_until_it_is_restored(paired, spoil):
    spoil(paired / "preregistration.md")
    for command in (["audit"], ["explore", "--run"], ["register", "--run"]):
        assert "preregistration.md is missing or has changed" in refused(*command, paired)
    assert "Unverified" in Page(paired).first
    shutil.copy(paired / "frozen" / "preregistration.md", paired)
    assert "audit passed" in ok("audit", paired)


def test_a_run_that_has_used_a_model_cannot_borrow_or_get_one(passed, paired):
    assert "too late" in refused("register", "--run", passed)
    ok("register", "--run", "again", "--model", "rehearsal")
    assert "passed scored 6 of the development families on rehearsal" in Path("again/preregistration.md").read_text()
    shutil.copy("again/preregistration.md", passed)
    assert "nothing ties it to this run" in refused("audit", passed)


def test_an_interrupted_registration_is_finished_by_the_same_command(monkeypatch):
    command = ["register", "--study", small_study("study"), "--model", "rehearsal"]
    with monkeypatch.context() as patch:
        fail_on_call(patch, RunFolder, "append", [1], throw(KeyboardInterrupt()))
        refused(*command)
    assert not analysis.open_run().preregistration
    ok(*command)
    assert analysis.open_run().state == "registered, with no inference yet" and "audit passed" in ok("audit")


def test_sites_are_checked_beforehand_and_a_departure_from_them_is_a_warning(model):
    file = Path(pairs_study(), "study.toml")
    edit(file, "sites = []", 'sites = ["end@80"]')
    assert "from 0 to 7" in refused("register", "--run", "run", "--study", "study", "--model", model())
    assert not Path("run").exists()
    edit(file, "end@80", "end@2")
    study.confirm(study.dev_gate("run", study="study", model=model()), site="end@3")
    assert "the study file names end@2" in Page("run").first
