"""The architectures that run on the tree, by `model_type`. Each row is tested against plain hooks.

A model's decoder, its stack of blocks and its output head are found by transformers' own accessors,
which serve models with no row too. A row has what those cannot tell.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from ..job.sites import Window


@dataclass(frozen=True)
class Architecture:
    title: str
    attention: str = "self_attn"  # paths within a block
    projection: str = "o_proj"  # within the attention: its input is the heads, side by side
    # Within the attention: the projections to queries, keys and values, or the one that gives all three.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    interleaved: bool = False  # that one gives each key-value head's queries, key and value in turn
    mlp: str = "mlp"  # whose output is the MLP's
    # Which blocks attend within a window. "by type" ones take a mask for each type of block.
    # "built in" ones apply the window themselves: see `backends/gpt_neo.py`.
    window: Literal["none", "all", "by type", "built in"] = "none"
    plain_mlp: bool = True  # `mlp` is all of it and gives one tensor, so the last can run on the scored tokens alone
    no_mlp_if: str | None = None  # a setting under which no one module is the MLP
    after_head: str | None = None  # a setting by which the model scales or caps the head's output
    plain_values: bool = True  # nothing lies between the values' projection and the attention
    tuples: bool = False  # a block's output is the first of a tuple
    literal_if: str | None = None  # a setting that a tree cannot express
    # For paths, circuits and features. `wiring.py` finds the rest.
    norms_after: tuple[str, str] | None = None  # of the attention's output, and of the MLP's
    mlp_entry: str | None = None  # the module that takes the MLP's input, if that is not `mlp`
    mixes_heads: bool = False  # a norm of the queries or keys spans all the heads
    no_graph: str = ""  # why it has none


_AFTER = ("post_attention_layernorm", "post_feedforward_layernorm")

ARCHITECTURES = {
    "apertus": Architecture("Apertus"),
    "cohere": Architecture("Cohere Command R", after_head="logit_scale"),
    "cohere2": Architecture("Cohere Command R7B, Command A", window="by type", after_head="logit_scale"),
    "deepseek_v3": Architecture("DeepSeek-V3", qkv=(), no_graph="its keys and values come from one shared input"),
    "exaone4": Architecture("EXAONE 4", norms_after=_AFTER, window="by type"),
    "falcon": Architecture(
        "Falcon", "self_attention", "dense", ("query_key_value",), interleaved=True, tuples=True, literal_if="alibi"
    ),
    "gemma": Architecture("Gemma"),
    "gemma2": Architecture("Gemma 2", norms_after=_AFTER, window="by type", after_head="final_logit_softcapping"),
    "gemma3_text": Architecture("Gemma 3", norms_after=_AFTER, window="by type", after_head="final_logit_softcapping"),
    "gemma4_text": Architecture(
        "Gemma 4",
        plain_values=False,
        norms_after=_AFTER,
        no_graph="its blocks scale the residual stream, and add further inputs to it",
        window="by type",
        no_mlp_if="enable_moe_block",
        after_head="final_logit_softcapping",
    ),
    "glm4": Architecture("GLM-4", norms_after=("post_self_attn_layernorm", "post_mlp_layernorm")),
    "gpt2": Architecture("GPT-2", "attn", "c_proj", ("c_attn",)),
    "gpt_neo": Architecture(
        "GPT-Neo, TinyStories",
        "attn",
        "attention.out_proj",
        ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        window="built in",
        tuples=True,
    ),
    "gpt_neox": Architecture("GPT-NeoX, Pythia", "attention", "dense", ("query_key_value",), interleaved=True),
    "gpt_oss": Architecture("gpt-oss", window="by type", plain_mlp=False),
    "gptj": Architecture("GPT-J", "attn", "out_proj"),
    "granite": Architecture("Granite", after_head="logits_scaling"),
    "granitemoe": Architecture("Granite MoE", mlp="block_sparse_moe", after_head="logits_scaling"),
    "llama": Architecture("Llama, SmolLM2"),
    "llama4_text": Architecture("Llama 4", mlp="feed_forward", window="by type", plain_mlp=False),
    "ministral3": Architecture("Ministral 3", window="all"),
    "mistral": Architecture("Mistral", window="all"),
    "mixtral": Architecture("Mixtral", window="all"),
    "olmo": Architecture("OLMo"),
    "olmo2": Architecture("OLMo 2", norms_after=_AFTER, mixes_heads=True),
    "olmo3": Architecture("OLMo 3", norms_after=_AFTER, mixes_heads=True, window="by type"),
    "olmoe": Architecture("OLMoE", mixes_heads=True),
    "opt": Architecture("OPT", projection="out_proj", mlp="fc2", mlp_entry="fc1", plain_mlp=False),
    "phi": Architecture("Phi-1, Phi-2", projection="dense"),
    "phi3": Architecture("Phi-3, Phi-4", qkv=("qkv_proj",), window="all"),
    "qwen2": Architecture("Qwen 2", window="by type"),
    "qwen2_moe": Architecture("Qwen 2 MoE", window="by type"),
    "qwen3": Architecture("Qwen 3", window="by type"),
    "qwen3_moe": Architecture("Qwen 3 MoE", window="all"),
    "smollm3": Architecture("SmolLM3", window="by type"),
    "stablelm": Architecture("StableLM"),
    "starcoder2": Architecture("StarCoder2", window="all"),
}


def architecture_of(config: Any) -> Architecture | None:
    """A model's row of the table, or None for a model that must run literally."""
    row = ARCHITECTURES.get(config.model_type)
    return None if not row or getattr(config, row.literal_if or "", False) else row


def windows(row: Architecture | None, config: Any) -> dict[str, int | None]:
    """The attention window of each type of block, None where there is no limit."""
    sliding = getattr(config, "sliding_window", None)
    match row.window if row else "none":
        case "all":
            return {"sliding_attention": sliding}
        case "by type":
            sizes = {"sliding_attention": sliding, "chunked_attention": getattr(config, "attention_chunk_size", None)}
            return {kind: sizes.get(kind) for kind in config.layer_types}
        case "built in":
            return {"global": None, "local": config.window_size}
        case _:
            return {"full_attention": None}


def block_windows(row: Architecture | None, config: Any) -> tuple[Window, ...]:
    """Each block's window."""
    sizes = windows(row, config)
    kinds = list(sizes) * config.num_hidden_layers
    if row and row.window in ("by type", "built in"):
        kinds = config.layer_types if row.window == "by type" else config.attention_layers
    return tuple(Window(sizes[kind], kind == "chunked_attention") for kind in kinds)


def logit_scale(row: Architecture | None, config: Any) -> float:
    """What the model multiplies its head's output by, leaving aside any soft cap."""
    match row and row.after_head:
        case "logit_scale":
            return float(config.logit_scale)
        case "logits_scaling":
            return 1 / float(config.logits_scaling)
    return 1.0
