"""Any number of processes gives the same results."""

import sqlite3
from contextlib import closing

import pytest
import torch
import xarray as xr

from patchstudy import study
from patchstudy.study.measure.processes import teams
from patchstudy.study.measure.processes.team import Team
from patchstudy.study.record.evidence import ledger
from patchstudy.study.record.folder import source
from patchstudy.traces import devices
from support import EQUAL_PAIRS, events, every_kind, fail_on_call, load, ok, refused, rows, tiny, tiny_study, write

SEVERAL = """
gate.fraction = 0.1
tests.early.sites = ["subject@0"]
tests.needed = { sites = ["subject@2"], edit = "mean" }
tests.found.circuit = "edges.json"
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_every_stage_agrees_with_one_process(workers, shallow_model, tiny_confirmed, monkeypatch):
    kinds = every_kind.KINDS if workers == 2 else ["heads", "circuit"]
    every_kind.prepare()
    expected = every_kind.results("one", shallow_model(), kinds)
    given = fail_on_call(monkeypatch, Team, "_give", [], None)
    flags = "--workers", workers
    with teams.keeping():  # so that they start only once
        found = every_kind.results("many", shallow_model(), kinds, *flags)
        for kind, result in found.items():
            assert every_kind.gap(result, expected[kind]) < 1e-4, kind

        write("study/study.toml", SEVERAL)
        write("study/edges.json", every_kind.edges())
        for run, more in (("alone", ()), ("several", flags)):
            ok("dev-gate", "--run", run, "--study", "study", "--model", shallow_model(), *more)
            ok("confirm", "--run", run, *more)
        assert every_kind.gap(load("several", "confirmation"), load("alone", "confirmation")) < 1e-4

        del given[:]
        ok("dev-gate", "--run", "v4", "--study", tiny_study("small", 12), "--model", "rehearsal", *flags)
        ok("confirm", "--run", "v4", *flags)
    for name in ("development", "confirmation"):
        xr.testing.assert_allclose(load("v4", name), load(tiny_confirmed, name), rtol=0, atol=1e-4)
    assert {rank for _, rank, work in given if "jobs" in getattr(work.request, "keywords", ())} == {*range(1, workers)}
    for run in ("many", "several", "v4"):
        assert "audit passed" in ok("audit", run)
        assert {event["processes"] for event in events(run, "ended")} == {workers}
    with closing(sqlite3.connect(ledger.location())) as looks:
        [(count,)] = looks.execute("SELECT count(*) FROM looks WHERE rehearsal AND stage = 'confirmation'")
    assert count == 1


@pytest.mark.slow
def test_a_worker_with_other_code_or_weights_scores_nothing(tiny_passed, monkeypatch):
    held = study.load_model("rehearsal")
    next(held.backend.module.parameters()).data[0, 0] += 1
    monkeypatch.setattr(source, "current", lambda: "another")
    message = refused("confirm", "--run", tiny_passed, "--workers", 2, "--disclose", "a test")
    assert "process 1 has another version of patchstudy" in message and "process 1 has another model" in message
    assert not (tiny_passed / "parts" / "confirmation").exists()


def test_what_several_processes_cannot_do_is_refused(monkeypatch):
    command = "dev-gate", "--model", "rehearsal", "--workers", 3
    assert "would not help" in refused(*command, "--remote")
    assert "a card to itself" in refused(*command, "--device-map", "auto")
    own = study.load_model(tiny.build("llama"), tiny.rehearsal_tokenizer())
    with pytest.raises(study.Refusal, match="Other processes cannot load"):
        study.dev_gate(model=own, workers=2)
    with pytest.raises(study.Refusal, match="Name it in its file"):
        study.patch("rehearsal", rows(EQUAL_PAIRS), "subject@1", outcome=lambda logp, _: logp[0], workers=2)
    monkeypatch.setattr(devices, "free_memory", lambda _: 2.5e9)
    assert "in each of 3 processes" in refused(*command)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "CUDA_VISIBLE_DEVICES" in refused(*command, "--device", "cuda:1")
    assert "this machine has 2" in refused(*command, "--device", "cuda")
