"""Pack a job into a prefix tree, so that each distinct token in context is computed once.

The tree runs in three parts, each attending to the keys and values of those before it:

    stem      the leading tokens that every prompt shares, computed once for all jobs
    trunk     what else no patch can reach
    branches  a batch with one row for each site: the site and all that follows it

The branches run once unpatched, through every block. Each patched pass has exactly that shape, so
rounding cancels; it skips the blocks up to its first site and patches every row at once. A row may
hold several copies of its branch abreast, which share its ancestors and take a patch each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..job.edits import Formula, Operand
from ..job.prompts import Prompt, Span
from ..job.queries import Job, Query
from ..job.reads import Candidate, Capture, Distribution, Odds, Probe, Survey
from ..job.sites import Site
from .plan import Answer, Output, Plan, Step, Widths, inputs
from .wire import Branching, Slot

Row = tuple[int, ...]  # nodes in ascending order, which puts ancestors first
Key = tuple[Any, ...]  # names a set of edits


@dataclass
class Tree:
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

    def predicting(self, prompt: Prompt, candidate: Candidate) -> list[int]:
        """The nodes that predict a candidate's tokens. Its last token needs no node."""
        return self.path(prompt.followed_by(candidate.tokens[:-1]))[prompt.last :]

    def reach(self, query: Query, start: int = 0) -> set[int]:
        """The query's nodes, from an index of its prompt on."""
        continuations = (self.predicting(query.prompt, candidate) for candidate in query.candidates)
        return set(self.path(query.prompt)[start:]).union(*continuations)

    def ancestry(self) -> np.ndarray:
        """[i, j] is true where node j is node i or one of its ancestors."""
        matrix = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                matrix[node] |= matrix[parent]
        return matrix

    def identify(self, query: Query) -> Key:
        """A key for a query's edits, which is empty if it has none.

        It names nodes and not prompts, so queries that differ only after their sites share one patched pass.
        """
        keys = []
        for edit in query.edits:
            recipient = self.nodes(Span(query.prompt, edit.site.at))
            keys.append((edit.site, recipient, self._identify_operand(edit.change), edit.within))
        return tuple(keys)

    def _identify_operand(self, operand: Operand) -> Hashable:
        """The operand, with nodes in place of each span in it."""
        match operand:
            case Formula():
                return type(operand), *map(self._identify_operand, operand.operands.values())
            case Span():
                return self.nodes(operand)
            case _:
                return operand


@dataclass(frozen=True)
class _Patched:
    """Where one set of edits is made."""

    step: Step
    places: dict[int, int]  # the tree's nodes that it reaches, and the step's node for each
    norms: list[Output]


class _Planner:
    def __init__(self, job: Job, widths: Widths, windows: dict[str, int | None], cached: bool) -> None:
        self.tree, self.widths, self.windows = Tree(), widths, windows
        self.steps: list[Step] = []
        self.past: list[int] = []  # nodes whose keys and values the kernel holds, in its order
        self.home: dict[int, tuple[Step, int]] = {}  # where each node is computed unpatched
        self.patched: dict[Key, _Patched] = {}

        needed: set[int] = set()
        reached: dict[Key, set[int]] = {}
        examples: dict[Key, Query] = {}
        self.keys = [self.tree.identify(query) for query in job.queries]
        for query, key in zip(job.queries, self.keys, strict=True):
            needed |= self.tree.reach(query)
            if key:
                examples[key] = query
                start = min(edit.site.at[0] for edit in query.edits)
                reached.setdefault(key, set()).update(self.tree.reach(query, start))
                for span in (span for edit in query.edits for span in edit.sources):
                    needed.update(self.tree.path(span.prompt)[: span.at[-1] + 1])
        self.ancestry = self.tree.ancestry()
        row_of = {
            key: tuple(sorted(nodes)) if cached else self._with_ancestors(nodes) for key, nodes in reached.items()
        }
        rows = list(dict.fromkeys(row_of.values()))
        job = job if cached else replace(job, stem=0)

        tips = [*needed.difference(*rows), *(self.tree.parents[row[0]] for row in rows)]
        trunk = list(self._with_ancestors(tip for tip in tips if tip >= 0))
        stem = self.tree.path(job.queries[0].prompt)[: job.stem]
        if trunk[: len(stem)] != stem or any(self.tree.parents[n] < job.stem - 1 for n in trunk[job.stem :]):
            raise ValueError("a job's stem must be shared by all its prompts and end before every site")
        if stem:
            self._add([tuple(stem)], extends=True, stem=job.queries[0].prompt.tokens[: job.stem])
            for node in stem:  # its forward may be skipped, so nothing can be read from it
                del self.home[node]
        if trunk[job.stem :]:
            self._add([tuple(trunk[job.stem :])], extends=cached and bool(rows))
        if rows:
            self.base, how = self._add(rows, extends=False, abreast=job.abreast)
            self._add_patched(rows, row_of, examples, how, job.abreast)

    def _with_ancestors(self, nodes: Iterable[int]) -> Row:
        return tuple(np.flatnonzero(self.ancestry[list(nodes)].any(axis=0)).tolist())

    def _add(
        self, rows: list[Row], extends: bool, stem: tuple[int, ...] = (), abreast: int = 1
    ) -> tuple[Step, Branching]:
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
        tokens, positions = np.tile(tokens, abreast), np.tile(positions, abreast)
        visible = {kind: _side_by_side(mask, behind, abreast) for kind, mask in visible.items()}
        how = Branching(
            visible={kind: torch.from_numpy(mask)[:, None] for kind, mask in visible.items()},
            context=torch.from_numpy(context),
            resumes=None,
            origins=None,
            holds=[],
            extends=extends,
            stem=stem,
        )
        step = Step(len(self.steps), inputs(tokens, positions, np.ones_like(tokens)), how)
        self.steps.append(step)
        for r, row in reversed(list(enumerate(rows))):
            self.home.update({node: (step, r * length * abreast + i) for i, node in enumerate(row)})
        if extends:
            self.past.extend(rows[0])
        return step, how

    def _add_patched(
        self, rows: list[Row], row_of: dict[Key, Row], examples: dict[Key, Query], how: Branching, abreast: int
    ) -> None:
        length, numbers = max(map(len, rows)), {row: number for number, row in enumerate(rows)}
        used: Counter[tuple[int, Row]] = Counter()
        passes: dict[tuple[int, int], Step] = {}
        for key, query in examples.items():
            row, resumes = row_of[key], resumes_after(query)
            turn, copy = divmod(used[resumes, row], abreast)
            used[resumes, row] += 1
            if (resumes, turn) not in passes:
                own: Branching = {**how, "resumes": resumes if resumes >= 0 else None}
                passes[resumes, turn] = Step(len(self.steps), self.base.forward["inputs"], own)
                self.steps.append(passes[resumes, turn])
            step, path, start = (
                passes[resumes, turn],
                self.tree.path(query.prompt),
                (numbers[row] * abreast + copy) * length,
            )
            places = {node: start + index for index, node in enumerate(row)}
            norms = [step.write(e, [places[path[i]] for i in e.site.at], self._keep, self.widths) for e in query.edits]
            self.patched[key] = _Patched(step, places, norms)
        how["holds"] = sorted({resumes for resumes, _ in passes} - {-1})

    def _keep(self, site: Site, span: Span) -> list[Slot]:
        return [step.keep(site, at) for step, at in map(self.home.__getitem__, self.tree.nodes(span))]

    def answer(self, query: Query, key: Key) -> Answer:
        patched, path = self.patched.get(key), self.tree.path(query.prompt)
        found = Answer(norms=patched.norms if patched else [])

        def locate(node: int) -> tuple[Step, int]:
            return (patched.step, patched.places[node]) if patched and node in patched.places else self.home[node]

        def target(node: int, token: int, normalised: bool = True) -> Output:
            step, at = locate(node)
            return step.target(at, token, normalised)

        for read in query.reads:
            match read:
                case Candidate(name, tokens):
                    found.candidates[name] = [*map(target, self.tree.predicting(query.prompt, read), tokens)]
                case Probe(name, index, token):
                    found.probes[name] = target(path[index], token)
                case Odds(name, token, rival):
                    found.odds[name] = target(path[-1], token, False), target(path[-1], rival, False)
                case Distribution():
                    step, at = locate(path[-1])
                    found.summary = step.summary(at, self.base if patched else step)
                case Survey(start):
                    following = [*query.prompt.tokens[start + 1 :], None]
                    places = zip(map(locate, path[start:]), following, strict=True)
                    found.survey = [step.survey(at, token) for (step, at), token in places]
                case Capture(site):
                    found.states[site] = [step.send(site, at) for step, at in (self.home[path[i]] for i in site.at)]
        return found


def resumes_after(query: Query) -> int:
    """A block's attention and MLP lie before its output, so their pass resumes a block earlier."""
    return min(edit.site.layer - (edit.site.component != "residual") for edit in query.edits)


def _side_by_side(mask: np.ndarray, behind: int, copies: int) -> np.ndarray:
    """Each copy of a row sees the row's context, and itself."""
    own = np.kron(np.eye(copies, dtype=bool), mask[..., behind:])
    return np.concatenate([np.tile(mask[..., :behind], (1, copies, 1)), own], axis=-1)


def plan(job: Job, widths: Widths, windows: dict[str, int | None], cached: bool = True) -> Plan:
    """Unless `cached`, no keys and values pass between forwards, and each row repeats its ancestors."""
    planner = _Planner(job, widths, windows, cached)
    return Plan(planner.steps, [*map(planner.answer, job.queries, planner.keys)])
