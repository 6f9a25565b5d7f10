"""The architectures that run on the tree, by `model_type`. Each row is tested against plain hooks."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    attention: str = "self_attn"  # within a block
    mask_by_type: bool = False  # its decoder takes one mask for each type of attention layer


ARCHITECTURES = {
    "gemma2": Architecture(mask_by_type=True),
    "gemma3_text": Architecture(mask_by_type=True),
    "gpt2": Architecture(attention="attn"),
    "llama": Architecture(),
    "mistral": Architecture(),
    "qwen2": Architecture(mask_by_type=True),
    "qwen3": Architecture(mask_by_type=True),
}
