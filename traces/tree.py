"""Pack a job into a prefix tree, so that each distinct token in context is computed once.

The tree runs in three parts, each attending to the keys and values of those before it:

    stem      the leading tokens that every prompt shares, computed once for all jobs
    trunk     what else no patch can reach
    branches  a batch with one row for each site: the site and all that follows it

The branches run once unpatched, through every block. Each patched pass has exactly that shape, so
rounding cancels; it skips the blocks up to its layer and patches every row at once.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .job import Job, Patch, Prompt, Query, Span
from .plan import Answer, Output, Plan, Slot, Step

Row = tuple[int, ...]  # nodes in ascending order, which puts ancestors first


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    _children: dict[tuple[int, int, int], int] = field(default_factory=dict)
    _paths: dict[Prompt, list[int]] = field(default_factory=dict)

    def path(self, prompt: Prompt) -> list[int]:
        if prompt not in self._paths:
            node, path = -1, []
            for token, position in zip(prompt.tokens, prompt.positions, strict=True):
                parent, node = node, self._children.setdefault((node, token, position), len(self.tokens))
                if node == len(self.tokens):
                    self.tokens.append(token)
                    self.positions.append(position)
                    self.parents.append(parent)
                path.append(node)
            self._paths[prompt] = path
        return self._paths[prompt]

    def nodes(self, span: Span) -> Row:
        path = self.path(span.prompt)
        return tuple(path[index] for index in span.at)

    def continuations(self, query: Query) -> list[list[int]]:
        """For each candidate, the nodes that predict its tokens. Its last token needs no node."""
        last = len(query.prompt.tokens) - 1
        return [self.path(query.prompt.followed_by(tokens[:-1]))[last:] for tokens in query.candidates]

    def reach(self, query: Query, start: int = 0) -> set[int]:
        """The query's nodes, from an index of its prompt on."""
        return set(self.path(query.prompt)[start:]).union(*self.continuations(query))

    def ancestry(self) -> np.ndarray:
        """[i, j] is true where node j is node i or one of its ancestors."""
        matrix = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                matrix[node] |= matrix[parent]
        return matrix

    def identify(self, prompt: Prompt, patch: Patch) -> tuple[Any, ...]:
        """Queries that share their prefix through the site share one edit."""
        toward = self.nodes(patch.toward) if isinstance(patch.toward, Span) else patch.toward
        return patch.layer, self.nodes(Span(prompt, patch.at)), self.nodes(patch.donor), toward


class _Planner:
    def __init__(self, job: Job, width: int, windows: dict[str, int | None]) -> None:
        self.tree, self.width, self.windows = _Tree(), width, windows
        self.steps: list[Step] = []
        self.past: list[int] = []  # nodes whose keys and values the kernel holds, in its order
        self.home: dict[int, tuple[Step, int]] = {}  # where each node is computed unpatched
        self.edits: dict[tuple[Any, ...], tuple[Output, dict[int, int]]] = {}

        needed: set[int] = set()
        reached: dict[tuple[Any, ...], set[int]] = {}
        patched: dict[tuple[Any, ...], Patch] = {}
        for query in job.queries:
            needed |= self.tree.reach(query)
            if patch := query.patch:
                key = self.tree.identify(query.prompt, patch)
                patched[key] = patch
                reached.setdefault(key, set()).update(self.tree.reach(query, patch.at[0]))
                for span in patch.sources:
                    needed.update(self.tree.path(span.prompt)[: span.at[-1] + 1])
        row_of = {key: tuple(sorted(nodes)) for key, nodes in reached.items()}
        rows = list(dict.fromkeys(row_of.values()))
        self.ancestry = self.tree.ancestry()

        tips = [*needed.difference(*rows), *(self.tree.parents[row[0]] for row in rows)]
        trunk = np.flatnonzero(self.ancestry[[tip for tip in tips if tip >= 0]].any(axis=0)).tolist()
        stem = self.tree.path(job.queries[0].prompt)[: job.stem]
        if trunk[: len(stem)] != stem or any(self.tree.parents[n] < job.stem - 1 for n in trunk[job.stem :]):
            raise ValueError("a job's stem must be shared by all its prompts and end before every site")
        if stem:
            self._add([tuple(stem)], extends_past=True).stem = job.queries[0].prompt.tokens[: job.stem]
        if trunk[job.stem :]:
            self._add([tuple(trunk[job.stem :])], extends_past=bool(rows))
        if rows:
            self.base = self._add(rows, extends_past=False)
            self._add_patched(rows, row_of, patched)

    def _add(self, rows: list[Row], extends_past: bool) -> Step:
        """An unpatched step. Padding attends only to itself, and nothing attends to it."""
        past = np.array(self.past, dtype=int)
        # A row's own nodes may also stand in the trunk, unpatched; it must not see those copies.
        contexts = [
            np.flatnonzero(self.ancestry[np.ix_(np.array(row), past)].any(axis=0) & ~np.isin(past, row)) for row in rows
        ]
        length, behind = max(map(len, rows)), max(map(len, contexts))
        tokens, positions = np.zeros((2, len(rows), length), dtype=np.int64)
        context = np.zeros((len(rows), behind), dtype=np.int64)
        itself = np.eye(length, behind + length, behind, dtype=bool)
        visible = {kind: np.tile(itself, (len(rows), 1, 1)) for kind in self.windows}
        depth = self.ancestry.sum(axis=1)
        for r, (row, own) in enumerate(zip(rows, contexts, strict=True)):
            tokens[r, : len(row)] = [self.tree.tokens[node] for node in row]
            positions[r, : len(row)] = [self.tree.positions[node] for node in row]
            context[r, : len(own)] = own
            keys = [*past[own], *row]
            columns = [*range(len(own)), *range(behind, behind + len(row))]
            # A sliding window counts tokens along a sequence, not position ids.
            distance = depth[list(row), None] - depth[keys]
            for kind, window in self.windows.items():
                seen = self.ancestry[np.ix_(row, keys)] & (distance < (window or np.inf))
                visible[kind][r][: len(row), columns] = seen
        step = Step(
            len(self.steps),
            torch.from_numpy(tokens),
            torch.from_numpy(positions),
            real=torch.ones(tokens.shape, dtype=torch.long),
            visible={kind: torch.from_numpy(mask)[:, None] for kind, mask in visible.items()},
            context=torch.from_numpy(context),
            extends_past=extends_past,
        )
        self.steps.append(step)
        for r, row in reversed(list(enumerate(rows))):
            self.home.update({node: (step, r * length + i) for i, node in enumerate(row)})
        if extends_past:
            self.past.extend(rows[0])
        return step

    def _add_patched(self, rows: list[Row], row_of: dict[Any, Row], patched: dict[Any, Patch]) -> None:
        base, length = self.base, self.base.tokens.shape[1]
        places = {row: {node: r * length + i for i, node in enumerate(row)} for r, row in enumerate(rows)}
        used: Counter[tuple[int, Row]] = Counter()
        passes: dict[tuple[int, int], Step] = {}
        for key, patch in patched.items():
            row, layer = row_of[key], patch.layer
            turn = layer, used[layer, row]
            used[layer, row] += 1
            if turn not in passes:
                shape = {name: getattr(base, name) for name in ("tokens", "positions", "real", "visible", "context")}
                passes[turn] = Step(len(self.steps), **shape)
                self.steps.append(passes[turn])

            def slots(span: Span, layer: int = layer) -> list[Slot]:
                return [step.keep(layer, at) for step, at in map(self.home.__getitem__, self.tree.nodes(span))]

            site = [places[row][node] for node in key[1]]
            self.edits[key] = passes[turn].edit(patch, site, slots, self.width), places[row]
        base.resume = sorted({layer for layer, _ in passes})

    def answer(self, query: Query) -> Answer:
        found, places = Answer(), dict[int, int]()
        if query.patch:
            found.edit, places = self.edits[self.tree.identify(query.prompt, query.patch)]

        def locate(node: int) -> tuple[Step, int]:
            step, at = (found.edit[0], places[node]) if found.edit and node in places else self.home[node]
            if step.stem:
                raise ValueError("nothing may be read inside a job's stem")
            return step, at

        def target(node: int, token: int) -> Output:
            step, at = locate(node)
            return step.target(at, token)

        path = self.tree.path(query.prompt)
        found.probes = [target(path[index], token) for index, token in query.probes]
        for nodes, tokens in zip(self.tree.continuations(query), query.candidates, strict=True):
            found.candidates.append([target(*pair) for pair in zip(nodes, tokens, strict=True)])
        if query.distribution:
            step, at = locate(path[-1])
            found.summary = step.summary(at, self.base if query.patch else step)
        step, at = self.home[path[-1]]
        found.states = [step.send(layer, at) for layer in query.capture]
        return found


def plan(job: Job, width: int, windows: dict[str, int | None]) -> Plan:
    """`windows` gives the attention window of each layer type, None where there is no limit."""
    planner = _Planner(job, width, windows)
    return Plan(planner.steps, [planner.answer(query) for query in job.queries])
