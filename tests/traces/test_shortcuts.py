"""The tree's shortcuts: they keep the numbers, the literal engine takes none, and a result says which ran."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from patchstudy import study
from patchstudy.traces.backends import shortcuts
from patchstudy.traces.engine import Engine
from patchstudy.traces.models import weights
from patchstudy.traces.models.source import resolve
from support import events, fail_on_call, invoke, load, ok, pairs_study, refused, set_site, throw
from support.v4 import distance, explore, one_construction

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@needs_onednn
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox"])
def test_onednn_agrees_with_hooks_and_is_recorded(model, monkeypatch, name):
    monkeypatch.setenv("PATCHSTUDY_PRODUCTS", "oneDNN")
    calls = fail_on_call(monkeypatch, shortcuts._Onednn, "apply", [], None)
    flags = one_construction()
    set_site("study", 1)
    result = explore(model(name), *flags)
    assert result.attrs["products"] == "onednn" and len(calls) > 100
    assert distance(model(name), result, 1) < 1e-4


@needs_onednn
def test_onednns_gradient_is_the_plain_one():
    rows, weight, bias, outer = (torch.randn(shape) for shape in [(2, 5, 8), (7, 8), (7,), (2, 5, 7)])
    rows.requires_grad_()
    doubled = [product(rows, weight, bias).mul_(2) for product in shortcuts.PRODUCTS.values()]  # as some models write
    torch.testing.assert_close(*(torch.autograd.grad(each, rows, outer) for each in doubled))


def test_a_wrong_product_is_caught_by_the_literal_engine(model, monkeypatch):
    monkeypatch.setitem(shortcuts.PRODUCTS, "plain", lambda *args: 1.01 * torch.nn.functional.linear(*args))
    assert "engines differ" in refused("dev-gate", "--run", "run", "--model", model("llama"), *one_construction())


def test_a_wrong_attention_is_caught_by_the_literal_engine(model, monkeypatch):
    def sharper(module, query, *args, **kwargs):
        return shortcuts.attention(module, 2 * query, *args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, shortcuts.ATTENTION, sharper)
    assert "engines differ" in refused("dev-gate", "--run", "run", "--model", model("llama"), *one_construction())


def test_attention_stands_aside_for_sinks(model, monkeypatch):
    flags = "--model", model("gpt_oss"), "--study", pairs_study()
    ok("dev-gate", "--run", "aside", *flags)
    monkeypatch.setattr(shortcuts, "_KNOWN", {*shortcuts._KNOWN, "s_aux", "output_router_logits"})
    assert "engines differ" in refused("dev-gate", "--run", "ignored", *flags)


@needs_onednn
def test_onednn_is_chosen_only_if_it_is_clearly_faster_and_right(model, monkeypatch):
    module = weights.load(resolve(str(model("llama"))), "cpu")

    def choice(gain):
        monkeypatch.setattr(shortcuts, "_gain", lambda _: gain)
        return shortcuts.Shortcuts(module).choose()

    assert [choice(1.1), choice(2)] == ["plain", "onednn"]
    monkeypatch.setattr(shortcuts, "onednn", lambda *args: torch.nn.functional.linear(*args).bfloat16().float())
    assert choice(2) == "plain"
    monkeypatch.setattr(shortcuts, "onednn", lambda *_: torch.ops.mkldnn.renamed())
    assert choice(2) == "plain"


@needs_onednn
def test_a_resumed_stage_keeps_its_products_unless_told_otherwise(passed, monkeypatch):
    monkeypatch.setattr(shortcuts, "_gain", lambda _: 2)
    fail_on_call(monkeypatch, Engine, "score", [3, 6], throw(KeyboardInterrupt()))
    assert invoke("confirm", "--run", passed).exit_code == 130
    monkeypatch.setattr(shortcuts, "_gain", lambda _: 1)
    gc.collect()
    assert invoke("confirm", "--run", passed).exit_code == 130
    monkeypatch.setenv("PATCHSTUDY_PRODUCTS", "fastest")
    assert "Set it to plain or onednn" in refused("confirm", "--run", passed)
    monkeypatch.setenv("PATCHSTUDY_PRODUCTS", "plain")
    ok("confirm", "--run", passed)
    used = [event["products"] for event in events(passed, "observed") if event["stage"] == "confirmation"]
    assert used == ["onednn", "onednn", "plain"]
    assert load(passed, "confirmation").attrs["products"] == "onednn; plain"


def test_gpt2s_weights_are_laid_anew_with_the_same_values_and_its_file_is_left_alone(model):
    file = Path(model("gpt2"), "model.safetensors")
    before, plain = file.read_bytes(), transformers.AutoModelForCausalLM.from_pretrained(model("gpt2"))
    laid = study.load_model(str(model("gpt2")), device="cpu").backend.module
    assert laid.transformer.h[0].mlp.c_fc.weight.T.is_contiguous()
    torch.testing.assert_close(laid.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert weights.checksum(laid) == weights.checksum(plain) and file.read_bytes() == before


def test_commands_joined_by_then_run_in_turn_until_one_fails():
    commands = "init one --then init two --then audit nowhere --then init three"
    ended = subprocess.run(
        [sys.executable, "-m", "patchstudy.study", *commands.split()], capture_output=True, text=True
    )
    assert ended.returncode and "nowhere" in ended.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["one", "two"]
