"""A project that is moved, zipped or cloned audits and carries on, and the right run is the one that is used."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from patchstudy import analysis
from patchstudy.study.record.folder import storage
from support import PAIRS, REHEARSAL, edit, events, load, ok, refused, set_site, stored_runs, tiny_study, write


def make_project():
    """A study, its own model, and an amendment that is gated but not confirmed, although its parent is."""
    Path("project").mkdir()
    with contextlib.chdir("project"):
        shutil.copytree(REHEARSAL, "model", ignore=shutil.ignore_patterns("__pycache__"))
        ok("dev-gate", "--run", "elsewhere/parent", "--study", tiny_study("parent"), "--model", "model")
        ok("amend", "elsewhere/parent", "child", "--reason", "another site")
        set_site("child", 2)
        ok("dev-gate", "--study", "child", "--model", "model")
        ok("confirm", "--run", "elsewhere/parent")


@pytest.fixture
def project(once, tmp_path):
    once(make_project)
    return tmp_path / "project"


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    subprocess.run(["git", *identity, *map(str, arguments)], check=True, capture_output=True)


def moved(project):
    project.rename("copy")


def zipped_with_links_followed(project):
    shutil.copytree(project, "copy")


def zipped_with_links_dropped(project):
    shutil.unpack_archive(shutil.make_archive("project", "zip", project), "copy")


def cloned_on_windows(project):
    for arguments in (["init"], ["add", "."], ["commit", "--message", "test"]):
        git("-C", project, *arguments)
    git("clone", "--config", "core.autocrlf=true", "--config", "core.symlinks=false", project, "copy")
    assert b"\r\n" in Path("copy/model/config.json").read_bytes() and Path("copy/runs/latest").is_file()


@pytest.mark.parametrize("travel", [moved, zipped_with_links_followed, zipped_with_links_dropped, cloned_on_windows])
@pytest.mark.slow
def test_a_project_audits_and_carries_on_after_a_journey(project, monkeypatch, travel):
    name = (project / "runs" / "latest").resolve().name
    travel(project)
    shutil.rmtree(project, ignore_errors=True)
    monkeypatch.chdir("copy")
    assert analysis.open_run().path.name == name or travel is moved
    assert "audit passed" in ok("audit") and "audit passed" in ok("audit", "elsewhere/parent")
    edit("child/families.csv", "dentist", "doctor")
    assert "the families" in refused("confirm")
    edit("child/families.csv", "doctor", "dentist")
    assert "its ancestor, the run ../elsewhere/parent" in ok("confirm")
    assert load("runs/latest", "confirmation").attrs["evidence"] == "exploratory"
    ok("dev-gate", "--study", "child", "--model", "model")
    assert [path.name for path in Path("runs").glob("v4-*")] == [name]


@pytest.mark.parametrize("name", ["v4", "address", "surprisal"])
def test_a_stored_run_with_windows_line_endings_audits(name):
    stored_runs(1)
    for path in (Path(name, "record.json"), Path(name, "history.jsonl"), *Path(name, "frozen").iterdir()):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert "audit passed" in ok("audit", name)


def test_no_record_holds_the_path_of_the_project(project, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(project)
    above = bytes(tmp_path_factory.getbasetemp())  # the project may have been made in another test's folder
    ok("surprisal", "--model", "model", "--items", write("items.csv", PAIRS))
    assert [path for path in project.rglob("*.*") if path.is_file() and above in path.read_bytes()] == []


def test_a_run_that_cannot_be_written_to_is_reported_elsewhere(confirmed, monkeypatch):
    write_file = storage.write

    def guarded(path, data):
        if path.resolve().is_relative_to(confirmed):
            raise PermissionError(13, "Permission denied")
        write_file(path, data)

    monkeypatch.setattr(storage, "write", guarded)
    assert "--out" in refused("report", confirmed)
    ok("report", confirmed, "--out", "out")
    assert "first_mention" in Path("out/report.html").read_text()


def test_a_result_with_no_event_fails_the_audit_and_is_not_overwritten():
    ok("dev-gate", "--run", "run", "--study", tiny_study("study"), "--model", "rehearsal")
    history = Path("run/history.jsonl").read_bytes()
    ok("explore")
    ok("map", "--region", "first")
    Path("run/history.jsonl").write_bytes(history)
    for command in (["audit"], ["confirm"], ["map"]):
        assert all(f"{name}.nc has no event" in refused(*command) for name in ("exploration", "map"))


def test_the_history_is_appended_to_and_half_a_line_never_happened(tiny_passed):
    history = tiny_passed / "history.jsonl"
    before, inode = history.read_bytes(), history.stat().st_ino
    with history.open("rb") as held:
        ok("explore", "--run", tiny_passed)
        assert len(held.read()) > len(before) and history.stat().st_ino == inode
    history.write_bytes(history.read_bytes() + b'{"event": "sta')
    ok("confirm", "--run", tiny_passed)
    assert len(events(tiny_passed, "started")) == 3 and "audit passed" in ok("audit", tiny_passed)


def test_confirm_follows_the_last_gate_even_one_with_a_folder_of_its_own(model):
    ok("dev-gate", "--study", tiny_study("study"), "--model", model())
    ok("dev-gate", "--study", "study", "--model", "rehearsal", "--run", "mine")
    ok("confirm")
    assert analysis.open_run().path.resolve() == Path("mine").resolve() and os.path.exists("mine/confirmation.nc")  # noqa: PTH110


def test_a_study_folder_is_compared_with_its_materials(passed):
    ok("init", "study")
    edit("study/demonstrations.txt", "queen", "king")
    assert "the demonstrations" in refused("confirm", "--run", passed, "--study", "study")
    other_text = write("own.txt", "Some other text.")
    ok(
        "dev-gate",
        "--run",
        "run",
        "--study",
        tiny_study("small"),
        "--demonstrations",
        other_text,
        "--model",
        "rehearsal",
    )
    ok("dev-gate", "--run", "run", "--study", "small")
