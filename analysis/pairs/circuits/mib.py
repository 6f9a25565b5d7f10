"""Circuits in the JSON of the Mechanistic Interpretability Benchmark, MIB (Mueller et al. 2025)."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import xarray as xr

from ...errors import Refusal
from ...spec.files import CircuitFile, MibConfig, MibEdge
from ...stored import circuit_of
from .graph import Graph, largest
from .measures import size_to_show


def in_model(file: CircuitFile, graph: Graph, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A file's set of edges, and each edge's score or NaN. Refuses a file that is for another model."""
    content, ours = file.content, _config(graph, width).model_dump()
    if differing := [f"{key} {value}, not {ours[key]}" for key, value in content.cfg if value != ours[key]]:
        raise Refusal(f"{file.name} is for another model: it has {'; '.join(differing)}.")
    if unknown := sorted(content.edges.keys() - set(graph.edges)):
        raise Refusal(f"{file.name} has {len(unknown)} edges that this model lacks, such as {unknown[0]!r:.60}.")
    absent = MibEdge(in_graph=False)
    edges = [content.edges.get(edge, absent) for edge in graph.edges]
    return np.array([edge.in_graph for edge in edges]), np.array([edge.score for edge in edges], float)


def _config(graph: Graph, width: int) -> MibConfig:
    return MibConfig(n_layers=graph.blocks, n_heads=graph.heads, parallel_attn_mlp=graph.is_parallel, d_model=width)


def written(result: xr.Dataset, found: Mapping[str, xr.Dataset]) -> bytes:
    """A result's circuit as JSON, with every edge. `found` has the run's results of `circuit`, by name.

    For one of those it is the circuit that its report draws. A tested circuit gets all the scores that it came from.
    """
    graph = Graph.of(result.attrs)
    tested = circuit_of(result)
    source = found[result.attrs["circuit_result"]] if tested and not tested.file else result
    scores = source["edge_score"].to_series().reindex(graph.edges).fillna(0).to_numpy()
    inside = graph.chosen(result["edge"].values) if tested else largest(abs(scores), size_to_show(result))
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
