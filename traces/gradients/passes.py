"""Plan the forwards of DAS: one unpatched trunk for several steps, and patched passes that branch from it.

A pass is one row with no padding. It holds every example that resumes after the same block, from its first site on.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..job.prompts import Span
from ..job.queries import Query
from ..job.sites import Site
from ..plans.plan import Answer, Plan, Step, Widths, inputs
from ..plans.tree import Tree, resumes_after
from ..plans.wire import Branching, Slot


class Trunk:
    """Of every prompt in these queries, each of which has edits and one candidate."""

    def __init__(self, queries: Iterable[Query], widths: Widths, windows: dict[str, int | None]) -> None:
        self.tree, self.widths, self.windows = Tree(), widths, windows
        donors: dict[tuple[Site, Span], None] = {}
        holds = set()
        for query in queries:
            self._branch(query)
            holds.add(resumes_after(query))
            donors |= {(edit.site, span): None for edit in query.edits for span in edit.sources}
        for _, donor in donors:
            self.tree.path(donor.prompt)
        self.ancestry = self.tree.ancestry()
        self.depth = self.ancestry.sum(axis=1)
        self.step = self._step(0, [[*range(len(self.depth))]], extends=True, holds=sorted(holds - {-1}))
        for site, donor in donors:
            self._keep(site, donor)

    def _branch(self, query: Query) -> list[int]:
        whole = query.prompt.followed_by(query.candidates[0].tokens[:-1])
        return self.tree.path(whole)[min(edit.site.at[0] for edit in query.edits) :]

    def _keep(self, site: Site, span: Span) -> list[Slot]:
        return [self.step.keep(site, node) for node in self.tree.nodes(span)]

    def _step(self, number: int, branches: list[list[int]], extends: bool, holds: list[int], resumes: int = -1) -> Step:
        """Each branch sees itself, and the trunk's copies of what comes before it."""
        nodes = np.concatenate(branches)
        branch = np.repeat(np.arange(len(branches)), [*map(len, branches)])
        first = self.depth[[own[0] for own in branches]][branch]
        before = self.ancestry[nodes] & (self.depth < first[:, None])
        context = np.flatnonzero(before.any(axis=0))
        seen = np.hstack([before[:, context], self.ancestry[np.ix_(nodes, nodes)] & (branch == branch[:, None])])
        distance = self.depth[nodes, None] - self.depth[[*context, *nodes]]
        how = Branching(
            visible={
                kind: torch.from_numpy(seen & (distance < (window or np.inf)))[None, None]
                for kind, window in self.windows.items()
            },
            context=torch.from_numpy(context)[None],
            resumes=resumes if resumes >= 0 else None,
            origins=nodes.tolist(),
            holds=holds,
            extends=extends,
            stem=(),
        )
        tokens, positions = np.array([self.tree.tokens, self.tree.positions])[:, None, nodes]
        return Step(number, inputs(tokens, positions, np.ones_like(tokens)), how)

    def plan(self, queries: Sequence[Query]) -> Plan:
        passes: dict[int, list[Query]] = {}
        for query in queries:
            passes.setdefault(resumes_after(query), []).append(query)
        steps: list[Step] = []
        answers = {}
        for resumes, own in passes.items():
            branches, end = [*map(self._branch, own)], 0
            steps.append(step := self._step(len(steps), branches, extends=False, holds=[], resumes=resumes))
            for query, branch in zip(own, branches, strict=True):
                [answer], end = query.candidates, end + len(branch)
                last = end - len(answer.tokens)  # the prompt's last token, among the pass's nodes
                places = [[last - query.prompt.last + index for index in edit.site.at] for edit in query.edits]
                answers[query] = Answer(
                    candidates={answer.name: [step.target(at, token) for at, token in enumerate(answer.tokens, last)]},
                    norms=[
                        step.write(*each, self._keep, self.widths) for each in zip(query.edits, places, strict=True)
                    ],
                )
        return Plan(steps, [answers[query] for query in queries])
