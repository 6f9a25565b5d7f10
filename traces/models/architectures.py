"""The architectures that run on the tree, by `model_type`. Each row is tested against plain hooks.

A model's decoder, its stack of blocks and its output head are found by transformers' own accessors,
which serve models with no row too. A row has what those cannot tell.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Architecture:
    title: str
    attention: str = "self_attn"  # paths within a block
    projection: str = "o_proj"  # within the attention: its input is the heads, side by side
    mlp: str = "mlp"  # whose output is the MLP's
    # Which blocks obey the config's sliding_window. "by type" ones take a mask for each type of block.
    window: Literal["none", "all", "by type"] = "none"
    whole_mlp: bool = True  # `mlp` is all of it, so the last one can run on the scored tokens alone
    after_head: str | None = None  # a setting by which the model scales or caps the head's output
    tuples: bool = False  # a block's output is the first of a tuple
    literal_if: str | None = None  # a setting that a tree cannot express


ARCHITECTURES = {
    "cohere": Architecture("Cohere Command R", after_head="logit_scale"),
    "falcon": Architecture("Falcon", "self_attention", "dense", tuples=True, literal_if="alibi"),
    "gemma": Architecture("Gemma"),
    "gemma2": Architecture("Gemma 2", window="by type", after_head="final_logit_softcapping"),
    "gemma3_text": Architecture("Gemma 3", window="by type", after_head="final_logit_softcapping"),
    "gpt2": Architecture("GPT-2", "attn", "c_proj"),
    "gpt_neox": Architecture("GPT-NeoX, Pythia", "attention", "dense"),
    "gptj": Architecture("GPT-J", "attn", "out_proj"),
    "granite": Architecture("Granite", after_head="logits_scaling"),
    "llama": Architecture("Llama, SmolLM2"),
    "mistral": Architecture("Mistral", window="all"),
    "mixtral": Architecture("Mixtral", window="all"),
    "olmo": Architecture("OLMo"),
    "olmo2": Architecture("OLMo 2"),
    "opt": Architecture("OPT", projection="out_proj", mlp="fc2", whole_mlp=False),
    "phi": Architecture("Phi-1, Phi-2", projection="dense"),
    "phi3": Architecture("Phi-3, Phi-4", window="all"),
    "qwen2": Architecture("Qwen 2", window="by type"),
    "qwen2_moe": Architecture("Qwen 2 MoE", window="by type"),
    "qwen3": Architecture("Qwen 3", window="by type"),
    "qwen3_moe": Architecture("Qwen 3 MoE", window="all"),
    "smollm3": Architecture("SmolLM3", window="by type"),
    "stablelm": Architecture("StableLM"),
}


def architecture_of(config: Any) -> Architecture | None:
    """A model's row of the table, or None for a model that must run literally."""
    row = ARCHITECTURES.get(config.model_type)
    return None if not row or getattr(config, row.literal_if or "", False) else row


def windows(row: Architecture | None, config: Any) -> dict[str, int | None]:
    """The attention window of each type of block, None where there is no limit."""
    window = getattr(config, "sliding_window", None) if row and row.window != "none" else None
    if row and row.window == "by type":
        return {kind: window if kind == "sliding_attention" else None for kind in config.layer_types}
    return {"full_attention": window}


if __name__ == "__main__":  # for docs/models.md
    print("| architecture | `model_type` | attention | its heads' projection | MLP |\n|---|---|---|---|---|")
    for name, row in ARCHITECTURES.items():
        title = f"{row.title}, without `{row.literal_if}`" if row.literal_if else row.title
        print(f"| {title} | `{name}` | `{row.attention}` | `{row.projection}` | `{row.mlp}` |")
