"""Faster ways to do the same float32 arithmetic, for the tree's passes on this machine.

The literal engine never takes them, so every stage's cross-check holds them to the model's own code.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..errors import EngineError

ATTENTION = "patchstudy_eager"
# The settings that our attention applies, and then those that the mask already holds or that change no score.
_KNOWN = {"scaling", "softcap"} | {"sliding_window", "position_ids", "dropout", "use_cache", "output_attentions"}
# oneDNN must win by this much, so that a machine's noise does not choose otherwise from one run to the next.
MARGIN = 1.25
TIMED = 2**24  # numbers of the largest weight, the output head. A model with fewer has little to gain.


class _Onednn(torch.autograd.Function):
    """A linear layer by oneDNN, on unpacked weights. Packing them would double their memory, to gain a tenth."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")  # noqa: SLF001

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return onednn(gradient, ctx.weight.T), None, None


def onednn(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `functional.linear`, by oneDNN."""
    if not rows.numel():
        return functional.linear(rows, weight, bias)
    # Reshaped out here, since autograd forbids writing in place to a view that a Function has made.
    return _Onednn.apply(rows.reshape(-1, rows.shape[-1]), weight, bias).view(*rows.shape[:-1], -1)


PRODUCTS: dict[str, Callable[..., torch.Tensor]] = {"plain": functional.linear, "onednn": onednn}


def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    **settings: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Eager attention, softmax(q kᵀ s + mask) v, with no copy of the keys for each head that shares them.

    Given a setting that it does not know, such as gpt-oss's sinks, it leaves the work to the model's own function.
    """
    if any(given is not None and name not in _KNOWN for name, given in settings.items()):
        own = sys.modules[type(module).__module__].eager_attention_forward
        return own(module, query, key, value, attention_mask, **settings)
    scaling, softcap = settings.get("scaling"), settings.get("softcap")
    rows, heads, length, width = query.shape
    grouped = (query * (scaling or width**-0.5)).reshape(rows, key.shape[1], -1, width)
    if softcap:
        scores = torch.tanh(grouped @ key.transpose(2, 3) / softcap) * softcap
    else:
        # The softmax ignores what all keys share. In Pythia that takes scores to 1e5, where float32's step is 0.01.
        scores = grouped @ (key - key[:, :, :1].detach()).transpose(2, 3)
    scores.view(rows, heads, length, -1).add_(attention_mask)
    weights = torch.softmax(scores, -1, out=None if scores.requires_grad else scores)
    mixed = (weights @ value).view(rows, heads, length, -1)
    return mixed.transpose(1, 2).contiguous(), weights.view(rows, heads, length, -1)


transformers.AttentionInterface.register(ATTENTION, attention)


class Shortcuts:
    """Gives a model's modules a faster `forward`, which they use only inside `taken()`. No weight is touched.

    Make this before nnsight wraps the model, and never on modules that a user still holds.
    """

    def __init__(self, module: Any) -> None:
        self.config = module.config.get_text_config()
        self.on = False
        self.products = ""  # a key of PRODUCTS, once one is chosen
        self.weights: list[torch.Tensor] = []
        self.apply = module.dtype == torch.float32 and not any(hasattr(m, "_hf_hook") for m in module.modules())
        self.takes_attention = module._supports_attention_backend  # noqa: SLF001
        for child in module.modules() if self.apply else ():
            if type(child) in (torch.nn.Linear, Conv1D):
                weight = child.weight.T if isinstance(child, Conv1D) else child.weight
                if weight.device.type == "cpu" and weight.is_contiguous():  # on others oneDNN is slower
                    self.weights.append(weight)
                    shorter = partial(self.linear, weight=weight, bias=child.bias)
                    child.forward = partial(self._either, child.forward, shorter)
            elif type(child) is NewGELUActivation:  # the same formula, in one pass and not eight
                child.forward = partial(self._either, child.forward, partial(functional.gelu, approximate="tanh"))

    def _either(self, original: Callable[..., Any], shorter: Callable[..., Any], states: torch.Tensor) -> torch.Tensor:
        return shorter(states) if self.on else original(states)

    def linear(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return PRODUCTS[self.products if self.on else "plain"](rows, weight, bias)

    def choose(self, earlier: str | None = None) -> str:
        """The products to use: those asked for, those that a resumed stage had, or else the fastest here."""
        wanted = os.environ.get("PATCHSTUDY_PRODUCTS", "").lower() or earlier or self.products
        if wanted not in ("", *PRODUCTS):
            raise EngineError(f"PATCHSTUDY_PRODUCTS is {wanted!r:.40}. Set it to {' or '.join(PRODUCTS)}, or unset it.")
        if wanted != "plain":
            is_faster = self.weights and _onednn_works() and (wanted or _gain(self.weights) > MARGIN)
            wanted = "onednn" if is_faster else "plain"
        self.products = wanted
        return wanted

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Switch the shortcuts on, for the length of a `with` block."""
        self.products = self.products or self.choose()
        original = self.config._attn_implementation  # noqa: SLF001
        self.on = self.apply
        if self.apply and self.takes_attention:
            self.config._attn_implementation = ATTENTION  # noqa: SLF001
        try:
            yield
        finally:
            self.on = False
            self.config._attn_implementation = original  # noqa: SLF001


def _onednn_works() -> bool:
    """Whether oneDNN's product runs here, and agrees with the plain one.

    Its operator is private, so another torch may lack it. A setting may also make it keep fewer bits.
    """
    rows, weight = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with suppress(AttributeError, RuntimeError):
        plain = functional.linear(rows, weight)
        return bool((onednn(rows, weight) - plain).norm() < 1e-5 * plain.norm())
    return False


def _gain(weights: list[torch.Tensor]) -> float:
    """How many times faster oneDNN is on the largest weight, the output head, where the two differ most."""
    weight = max(weights, key=torch.numel)
    if weight.numel() < TIMED:
        return 0
    weight = weight[: TIMED // weight.shape[1]]
    rows = weight.new_ones(64, weight.shape[1])
    seconds = dict.fromkeys(PRODUCTS, math.inf)
    for name, product in [*PRODUCTS.items()] * 4:
        started = time.perf_counter()
        product(rows, weight)
        seconds[name] = min(time.perf_counter() - started, seconds[name])
    return seconds["plain"] / seconds["onednn"]
