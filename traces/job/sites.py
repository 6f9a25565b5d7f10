"""Where in a model an edit is made, or a state is read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

# In forward order. `models/places.py` says where a model has each.
COMPONENTS = (
    *("embedding", "pattern", "q", "k", "v", "head", "heads", "attention", "attention.feature"),
    *("neuron", "mlp", "mlp.feature", "feature", "residual"),
)
FEATURES = ("attention.feature", "mlp.feature", "feature")
PROJECTED = ("q", "k", "v")
BY_HEAD = ("pattern", *PROJECTED, "head")
EVERY_HEAD = -1  # as the head of a pattern, or of a read


@dataclass(frozen=True, slots=True)
class Dictionary:
    """A sparse dictionary: where its weights are, and how it encodes a state."""

    file: str = field(repr=False, compare=False)
    sha256: str
    size: int  # in features
    top_k: int  # or 0, if any number may be active
    scales_by_norms: bool  # of its decoder's rows
    subtracts_bias: bool  # its decoder's, from the state
    is_centred: bool  # it reads a state less the mean of its units


@dataclass(frozen=True, slots=True)
class Site:
    """One component of zero-based block `layer`, at some ascending indices of a query's prompt.

    `residual` is the block's output, and `attention` and `mlp` are those modules' outputs. A `head` is its
    slice of the input to the attention's output projection. `q`, `k` and `v` are a head's slices of those projections'
    outputs, before any rotation or norm. `embedding` is the token embeddings, and counts as part of block 0.
    A `pattern` is the weights with which a head attends. It is no state: see `plans/patterns.py`.

    `heads` is all of them side by side, and `neuron` is the input to the MLP's last projection. The `FEATURES` are of
    what the attention and the MLP add to the stream, and of the block's output. Their state is the `dictionary`'s
    activations or, without one, what it would read. With `units`, a state is only those of its entries.
    """

    layer: int
    at: tuple[int, ...]
    component: str = "residual"
    head: int = 0
    units: tuple[int, ...] = ()
    dictionary: Dictionary | None = field(default=None, compare=False)  # a job has only one for each point

    @property
    def whole(self) -> Site:
        return replace(self, units=())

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
