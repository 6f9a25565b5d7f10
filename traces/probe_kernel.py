"""Observe how a model computes, when it is loaded. Like `kernel.py`, this travels to servers as source."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from transformers.utils import cached_file

from .plans.wire import Layout
from .tap_kernel import hidden_of


def commit_of(model: Any, name: str | None, revision: str | None) -> str | None:
    """The commit that a hub revision means in this machine's cache. A loaded model does not keep it."""
    if name:
        with contextlib.suppress(OSError):
            return str(cached_file(name, "config.json", revision=revision, local_files_only=True).split("/")[-2])
    return None


def observe(model: Any, layout: Layout, tokens: list[int], name: str | None, revision: str | None) -> dict:
    """Probe the model with twelve distinct tokens, and give the fields of `engine.Numerics`.

    They are read off activations, since in a sandbox the weights are stand-ins that misreport them.
    """
    seen: dict[str, Any] = {"eager_attention": model.config._attn_implementation == "eager"}  # noqa: SLF001
    ids = torch.tensor([tokens[:8]])
    blocks = model.get(layout["blocks"])
    with torch.no_grad(), model.trace(input_ids=ids, use_cache=False):
        if layout["attention"]:  # only eager attention has weights
            seen["eager_attention"] = blocks[0].get(layout["attention"]).output[1] is not None
        states = [hidden_of(block.output) for block in blocks]
        seen["dtype"] = str(states[0].dtype).removeprefix("torch.")
        seen["device"] = ", ".join(dict.fromkeys(str(state.device) for state in states))
        seen["one_stream"] = states[0].shape[:-1] == ids.shape
        seen["float32_head"] = _keeps_bits(model.get(layout["head"]))
        model.output = ()
    seen["true_float32"] = seen["float32_head"] and seen["dtype"] == "float32"
    seen["swapped_kernels"] = _swapped_kernels(model._module)  # noqa: SLF001

    ours = {"position_ids": torch.arange(8)[None], "attention_mask": torch.ones_like(ids)}
    with_defaults = _plain_logp(model, input_ids=ids)
    with_ours = _plain_logp(model, input_ids=ids, **ours)
    with_other_ending = _plain_logp(model, input_ids=torch.tensor([tokens[:4] + tokens[8:]]), **ours)
    with_gap = _plain_logp(model, input_ids=ids, **ours | {"position_ids": torch.tensor([[0, 1, 2, 3, 6, 7, 8, 9]])})
    scale = (with_other_ending[4:] - with_ours[4:]).abs().max()
    seen["future_effect"] = ((with_other_ending[:4] - with_ours[:4]).abs().max() / scale).item()
    seen["input_effect"] = ((with_defaults - with_ours).abs().max() / scale).item()
    seen["takes_positions"] = not torch.equal(with_gap, with_ours)
    seen["commit"] = commit_of(model, name, revision)
    return seen


def _swapped_kernels(module: Any) -> list[str] | None:
    """The classes of the layers that run other code than their own. None if the real layers cannot be seen."""
    layers = list(module.modules())
    is_offloaded = any(hasattr(layer, "_hf_hook") for layer in layers)
    if all(weight.is_meta for weight in module.parameters()) and not is_offloaded:  # a sandbox's stand-ins
        return None
    # A function, such as the rotation, is swapped through a layer that its module keeps out of sight.
    layers += [hidden for layer in layers for hidden in getattr(layer, "_kernel_funcs", {}).values()]
    return sorted({getattr(layer, "kernel_layer_name", type(layer).__name__) for layer in layers if _is_swapped(layer)})


def _is_swapped(layer: Any) -> bool:
    """Whether a layer has a Hub kernel, or any other method, in place of its class's `forward`."""
    held = vars(layer)
    # accelerate and nnsight each put a wrapper there, and keep what they found.
    forwards = held.get("forward"), held.get("_old_forward")
    methods = [forward.__func__ for forward in forwards if inspect.ismethod(forward)]
    traced = getattr(held.get("__nnsight__"), "original", None)
    if traced and not traced.__module__.startswith("nnsight"):  # its own function stands for one that is no method
        methods.append(traced)
    return "_kernel_repo" in held or any(method is not type(layer).forward for method in methods)


def _keeps_bits(head: Any) -> bool:
    """Whether the output head's product tells 1 + 2^-13 from 1, which TF32 and bfloat16 do not."""
    signs = torch.ones_like(head.input[:, :1])
    signs[..., ::2] = -1
    rows = 64 * signs.repeat(1, 64, 1)  # large, so that adding the bias costs no bits
    rows[:, 0] = 0  # which gives the bias alone
    rows[:, 32:] *= 1 + 2**-13
    head.input = rows
    bias, plain, nudged = head.output[0, [0, 1, -1]].double()
    gain = (nudged - plain) @ (plain - bias) / ((plain - bias) @ (plain - bias)) * 2**13
    return bool(abs(gain.item() - 1) < 0.25)


def _plain_logp(model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    """Log-probabilities from an untouched forward of one row, as (token, vocabulary)."""
    found = []
    with torch.no_grad(), model.trace(**inputs, use_cache=False):
        found.append(model.output.logits[0].float().log_softmax(dim=-1))
    return found[0]
