"""Where each block keeps its heads' queries, keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..job.sites import PROJECTED, Site
from ..plans.wire import Point, Projection
from .architectures import Architecture


def find(blocks: Any, row: Architecture, heads: int, head_widths: Sequence[int]) -> dict[Point, Projection]:
    """The projections that the model has. A block that reuses another's keys and values has only queries."""
    found: dict[Point, Projection] = {}
    for layer, (block, width) in enumerate(zip(blocks, head_widths, strict=True)):
        modules = dict(block.named_modules())
        paths = [f"{row.attention}.{name}" for name in row.qkv]
        sizes = {path: _outputs(modules[path]) for path in paths if path in modules}
        if len(paths) == 1:
            parts = _fused(paths[0], sizes[paths[0]], heads, width, row.interleaved)
        else:
            parts = _separate(paths, sizes, width)
        found |= {Site(layer, (), component).point: projection for component, projection in parts}
    return found


def _outputs(linear: Any) -> int:
    """The width of a layer's output, for which GPT-2's Conv1D has a name of its own."""
    return int(getattr(linear, "out_features", None) or linear.nf)


def _separate(paths: list[str], sizes: dict[str, int], width: int) -> Iterator[tuple[str, Projection]]:
    for component, path in zip(PROJECTED, paths, strict=False):
        if path in sizes:
            yield component, Projection(module=path, groups=1, start=0, stop=sizes[path], heads=sizes[path] // width)


def _fused(path: str, size: int, heads: int, width: int, interleaved: bool) -> Iterator[tuple[str, Projection]]:
    key_heads = (size // width - heads) // 2
    groups = key_heads if interleaved else 1
    start = 0
    for component, count in zip(PROJECTED, (heads, key_heads, key_heads), strict=True):
        stop = start + count // groups * width
        yield component, Projection(module=path, groups=groups, start=start, stop=stop, heads=count)
        start = stop
