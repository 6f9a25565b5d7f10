"""Whichever process dies, all stop with one message, and any number of processes goes on from there."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import events, every_kind, load, ok, outcomes, pairs_study, write

pytestmark = pytest.mark.slow

# Once two jobs are saved, each process stays in the middle of its next, and says so.
WAITING = """
import os, pathlib, time

def first(logp, pair):
    while os.path.exists("wait") and len(list(pathlib.Path("run").glob("parts/confirmation/*.npz"))) > 1:
        pathlib.Path(f"waiting-{os.environ.get('RANK', '')}-{os.getpid()}").touch()
        time.sleep(0.05)
    return logp[5]
"""
STUDY = 'sites = ["subject@1"]\noutcome = "mine.py:first"\ngate.fraction = 0.01\n'
CONFIRM = ["confirm", "--run", "run", "--batch-size", "1"]
COMMAND = [sys.executable, "-m", "patchstudy.study", *CONFIRM]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def gate():
    row = "f{0},The {{subject:guard}} {1} {0},The {{subject:baker}} {1} {0},a,the,{2}"
    rows = [row.format(number, "paid the dean and " * 15, "dev" if number < 2 else "test") for number in range(26)]
    pairs_study("study", "\n".join(["family,base,source,base_answer,source_answer,split", *rows]))
    write("study/study.toml", STUDY)
    write("study/mine.py", WAITING)
    for run in ("run", "unbroken"):
        ok("dev-gate", "--run", run, "--study", "study", "--model", "rehearsal")
    ok("confirm", "--run", "unbroken")


@pytest.fixture
def waiting(once):
    """Starts a command. Gives it, and its scoring processes from the first on, once all are in the middle of a job."""
    once(gate)
    started = []

    def start(command, count):
        write("wait", "")
        with Path("said").open("w") as said:
            launcher = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=said)
        started.append(launcher)
        while len(marks := sorted(Path().glob("waiting-*"))) < count:
            assert launcher.poll() is None, Path("said").read_text()
            time.sleep(0.05)
        processes = [psutil.Process(int(mark.name.split("-")[-1])) for mark in marks]
        started.extend(processes)
        return launcher, sorted(processes, key=lambda process: process.pid != launcher.pid)

    yield start
    for process in filter(is_alive, started):
        process.kill()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def last_words(launcher, processes):
    """The one message, once every process has ended, which must be within a minute."""
    deadline = time.monotonic() + 60
    launcher.wait(60)
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    [message] = re.findall("patchstudy: (.*)", Path("said").read_text())
    return message


def assert_resumes(outcome, *flags):
    Path("wait").unlink()
    before = [event["part"] for event in events("run", "saved") if event["stage"] == "confirmation"]
    ok(*CONFIRM, *flags)
    parts = [event["part"] for event in events("run", "saved") if event["stage"] == "confirmation"]
    assert 2 <= len(before) < len(parts) - 1 and len(parts) == len(set(parts))
    assert outcomes("run")[1:] == [outcome, "finished"]
    assert every_kind.gap(load("run", "confirmation"), load("unbroken", "confirmation")) < 1e-4
    assert "audit passed" in ok("audit", "run")


def test_a_worker_dies_and_one_process_goes_on(waiting):
    launcher, processes = waiting([*COMMAND, "--workers", "2"], 2)
    processes[1].kill()
    assert "Process 1 of 2" in last_words(launcher, processes) and launcher.returncode == 1
    assert "Traceback" not in Path("said").read_text() and Path("said").read_text().count("Loading") == 1
    assert_resumes("process lost")


def test_the_first_of_three_dies(waiting):
    launcher, processes = waiting([*COMMAND, "--workers", "3"], 3)
    launcher.kill()
    assert "The first process was lost" in last_words(launcher, processes)
    assert_resumes("killed")


def test_one_process_dies_and_two_go_on(waiting):
    launcher, _ = waiting(COMMAND, 1)
    launcher.kill()
    launcher.wait()
    assert_resumes("killed", "--workers", 2)


def test_slurms_sigterm_to_every_process_under_torchrun_is_a_clean_stop(waiting):
    launcher, processes = waiting([*TORCHRUN, "--nproc-per-node=2", "-m", "--", "patchstudy.study", *CONFIRM], 2)
    for process in (*reversed(processes), launcher):
        process.send_signal(signal.SIGTERM)
    assert last_words(launcher, processes).startswith("Interrupted.")
    assert events("run", "ended")[-1]["processes"] == 2
    assert_resumes("interrupted")
