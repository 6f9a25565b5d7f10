"""Where a model has each of the `COMPONENTS`. The kernels tap whatever this table names."""

from __future__ import annotations

from typing import Any, Literal

from ..job.sites import PROJECTED
from ..plans.wire import Place
from .architectures import Architecture

_LAST_PROJECTIONS = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2")


def whole(module: str, side: Literal["input", "output"] = "output", heads: int = 1) -> Place:
    return Place(module=module, side=side, heads=heads, groups=1, start=0, stop=None)


def of_block(block: Any, path: str, row: Architecture | None, heads: int) -> dict[str, Place]:
    """The place of each component that the block at this path has."""
    if not row:
        return {"feature": whole(path), "residual": whole(path)}
    adds_attention, adds_mlp = row.norms_after or (row.attention, row.mlp)
    last = last_projection(block, row)
    return (
        _projections(block, path, row, heads)
        | ({"neuron": whole(f"{path}.{last}", "input")} if last else {})
        | {
            "heads": whole(f"{path}.{row.attention}.{row.projection}", "input"),
            "attention.feature": whole(f"{path}.{adds_attention}"),
            "mlp.feature": whole(f"{path}.{adds_mlp}"),
            "feature": whole(path),
            "pattern": whole(f"{path}.{row.attention}", heads=heads),
            "head": whole(f"{path}.{row.attention}.{row.projection}", "input", heads),
            "attention": whole(f"{path}.{row.attention}"),
            "mlp": whole(f"{path}.{row.mlp}"),
            "residual": whole(path),
        }
    )


def last_projection(block: Any, row: Architecture) -> str:
    """The path, within a block, of the projection that takes its MLP's neurons. Routed experts have none."""
    modules = dict(block.named_modules())
    paths = [row.mlp] if row.mlp_entry else [f"{row.mlp}.{name}" for name in _LAST_PROJECTIONS]
    return next((path for path in paths if path in modules), "")


def neurons(block: Any, row: Architecture) -> int:
    path = last_projection(block, row)
    return _inputs(block.get_submodule(path)) if path else 0


def head_width(block: Any, row: Architecture, heads: int) -> int:
    return _inputs(block.get_submodule(f"{row.attention}.{row.projection}")) // heads


def _inputs(linear: Any) -> int:
    """GPT-2's Conv1D has names of its own for its widths."""
    return int(getattr(linear, "in_features", None) or linear.nx)


def _projections(block: Any, path: str, row: Architecture, heads: int) -> dict[str, Place]:
    """The places of a block's queries, keys and values. One that reuses another's keys and values has only queries."""
    width = head_width(block, row, heads)
    modules = dict(block.named_modules(prefix=path))
    found = {}
    for component, name in zip(PROJECTED, row.qkv, strict=False):
        module = f"{path}.{row.attention}.{name}"
        if linear := modules.get(module):
            count = int(getattr(linear, "out_features", None) or linear.nf) // width
            if len(row.qkv) == 1:
                return _fused(module, heads, (count - heads) // 2, width, row.interleaved)
            found[component] = whole(module, heads=count)
    return found


def _fused(module: str, heads: int, key_heads: int, width: int, interleaved: bool) -> dict[str, Place]:
    """The places of the queries, keys and values in the output of one projection that gives all three."""
    groups = key_heads if interleaved else 1
    found = {}
    start = 0
    for component, count in zip(PROJECTED, (heads, key_heads, key_heads), strict=True):
        stop = start + count // groups * width
        found[component] = Place(module=module, side="output", heads=count, groups=groups, start=start, stop=stop)
        start = stop
    return found
