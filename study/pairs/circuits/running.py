"""Run circuits on pairs, and give each recipient's margin."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import directions, values
from patchstudy.analysis.pairs.circuits.graph import AFTER_NORMS, MAX_EDGES, Graph
from patchstudy.analysis.pairs.tasks import ROLES
from patchstudy.analysis.spec.outcomes import Outcome
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.analysis.spec.units import EDGES
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.cells import Cells, Labels
from patchstudy.study.measure.scorer import Scorer
from patchstudy.traces.job.graph import Edges
from patchstudy.traces.job.queries import Query, rewired
from patchstudy.traces.job.reads import Read

from .. import prompts
from ..datasets import BASELINE, baseline_grid, framed, grid, with_weights
from ..design import Design
from ..passes import queries, readings
from ..passes.editor import OTHER, passes_of
from ..prompts import Item
from ..table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

PAIRS_IN_A_JOB = 4
Runner = Callable[[Item, str, tuple[Read, ...]], Query]  # runs one set on a recipient. Equal sets have equal ones.


def graph_of(checkpoint: Checkpoint) -> Graph:
    """A model's graph. Refuses a model that has none, or too large a one."""
    shape = checkpoint.graph
    graph = Graph(shape.blocks, shape.heads, shape.is_parallel)
    if graph.size > MAX_EDGES:
        raise Refusal(
            f"The graph of {checkpoint.source.location} has {graph.size:,} edges, over the limit of {MAX_EDGES:,} "
            "for a circuit. Use a smaller model, or follow single paths with --to."
        )
    return graph


def items_of(design: Design, pairs: Sequence[Pair], checkpoint: Checkpoint) -> list[Item]:
    """Tokenize these pairs, and refuse any whose two prompts cannot exchange their edges token for token."""
    graph_of(checkpoint)
    items = prompts.build(design, pairs, checkpoint)
    problems = []
    for item in items:
        base, source = item.tokens.values()
        if base.prompt.last != source.prompt.last:
            lengths = f"{len(base.prompt.tokens)} in the base and {len(source.prompt.tokens)} in the source"
            problems.append(f"{item.pair.name}: a circuit needs as many tokens in both prompts, and it has {lengths}")
        elif base.candidates != source.candidates:
            problems.append(f"{item.pair.name}: a circuit needs an answer to be the same tokens after both prompts")
    prompts.refuse(problems, len(items), checkpoint)
    return items


@dataclass(frozen=True)
class EdgeSet:
    """Runs one set of edges."""

    outside: Edges

    @classmethod
    def of(cls, graph: Graph, inside: np.ndarray) -> EdgeSet:
        return cls(Edges.of(graph.as_matrix(~inside)))

    def __call__(self, item: Item, recipient: str, reads: tuple[Read, ...]) -> Query:
        prompt = item.tokens[recipient].prompt
        return rewired(prompt, item.tokens[OTHER[recipient]].prompt.differing_from(prompt), reads, self.outside)


def graph_attrs(checkpoint: Checkpoint) -> dict[str, Any]:
    attrs = graph_of(checkpoint).attrs | {"graph_width": checkpoint.hidden_size}
    return attrs | ({AFTER_NORMS: 1} if checkpoint.layout["wiring"]["after_attention"] else {})


def margins(
    design: Design,
    scorer: Scorer,
    items: list[Item],
    circuits: Iterable[Runner],
    title: str,
    test: Circuit,
    only_odds: bool,
) -> tuple[xr.Dataset, np.ndarray]:
    """Run these sets, by a test's margin. Gives a result's frame, with its unpatched scores, and the margins.

    Those are (pair, condition, circuit), and NaN for a condition that is no recipient. With `only_odds`, the frame
    may lack `baseline_logp`.
    """
    outcome, runners = design.task.outcome(test.outcome), list(circuits)
    distinct = list(dict.fromkeys(runners))
    only_odds = only_odds and outcome.needs_only_odds

    def of_pair(item: Item) -> Iterator[tuple[Labels, Query]]:
        for direction, (_, recipient) in ROLES.items():
            prompt = item.tokens[recipient].prompt
            reads = readings.of_answers(item, recipient, only_odds) + readings.of_outcome(
                outcome, passes_of(item, []), recipient
            )
            labels = queries.labels_of(item.pair)
            yield labels | {"condition": recipient}, Query(prompt, reads)
            for number, runner in enumerate(distinct if direction in design.directions else []):
                yield labels | {"recipient": recipient, "circuit": number}, runner(item, recipient, reads)

    found = grid(items, recipient=design.conditions, circuit=range(len(distinct)))
    baseline, unpatched = baseline_grid(design, items), grid(items, condition=design.conditions)
    jobs = (items[start : start + PAIRS_IN_A_JOB] for start in range(0, len(items), PAIRS_IN_A_JOB))
    groups = (Cells(cell for item in job for cell in of_pair(item)) for job in jobs)
    for scores in scorer.stream(groups, math.ceil(len(items) / PAIRS_IN_A_JOB), title, packed=test.of != EDGES):
        if only_odds:
            unpatched.fill(queries.margins(scores))
        else:
            baseline.fill(queries.by_answer(scores.having("condition")))
        cells = []
        for labels, score in scores.having("recipient"):
            # A value rises toward the donor, and a margin toward the recipient.
            cells.append((labels, -readings.value(outcome, score, directions.to(labels["recipient"]))))
        found.fill(Cells(cells))

    attrs = graph_attrs(scorer.checkpoint) if test.of == EDGES else {}
    dataset = with_weights(design, framed(design, items, xr.Dataset(attrs=attrs), scorer))
    if only_odds:
        dataset["margin"] = unpatched.array(design.task.margin, "nats")
    else:
        dataset["baseline_logp"] = baseline.array(BASELINE, "nats")
        dataset["margin"] = values.margin(dataset)
    return dataset, found.data[..., [distinct.index(each) for each in runners]]


def as_margins(margins: np.ndarray, dims: tuple[str, ...], outcome: Outcome, of: str = "") -> xr.DataArray:
    """A result's variable for some of what `margins` gave. `of` ends its long name."""
    what = "−KL(the full model ‖ this pass)" if outcome.is_a_distance else "margin of the recipient's own answer"
    return labelled(xr.DataArray(margins, dims=("pair", "condition", *dims)), what + of, outcome.units)
