"""Plan the forwards of DAS and of screening: one unpatched trunk, and patched passes that branch from it.

A pass is one row with no padding. It holds every example that resumes after the same block, from its first site on.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..job.prompts import Span
from ..job.queries import Query
from ..job.sites import Site
from ..plans.on_a_tree import edits_of, give, scores_of
from ..plans.packing import Places, Windows, packed, places_of
from ..plans.plan import Answer, Plan, Step, Width
from ..plans.prefixes import Tree
from ..plans.tree import resumes_after
from ..plans.wire import Slot


class Trunk:
    """The unpatched forward over every prompt of some queries, each of which has edits.

    `step` is that forward. `plan` gives the patched passes for any of those queries.
    """

    def __init__(self, queries: Iterable[Query], width: Width, windows: Windows) -> None:
        self.tree = Tree()
        self.width = width
        self.windows = windows
        sources: dict[tuple[Site, Span], None] = {}  # a set that keeps its order
        resumed_after = set()
        for query in queries:
            self.branch(query)
            resumed_after.add(resumes_after(query))
            for edit in query.edits:
                for span in edit.sources:
                    sources[edit.site, span] = None
        for _, span in sources:
            self.tree.path(span.prompt)
        self.ancestry = self.tree.ancestry()
        every_node = list(range(len(self.ancestry)))
        self.step = self._step(0, [every_node], extends=True, holds=sorted(resumed_after - {-1}))
        give(self.tree, self.step, {node: node for node in every_node}, self._keep, width)
        for site, span in sources:
            self._keep(site, span)

    def plan(self, queries: Sequence[Query]) -> Plan:
        """Plan one pass for each block that some of these queries resume after."""
        passes: dict[int, list[int]] = {}
        for index, query in enumerate(queries):
            passes.setdefault(resumes_after(query), []).append(index)
        steps: list[Step] = []
        answers = {}
        for resumes, together in passes.items():
            branches = [self.branch(queries[index]) for index in together]
            step = self._step(len(steps), branches, extends=False, holds=[], resumes=resumes)
            steps.append(step)
            for index, places in zip(together, places_of(branches), strict=True):
                answers[index] = self._answer(queries[index], step, places)
        return Plan(steps, [answers[index] for index in range(len(queries))])

    def _answer(self, query: Query, step: Step, places: Places) -> Answer:
        """Make a query's edits, and its reads, in a pass."""
        give(self.tree, step, places, self._keep, self.width)
        answer = scores_of(query, self.tree, lambda node: (step, places[node]))
        answer.norms = edits_of(query, self.tree, step, places, self._keep, self.width)
        return answer

    def branch(self, query: Query) -> list[int]:
        """A query's nodes, from its first site to those that predict its candidates' last tokens."""
        return sorted(self.tree.nodes_needed(query, query.first_edited))

    def _keep(self, site: Site, span: Span) -> list[Slot]:
        return [self.step.keep(site, node) for node in self.tree.nodes(span)]

    def _step(self, number: int, branches: list[list[int]], extends: bool, holds: list[int], resumes: int = -1) -> Step:
        """A forward of these branches, end to end. Each sees itself, and the trunk's copies of what comes before it."""
        arguments, how = packed(self.tree, self.ancestry, self.windows, range(len(self.ancestry)), branches)
        how["resumes"] = resumes if resumes >= 0 else None
        how["origins"] = [node for branch in branches for node in branch]
        how["holds"] = holds
        how["extends"] = extends
        step = Step(number, arguments, how)
        step.past = range(len(self.ancestry))
        return step
