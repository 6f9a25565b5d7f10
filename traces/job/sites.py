"""Where in a model an edit is made, or a state is read."""

from __future__ import annotations

from dataclasses import dataclass

# In forward order. `models/places.py` says where a model has each.
COMPONENTS = ("embedding", "q", "k", "v", "head", "attention", "mlp", "residual")
PROJECTED = ("q", "k", "v")
BY_HEAD = (*PROJECTED, "head")


@dataclass(frozen=True, slots=True)
class Site:
    """One component of zero-based block `layer`, at some ascending indices of a query's prompt.

    `residual` is the block's output, and `attention` and `mlp` are those modules' outputs. A `head` is its
    slice of the input to the attention's output projection. `q`, `k` and `v` are a head's slices of those projections'
    outputs, before any rotation or norm. `embedding` is the token embeddings, and counts as part of block 0.
    """

    layer: int
    at: tuple[int, ...]
    component: str = "residual"
    head: int = 0

    @property
    def point(self) -> tuple[int, int]:
        """(block, component's index). Points sort in the order in which a forward reaches them."""
        return self.layer, COMPONENTS.index(self.component)
