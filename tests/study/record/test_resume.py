"""Whatever stops a run, the same command continues it to the same numbers."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import xarray as xr

from patchstudy.study.errors import TimeLimit
from patchstudy.study.record.folder import storage
from patchstudy.study.record.stages import limit
from patchstudy.traces.engine import Engine
from support import (
    edit,
    events,
    fail_on_call,
    load,
    ok,
    outcomes,
    pairs_study,
    refused,
    throw,
    tiny_study,
)

# One interpreter forks every attempt. It first runs the commands itself, so that all is imported once, and with no
# pool of threads, which a fork would not survive.
KILLER = """
import gc, itertools, json, os, random, signal, sys
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
from patchstudy.study.cli import app

def attempt(command, point):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    calls = itertools.count(1)
    def dying(function):
        def call(*args):
            if next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)
        return call
    os.fsync, os.replace = dying(os.fsync), dying(os.replace)
    os._exit(app(command, standalone_mode=False) or 0)

rng, kills, (commands, most, last) = random.Random(0), [], json.loads(sys.argv[1])
for command in commands:
    app([*command, "--run", "unbroken"], standalone_mode=False)
gc.freeze()
for run in itertools.count():
    for command in commands:
        while status := attempt([*command, "--run", f"run{run}"], rng.randint(1, last) if len(kills) < most else 0):
            assert status == -signal.SIGKILL, status
            kills.append(command[0])
    if len(kills) == most:
        break
json.dump(kills, open("kills.json", "w"))
"""


def assert_same_as_unbroken(run, unbroken):
    assert Path(unbroken, "confirmation.nc").exists()
    for path in Path(unbroken).glob("*.nc"):
        xr.testing.assert_equal(load(run, path.stem), xr.load_dataset(path))
    assert "audit passed" in ok("audit", run)


def assert_survives(commands, kills, last):
    """Each attempt is killed at one of its first `last` writes, until there have been so many kills."""
    killer = [sys.executable, "-c", KILLER, json.dumps([commands, kills, last])]
    done = subprocess.run(killer, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    killed, runs = json.loads(Path("kills.json").read_text()), list(Path().glob("run[0-9]*"))
    assert len(killed) == kills and set(killed) == {command[0] for command in commands}
    assert any("killed" in outcomes(run) for run in runs)
    for run in runs:
        assert_same_as_unbroken(run, "unbroken")


@pytest.mark.slow
def test_killed_at_twenty_seeded_points():
    tiny_study("study", 12)
    assert_survives([["dev-gate", "--model", "rehearsal", "--study", "study"], ["confirm"]], 20, 36)


@pytest.mark.slow
def test_minimal_pairs_killed_at_seeded_points():
    gate = ["dev-gate", "--model", "rehearsal", "--study", pairs_study()]
    assert_survives(
        [gate, ["map", "--component", "head", "--region", "subject"], ["confirm", "--site", "end@1.0"]], 10, 28
    )


@pytest.mark.slow
def test_given_edits_and_reads_killed_at_seeded_points():
    gate = ["dev-gate", "--model", "rehearsal", "--study", pairs_study()]
    read = ["map", "--read", "attention", "--keys", "subject", "--region", "end", "--given", "mean:end@0.mlp"]
    restoration = ["--edit", "restore", "--given", "noise:subject.all@embedding", "--outcome", "kl"]
    assert_survives([gate, read, ["confirm", "--site", "end@1.0", *restoration]], 10, 28)


@pytest.mark.parametrize(
    ("error", "words", "outcome"),
    [
        (throw(KeyboardInterrupt()), "Interrupted", "interrupted"),
        (lambda: os.kill(os.getpid(), 15), "Interrupted", "interrupted"),
        (throw(MemoryError()), "Out of memory", "out of memory"),
    ],
    ids=["ctrl-c", "sigterm", "memory"],
)
def test_an_interruption_is_recorded_and_only_the_rest_is_run(
    tiny_passed, tiny_confirmed, monkeypatch, error, words, outcome
):
    calls = fail_on_call(monkeypatch, Engine, "score", [3], error)
    assert words in refused("confirm", "--run", tiny_passed)
    assert len(calls) == 3  # no automatic retry
    ok("report", tiny_passed)
    assert "confirmation unfinished" in (tiny_passed / "report.html").read_text()
    assert f"confirmation, {outcome}" in ok("confirm", "--run", tiny_passed)
    assert len(calls) == 6  # three batches, one of them twice, and each attempt's cross-check
    assert outcomes(tiny_passed) == ["finished", outcome, "finished"]
    assert_same_as_unbroken(tiny_passed, tiny_confirmed)


@pytest.mark.parametrize("first", [1, 4, 9, 22, 24])
@pytest.mark.slow
def test_a_disk_that_fills_and_stays_full_loses_nothing(tiny_passed, tiny_confirmed, monkeypatch, first):
    with monkeypatch.context() as patch:
        fail_on_call(patch, os, "fsync", range(first, 999), throw(OSError(errno.ENOSPC, "No space left on device")))
        assert "disk is full" in refused("confirm", "--run", tiny_passed)
    ok("confirm", "--run", tiny_passed)
    assert_same_as_unbroken(tiny_passed, tiny_confirmed)


def test_a_file_that_a_notebook_has_open_is_replaced_whole(tmp_path):
    path = tmp_path / "result.nc"
    storage.write_dataset(path, xr.Dataset({"x": ("label", [1.0])}, {"label": ["active"]}))
    with xr.open_dataset(path) as held:
        storage.write_dataset(
            path,
            xr.concat(
                [xr.load_dataset(path), xr.Dataset({"x": ("label", [2.0])}, {"label": ["passive_relative"]})], "label"
            ),
        )
        assert held["x"].values.tolist() == [1]
    assert xr.load_dataset(path)["label"].values.tolist() == ["active", "passive_relative"]


def test_the_time_limit_stops_each_attempt_and_each_makes_progress(tiny_confirmed):
    tiny_study("study", 12)
    edit("study/study.toml", "time_limit_minutes = 30", "time_limit_minutes = 0.00001")
    command = "dev-gate", "--run", "run", "--study", "study", "--model", "rehearsal", "--batch-size", 2
    for _ in range(2):
        assert "time limit" in refused(*command)
    ok(*command)
    assert outcomes("run") == ["time limit", "time limit", "finished"]
    xr.testing.assert_allclose(
        load("run", "development")["margin"], load(tiny_confirmed, "development")["margin"], atol=1e-4
    )


def test_time_in_a_servers_queue_does_not_count(monkeypatch):
    now = [0]
    monkeypatch.setattr(limit.time, "monotonic", lambda: now[0])
    clock = limit.Clock(minutes=1)
    for now[0], is_waiting in ((30, True), (500, True), (1000, False), (1029, False)):
        clock.stop_if_late()
        clock.set_waiting(is_waiting)
    now[0] = 1030
    with pytest.raises(TimeLimit):
        clock.stop_if_late()


def test_a_damaged_saved_part_is_scored_again(tiny_passed, tiny_confirmed, monkeypatch):
    fail_on_call(monkeypatch, Engine, "score", [4], throw(KeyboardInterrupt()))
    refused("confirm", "--run", tiny_passed)
    for part in tiny_passed.glob("parts/*/*"):
        part.write_bytes(part.read_bytes().replace(b"[-", b"[ "))
    ok("confirm", "--run", tiny_passed)
    assert_same_as_unbroken(tiny_passed, tiny_confirmed)


def test_a_second_process_is_refused(passed):
    with filelock.FileLock(passed / ".lock"):
        assert "Another patchstudy process" in refused("confirm", "--run", passed)
    assert len(events(passed, "started")) == 1
