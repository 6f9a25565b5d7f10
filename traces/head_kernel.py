"""What each head adds to the residual stream. Like `kernel.py`, this travels to servers as source."""

from __future__ import annotations

from typing import Any

import torch

from .plans.wire import Layout


def head_values(mixer: Any, layout: Layout, outputs: torch.Tensor, like: torch.Tensor, has_bias: bool) -> torch.Tensor:
    """Take each head's output, as (node, head, unit), to the model's width. With `has_bias`, they share it."""
    nodes, heads, _ = outputs.shape
    if by_weights(layout):
        weight = weight_of(mixer, layout).unflatten(1, (heads, -1)).permute(1, 2, 0).to(outputs)
        values, bias = (outputs.transpose(0, 1) @ weight).transpose(0, 1), mixer.bias
    else:
        # A row for each head by itself, and a last one of zeros, which gives the bias.
        alone = torch.eye(heads + 1, heads).to(outputs)[None, :, :, None] * outputs[:, None]
        with_bias = wide(mixer(alone.reshape(nodes, heads + 1, -1).to(like)))
        bias = with_bias[:, -1:]
        values = with_bias[:, :-1] - bias
    return values + bias / heads if has_bias and bias is not None else values


def gains(norm: Any, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """What an RMS norm multiplied its (node, unit) states by: its weights, times the node's own scale."""
    weights = wide(norm(torch.ones_like(before[:1])))
    weighted = weights * wide(before)
    squares = weighted.square().sum(dim=-1, keepdim=True).clamp_min(torch.finfo(weighted.dtype).tiny)
    return weights * (weighted * wide(after)).sum(dim=-1, keepdim=True) / squares


def wide(states: torch.Tensor) -> torch.Tensor:
    """The states with no gradient, in float32 or wider."""
    return states.detach().to(torch.promote_types(states.dtype, torch.float32))


def after_norm(block: Any, path: str, states: torch.Tensor) -> torch.Tensor:
    """The states after a block's norm, if it has one there."""
    return block.get(path)(states) if path else states


def by_weights(layout: Layout) -> bool:
    return layout["reads_weights"] and not layout["wiring"]["mixes_heads"]


def weight_of(linear: Any, layout: Layout) -> torch.Tensor:
    """A layer's weight, as (output, input)."""
    return linear.weight.T if layout["wiring"]["transposed"] else linear.weight
