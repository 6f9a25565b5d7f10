"""A model's graph by the names of MIB (Mueller et al. 2025), and sets of its edges.

A set of edges is a boolean array in the order of `Graph.edges`. A matrix is (receiver, sender), as in the engine.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

INPUT, LOGITS = "input", "logits"
MAX_EDGES = 2_000_000
AFTER_NORMS = "graph_after_norms"  # an attribute, where blocks normalise what their heads and MLPs send


@dataclass(frozen=True)
class Graph:
    blocks: int
    heads: int
    is_parallel: bool  # a block's heads do not feed its MLP

    @classmethod
    def of(cls, attrs: Mapping[Any, Any]) -> Graph:
        """The graph that a result's attributes record."""
        return cls(int(attrs["graph_blocks"]), int(attrs["graph_heads"]), bool(attrs["graph_is_parallel"]))

    @property
    def attrs(self) -> dict[str, int]:
        return {"graph_blocks": self.blocks, "graph_heads": self.heads, "graph_is_parallel": int(self.is_parallel)}

    @cached_property
    def nodes(self) -> list[str]:
        """The senders in order, and last the logits."""
        names = [INPUT]
        for layer in range(self.blocks):
            names += [*(f"a{layer}.h{head}" for head in range(self.heads)), f"m{layer}"]
        return [*names, LOGITS]

    def _receivers(self) -> Iterator[tuple[str, int, int]]:
        """Each receiver's name, the number of its node, and how many senders feed it."""
        for layer in range(self.blocks):
            first = 1 + layer * (self.heads + 1)
            for part in "qkv":
                yield from ((f"a{layer}.h{head}<{part}>", first + head, first) for head in range(self.heads))
            yield f"m{layer}", first + self.heads, first if self.is_parallel else first + self.heads
        yield LOGITS, len(self.nodes) - 1, len(self.nodes) - 1

    @cached_property
    def size(self) -> int:
        """How many edges it has."""
        return sum(senders for _, _, senders in self._receivers())

    @cached_property
    def edges(self) -> list[str]:
        return [f"{sender}->{name}" for name, _, senders in self._receivers() for sender in self.nodes[:senders]]

    @cached_property
    def _is_edge(self) -> np.ndarray:
        counts = np.array([senders for _, _, senders in self._receivers()])
        return np.arange(len(self.nodes) - 1) < counts[:, None]

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """For each edge, the number of the node that it leaves, and of the one that it enters."""
        receivers, senders = np.nonzero(self._is_edge)
        return senders, np.array([node for _, node, _ in self._receivers()])[receivers]

    @property
    def leaves_the_input(self) -> np.ndarray:
        """The set of the input's edges."""
        return self.ends[0] == 0

    def of_edges(self, matrix: np.ndarray) -> np.ndarray:
        return matrix[self._is_edge]

    def as_matrix(self, values: np.ndarray) -> np.ndarray:
        matrix = np.zeros(self._is_edge.shape, values.dtype)
        matrix[self._is_edge] = values
        return matrix

    def chosen(self, names: Iterable[str]) -> np.ndarray:
        """The set of the edges that have these names."""
        wanted = set(names)
        return np.array([edge in wanted for edge in self.edges])

    def pruned(self, inside: np.ndarray) -> np.ndarray:
        """Those of these edges that lie on a path of them from the input to the logits."""
        senders, targets = self.ends
        is_fed, is_read = np.zeros((2, len(self.nodes)), bool)
        is_fed[0] = is_read[-1] = True
        links = sorted(set(zip(senders[inside].tolist(), targets[inside].tolist(), strict=True)))
        for sender, target in links:  # every edge leads to a later node, so one pass each way is enough
            is_fed[target] |= is_fed[sender]
        for sender, target in reversed(links):
            is_read[sender] |= is_read[target]
        return inside & is_fed[senders] & is_read[targets]

    def random_circuit(self, size: int, seed: int) -> np.ndarray:
        """So many edges, all on whole paths. Each is drawn at random, with random edges that join it to both ends."""
        rng = random.Random(seed)
        senders, targets = (each.tolist() for each in self.ends)
        entering: dict[int, list[int]] = {}
        leaving: dict[int, list[int]] = {}
        for edge, (sender, target) in enumerate(zip(senders, targets, strict=True)):
            leaving.setdefault(sender, []).append(edge)
            entering.setdefault(target, []).append(edge)

        def path_through(edge: int, joined: set[int]) -> list[int]:
            path = [edge]
            while senders[path[0]] not in joined:
                path.insert(0, rng.choice(entering[senders[path[0]]]))
            while targets[path[-1]] not in joined:
                path.append(rng.choice(leaving[targets[path[-1]]]))
            return path

        inside: set[int] = set()
        while len(inside) < size:  # a few edges may leave room for no further path, and then it starts again
            inside, joined = set(), {0, len(self.nodes) - 1}
            for edge in rng.sample(range(self.size), self.size):
                path = [] if edge in inside else path_through(edge, joined)
                if len(inside) + len(path) <= size:
                    inside.update(path)
                    joined.update(node for each in path for node in (senders[each], targets[each]))
                if len(inside) == size:
                    break
        return np.isin(np.arange(self.size), list(inside))


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The set of the `count` edges with the largest values. Of equal ones, the earlier is taken."""
    inside = np.zeros(len(values), bool)
    inside[np.argsort(-values, kind="stable")[:count]] = True
    return inside
