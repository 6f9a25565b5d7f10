"""Only the model's own code runs: no kernel from the Hub is loaded, and one that is there is noticed."""

from types import MethodType

import pytest
import torch
import transformers
from huggingface_hub import constants

from patchstudy import study
from patchstudy.traces import probe_kernel
from patchstudy.traces.models import weights
from patchstudy.traces.models.source import resolve
from support import events, small_study, tiny

kernels = pytest.importorskip("kernels", reason="this transformers swaps no kernels in")


@pytest.fixture
def offline_on_cuda(monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    asked = []

    def load(repository):
        asked.append(repository)
        return Swapped

    monkeypatch.setattr(kernels.LayerRepository, "load", load)
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    monkeypatch.setattr("kernels._internals.layer.layer._validate_layer", lambda **_: None)
    return asked


class Swapped(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return type(self).forward(self, *args, **kwargs)


def test_gemma_3_loads_on_cuda_with_its_own_modules(model, offline_on_cuda):
    ours = weights.load(resolve(str(model("gemma3_text"))), "cpu")
    assert probe_kernel._swapped_kernels(ours) == [] and not offline_on_cuda
    by_default = transformers.AutoModelForCausalLM.from_pretrained(model("gemma3_text"))
    swapped = probe_kernel._swapped_kernels(by_default)
    assert offline_on_cuda and any("rotary" in name for name in swapped) and len(swapped) == len(offline_on_cuda)


@pytest.mark.parametrize("has_repository", [True, False])
def test_a_loaded_model_with_swapped_kernels_is_refused_or_exploratory(has_repository):
    module, tokenizer = tiny.build("llama"), tiny.rehearsal_tokenizer()
    norm = module.model.norm
    norm.forward = MethodType(Swapped.forward, norm)
    if has_repository:
        norm._kernel_repo = "a repository"
    loaded = study.load_model(module, tokenizer)
    with pytest.raises(study.Refusal, match=r"swapped in for its own RMSNorm.*use_kernels=False"):
        study.dev_gate("run", study=small_study("study"), model=loaded)
    assert not events("run", "saved")
    gate = study.dev_gate("run", model=loaded, allow_reduced_precision=True)["development"]
    assert "swapped kernels" in gate.attrs["numerics"] and gate.attrs["evidence"] == "exploratory"
    assert events("run", "observed")[-1]["swapped_kernels"] == ["RMSNorm"]


def test_the_record_says_that_none_was_in_use(passed):
    assert events(passed, "observed")[0]["swapped_kernels"] == []


def test_a_sandboxs_stand_ins_are_not_taken_for_a_model_without_kernels():
    assert probe_kernel._swapped_kernels(tiny.build("llama").to("meta")) is None
