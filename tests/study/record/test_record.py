"""What is frozen stays frozen, and the audit names whatever has not."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from patchstudy import analysis
from patchstudy.study.record.folder import source
from support import (
    REHEARSAL,
    V4,
    edit,
    engine_for,
    events,
    load,
    ok,
    outcomes,
    refused,
    stored_runs,
    tiny,
    tiny_study,
    write,
)

RULES_OF_3 = ["ablation", "named", "judged", "readers", "misread", "masked"]
# The grids that a sparse surprisal.nc does not hold, and the lists that have their values.
LEFT_OUT = {"word_surprisal": "surprisal", "critical_surprisal": "pair_surprisal", "cost": "pair_cost"}


def gate_on_own_model():
    shutil.copytree(REHEARSAL, "model")
    ok("dev-gate", "--run", "run", "--study", tiny_study("study"), "--model", "model")


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("study/study.toml", '"17/25"', "2", "site.layer: '17/25' → 2"),
        ("study/families.csv", "dentist", "doctor", "the families"),
        ("study/demonstrations.txt", "queen", "king", "the demonstrations"),
        ("model/config.json", '"sliding_window": 48', '"sliding_window": 49', "The model model has changed"),
    ],
)
def test_confirm_names_what_changed_since_the_gate(once, name, old, new, words):
    once(gate_on_own_model)
    edit(name, old, new)
    assert words in refused("confirm", "--run", "run")
    assert len(events("run", "started")) == 1


def test_flags_cannot_change_a_frozen_run(passed, model):
    other = write("other.csv", (V4 / "families.csv").read_text().replace("dentist", "doctor"))
    assert "the families" in refused("confirm", "--run", passed, "--families", other)
    assert "the model" in refused("dev-gate", "--run", passed, "--model", model())
    assert "the engine" in refused("confirm", "--run", passed, "--engine", "literal")
    assert "another kind" in refused("address", "--run", passed)


def test_changed_source_needs_a_disclosure_which_is_kept(tiny_passed, monkeypatch):
    changed = source.files() | {"study/new.py": b""}
    monkeypatch.setattr(source, "files", lambda: changed)
    assert "--disclose" in refused("confirm", "--run", tiny_passed)
    ok("confirm", "--run", tiny_passed, "--disclose", "fixed a typo")
    assert "fixed a typo" in load(tiny_passed, "confirmation").attrs["deviations"]
    assert len(list(tiny_passed.glob("source/*.zip"))) == 2
    ok("audit", tiny_passed)


def test_a_finished_stage_is_shown_and_not_overwritten(confirmed):
    def contents():
        return {path: path.read_bytes() for path in confirmed.rglob("*.*") if path.name != ".lock"}

    before = contents()
    assert "first_mention" in ok("confirm", "--run", confirmed)
    assert "PASSED" in ok("dev-gate", "--run", confirmed)
    assert contents() == before


def test_the_history_has_each_attempts_facts(once):
    once(gate_on_own_model)
    [started], [observed], [ended] = (events("run", name) for name in ("started", "observed", "ended"))
    assert {"torch", "nnsight", "transformers"} <= set(started["versions"])
    assert (observed["dtype"], observed["eager_attention"], observed["true_float32"]) == ("float32", True, True)
    assert ended["peak_bytes"] > 1e8 and ended["seconds"] > 0


@pytest.mark.parametrize(("remote_error", "outcome"), [(True, "key rejected"), (False, "server down")])
def test_a_key_and_a_host_that_an_error_repeats_stay_out_of_the_run(monkeypatch, remote_error, outcome):
    import nnsight
    from nnsight.intervention.backends.remote import RemoteError

    from patchstudy.traces import kernel

    def echo(*_):
        settings = nnsight.CONFIG.API
        raise (RemoteError if remote_error else OSError)(f"{settings.HOST} says: bad API key {settings.APIKEY}")

    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", "ndif_secret")
    monkeypatch.setattr(kernel, "on_server", echo)
    message = refused("dev-gate", "--run", "run", "--model", "rehearsal", "--remote")
    assert "bad API key (your key)" in message and "127.0.0.1" in message
    assert outcomes("run") == [outcome]
    ok("report", "run")
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*.*"))
    assert b"ndif_secret" not in stored and b"127.0.0.1" not in stored


@pytest.mark.parametrize(
    ("said", "outcome", "batch", "advised"),
    [
        ("timed out waiting for the runner socket", "server lost", 4, False),
        ("the job timed out", "job timed out", 4, True),
        ("the job timed out", "job timed out", 1, False),
        ("CUDA error: out of memory", "server out of memory", 4, False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "server out of memory", 4, False),
        ("Failed to send request: Client nnsight version 0.8.1 is below the minimum", "client too old", 4, False),
        ("Failed to send request: Client python version 3.11 is below the minimum", "client too old", 4, False),
    ],
)
def test_a_servers_failure_is_named_and_a_smaller_batch_advised_only_if_it_helps(
    monkeypatch, said, outcome, batch, advised
):
    from nnsight.intervention.backends.remote import RemoteError

    from patchstudy.traces import kernel

    here = engine_for(REHEARSAL).backend

    def on_server(_model, _backend, function, arguments):
        if function is kernel.run_tree:
            raise RemoteError(said)
        return here.call(function, *arguments)

    monkeypatch.setattr(kernel, "on_server", on_server)
    message = refused("dev-gate", "--run", "run", "--model", "rehearsal", "--remote", "--batch-size", batch)
    assert outcomes("run") == [outcome] and ("--batch-size 2" in message) == ("--batch-size" in message) == advised


def change(run, name, value, **cell):
    dataset = load(run, "confirmation")
    dataset[name].loc[{dim: dataset[dim].values[0] for dim in dataset[name].dims} | cell] += value
    dataset.to_netcdf(run / "confirmation.nc")


def swap_stages(run):
    lines = (run / "history.jsonl").read_text().splitlines(keepends=True)
    at = next(index for index, line in enumerate(lines) if '"confirmation"' in line)
    (run / "history.jsonl").write_text("".join([lines[0], *lines[at:], *lines[1:at]]))


TAMPERING = {
    "patched_logp differs from the sum over its tokens at family=": lambda run: change(run, "patched_logp", 0.01),
    "effect_low differs": lambda run: change(run, "effect_low", 0.01),
    "baseline_logp has a missing cell at family=": lambda run: change(run, "baseline_logp", np.nan),
    "patch_norm is not matched": lambda run: change(run, "patch_norm", 0.1, kind="random"),
    "the identity patch moves patched_ancillary": lambda run: change(run, "patched_ancillary", 1e-3, kind="identity"),
    "frozen/families.csv is missing or has changed": lambda run: edit(run / "frozen/families.csv", "poet", "bard"),
    "missing or unknown cells, in the families": lambda run: (
        load(run, "confirmation").isel(family=slice(1, None)).to_netcdf(run / "confirmation.nc")
    ),
    "the history was reordered": swap_stages,
    "before that model had passed the gate": swap_stages,
    "line 2 was edited": lambda run: edit(run / "history.jsonl", '"stage": "development"', '"stage": "other"'),
    "record.json has changed": lambda run: edit(run / "record.json", "dry run", "real run"),
    ".zip is missing or has changed": lambda run: next(run.glob("source/*")).unlink(),
    "confirmation.nc is missing": lambda run: (run / "confirmation.nc").unlink(),
}


@pytest.mark.parametrize("words", TAMPERING)
def test_the_audit_names_each_change(confirmed, words):
    TAMPERING[words](confirmed)
    assert words in refused("audit", confirmed)


@pytest.mark.parametrize("command", [["audit"], ["report"], ["export"], ["confirm", "--run"]])
def test_a_missing_or_damaged_folder_gets_one_message(passed, command):
    assert "no run folder" in refused(*command, "absent")
    (passed / "record.json").write_text("{")
    assert "record.json is missing or damaged" in refused(*command, passed)


def test_a_model_too_large_for_the_machine_is_refused_from_its_config(tmp_path):
    folder = tiny.save(tiny.build("llama"), tmp_path / "model")
    edit(folder / "config.json", '"intermediate_size": 48', '"intermediate_size": 4000000000')
    assert "GB in float32" in refused("dev-gate", "--model", folder)
    assert "no config.json" in refused("dev-gate", "--model", "./absent")


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403 if "gemma" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gemma" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(
    ("flags", "words"), [([], ["gated model", "hf auth login", "make demo"]), (["--model", "no/such"], ["spelling"])]
)
def test_a_gated_or_mistyped_model_gets_one_message(tmp_path, flags, words):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "PATCHSTUDY_LEDGER": os.environ["PATCHSTUDY_LEDGER"],
        }
        command = [Path(sys.executable).with_name("patchstudy"), "dev-gate", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        hub.shutdown()
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(word in done.stderr for word in words), done.stderr


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "v4"),
        (1, "address"),
        (1, "surprisal"),
        (2, "parent"),
        (2, "v4"),
        (2, "surprisal"),
        ("2-lists", "surprisal"),
        ("2-lists", "registered"),
        ("2-subspaces", "das"),
        (3, "gated"),
        (3, "confirmed"),
        (3, "bfloat16"),
        (3, "surprisal"),
        *(pytest.param("3-rules", f"confirmed/{name}", marks=pytest.mark.slow) for name in RULES_OF_3),
        (4, "confirmed/circuit"),
        *(pytest.param(4, f"confirmed/{name}", marks=pytest.mark.slow) for name in ("ablation", "named", "judged")),
    ],
)
def test_a_stored_run_opens_whole(version, name):
    stored_runs(version)
    run = analysis.open_run(name)
    for result, expected in json.loads(Path("expected.json").read_text())[name].items():
        for variable, (shape, total) in expected.items():
            if version == "2-lists" and variable in LEFT_OUT:
                variable = LEFT_OUT[variable]
            else:
                assert list(run[result][variable].shape) == shape
            assert np.nansum(run[result][variable].values) == pytest.approx(total, rel=1e-12)
    assert "audit passed" in ok("audit", name)
    ok("report", name)
    if name == "v4":
        xr.testing.assert_allclose(analysis.contrasts(run.patching)["effect_low"], run.patching["effect_low"])
        assert "first_mention" in ok("confirm", "--run", name)


def test_a_run_that_an_earlier_release_gated_confirms_with_a_disclosure():
    stored_runs(1)
    expected, lines = load("v4", "confirmation"), Path("v4/history.jsonl").read_text().splitlines(keepends=True)
    gated = next(index for index, line in enumerate(lines) if '"ended"' in line)
    write("v4/history.jsonl", "".join(lines[: gated + 1]))
    for name in ("confirmation", "map"):
        Path(f"v4/{name}.nc").unlink()
    assert "--disclose" in refused("confirm", "--run", "v4")
    assert "Evidence: confirmatory" in ok("confirm", "--run", "v4", "--disclose", "an upgrade")
    # The rehearsal's lexical direction is nearly zero, so it magnifies the rounding of another processor.
    xr.testing.assert_allclose(*(d.drop_sel(kind="lexical") for d in (load("v4", "confirmation"), expected)), atol=1e-3)
    assert "audit passed" in ok("audit", "v4")


def test_a_run_that_format_3_gated_confirms_to_the_same_verdicts():
    stored_runs(3)
    expected = load("confirmed", "confirmation")
    ok("confirm", "--run", "gated", "--site", "subject@1", "--disclose", "an upgrade")
    found = load("gated", "confirmation")
    names = ["patched_logp", "effect_mean", "hypothesis_mean"]
    xr.testing.assert_allclose(found[names], expected[names], atol=1e-3)
    assert found["verdict"].equals(expected["verdict"]) and found.attrs["evidence"] == "confirmatory"
    assert "audit passed" in ok("audit", "gated")


def test_two_revisions_of_one_model_make_a_ladder(model, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--lab--model"
    (repository / "refs").mkdir(parents=True)
    for tag, commit, folder in (("step1", "a" * 40, model()), ("step2", "b" * 40, REHEARSAL)):
        shutil.copytree(folder, repository / "snapshots" / commit)
        write(repository / "refs" / tag, commit)
    ladder = "--model", "lab/model@step1", "--model", "lab/model@step2"
    ok("dev-gate", "--study", tiny_study("study"), *ladder)
    gate = load("runs/latest", "development")
    assert gate["passed"].to_series().to_dict() == {"lab/model@step1": False, "lab/model@step2": True}
    assert "lab/model@step2" in ok("confirm", *ladder) and "audit passed" in ok("audit")
    assert "named twice" in refused("dev-gate", *ladder[:2], "--model", f"lab/model@{'a' * 40}")


def test_a_later_format_is_refused_by_name(passed):
    edit(passed / "record.json", '"format_version": 4', '"format_version": 5')
    assert "Upgrade" in refused("report", passed)
