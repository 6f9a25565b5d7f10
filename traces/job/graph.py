"""A model as a graph, in which each sender adds to the residual stream that later receivers read.

Senders are numbered: the input, and then each block's heads and its MLP. Receivers are numbered: each block's queries,
keys and values, head by head, and its MLP; and last the logits. Each query head has its own key and value.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np

from .sites import PROJECTED, Site


@dataclass(frozen=True, slots=True)
class Receiver:
    """The input of a head's `q`, `k` or `v`, of a block's `mlp`, or of the `logits`, which have no layer."""

    component: str
    layer: int = -1
    head: int = 0


@dataclass(frozen=True, slots=True)
class Shape:
    """What is needed to number a model's senders and receivers."""

    blocks: int
    heads: int
    is_parallel: bool  # a block's heads do not feed its MLP

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of receivers and of senders."""
        return self.blocks * (3 * self.heads + 1) + 1, self.blocks * (self.heads + 1) + 1

    def sender(self, site: Site) -> int:
        """The number of a head, or of an MLP."""
        return 1 + site.layer * (self.heads + 1) + (site.head if site.component == "head" else self.heads)

    def receiver(self, receiver: Receiver) -> int:
        if receiver.component == "logits":
            return self.size[0] - 1
        before = (*PROJECTED, "mlp").index(receiver.component) * self.heads
        return receiver.layer * (3 * self.heads + 1) + before + receiver.head

    def feeds(self, site: Site, receiver: Receiver) -> bool:
        """Whether an edge joins this head or MLP to the receiver."""
        if receiver.component == "logits" or site.layer < receiver.layer:
            return True
        is_own_mlp = site.layer == receiver.layer and (site.component, receiver.component) == ("head", "mlp")
        return is_own_mlp and not self.is_parallel


@dataclass(frozen=True, slots=True)
class Edges:
    """A weight for each edge, as (receiver, sender). Entries that are no edges are never read."""

    weights: np.ndarray = field(repr=False, compare=False)
    digest: str

    @classmethod
    def of(cls, weights: np.ndarray) -> Edges:
        weights = np.array(weights, np.float16, order="C")
        return cls(weights, hashlib.sha256(weights.tobytes()).hexdigest())
