"""Test one circuit: run it, its complement and its controls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs.circuits import mib
from patchstudy.analysis.pairs.circuits.graph import largest
from patchstudy.analysis.pairs.circuits.measures import PARTS, RANDOM_CIRCUITS
from patchstudy.analysis.spec.files import CircuitFile
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.controls import random_seed
from patchstudy.study.measure.scorer import Scorer

from ..datasets import test_attrs
from ..design import Design
from ..table.rows import Pair
from .running import EdgeSet, as_margins, graph_of, items_of, margins

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def check(design: Design, test: Circuit, pairs: Sequence[Pair], checkpoint: Checkpoint) -> None:
    """Refuse pairs that cannot run a circuit, and a circuit that is not one of this model."""
    items_of(design, pairs, checkpoint)
    graph = graph_of(checkpoint)
    if isinstance(test.circuit, int) and test.circuit >= graph.size:
        raise Refusal(f"{checkpoint.source.location} has {graph.size:,} edges. Give --circuit fewer.")
    if test.file:
        _edges(test, checkpoint, None)


def _edges(test: Circuit, checkpoint: Checkpoint, found: xr.Dataset | None) -> tuple[np.ndarray, np.ndarray]:
    """A test's set of edges, and every edge's score. `found` is the result that a size is taken from.

    Refuses a circuit with no whole path, which can only give the donor's scores.
    """
    graph = graph_of(checkpoint)
    if isinstance(test.circuit, CircuitFile):
        inside, scores = mib.in_model(test.circuit, graph, checkpoint.hidden_size)
        if test.size:
            inside = largest(np.nan_to_num(abs(scores), nan=-1), test.size)
    else:
        assert found is not None and isinstance(test.circuit, int)
        scores = found["edge_score"].sel(edge=graph.edges).values
        inside = largest(abs(scores), test.circuit)
    if not graph.pruned(inside).any():
        raise Refusal(
            f"No path leads from the input to the logits within {test}, so it is idle. "
            "No family was scored with it. Choose a larger circuit."
        )
    return inside, scores


def require_a_test(test: Circuit, checkpoint: Checkpoint) -> None:
    """Refuse to confirm a file's circuit that is the whole graph."""
    if test.file and _edges(test, checkpoint, None)[0].all():
        raise Refusal(
            f"This test cannot fail: {test} has every edge of the model. "
            "No confirmation family was scored. Choose a smaller circuit."
        )


def require_a_path(test: Circuit, checkpoint: Checkpoint, found: xr.Dataset) -> None:
    """Refuse a size whose edges, now that they are known, make no whole path."""
    _edges(test, checkpoint, found)


def measure(
    design: Design, name: str, test: Circuit, scorer: Scorer, pairs: Sequence[Pair], found: xr.Dataset | None
) -> xr.Dataset:
    """Each pair's margins with all edges, none, the test's circuit, its complement and its controls."""
    graph = graph_of(scorer.checkpoint)
    inside, scores = _edges(test, scorer.checkpoint, found)
    on_a_path = graph.pruned(inside)
    seeds = (random_seed(design.study.seeds.random, "circuit", number) for number in range(RANDOM_CIRCUITS))
    random = [graph.random_circuit(int(on_a_path.sum()), seed) for seed in seeds]
    parts = {"full": inside | True, "empty": inside & False, "circuit": inside, "complement": ~inside}
    without_input = ~(inside & graph.leaves_the_input)

    items = items_of(design, pairs, scorer.checkpoint)
    title = f"Circuits of {name}, in groups" if name else "Circuits, in groups"
    dataset, found_margins = margins(
        design,
        scorer,
        items,
        [EdgeSet.of(graph, each) for each in (*(parts[part] for part in PARTS), *random, without_input)],
        title,
        test,
        only_odds=False,
    )
    of_parts, of_random = np.split(found_margins[..., :-1], [len(PARTS)], axis=-1)
    coords = {"part": PARTS, "random": range(RANDOM_CIRCUITS), "edge": np.array(graph.edges, object)[inside]}
    named = {} if found is None else {key: found.attrs[key] for key in ("circuit_result", "circuit_sha256")}
    return (
        dataset.assign_coords(coords)
        .assign(
            circuit_margin=as_margins(of_parts, ("part",), test.outcome),
            random_margin=as_margins(of_random, ("random",), test.outcome),
            control_margin=as_margins(
                found_margins[..., -1], (), test.outcome, ", without just the circuit's edges from the input"
            ),
            edge_score=labelled(xr.DataArray(scores[inside], dims="edge"), "the score that it came with, or NaN"),
            on_a_path=labelled(xr.DataArray(on_a_path[inside].astype(np.int8), dims="edge"), "1 if pruning leaves it"),
        )
        .assign_attrs(test_attrs(design, test) | named)
    )
