"""Where in a model an edit is made, or a state is read."""

from __future__ import annotations

from dataclasses import dataclass

# In forward order. `models/places.py` says where a model has each.
COMPONENTS = ("embedding", "pattern", "q", "k", "v", "head", "attention", "mlp", "residual")
PROJECTED = ("q", "k", "v")
BY_HEAD = ("pattern", *PROJECTED, "head")
EVERY_HEAD = -1  # as the head of a pattern, or of a read


@dataclass(frozen=True, slots=True)
class Site:
    """One component of zero-based block `layer`, at some ascending indices of a query's prompt.

    `residual` is the block's output, and `attention` and `mlp` are those modules' outputs. A `head` is its
    slice of the input to the attention's output projection. `q`, `k` and `v` are a head's slices of those projections'
    outputs, before any rotation or norm. `embedding` is the token embeddings, and counts as part of block 0.
    A `pattern` is the weights with which a head attends. It is no state: see `plans/patterns.py`.
    """

    layer: int
    at: tuple[int, ...]
    component: str = "residual"
    head: int = 0

    @property
    def point(self) -> tuple[int, int]:
        """(block, component's index). Points sort in the order in which a forward reaches them."""
        return self.layer, COMPONENTS.index(self.component)


@dataclass(frozen=True, slots=True)
class Window:
    """How far back a block attends."""

    size: int | None = None
    is_chunked: bool = False  # it is one of a row of fixed chunks, and does not slide

    def first_seen(self, index: int) -> int:
        """The first token that the one at this index may attend to."""
        if not self.size:
            return 0
        return index - index % self.size if self.is_chunked else max(0, index - self.size + 1)
