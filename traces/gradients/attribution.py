"""Score every edge of the graph by its gradient, in a few dense passes (EAP and EAP-IG)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import graph_kernel, memory
from ..engine import Engine
from ..errors import EngineError
from ..job.attribution import Comparison
from ..job.graph import Edges
from ..job.queries import Job, Query, rewired
from ..plans import graph
from ..plans.packing import in_rows


def edge_scores(engine: Engine, method: str, comparisons: Sequence[Comparison]) -> np.ndarray:
    """Each edge's score as (receiver, sender), summed over these comparisons and their weighted points.

    A score is (the sender's value on the first prompt − its value on the second) · the gradient at the receiver.
    """
    checkpoint = engine.checkpoint
    tokens = min(engine.row_tokens([each.first for each in comparisons]), memory.row_tokens(checkpoint, True))
    total = np.zeros(checkpoint.graph.size)
    parts = [part for comparison in comparisons for part in _within(comparison, tokens)]
    for row in in_rows(parts, _length, tokens):
        step, how = graph.attributing(row, checkpoint.windows)
        engine.require_narrow([step])
        total += engine.call(method, graph_kernel.run_attribution, step.forward, how).numpy()
    if not np.isfinite(total).all():
        raise EngineError("A gradient is not a finite number, so nothing was saved. Check that the weights are intact.")
    return total


def patched_scores(
    engine: Engine, method: str, comparison: Comparison, edges: Sequence[int], step: float, float64: bool
) -> np.ndarray:
    """What those scores estimate on the first prompt, by patches that move each edge a `step` to and from the donor.

    `edges` are indices into the flattened matrix.
    """
    donor = comparison.second.differing_from(comparison.first)
    queries = []
    for edge, weight in itertools.product(edges, (-step, step)):
        outside = np.zeros(engine.checkpoint.graph.size)
        outside.flat[edge] = weight
        queries.append(rewired(comparison.first, donor, comparison.reads, Edges.of(outside)))
    [scores] = engine.score([Job(tuple(queries))], method, float64)
    margins = np.array([comparison.margin_in(score) for score in scores])
    return (margins[0::2] - margins[1::2]) / (2 * step)


def _branch_length(comparison: Comparison) -> int:
    fed = Query(comparison.first, comparison.reads).candidates
    return len(comparison.first.tokens) - comparison.start + sum(len(each.tokens) - 1 for each in fed)


def _length(comparison: Comparison) -> int:
    """How many tokens a comparison takes in a row, at most."""
    branches = len({0.0, 1.0, *dict(comparison.points)})
    return comparison.start + branches * _branch_length(comparison)


def _within(comparison: Comparison, tokens: int) -> list[Comparison]:
    """A comparison, or parts of it with fewer points each, so that each fits a row if three branches do."""
    if _length(comparison) <= tokens:
        return [comparison]
    at_once = max(1, (tokens - comparison.start) // _branch_length(comparison) - 2)
    ends = tuple(each for each in comparison.points if each[0] in (0, 1))  # which every part computes anyway
    between = [each for each in comparison.points if each not in ends]
    parts = [tuple(between[start : start + at_once]) for start in range(0, len(between), at_once)] or [()]
    return [replace(comparison, points=points) for points in (ends + parts[0], *parts[1:])]
