"""The installed wheel as the client of a real, sandboxed NDIF."""

import json
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from huggingface_hub import constants, try_to_load_from_cache
from server import CLOSED, HOST, Server

from patchstudy.study.cli.chain import steps
from support import EQUAL_PAIRS, PAIRS, ROOT, events, install, invoke, load, outcomes, pairs_study, write

SMALL = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
KEY = "a-secret-key"
MECHANISMS = """
gate.fraction = 0.1
tests.span = { sites = ["subject.all@embedding", "end@2.1.k"], edit = "zero" }
tests.steered = { sites = ["subject@1-2.mlp", "end@3.0.q"], edit = "steer", dose = [-1, 2] }
tests.path = { sites = "subject@1.mlp", to = ["3.1.v", "logits"] }
tests.circuit = { circuit = 400 }
"""


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("client")
    command = install(next((ROOT / "build" / "wheel").glob("*.whl")), home / "venv")
    environment = CLOSED | {
        "HOME": home,
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "OMP_NUM_THREADS": "1",
        "NDIF_API_KEY": KEY,
    }

    def start(*arguments):
        return subprocess.Popen(
            [command, *map(str, arguments)],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def ok(process):
    said = process.communicate()[1]
    assert process.returncode == 0, said
    return said


def here(*words):
    """Run commands in this process, which saves starting another."""
    for step in steps(words):
        assert invoke(*step).exit_code == 0


def refused(process):
    said = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in said and KEY not in said, said
    return said


def assert_close(run, other, name, variable):
    np.testing.assert_allclose(load(run, name)[variable], load(other, name)[variable], atol=1e-4, rtol=0)


def test_a_server_that_is_down(server, client):
    server.kill()
    assert "No NDIF server answers" in refused(client("dev-gate", "--run", "run", "--model", "rehearsal", "--remote"))
    assert outcomes("run") == ["server down"]


def test_gate_and_explore_agree_with_a_local_run(server, client):
    server.ensure()
    for run, flag in (("here", "--local"), ("there", "--remote")):
        ok(client("dev-gate", "--run", run, "--model", SMALL, flag, "--then", "explore"))
    assert_close("here", "there", "development", "baseline_logp")
    assert_close("here", "there", "exploration", "patched_logp")
    local, remote = (events(run, "ended")[-1] for run in ("here", "there"))
    print(f"patching: {local['seconds']} s locally, {remote['seconds']} s in {remote['remote_jobs']} remote jobs")
    assert remote["remote_jobs"] <= 8
    assert events("there", "observed")[-1]["commit"] == load("there", "exploration").attrs["revision"]
    stored = b"".join(path.read_bytes() for path in Path("there").rglob("*.*"))
    assert KEY.encode() not in stored and b"127.0.0.1" not in stored
    here("audit", "there")


def test_a_pinned_commit_finds_the_unpinned_deployment_and_the_queue_is_shown(server, client):
    server.ensure()
    items, commit = write("items.csv", PAIRS), Path(try_to_load_from_cache(SMALL, "config.json")).parent.name
    for run, name in (("unpinned", SMALL), ("pinned", f"{SMALL}@{commit}")):
        said = ok(client("surprisal", "--run", run, "--model", name, "--items", items, "--remote"))
        assert "Queue at position" in said and events(run, "observed")[-1]["commit"] == commit
    ok(client("surprisal", "--run", "here", "--model", SMALL, "--items", items))
    names = ["surprisal", "corrected_surprisal", "entropy"]
    np.testing.assert_allclose(*(load(run, "surprisal")[names].to_dataarray() for run in ("pinned", "here")), atol=1e-3)
    with urllib.request.urlopen(f"{HOST}/status") as reply:
        deployments = json.load(reply)["deployments"].values()
    assert [each["revision"] for each in deployments if each.get("model_key") and each["repo_id"] == SMALL] == [None]


def test_a_model_that_the_server_lacks(server, client, tmp_path):
    server.ensure()
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (ROOT / "study" / "v4" / "rehearsal").glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    assert "has not deployed" in refused(client("dev-gate", "--run", "run", "--model", folder, "--remote"))


def test_address_agrees_with_a_local_run(server, client, geographer, addressed):
    server.ensure()
    ok(client("address", "--run", "run", "--model", geographer, "--remote", "--batch-size", 6))
    for variable in ("kl", "state"):
        assert_close("run", addressed, "address", variable)


def test_minimal_pairs_agree_with_a_local_run(server, client, model):
    server.ensure()
    study, sites = pairs_study(), ["--site=subject@1", "--site=other@2.attention", "--site=end@3.mlp", "--site=end@4.1"]
    gate = "dev-gate", "--study", study, "--model", model()
    later = "--then", "map", "--component", "head", "--region", "subject", "--then", "confirm", *sites
    here(*gate, "--run", "here", *later)
    ok(client(*gate, "--run", "there", "--remote", *later))
    for name, variable in (("development", "baseline_logp"), ("map", "log_odds"), ("confirmation", "patched_logp")):
        assert_close("here", "there", name, variable)
    assert events("there", "ended")[-1]["remote_jobs"] and abs(load("there", "map")["log_odds"]).max() > 0.01
    here("audit", "there")


def test_spans_edits_paths_and_a_circuit_agree_with_a_local_run(server, client, model):
    server.ensure()
    study = pairs_study(table=EQUAL_PAIRS)
    write(f"{study}/study.toml", MECHANISMS)
    gate = "dev-gate", "--study", study, "--model", model()
    here(*gate, "--run", "here", "--then", "circuit", "--then", "confirm")
    assert "--local" in refused(client(*gate, "--run", "there", "--remote", "--then", "circuit"))
    ok(client("circuit", "--run", "there", "--local", "--then", "confirm", "--run", "there"))
    for variable in ("patched_logp", "circuit_margin", "control_margin", "random_margin"):
        assert_close("here", "there", "confirmation", variable)
    assert events("there", "ended")[-1]["remote_jobs"]


def test_a_mean_direction_and_a_frozen_das_subspace_work_there_and_training_is_refused(server, client, model):
    server.ensure()
    study, das = pairs_study(), ["--site=subject@1", "--site=end@4.1", "--subspace=das", "--rank=2"]
    gate = "dev-gate", "--study", study, "--model", model()
    explore = "--then", "explore", "--site=subject@1", "--subspace=mean"
    here(*gate, "--run", "here", *explore, "--then", "confirm", *das)
    ok(client(*gate, "--run", "there", "--remote", *explore))
    started = events("there", "started")
    assert "no job was sent" in refused(client("confirm", "--run", "there", *das))
    assert events("there", "started") == started
    ok(client("confirm", "--run", "there", *das, "--fit-only", "--local"))
    ok(client("confirm", "--run", "there", *das))
    for name, variable in (("subspace", "basis"), ("exploration", "patched_logp"), ("confirmation", "patched_logp")):
        assert_close("here", "there", name, variable)
    assert events("there", "ended")[-1]["remote_jobs"]
    here("audit", "there")


def test_confirmation_survives_the_servers_death(server, client, confirmed):
    server.ensure()
    ok(client("dev-gate", "--run", "run", "--model", "rehearsal", "--remote"))
    shutil.copytree("run", "unbroken")
    ok(client("confirm", "--run", "unbroken"))
    before, process = len(events("run", "saved")), client("confirm", "--run", "run")
    while process.poll() is None and len(events("run", "saved")) < before + 2:
        time.sleep(0.01)
    server.kill()
    assert "was lost" in refused(process)
    server.ensure()
    ok(client("confirm", "--run", "run"))
    assert outcomes("run") == ["finished", "server lost", "finished"]
    assert events("run", "ended")[-1]["remote_jobs"] < events("unbroken", "ended")[-1]["remote_jobs"]
    xr.testing.assert_equal(load("run", "confirmation"), load("unbroken", "confirmation"))
    assert_close("run", confirmed, "confirmation", "patched_logp")
    here("audit", "run")


def test_bfloat16_is_refused_before_any_score_unless_allowed(server, client):
    server.ensure(NDIF_DEFAULT_DTYPE="bfloat16")
    command = "dev-gate", "--run", "run", "--model", "rehearsal", "--remote"
    assert "NDIF_DEFAULT_DTYPE=float32" in refused(client(*command))
    assert not events("run", "saved")
    allowed = "--allow-reduced-precision", "--batch-size", 6
    ok(client(*command, *allowed))
    ok(client("confirm", "--run", "run", *allowed))
    attrs = load("run", "confirmation").attrs
    assert attrs["evidence"] == "exploratory" and "bfloat16" in attrs["deviations"]


def test_agreement_frozen_in_bfloat16_confirms_on_a_bfloat16_deployment(server, client):
    server.ensure(NDIF_DEFAULT_DTYPE="bfloat16")
    here("init", "study", "--study", "agreement")
    header, *lines = Path("study/pairs.csv").read_text().splitlines(keepends=True)
    write("study/pairs.csv", header + "".join(lines[:48]))  # a CPU is slow in bfloat16
    flags = "--study", "study", "--model", GPT2, "--precision", "bfloat16"
    ok(client("register", "--run", "run", *flags, "--remote", "--then", "dev-gate", "--then", "confirm"))
    result = load("run", "confirmation")
    attrs = result.attrs
    assert (attrs["evidence"], attrs["precision"]) == ("confirmatory", "bfloat16")
    assert "output head ran in bfloat16 too" in attrs["deviations"] and "kernels not observable" in attrs["numerics"]
    assert result["effect_low"].sel(contrast="overall", estimate="cross") > attrs["rounding_noise"] > 0
    here("audit", "run")


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"NDIF_DEFAULT_EXECUTION_TIMEOUT_SECONDS": "1"}, "job timed out"),
        ({"NDIF_POSTGRES_URL": "postgresql://127.0.0.1:9/keys"}, "key rejected"),  # its form fails before any lookup
    ],
    ids=["timeout", "key"],
)
def test_a_server_that_says_no(server, client, settings, outcome):
    server.ensure(**settings)
    refused(client("dev-gate", "--run", "run", "--model", SMALL, "--remote"))
    assert outcomes("run") == [outcome]
