"""Score every edge on the development families, and run the circuits of the largest."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs.circuits import measures
from patchstudy.analysis.pairs.circuits.graph import largest
from patchstudy.analysis.pairs.circuits.measures import RANKINGS
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.spec.outcomes import Probability
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.cells import Cells
from patchstudy.study.measure.controls import random_seed
from patchstudy.study.measure.scorer import Scorer
from patchstudy.traces.job.attribution import Comparison

from ..design import Design
from ..passes.queries import labels_of
from ..prompts import Item
from .running import as_margins, graph_of, items_of, margins

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_HALVES = ["first", "second"]
_PAIRS_IN_A_GROUP = 6


def require_float32(precision: str) -> None:
    if precision != FLOAT32:
        raise Refusal(
            f"Edges' gradients cannot be checked in {precision}. Find the circuit in a float32 run, "
            "and give this one its exported circuit.json."
        )


def check(design: Design, checkpoint: Checkpoint) -> None:
    """Refuse a model or pairs that cannot be scored, and families too few to be halved."""
    pairs = design.side("development")
    items_of(design, pairs, checkpoint)
    if design.count(pairs) < 2:
        raise Refusal("Finding a circuit needs two development families or more. Add families.")


def measure(design: Design, scorer: Scorer, search: Circuit) -> xr.Dataset:
    """Each edge's score, and each pair's margins in the circuits of each size. `analysed` adds the curve."""
    require_float32(scorer.engine.numerics.dtype)
    graph = graph_of(scorer.checkpoint)
    items = items_of(design, design.side("development"), scorer.checkpoint)
    halves = _halves(design, items)
    sums = _summed_scores(design, scorer, halves, search)
    prompts = np.array([len(half) * len(design.directions) for half in halves])
    by_half = np.stack([graph.of_edges(each) for each in sums])
    scores = by_half.sum(axis=0) / prompts.sum()

    sizes = list(dict.fromkeys(measures.sizes_of(graph)))
    circuits = [largest(measures.ranked(scores, ranking), size) for ranking in RANKINGS for size in sizes]
    dataset, found = margins(
        design, scorer, items, [*circuits, largest(scores, 0)], "Circuits, in groups", search.outcome, only_odds=True
    )
    on_curve = found[..., :-1].reshape(*found.shape[:2], len(RANKINGS), len(sizes))
    coords = {"edge": np.array(graph.edges, object), "half": _HALVES, "ranking": RANKINGS, "size": sizes}
    estimate = "first-order estimate of what the edge adds to the margin"
    return (
        dataset.assign_coords(coords)
        .assign(
            edge_score=labelled(xr.DataArray(scores, dims="edge"), estimate, search.outcome.units),
            half_score=labelled(
                xr.DataArray(by_half / prompts[:, None], dims=("half", "edge")), estimate, search.outcome.units
            ),
            curve_margin=as_margins(on_curve, ("ranking", "size"), search.outcome),
            empty_margin=as_margins(found[..., -1], (), search.outcome, ", with no edges"),
        )
        .assign_attrs(
            result="circuit", title="Circuit", split="development", steps=search.steps, **search.margin_request
        )
    )


def analysed(_: Design, scores: xr.Dataset) -> xr.Dataset:
    return scores.assign(measures.curve(scores))


def _halves(design: Design, items: list[Item]) -> list[list[Item]]:
    """The pairs in two seeded halves of their families. Families that count as one stay together."""
    units = sorted({design.units[item.pair.family] for item in items}, key=lambda name: random_seed("half", name))
    return [
        [item for item in items if design.units[item.pair.family] in half] for half in ({*units[::2]}, {*units[1::2]})
    ]


def _summed_scores(design: Design, scorer: Scorer, halves: list[list[Item]], search: Circuit) -> np.ndarray:
    """The scores of each half, summed over its prompts, as (half, receiver, sender)."""
    groups, half_of = [], []
    for number, half in enumerate(halves):
        for start in range(0, len(half), _PAIRS_IN_A_GROUP):
            some = half[start : start + _PAIRS_IN_A_GROUP]
            groups.append(
                Cells((labels_of(item.pair), each) for item in some for each in _comparisons(design, item, search))
            )
            half_of.append(number)
    sums = np.zeros((len(halves), *scorer.checkpoint.graph.size))
    for scores, number in zip(scorer.attribute(groups, "Edges' scores, in groups"), half_of, strict=True):
        sums[number] += scores
    return sums


def _comparisons(design: Design, item: Item, search: Circuit) -> list[Comparison]:
    """A pair's part in the scores, as the sum over its recipients.

    For the source, both the difference and the margin are the base's negated. So it gives the base's product, at its
    own points, and the two directions share all their points but the ends. A divergence is from each recipient
    itself, and so has a comparison for each.
    """
    steps = search.steps
    base, source = item.tokens.values()
    if search.outcome.is_a_distance:
        points = tuple((taken / steps, 1 / steps) for taken in range(1, steps + 1))
        ends = [(base.prompt, source.prompt)[:: 1 if each == "base" else -1] for each in design.recipients]
        return [Comparison(own, donor, (), points, reference=own) for own, donor in ends]
    weights: Counter[float] = Counter()
    for recipient in design.recipients:
        # As steps from the donor to the recipient. A single step is EAP, whose gradient is on the recipient itself.
        for taken in [1] if steps == 1 else range(steps):
            weights[(steps - taken if recipient == "base" else taken) / steps] += 1
    signs = measures.signs(design.task)
    margin = tuple((signs[read.name], read) for read in base.candidates)
    points = tuple((point, count / steps) for point, count in sorted(weights.items()))
    return [Comparison(base.prompt, source.prompt, margin, points, isinstance(search.outcome, Probability))]
