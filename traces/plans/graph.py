"""Plan the forwards that run paths and circuits, and those whose gradients score the edges.

A forward is one row, and needs no other: first the unpatched tokens that it takes anything from, and then a branch for
each query, from its first site on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..job.attribution import Comparison
from ..job.edits import Rewire
from ..job.graph import Receiver, Shape
from ..job.prompts import Prompt, Span
from ..job.queries import Job, Query
from ..job.sites import Site
from .answers import Location
from .on_a_tree import edits_of, give, scores_of
from .packing import Places, Windows, branching, in_window, places_of
from .plan import Answer, Keep, Plan, Step, Width, inputs
from .prefixes import Tree
from .wire import Attributing, Rewiring, Slot


class _Row:
    """Lays out a row: unpatched nodes of a tree, and then branches, each of which has its own copies of some nodes."""

    def __init__(self, tree: Tree, unpatched: set[int], branches: Sequence[set[int]], windows: Windows) -> None:
        ancestry = tree.ancestry()
        tips = [*unpatched, *(tree.parents[min(branch)] for branch in branches)]
        trunk = np.flatnonzero(ancestry[[tip for tip in tips if tip >= 0]].any(axis=0)).tolist()
        parts = [trunk, *map(sorted, branches)]
        nodes = np.array([node for part in parts for node in part])
        part_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        self.trunk, *self.branches = places_of(parts)

        # A node sees its ancestors in its own part and, of those that its part lacks, the trunk's.
        has = np.zeros((len(parts), len(ancestry)), bool)
        has[part_of, nodes] = True
        stands_in = (part_of == 0) & ~has[part_of][:, nodes]
        seen = ancestry[np.ix_(nodes, nodes)] & ((part_of == part_of[:, None]) | stands_in)
        depth = ancestry.sum(axis=1)[nodes]
        visible = {kind: (seen & in_window(kind, size, depth, depth))[None] for kind, size in windows.items()}
        self.branching = branching(visible, np.zeros((1, 0), np.int64))
        tokens, positions = np.array([tree.tokens, tree.positions])[:, None, nodes]
        self.inputs = inputs(tokens, positions, np.ones_like(tokens))


def _twins(tree: Tree, query: Query, other: Prompt, start: int) -> dict[int, int]:
    """For each of a query's nodes from token `start` on, the same token's node after another prompt of its length."""
    twins = dict(zip(tree.path(query.prompt)[start:], tree.path(other)[start:], strict=True))
    for candidate in query.candidates:
        twins.update(zip(tree.predicting(query.prompt, candidate), tree.predicting(other, candidate), strict=True))
    return twins


@dataclass(frozen=True)
class Planner:
    shape: Shape
    width: Width
    windows: Windows
    tokens: int  # in a row, unless one query needs more

    def plan(self, job: Job) -> Plan:
        """Plan a job whose queries are all on the graph."""
        steps: list[Step] = []
        answers: dict[Query, Answer] = {}
        for queries in self._rows_of(list(dict.fromkeys(job.queries))):
            step, found = self._step(len(steps), queries)
            steps.append(step)
            answers.update(zip(queries, found, strict=True))
        return Plan(steps, [answers[query] for query in job.queries])

    def _rows_of(self, queries: list[Query]) -> Iterator[list[Query]]:
        """Divide queries among rows, in order. A row also counts each prompt that its queries need."""
        row: list[Query] = []
        prompts: set[Prompt] = set()
        branch_tokens = 0
        for query in queries:
            needed = set(query.prompts)
            fed = sum(len(candidate.tokens) - 1 for candidate in query.candidates)
            length = len(query.prompt.tokens) - query.first_edited + fed
            if row and branch_tokens + length + sum(len(each.tokens) + fed for each in prompts | needed) > self.tokens:
                yield row
                row, prompts, branch_tokens = [], set(), 0
            row.append(query)
            prompts |= needed
            branch_tokens += length
        yield row

    def _step(self, number: int, queries: list[Query]) -> tuple[Step, list[Answer]]:
        """One forward, and where each of its queries' answers will be."""
        tree = Tree()
        branches = [tree.nodes_needed(query, query.first_edited) for query in queries]
        donors = [self._donors(tree, query) for query in queries]
        unpatched = {node for twins in donors for node in twins.values()}
        unpatched |= {node for query in queries for span in query.sources for node in tree.nodes(span)}
        unpatched |= {tree.path(reference)[-1] for query in queries for reference in query.references}
        row = _Row(tree, unpatched | tree.sources_of_given(), branches, self.windows)

        outside: dict[object, int] = {}  # the number of each distinct set of edges
        weights: list[np.ndarray] = []
        live: list[int] = []
        from_donor, circuit_of = [], []
        for query, places, twins in zip(queries, row.branches, donors, strict=True):
            key = tuple(
                edit.change.outside if isinstance(edit.change, Rewire) else (edit.site.point, edit.site.head, edit.to)
                for edit in query.edits
            )
            if key not in outside:
                outside[key] = len(weights)
                weights.append(self._outside(query))
            live += places.values()
            from_donor += [row.trunk[twins[node]] if twins else at for node, at in places.items()]
            circuit_of += [outside[key]] * len(places)
        how = Rewiring(
            branching=row.branching,
            live=live,
            donors=from_donor,
            outside=torch.from_numpy(np.stack(weights)),
            circuit_of=circuit_of,
            skips=not any(donors),  # a circuit computes every edge, so that the check with all of them tests something
            mlp_nodes={},
        )
        step = Step(number, row.inputs, how)

        def keep(site: Site, span: Span) -> list[Slot]:
            return [step.keep(site, row.trunk[node]) for node in tree.nodes(span)]

        for places in (row.trunk, *row.branches):
            give(tree, step, places, keep, self.width)
        answers = [
            self._answer(query, tree, step, places, row.trunk, keep)
            for query, places in zip(queries, row.branches, strict=True)
        ]
        if self.tokens and all(donors):
            how["mlp_nodes"] = dict(self._mlp_nodes(how, step.forward["reads"]["nodes"]))
        return step, answers

    def _mlp_nodes(self, how: Rewiring, read: list[int]) -> Iterator[tuple[int, tuple[list[int], list[int]]]]:
        """Where each block's MLP must run in a row of circuits. Elsewhere it takes its output on the donor.

        With no edge in, that is its own output. With no edge out, or in the last block at a token that nothing
        reads, its output is never used.
        """
        assert how["outside"] is not None
        inside, live = how["outside"].numpy() != 1, np.array(how["live"])
        for layer in range(self.shape.blocks):
            receiver, sender = self.shape.receiver(Receiver("mlp", layer)), self.shape.sender(Site(layer, (0,), "mlp"))
            feeding = sender - self.shape.heads * self.shape.is_parallel
            is_joined = inside[:, receiver, :feeding].any(axis=1) & inside[:, receiver + 1 :, sender].any(axis=1)
            is_needed = is_joined[how["circuit_of"]] & (np.isin(live, read) | (layer < self.shape.blocks - 1))
            if not is_needed.all():
                origins = np.concatenate([np.arange(live[0]), np.where(is_needed, live, how["donors"])])
                computed, taken_from = np.unique(origins, return_inverse=True)
                yield layer, (computed.tolist(), taken_from.tolist())

    def _donors(self, tree: Tree, query: Query) -> dict[int, int]:
        """For a circuit, the donor's node for each of the query's. A path has none."""
        change = query.edits[0].change
        return _twins(tree, query, change.donor.prompt, query.first_edited) if isinstance(change, Rewire) else {}

    def _outside(self, query: Query) -> np.ndarray:
        """The weight with which each edge carries its sender's other value."""
        weights = np.zeros(self.shape.size, np.float16)
        for edit in query.edits:
            if isinstance(edit.change, Rewire):
                return edit.change.outside.weights
            weights[[self.shape.receiver(receiver) for receiver in edit.to], self.shape.sender(edit.site)] = 1
        return weights

    def _answer(self, query: Query, tree: Tree, step: Step, places: Places, trunk: Places, keep: Keep) -> Answer:
        def locate(node: int) -> Location:
            return step, places[node] if node in places else trunk[node]

        answer = scores_of(query, tree, locate, lambda node: (step, trunk[node]))
        if query.edits[0].to:  # a path, all of whose edits have the same receivers. A circuit writes nothing.
            answer.norms = edits_of(query, tree, step, places, keep, self.width)
        return answer


def attributing(comparisons: Sequence[Comparison], windows: Windows) -> tuple[Step, Attributing]:
    """One forward for these comparisons. Each has a branch at both its prompts, and at each of its points between."""
    tree = Tree()
    queries = [Query(each.first, each.reads) for each in comparisons]
    twins = [_twins(tree, query, each.second, each.start) for query, each in zip(queries, comparisons, strict=True)]
    weights = [{0.0: 0.0, 1.0: 0.0} | dict(each.points) for each in comparisons]  # by point
    branches = [
        set(nodes.values()) if point == 1 else set(nodes)
        for nodes, by_point in zip(twins, weights, strict=True)
        for point in by_point
    ]
    row = _Row(tree, set(), branches, windows)
    rewiring = Rewiring(
        branching=row.branching, live=[], donors=[], outside=None, circuit_of=[], skips=False, mlp_nodes={}
    )
    how = Attributing(
        rewiring=rewiring,
        nodes=[],
        origins=[],
        toward_donor=[],
        margin=[],
        of_probabilities=comparisons[0].of_probabilities,
        divergences=[],
    )
    step = Step(0, row.inputs, how)

    laid_out = iter(row.branches)
    for comparison, query, nodes, by_point in zip(comparisons, queries, twins, weights, strict=True):
        places = {point: next(laid_out) for point in by_point}
        places[1.0] = {node: places[1.0][twin] for node, twin in nodes.items()}  # by the first prompt's nodes too
        origins = range(len(rewiring["live"]), len(rewiring["live"]) + len(nodes))
        rewiring["live"] += [places[0.0][node] for node in nodes]
        rewiring["donors"] += [places[1.0][node] for node in nodes]
        for point, weight in by_point.items():
            how["nodes"] += [places[point][node] for node in nodes]
            how["origins"] += origins
            how["toward_donor"] += [point % 1] * len(nodes)  # the second prompt's branch has its own tokens
            if weight and comparison.reference:
                last = tree.path(comparison.first)[-1]
                reference = places[0.0 if comparison.reference == comparison.first else 1.0][last]
                step.divergence(places[point][last], step.reference(reference))
                how["divergences"].append(-weight)
            elif weight:
                how["margin"] += _margin(comparison, query, tree, step, places[point], weight)
    step.forward["reads"]["normalised"] = not all(each.is_odds for each in comparisons)
    return step, how


def _margin(
    comparison: Comparison, query: Query, tree: Tree, step: Step, places: Places, weight: float
) -> list[tuple[float, list[list[int]]]]:
    """The terms of the weighted margin at one point, as `Attributing.margin` has them."""
    answer = scores_of(query, tree, lambda node: (step, places[node]))
    members = {name: [outputs] for name, outputs in answer.candidates.items()} | answer.sets
    return [
        (sign * weight, [[index for *_, index in outputs] for outputs in members[read.name]])
        for sign, read in comparison.margin
    ]
