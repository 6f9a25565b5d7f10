"""Circuits in the JSON of the Mechanistic Interpretability Benchmark, MIB (Mueller et al. 2025)."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pydantic
import xarray as xr

from ...cells import ResultError
from .graph import Graph, largest
from .measures import size_to_show


class Config(pydantic.BaseModel):
    n_layers: int
    n_heads: int
    parallel_attn_mlp: bool
    d_model: int


class Edge(pydantic.BaseModel):
    score: pydantic.FiniteFloat | None = None
    in_graph: bool


class Circuit(pydantic.BaseModel):
    """What a file says. An edge that it leaves out is outside the circuit."""

    cfg: Config
    edges: dict[str, Edge]

    @classmethod
    def read(cls, data: bytes, name: str) -> Circuit:
        try:
            return cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"[{part!r:.40}]" for part in first["loc"])
            raise ResultError(f"{name} is not a circuit in MIB's JSON: {where} {first['msg']}.") from None

    def in_model(self, graph: Graph, width: int, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Its set of edges, and each edge's score or NaN. Refuses a file that is for another model."""
        ours = _config(graph, width).model_dump()
        if differing := [f"{key} {value}, not {ours[key]}" for key, value in self.cfg if value != ours[key]]:
            raise ResultError(f"{name} is for another model: it has {'; '.join(differing)}.")
        if unknown := sorted(self.edges.keys() - set(graph.edges)):
            raise ResultError(f"{name} has {len(unknown)} edges that this model lacks, such as {unknown[0]!r:.60}.")
        absent = Edge(in_graph=False)
        edges = [self.edges.get(edge, absent) for edge in graph.edges]
        return np.array([edge.in_graph for edge in edges]), np.array([edge.score for edge in edges], float)


def require_whole_edges(data: bytes, name: str) -> None:
    """Refuse a valid file that says more than which edges are in: one that masks neurons, or lists a name twice."""

    def once_each(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in entries).items() if count > 1]:
            raise ResultError(f"{name} lists {repeated[0]!r:.60} twice, and the two may disagree. Keep one.")
        return dict(entries)

    nodes = json.loads(data, object_pairs_hook=once_each).get("nodes")
    for node, entry in nodes.items() if isinstance(nodes, dict) else ():
        mask = entry.get("neurons") if isinstance(entry, dict) else None
        if isinstance(mask, list) and not all(mask):
            raise ResultError(
                f"{name} keeps only some `neurons` of its node {node!r:.40}, and a circuit here is of whole edges. "
                "To run its edges with every neuron, delete each node's `neurons`."
            )


def _config(graph: Graph, width: int) -> Config:
    return Config(n_layers=graph.blocks, n_heads=graph.heads, parallel_attn_mlp=graph.is_parallel, d_model=width)


def written(result: xr.Dataset, found: Mapping[str, xr.Dataset]) -> bytes:
    """A result's circuit as JSON, with every edge. `found` has the run's results of `circuit`, by name.

    For one of those it is the circuit that its report draws. A tested circuit gets all the scores that it came from.
    """
    graph = Graph.of(result.attrs)
    source = found.get(result.attrs.get("circuit_result", ""), result)
    scores = source["edge_score"].to_series().reindex(graph.edges).fillna(0).to_numpy()
    if "size" in result.dims:
        inside = largest(abs(scores), size_to_show(result))
    else:
        inside = graph.chosen(result["edge"].values)
    used = {node for ends in graph.ends for node in ends[graph.pruned(inside)].tolist()}
    content = {
        "cfg": _config(graph, int(result.attrs["graph_width"])).model_dump(),
        "nodes": {name: {"in_graph": number in used} for number, name in enumerate(graph.nodes)},
        "edges": {
            name: {"score": score, "in_graph": is_inside}
            for name, score, is_inside in zip(graph.edges, scores.tolist(), inside.tolist(), strict=True)
        },
    }
    return json.dumps(content).encode()
