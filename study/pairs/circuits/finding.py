"""Score every edge on the development families, and run the circuits of the largest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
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
from patchstudy.analysis.spec.units import EDGES
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.cells import Cells
from patchstudy.study.measure.controls import random_seed
from patchstudy.study.measure.scorer import Scorer
from patchstudy.traces.job.attribution import Comparison

from ..design import Design
from ..passes.queries import labels_of
from ..prompts import Item
from .running import EdgeSet, Runner, as_margins, graph_of, items_of, margins

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_HALVES = ["first", "second"]
_PAIRS_IN_A_GROUP = 6


def require_float32(precision: str) -> None:
    if precision != FLOAT32:
        raise Refusal(
            f"Gradients cannot be checked in {precision}. Find the circuit in a float32 run, "
            "and give this one its exported circuit.json, or its units' names."
        )


def check(design: Design, checkpoint: Checkpoint) -> None:
    """Refuse a model or pairs that cannot be scored."""
    items_of(design, design.side("development"), checkpoint)
    require_two_families(design)


def require_two_families(design: Design) -> None:
    if design.count(design.side("development")) < 2:
        raise Refusal("Finding a circuit needs two development families or more. Add families.")


def measure(design: Design, scorer: Scorer, search: Circuit) -> xr.Dataset:
    """Each edge's score, and each pair's margins in the circuits of each size. `analysed` adds the curve."""
    require_float32(scorer.engine.numerics.dtype)
    graph = graph_of(scorer.checkpoint)
    items = items_of(design, design.side("development"), scorer.checkpoint)
    halves = halves_of(design, items)
    groups = list(in_groups(halves))
    comparisons = [
        Cells((labels_of(item.pair), each) for item in some for each in _comparisons(design, item, search))
        for _, some in groups
    ]
    sums = np.zeros((len(halves), graph.size))
    for (half, _), scores in zip(groups, scorer.attribute(comparisons, "Edges' scores, in groups"), strict=True):
        sums[half] += graph.of_edges(scores)
    return with_curve(design, scorer, search, halves, items, sums, graph.edges, partial(EdgeSet.of, graph))


def with_curve(
    design: Design,
    scorer: Scorer,
    search: Circuit,
    halves: list[list[Item]],
    items: list[Item],
    sums: np.ndarray,
    names: list[str],
    runner: Callable[[np.ndarray], Runner],
) -> xr.Dataset:
    """The result, from the scores of these edges or units, as (half, name), each summed over that half's prompts."""
    prompts = np.array([len(half) * len(design.directions) for half in halves])
    scores = sums.sum(axis=0) / prompts.sum()
    sizes = list(dict.fromkeys(measures.sizes_of(len(names))))
    sets = [largest(measures.ranked(scores, ranking), size) for ranking in RANKINGS for size in sizes]
    runners = map(runner, [*sets, largest(scores, 0)])
    dataset, found = margins(design, scorer, items, runners, "Circuits, in groups", search, only_odds=True)
    on_curve = found[..., :-1].reshape(*found.shape[:2], len(RANKINGS), len(sizes))
    dim, units = "edge" if search.of == EDGES else "unit", search.outcome.units
    estimate = f"first-order estimate of what the {dim} adds to the margin"
    variables = {
        f"{dim}_score": labelled(xr.DataArray(scores, dims=dim), estimate, units),
        "half_score": labelled(xr.DataArray(sums / prompts[:, None], dims=("half", dim)), estimate, units),
        "curve_margin": as_margins(on_curve, ("ranking", "size"), search.outcome),
        "empty_margin": as_margins(found[..., -1], (), search.outcome, f", with no {search.of}"),
    }
    coords = {dim: np.array(names, object), "half": _HALVES, "ranking": RANKINGS, "size": sizes}
    attrs = {"result": "circuit", "title": "Circuit", "split": "development", "steps": search.steps}
    return dataset.assign_coords(coords).assign(variables).assign_attrs(attrs | search.setting_attrs)


def analysed(_: Design, scores: xr.Dataset) -> xr.Dataset:
    return scores.assign(measures.curve(scores))


def halves_of(design: Design, items: list[Item]) -> list[list[Item]]:
    """The pairs in two seeded halves of their families. Families that count as one stay together."""
    units = sorted({design.units[item.pair.family] for item in items}, key=lambda name: random_seed("half", name))
    return [
        [item for item in items if design.units[item.pair.family] in half] for half in ({*units[::2]}, {*units[1::2]})
    ]


def in_groups(halves: list[list[Item]]) -> Iterator[tuple[int, list[Item]]]:
    """The pairs that are scored and saved together, each group with the number of its half."""
    for number, half in enumerate(halves):
        for start in range(0, len(half), _PAIRS_IN_A_GROUP):
            yield number, half[start : start + _PAIRS_IN_A_GROUP]


def points_of(recipients: Sequence[str], steps: int) -> tuple[tuple[float, float], ...]:
    """How far from the base toward the source each gradient is taken, and its weight in the sum over recipients.

    For the source, both the difference and the margin are the base's negated. So it gives the base's product, at its
    own points, and the two directions share all their points but the ends.
    """
    weights: Counter[float] = Counter()
    for recipient in recipients:
        # As steps from the donor to the recipient. A single step is EAP, whose gradient is on the recipient itself.
        for taken in [1] if steps == 1 else range(steps):
            weights[(steps - taken if recipient == "base" else taken) / steps] += 1
    return tuple((point, count / steps) for point, count in sorted(weights.items()))


def _comparisons(design: Design, item: Item, search: Circuit) -> list[Comparison]:
    """A pair's part in the scores. A divergence is from each recipient itself, and so has a comparison for each."""
    steps = search.steps
    base, source = item.tokens.values()
    if search.outcome.is_a_distance:
        points = tuple((taken / steps, 1 / steps) for taken in range(1, steps + 1))
        ends = [(base.prompt, source.prompt)[:: 1 if each == "base" else -1] for each in design.recipients]
        return [Comparison(own, donor, (), points, reference=own) for own, donor in ends]
    signs = measures.signs(design.task)
    margin = tuple((signs[read.name], read) for read in base.candidates)
    points = points_of(design.recipients, steps)
    return [Comparison(base.prompt, source.prompt, margin, points, isinstance(search.outcome, Probability))]
