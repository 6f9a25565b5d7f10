"""What only a real GPU can show. `make test-gpu` runs these, with no download."""

import pytest
import torch

from support import events, refused, tiny
from support.v4 import distance, explore, one_construction

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device here")


@pytest.mark.parametrize("engine", ["tree", "literal"])
@pytest.mark.parametrize("name", ["gemma3_text", "gpt2", "gpt_neox", "mixtral"])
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
