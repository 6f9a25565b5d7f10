"""What only a real GPU can show. `make test-gpu` runs these, with no download."""

import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants

from patchstudy.study.measure.controls import random_basis
from patchstudy.study.measure.processes import teams
from patchstudy.traces.gradients import das
from patchstudy.traces.job.fits import Example, Fit
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.sites import Site
from support import engine_for, events, every_kind, load, ok, pairs_study, refused, tiny
from support.v4 import distance, explore, one_construction

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device here")
DEVICE = "cuda"
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this needs two cards")


@pytest.mark.parametrize("engine", ["tree", "literal"])
@pytest.mark.parametrize("name", ["gemma3_text", "gpt2", "gpt_neox", "mixtral", "gpt_oss", "gpt_neo", "gemma4_text"])
def test_both_engines_agree_with_hooks(model, name, engine):
    result = explore(model(name), "--device", "cuda", "--engine", engine, *one_construction())
    assert "no TF32" in result.attrs["numerics"] and "cuda" in result.attrs["numerics"]
    assert distance(model(name), result) < 1e-4


def test_real_tf32_is_caught(tmp_path, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no TF32")
    # Wide enough, and with a vocabulary of a round size, for the tensor cores to be chosen.
    folder = tiny.save(tiny.build("llama", hidden_size=512, vocab_size=4096), tmp_path / "model")
    set_precision = torch.set_float32_matmul_precision
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: set_precision("high"))
    try:
        assert "as TF32 does" in refused("dev-gate", "--model", folder, "--device", "cuda")
    finally:
        set_precision("highest")


def test_a_device_map_agrees_with_hooks(model):
    share = int(0.7 * (model() / "model.safetensors").stat().st_size / 1000)  # too little for any one card
    limits = [word for card in range(torch.cuda.device_count()) for word in ("--max-memory", f"{card}={share}KB")]
    result = explore(model(), "--device-map", "auto", *limits, *one_construction())
    used = events("run", "ended")[-1]["devices"]
    assert len(used) > 1 and any(device.startswith("cuda") for device in used)
    assert distance(model(), result) < 1e-4


def test_no_hub_kernel_is_loaded_or_fetched(model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    ok("dev-gate", "--run", "run", "--study", pairs_study(), "--model", model("gemma3_text"), "--device", DEVICE)
    [observed] = events("run", "observed")
    assert observed["swapped_kernels"] == [] and observed["device"].startswith(DEVICE)


@pytest.mark.parametrize("name", ["gemma3_text", "gpt2"])
def test_bfloat16_confirms_within_its_noise_of_float32(tmp_path, name):
    rounded = tiny.save(tiny.build(name).bfloat16(), tmp_path / "model")
    materials = "--study", pairs_study(), "--model", rounded, "--device", DEVICE
    for precision in ("float32", "bfloat16"):
        ok("dev-gate", "--run", precision, *materials, "--precision", precision)
        ok("confirm", "--run", precision, "--site", "subject@2")
    wide, narrow = load("float32", "confirmation"), load("bfloat16", "confirmation")
    assert narrow.attrs["evidence"] == "confirmatory" and "head and softmax in float32" in narrow.attrs["numerics"]
    difference = (narrow["effect_mean"] - wide["effect_mean"]).sel(contrast="overall", estimate="cross")
    assert 0 < abs(difference) < 2 * narrow.attrs["rounding_noise"]


@pytest.mark.parametrize("method", ["tree", "literal"])
@pytest.mark.parametrize("name", ["gemma3_text", "gpt2", "gpt_oss"])
def test_gradients_are_those_of_the_cpu(model, name, method):
    one, other = Span(Prompt.of((2, 20, 30, 40, 50)), (2,)), Span(Prompt.of((2, 21, 32, 42)), (2,))
    fit = Fit((Site(1, ()),), (random_basis(0, 32, 2),), ((Example((one,), (other,), (5, 6)),),))
    gradients = []
    for device in ("cpu", DEVICE):
        training = das.Training(engine_for(model(name), device), method, [fit], 5e-3, None)
        list(training.steps())
        gradients.append(training.weights.grad)
    assert (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()


def test_a_gpu_gets_all_of_a_small_stage_at_once():
    ok("dev-gate", "--run", "run", "--model", "rehearsal", "--device", DEVICE)
    assert load("run", "development").attrs["batch_size"] == 6


def assert_every_kind_is_as_on_the_cpu(folder, *flags):
    every_kind.prepare()
    expected = every_kind.results("cpu", folder, every_kind.KINDS, "--device", "cpu")
    for kind, result in every_kind.results("gpu", folder, every_kind.KINDS, *flags).items():
        assert "cuda" in result.attrs["numerics"]
        assert every_kind.gap(result, expected[kind]) < 1e-4, kind


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_every_kind_of_test(shallow_model, name):
    assert_every_kind_is_as_on_the_cpu(shallow_model(name), "--device", DEVICE)


@two_cards
def test_every_kind_of_test_in_a_process_on_each_card(shallow_model):
    with teams.keeping():
        assert_every_kind_is_as_on_the_cpu(shallow_model(), "--device", DEVICE, "--workers", 2)
    assert {event["processes"] for event in events("gpu", "ended")} == {2}


@two_cards
def test_every_kind_of_test_on_a_model_that_is_spread(tmp_path):
    folder = tiny.save(tiny.build("llama", num_hidden_layers=4), tmp_path / "model")
    share = int(0.7 * (folder / "model.safetensors").stat().st_size / 1000)
    assert_every_kind_is_as_on_the_cpu(folder, "--device-map", "auto", "--max-memory", f"0={share}KB")
    assert len(events("gpu", "ended")[-1]["devices"]) > 1


@two_cards
def test_torchrun_confirms_as_one_process_does(tiny_passed, tiny_confirmed):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "--", "patchstudy.study", "confirm", "--run", tiny_passed]
    subprocess.run([*torchrun, *command], check=True)
    one, two = (load(run, "confirmation").sel(kind="cross") for run in (tiny_confirmed, tiny_passed))
    assert abs(one["patched_logp"] - two["patched_logp"]).max() < 1e-4
    assert events(tiny_passed, "ended")[-1]["processes"] == 2


def test_edges_scores_repeat_exactly(shallow_model):
    every_kind.prepare()
    one, other = (every_kind.results(run, shallow_model(), ["circuit"], "--device", DEVICE) for run in "ab")
    assert one["circuit"]["edge_score"].equals(other["circuit"]["edge_score"])
