"""Let GPT-Neo run on the tree.

Its blocks apply their attention window themselves, by a token's index in the forward, which means nothing in a tree.
So a tree sends the global and the local mask side by side, and each block here takes its own in place of that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

MASKS = ("global", "local")  # in the order of `architectures.windows`


def obey_masks(module: Any) -> None:
    """Make a GPT-Neo model's blocks obey a tree's masks. With an ordinary mask they run their own code."""
    for block in module.transformer.h:
        inner = block.attn.attention
        inner._attn = partial(_attend, inner._attn, MASKS.index(block.attn.attention_type))  # noqa: SLF001


def _attend(
    original: Callable[..., Any],
    which: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if attention_mask is None or attention_mask.shape[1] != len(MASKS):
        return original(query, key, value, attention_mask)
    mask = (
        attention_mask[:, which] if attention_mask.ndim == 5 else attention_mask[:, [which]]
    )  # a knockout's is by head
    scores = query.float() @ key.float().transpose(-1, -2) + mask
    weights = scores.softmax(dim=-1).to(value.dtype)
    return weights @ value, weights
