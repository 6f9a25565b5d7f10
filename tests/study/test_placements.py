"""Every kind of test gives the same scores on two cards, and on a server whose GPU runs it under autocast."""

import functools

import pytest
import torch

from patchstudy.study.measure import loading
from patchstudy.traces import devices, kernel
from patchstudy.traces.backends import widening
from patchstudy.traces.backends.local import Local
from patchstudy.traces.models import weights
from support import cards, every_kind, tiny

pytestmark = pytest.mark.slow


def four_blocks(name):
    gemma = {"num_hidden_layers": 4, "layer_types": tiny.WINDOWED["layer_types"][:4]}
    sizes = {"gpt2": {"n_layer": 4}, "gptj": {"n_layer": 4}, "gemma3_text": gemma}
    return tiny.build(name, tie_word_embeddings=False, **sizes.get(name, {"num_hidden_layers": 4}))


@pytest.fixture(autouse=True)
def _always_trimmed(monkeypatch):
    monkeypatch.setattr(kernel, "TRIM_FROM", 0)


@pytest.mark.parametrize("name", ["gemma3_text", "gpt2", "olmo2"])
def test_on_two_cards(name, tmp_path, monkeypatch):
    model = tiny.save(four_blocks(name), tmp_path / "model")
    every_kind.prepare()
    kinds = every_kind.KINDS if name == "gemma3_text" else ["paths", "circuit"]
    expected = every_kind.results("one", model, kinds)

    load = weights.load
    monkeypatch.setattr(weights, "load", lambda source, *_: cards.spread(load(source, "cpu")))
    monkeypatch.setattr(devices, "free_memory", lambda _: 10**10)
    monkeypatch.setattr(Local, "hardware", lambda backend: {"devices": backend.devices})
    with cards.Cards():
        found = every_kind.results("two", model, kinds)
    for kind, result in found.items():
        assert "cuda:0, cuda:1" in result.attrs["numerics"]
        assert every_kind.gap(result, expected[kind]) < 1e-4, kind


class Served(Local):
    """As NDIF's sandbox on a GPU: the job and the layers run under autocast, where a layer norm gives float32."""

    is_remote = True

    def __init__(self, checkpoint):
        module = weights.load(checkpoint.source, "cpu", None, "bfloat16")
        self.autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
        for layer in module.modules():
            if isinstance(layer, torch.nn.LayerNorm):
                layer.float().forward = functools.partial(lambda own, states: own(states.float()), layer.forward)
            elif not any(layer.children()):
                layer.forward = functools.partial(self.autocast()(layer.forward))
        super().__init__(module, checkpoint)
        self.holds_weights = False

    def call(self, function, *arguments):
        with self.autocast():
            return kernel.without_autocast(self.model, function, arguments)


@pytest.mark.parametrize("name", ["gpt2", "gptj", "gpt_neox"])
def test_under_a_servers_autocast(name, tmp_path, monkeypatch):
    model = tiny.save(four_blocks(name).bfloat16(), tmp_path / "model")
    every_kind.prepare(is_parallel=name != "gpt2")
    kinds = every_kind.ANYWHERE if name == "gpt2" else ["swap", "paths", "direct"]
    exact = every_kind.results("exact", model, kinds)

    monkeypatch.setattr(widening, "end_in_float32", lambda *_: None)
    monkeypatch.setattr(loading, "_remote", lambda model, _: Served(model.checkpoint()))
    found = every_kind.results("served", model, kinds, "--remote", first=["--precision", "bfloat16"])
    for kind, result in found.items():
        assert result.attrs["numerics"].startswith("bfloat16")
        # A fitted direction magnifies rounding. Otherwise single scores lie within a few times the mean effect's noise.
        assert 0 < every_kind.gap(result, exact[kind]) < (0.5 if kind == "subspace" else 0.2), kind
