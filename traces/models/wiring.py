"""How an architecture's blocks add to the residual stream, if that stream is a sum."""

from __future__ import annotations

from typing import Any

from ..plans.wire import Wiring
from .architectures import Architecture

# The names that architectures give to the norms before their attention and their MLP. The first that a block has is it.
_BEFORE_ATTENTION = ("input_layernorm", "ln_1", "ln_attn", "self_attn_layer_norm", "attention_layernorm")
_BEFORE_MLP = (
    "pre_feedforward_layernorm",
    "post_attention_layernorm",
    "feedforward_layernorm",
    "final_layer_norm",
    "ln_2",
    "ln_mlp",
)
_PARALLEL_IF = ("use_parallel_residual", "parallel_attn", "new_decoder_architecture")


def why_no_graph(row: Architecture | None, config: Any) -> str:
    """Why a model cannot be taken as a graph of heads and MLPs, or "" if it can."""
    if not row:
        return "patchstudy does not know where it keeps its heads"
    if not getattr(config, "do_layer_norm_before", True):
        return "its blocks normalise the residual stream itself, which is then not a sum"
    return row.no_graph


def find(block: Any, row: Architecture, config: Any) -> Wiring:
    """The wiring of a model that has a graph, from any one of its blocks."""
    after_attention, after_mlp = row.norms_after or ("", "")

    def first_of(names: tuple[str, ...]) -> str:
        present = (name for name in names if getattr(block, name, None) is not None and name != after_attention)
        return next(present, "")

    attention_norm, mlp_norm = first_of(_BEFORE_ATTENTION), first_of(_BEFORE_MLP)
    shares_its_norm = bool(attention_norm) and not mlp_norm
    return Wiring(
        attention_norm=attention_norm,
        mlp_norm=attention_norm if shares_its_norm else mlp_norm,
        mlp_entry=row.mlp_entry or row.mlp,
        after_attention=after_attention,
        after_mlp=after_mlp,
        multiplier=getattr(config, "residual_multiplier", 1.0),
        is_parallel=shares_its_norm or any(getattr(config, name, False) for name in _PARALLEL_IF),
        mixes_heads=row.mixes_heads,
        transposed=hasattr(block.get_submodule(f"{row.attention}.{row.projection}"), "nx"),  # GPT-2's Conv1D
    )
