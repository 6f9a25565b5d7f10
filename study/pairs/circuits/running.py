"""Run circuits on pairs, and give each recipient's margin."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import directions, values
from patchstudy.analysis.pairs.circuits.graph import AFTER_NORMS, MAX_EDGES, Graph
from patchstudy.analysis.pairs.tasks import ROLES
from patchstudy.analysis.spec.outcomes import Outcome
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.cells import Cells, Labels
from patchstudy.study.measure.scorer import Scorer
from patchstudy.traces.job.graph import Edges
from patchstudy.traces.job.queries import Query, rewired

from .. import prompts
from ..datasets import BASELINE, baseline_grid, framed, grid, with_weights
from ..design import Design
from ..passes import queries, readings
from ..passes.editor import passes_of
from ..prompts import Item
from ..table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

PAIRS_IN_A_JOB = 4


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


def margins(
    design: Design,
    scorer: Scorer,
    items: list[Item],
    circuits: Sequence[np.ndarray],
    title: str,
    outcome: Outcome,
    only_odds: bool,
) -> tuple[xr.Dataset, np.ndarray]:
    """Run these sets of edges. Gives a result's frame, with its unpatched scores, and the margins.

    Those are (pair, condition, circuit), and NaN for a condition that is no recipient. With `only_odds`, the frame
    may lack `baseline_logp`.
    """
    graph, outcome = graph_of(scorer.checkpoint), design.task.outcome(outcome)
    outsides = [Edges.of(graph.as_matrix(~inside)) for inside in circuits]
    distinct = list(dict.fromkeys(outsides))
    only_odds = only_odds and outcome.needs_only_odds

    def of_pair(item: Item) -> Iterator[tuple[Labels, Query]]:
        for direction, (donor, recipient) in ROLES.items():
            prompt = item.tokens[recipient].prompt
            reads = readings.of_answers(item, recipient, only_odds) + readings.of_outcome(
                outcome, passes_of(item, []), recipient
            )
            labels = queries.labels_of(item.pair)
            yield labels | {"condition": recipient}, Query(prompt, reads)
            span = item.tokens[donor].prompt.differing_from(prompt)
            for number, outside in enumerate(distinct if direction in design.directions else []):
                yield labels | {"recipient": recipient, "circuit": number}, rewired(prompt, span, reads, outside)

    found = grid(items, recipient=design.conditions, circuit=range(len(distinct)))
    baseline, unpatched = baseline_grid(design, items), grid(items, condition=design.conditions)
    jobs = (items[start : start + PAIRS_IN_A_JOB] for start in range(0, len(items), PAIRS_IN_A_JOB))
    groups = (Cells(cell for item in job for cell in of_pair(item)) for job in jobs)
    for scores in scorer.stream(groups, math.ceil(len(items) / PAIRS_IN_A_JOB), title):
        if only_odds:
            unpatched.fill(queries.margins(scores))
        else:
            baseline.fill(queries.by_answer(scores.having("condition")))
        cells = []
        for labels, score in scores.having("recipient"):
            # A value rises toward the donor, and a margin toward the recipient.
            cells.append((labels, -readings.value(outcome, score, directions.to(labels["recipient"]))))
        found.fill(Cells(cells))

    attrs = graph.attrs | {"graph_width": scorer.checkpoint.hidden_size}
    if scorer.checkpoint.layout["wiring"]["after_attention"]:
        attrs[AFTER_NORMS] = 1
    dataset = with_weights(design, framed(design, items, xr.Dataset(attrs=attrs), scorer))
    if only_odds:
        dataset["margin"] = unpatched.array(design.task.margin, "nats")
    else:
        dataset["baseline_logp"] = baseline.array(BASELINE, "nats")
        dataset["margin"] = values.margin(dataset)
    return dataset, found.data[..., [distinct.index(each) for each in outsides]]


def as_margins(margins: np.ndarray, dims: tuple[str, ...], outcome: Outcome, of: str = "") -> xr.DataArray:
    """A result's variable for some of what `margins` gave. `of` ends its long name."""
    what = "−KL(the full model ‖ this pass)" if outcome.is_a_distance else "margin of the recipient's own answer"
    return labelled(xr.DataArray(margins, dims=("pair", "condition", *dims)), what + of, outcome.units)
