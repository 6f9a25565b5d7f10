"""The installed wheel as the client of a real, sandboxed NDIF."""

import contextlib
import json
import re
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from forks import Fork
from huggingface_hub import constants, try_to_load_from_cache
from server import CLOSED, HOST, LIBRARIES, Server

from patchstudy.study.cli.chain import steps
from patchstudy.traces.backends.local import Local
from support import (
    EQUAL_PAIRS,
    PAIRS,
    ROOT,
    events,
    install,
    invoke,
    load,
    outcomes,
    pairs_study,
    small_study,
    tiny,
    units,
    write,
)

SMALL = "HuggingFaceTB/SmolLM2-135M"
KEY = "a-secret-key"
SAID = Path("said.txt")
QUESTIONS = """
gate.fraction = 0.1
tests.trace = { sites = "subject@1", edit = "restore", given = "noise:subject.all@embedding", outcome = "kl" }
tests.backup = { sites = "end@2.1", to = "logits", given = "zero:everywhere@1.0", outcome = "kl_to_donor" }
tests.text = { sites = "everywhere@1.1", edit = "zero", control = "others", outcome = "top1", generate = 2 }
tests.swapped = { sites = ["end@1.2.pattern", "end@3.pattern"] }
tests.blocked = { sites = "everywhere@1-2.pattern", edit = "knockout", keys = "subject" }
tests.attends = { sites = "end@2.1", read = "attention", keys = "subject.all", given = "swap:subject@0" }
tests.pattern = { sites = "prompt.all@2.1", read = "attention" }
tests.lens = { sites = "end@2", read = "lens" }
tests.direct = { sites = ["end@2.1", "end@3.mlp", "end@embedding"], read = "direct" }
"""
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


class Client:
    """The wheel, installed where the checkout cannot be imported. Each command runs in a process of its own."""

    def __init__(self, home):
        self.command = install(next((ROOT / "build" / "wheel").glob("*.whl")), home / "venv")
        self.environment = CLOSED | {
            "HOME": home,
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "OMP_NUM_THREADS": "1",
            "NDIF_API_KEY": KEY,
        }
        self.address = home / "commands"
        # Without -P, this folder would be on its path. patchstudy and nnsight are left for each command to import.
        forks = [self.command.with_name("python"), "-P", Path(__file__).with_name("forks.py"), self.address]
        self.forks = subprocess.Popen([*forks, "xarray", *LIBRARIES], env=self.environment, stdout=subprocess.DEVNULL)

    def __call__(self, *arguments):
        """Start a command. What it says on stderr goes to `SAID`."""
        with SAID.open("w") as said:
            return Fork(self.address, ["patchstudy.study", *map(str, arguments)], self.environment, said.fileno())

    def afresh(self, *arguments, **environment):
        """Start the installed script itself, which imports everything in its own order."""
        with SAID.open("w") as said:
            streams = {"stdout": subprocess.DEVNULL, "stderr": said}
            return subprocess.Popen([self.command, *map(str, arguments)], env=self.environment | environment, **streams)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    client = Client(tmp_path_factory.mktemp("client"))
    yield client
    client.forks.kill()
    client.forks.wait()


def ok(process):
    code, said = process.wait(), SAID.read_text()
    assert code == 0, said
    return said


def here(*words):
    """Run commands in this process, which saves starting another."""
    for step in steps(words):
        result = invoke(*step)
        assert result.exit_code == 0, result.stderr


def refused(process):
    code, said = process.wait(), SAID.read_text()
    assert code == 1 and "Traceback" not in said and KEY not in said, said
    return said


def assert_close(run, other, name, variable):
    np.testing.assert_allclose(load(run, name)[variable], load(other, name)[variable], atol=1e-4, rtol=0)


def test_a_server_that_is_down(server, client):
    server.kill()
    assert "No NDIF server answers" in refused(client("dev-gate", "--run", "run", "--model", "rehearsal", "--remote"))
    assert outcomes("run") == ["server down"]


def test_gate_and_explore_agree_with_a_local_run(server, client):
    server.ensure()
    gate = "dev-gate", "--study", small_study("study", "passive"), "--model", SMALL
    here(*gate, "--run", "here", "--then", "explore")
    ok(client.afresh(*gate, "--run", "there", "--remote", "--then", "explore"))
    assert_close("here", "there", "development", "baseline_logp")
    assert_close("here", "there", "exploration", "patched_logp")
    assert events("there", "ended")[-1]["remote_jobs"]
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
    here("surprisal", "--run", "here", "--model", SMALL, "--items", items)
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


def test_outcomes_given_edits_and_reads_agree_with_a_local_run(server, client, model):
    server.ensure()
    study = pairs_study(table=re.sub(r",[a-z]+,[a-z ]+$", ",a poet,the", EQUAL_PAIRS, flags=re.M))
    write(f"{study}/study.toml", QUESTIONS)
    steps = "dev-gate", "--study", study, "--model", model(), "--no-bos"
    here(*steps, "--run", "here", "--then", "confirm")
    ok(client(*steps, "--run", "there", "--remote", "--then", "confirm"))
    for variable in ("patched_logp", "patched_value", "baseline_value", "attention", "pattern", "lens", "direct"):
        assert_close("here", "there", "confirmation", variable)
    assert load("here", "confirmation")["generated"].equals(load("there", "confirmation")["generated"])


UNITS = """
dictionary = "sae"
[gate]
fraction = 0.01
[tests.sites]
sites = ["subject@1.neuron.3,9", "end@1.feature.0,1,2,3"]
[tests.heads]
circuit = ["1.1", "2.0"]
region = "end"
edit = "zero"
"""


def test_units_agree_with_a_local_run(server, client, model):
    server.ensure()
    study = pairs_study(table=EQUAL_PAIRS)
    write(f"{study}/study.toml", UNITS)
    width = json.loads((model() / "config.json").read_text())["hidden_size"]
    units.save_dictionary(f"{study}/sae", "blocks.1.hook_resid_post", units.fair_weights(width))
    steps = "dev-gate", "--study", study, "--model", model()
    here(*steps, "--run", "here", "--then", "confirm")
    ok(client(*steps, "--run", "there", "--remote", "--then", "confirm"))
    for variable in ("patched_logp", "circuit_margin", "random_margin"):
        assert_close("here", "there", "confirmation", variable)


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


def test_confirmation_survives_the_servers_death(server, client, monkeypatch):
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
    assert events("run", "ended")[-1]["remote_jobs"] < events("unbroken", "ended")[-1]["remote_jobs"] <= 8
    xr.testing.assert_equal(load("run", "confirmation"), load("unbroken", "confirmation"))
    here("audit", "run")

    # In this model a lexical control scales its direction up to 160 times, and its rounding with it.
    # So the local run must round as a server does, with no shortcuts.
    monkeypatch.setattr(Local, "with_shortcuts", lambda _: contextlib.nullcontext({}))
    here("dev-gate", "--run", "here", "--model", "rehearsal", "--then", "confirm")
    assert_close("run", "here", "confirmation", "patched_logp")


def test_bfloat16_is_refused_before_any_score_unless_allowed(server, client, twins):
    server.ensure(default_dtype="bfloat16")
    command = "dev-gate", "--run", "run", "--model", twins[0], "--remote"
    assert "NDIF_DEFAULT_DTYPE=float32" in refused(client(*command))
    assert not events("run", "saved")
    allowed = "--allow-reduced-precision", "--batch-size", 6
    ok(client(*command, *allowed))
    ok(client("confirm", "--run", "run", *allowed))
    attrs = load("run", "confirmation").attrs
    assert attrs["evidence"] == "exploratory" and "bfloat16" in attrs["deviations"]


def test_a_study_frozen_in_bfloat16_confirms_on_a_bfloat16_deployment(server, client, tmp_path):
    server.ensure(default_dtype="bfloat16")
    table = (ROOT / "docs" / "reflexives.csv").read_text()
    here("init", "study", "--study", "pairs")
    write("study/pairs.csv", table)
    flags = "--study", "study", "--model", tiny.reflexive(tmp_path / "model", table), "--precision", "bfloat16"
    later = "--then", "dev-gate", "--then", "confirm", "--site", "subject@0"
    ok(client("register", "--run", "run", *flags, "--remote", *later))
    result = load("run", "confirmation")
    attrs = result.attrs
    assert (attrs["evidence"], attrs["precision"]) == ("confirmatory", "bfloat16")
    assert "output head ran in bfloat16 too" in attrs["deviations"] and "kernels not observable" in attrs["numerics"]
    assert result["effect_low"].sel(contrast="overall", estimate="cross") > attrs["rounding_noise"] > 0
    here("audit", "run")


def test_a_job_that_runs_too_long(server, client, model):
    server.ensure(default_execution_timeout_seconds=0.01)
    refused(client("dev-gate", "--run", "run", "--model", model("gpt2"), "--remote"))
    assert outcomes("run") == ["job timed out"]


def test_a_malformed_key(server, client):
    server.ensure()
    with server.asking_for_keys() as host:  # its form fails before any lookup
        refused(client.afresh("dev-gate", "--run", "run", "--model", "rehearsal", "--remote", NDIF_HOST=host))
    assert outcomes("run") == ["key rejected"]
