"""Pack a job into a prefix tree, so that each distinct token in context is computed once.

The tree runs in three parts, each attending to the keys and values of those before it:

    stem      the leading tokens that every prompt shares, computed once for all jobs
    trunk     what else no patch can reach
    branches  a batch with one row for each site: the site and all that follows it

The branches run once unpatched, through every block. Each patched pass has exactly that shape, so
rounding cancels; it skips the blocks up to its first site and patches every row at once. A row may
hold several copies of its branch side by side, which share its ancestors and take a patch each.

A `packed` job is a map's, whose rows would be mostly padding. Its trunk is all that is
unpatched, and its patched passes resume from that, with their branches end to end in one row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ..job.prompts import Prompt, Span
from ..job.queries import Job, Query
from ..job.reads import Capture, Distribution, Survey
from ..job.sites import Site
from . import patterns
from .answers import Location
from .on_a_tree import attending, edits_of, give, scores_of
from .packing import Places, Windows, branching, in_rows, in_window, packed, places_of
from .plan import Answer, Output, Plan, Step, Width, inputs
from .prefixes import Key, Tree
from .wire import Branching, Slot

Row = tuple[int, ...]  # the tree's nodes in ascending order, which puts ancestors first
PACKED_TOKENS = 256  # in one pass of a packed job. More make larger products, but attention grows as their square.
PACKED_TOKENS_ON_A_GPU = 2048  # where a small forward takes as long as a large one


def plan(job: Job, width: Width, windows: Windows, cached: bool = True, pass_tokens: int = PACKED_TOKENS) -> Plan:
    """Plan a job. Unless `cached`, no keys and values pass between forwards, and each row repeats its ancestors."""
    return _Planner(job, width, windows, cached, pass_tokens).plan()


def resumes_after(query: Query) -> int:
    """The last block that a query's patched pass may skip, or -1 if there is none.

    A patch of a block's output skips that block too. Its other components lie before its output.
    """
    sites = [edit.site for edit in query.edits]
    return min(site.layer if site.component == "residual" else site.layer - 1 for site in sites)


@dataclass
class _Patch:
    """One set of edits, which several queries may share."""

    query: Query  # any of them
    reached: set[int]  # their nodes, from the first site on


@dataclass(frozen=True)
class _Patched:
    """Where one set of edits is made."""

    step: Step
    places: Places  # of the nodes that it reaches
    norms: list[Output]


class _Planner:
    def __init__(self, job: Job, width: Width, windows: Windows, cached: bool, pass_tokens: int) -> None:
        self.job = job
        self.width = width
        self.windows = windows
        self.cached = cached
        self.pass_tokens = pass_tokens
        self.tree = Tree()
        self.steps: list[Step] = []
        self.past: list[int] = []  # nodes whose keys and values the kernel holds, in its order
        self.unpatched: dict[int, tuple[Step, int]] = {}  # the step, and its node, that computes each node unpatched
        self.branch_of: dict[int, Places] = {}  # the row that it is read from there
        self.earliest: dict[int, Location] = {}  # as `unpatched`, in the first step that computes each
        self.patched: dict[Key, _Patched] = {}

    def plan(self) -> Plan:
        keys = [self.tree.edits_key(query) for query in self.job.queries]
        needed, patches = self._grow_tree(keys)
        self.ancestry = self.tree.ancestry()
        row_of = {key: self._row(patch) for key, patch in patches.items()}
        is_packed = self.job.packed and self.cached
        rows = [] if is_packed else list(dict.fromkeys(row_of.values()))

        stem, trunk = self._stem_and_trunk(needed, rows)
        if stem:
            self._add_stem(stem)
        if trunk:
            _, how = self._add_unpatched([trunk], extends=self.cached and bool(patches))
            if is_packed:
                self._add_packed(patches, row_of, how)
        if rows:
            self.branches, how = self._add_unpatched(rows, extends=False, copies=self.job.patches_per_row)
            self._add_patched(patches, row_of, rows, how)
        return Plan(self.steps, [self._answer(query, key) for query, key in zip(self.job.queries, keys, strict=True)])

    def _grow_tree(self, keys: list[Key]) -> tuple[set[int], dict[Key, _Patch]]:
        """Put every query in the tree. Gives the nodes that must be computed, and the distinct sets of edits."""
        needed: set[int] = set()
        patches: dict[Key, _Patch] = {}
        for query, key in zip(self.job.queries, keys, strict=True):
            needed |= self.tree.nodes_needed(query)
            for reference in query.references:
                needed.update(self.tree.path(reference))
            if not query.edits:
                continue
            patch = patches.setdefault(key, _Patch(query, set()))
            patch.reached |= self.tree.nodes_needed(query, query.first_edited)
            for span in query.sources:
                needed.update(self.tree.path(span.prompt)[: span.at[-1] + 1])
        return needed, patches

    def _row(self, patch: _Patch) -> Row:
        """The nodes that a patch's pass computes."""
        return tuple(sorted(patch.reached)) if self.cached else self._with_ancestors(patch.reached)

    def _with_ancestors(self, nodes: Iterable[int]) -> Row:
        return tuple(np.flatnonzero(self.ancestry[list(nodes)].any(axis=0)).tolist())

    def _stem_and_trunk(self, needed: set[int], rows: list[Row]) -> tuple[Row, Row]:
        """The nodes that run before the branches: those that no row has, and those that a row descends from.

        So do any that these, or a given edit, take a state or a distribution from.
        """
        tips = needed.difference(*rows) | {self.tree.parents[row[0]] for row in rows} | self.tree.sources_of_given()
        tips |= {self.tree.path(reference)[-1] for query in self.job.queries for reference in query.references}
        nodes = self._with_ancestors(tip for tip in tips if tip >= 0)
        length = self.job.stem if self.cached else 0
        stem = tuple(self.tree.path(self.job.queries[0].prompt)[:length])
        trunk = nodes[length:]
        is_shared = nodes[: len(stem)] == stem and all(self.tree.parents[node] >= length - 1 for node in trunk)
        if not is_shared or any(node in self.tree.given for node in stem):
            raise ValueError("a job's stem must be shared by all its prompts and end before every site")
        return stem, trunk

    def _add_stem(self, stem: Row) -> None:
        self._add_unpatched([stem], extends=True, stem=self.job.queries[0].prompt.tokens[: len(stem)])
        for node in stem:  # its forward may be skipped, so nothing can be read from it
            del self.unpatched[node]

    def _add_unpatched(
        self, rows: list[Row], extends: bool, stem: tuple[int, ...] = (), copies: int = 1
    ) -> tuple[Step, Branching]:
        """Add an unpatched step of these rows, each padded to the longest and then repeated `copies` times.

        `extends` and `stem` are as in `Branching`.
        """
        contexts = self._contexts(rows)
        length = max(map(len, rows))
        tokens, positions = np.zeros((2, len(rows), length), dtype=np.int64)
        context = np.zeros((len(rows), max(map(len, contexts))), dtype=np.int64)
        for number, (row, ancestors) in enumerate(zip(rows, contexts, strict=True)):
            tokens[number, : len(row)] = [self.tree.tokens[node] for node in row]
            positions[number, : len(row)] = [self.tree.positions[node] for node in row]
            context[number, : len(ancestors)] = ancestors
        tokens = np.tile(tokens, copies)
        positions = np.tile(positions, copies)

        how = branching(self._masks(rows, contexts, copies), context)
        how["extends"], how["stem"] = extends, stem
        step = Step(len(self.steps), inputs(tokens, positions, np.ones_like(tokens)), how)
        self._append(step)
        every_place = [_places(row, number * copies * length) for number, row in enumerate(rows)]
        for places in reversed(every_place):  # so that a node in several rows is read from the first
            self.unpatched.update({node: (step, at) for node, at in places.items()})
            self.branch_of.update(dict.fromkeys(places, places))
        self.earliest = self.unpatched | self.earliest
        for places in every_place:
            give(self.tree, step, places, self._keep_earliest, self.width)
        if extends:
            self.past.extend(rows[0])
        return step, how

    def _append(self, step: Step) -> None:
        step.past = self.past
        self.steps.append(step)

    def _contexts(self, rows: list[Row]) -> list[np.ndarray]:
        """For each row, its ancestors in earlier steps, as indices into `past`."""
        past = np.array(self.past, dtype=int)
        contexts = []
        for row in rows:
            is_ancestor = self.ancestry[np.ix_(np.array(row), past)].any(axis=0)
            # A row's nodes may also stand in the trunk, unpatched. It must not see those copies.
            contexts.append(np.flatnonzero(is_ancestor & ~np.isin(past, row)))
        return contexts

    def _masks(self, rows: list[Row], contexts: list[np.ndarray], copies: int) -> dict[str, np.ndarray]:
        """What each token may attend to, as `Branching.visible`: itself, and its ancestors within the window.

        Padding attends only to itself, and nothing attends to it.
        """
        past = np.array(self.past, dtype=int)
        length = max(map(len, rows))
        context_length = max(map(len, contexts))
        itself = np.eye(length, context_length + length, context_length, dtype=bool)
        visible = {kind: np.tile(itself, (len(rows), 1, 1)) for kind in self.windows}
        depth = self.ancestry.sum(axis=1)
        for number, (row, context) in enumerate(zip(rows, contexts, strict=True)):
            attended = [*past[context], *row]
            columns = [*range(len(context)), *range(context_length, context_length + len(row))]
            for kind, window in self.windows.items():
                seen = self.ancestry[np.ix_(row, attended)] & in_window(kind, window, depth[list(row)], depth[attended])
                visible[kind][number][: len(row), columns] = seen
        return {kind: _side_by_side(mask, context_length, copies) for kind, mask in visible.items()}

    def _add_patched(self, patches: dict[Key, _Patch], row_of: dict[Key, Row], rows: list[Row], how: Branching) -> None:
        """Add the patched passes, which have the shape of the branches' unpatched step.

        `how` holds that step's branching. Patches that resume after the same block share a pass, each in a copy of
        its row. When a row's copies are used up, its next patch goes to the next pass.
        """
        copies = self.job.patches_per_row
        length = max(map(len, rows))
        row_numbers = {row: number for number, row in enumerate(rows)}
        placed: Counter[tuple[int, Row]] = Counter()
        passes: dict[tuple[int, int], Step] = {}
        for key, patch in patches.items():
            row = row_of[key]
            resumes = resumes_after(patch.query)
            turn, copy = divmod(placed[resumes, row], copies)
            placed[resumes, row] += 1
            if (resumes, turn) not in passes:
                resuming: Branching = {**how, "resumes": resumes if resumes >= 0 else None}
                passes[resumes, turn] = Step(len(self.steps), self.branches.forward["inputs"], resuming)
                self._append(passes[resumes, turn])
            places = _places(row, (row_numbers[row] * copies + copy) * length)
            self.patched[key] = self._write(patch.query, passes[resumes, turn], places)
        how["holds"] = sorted({resumes for resumes, _ in passes} - {-1})

    def _add_packed(self, patches: dict[Key, _Patch], row_of: dict[Key, Row], trunk: Branching) -> None:
        """Add a packed job's patched passes. `trunk` is the branching of the step that they resume from."""
        by_block: dict[int, list[Key]] = {}  # that they resume after
        for key, patch in patches.items():
            by_block.setdefault(resumes_after(patch.query), []).append(key)
        trunk["holds"] = sorted(by_block.keys() - {-1})

        shape_of = cache(partial(packed, self.tree, self.ancestry, self.windows, self.past))  # most blocks' are alike
        for resumes, alike in by_block.items():
            for keys in in_rows(alike, lambda key: len(row_of[key]), self.pass_tokens):
                rows = tuple(row_of[key] for key in keys)
                arguments, how = shape_of(rows)
                origins = [self.unpatched[node][1] for row in rows for node in row]
                resuming: Branching = {**how, "resumes": resumes if resumes >= 0 else None, "origins": origins}
                step = Step(len(self.steps), arguments, resuming)
                self._append(step)
                for key, places in zip(keys, places_of(rows), strict=True):
                    self.patched[key] = self._write(patches[key].query, step, places)

    def _write(self, query: Query, step: Step, places: Places) -> _Patched:
        give(self.tree, step, places, self._keep_earliest, self.width)
        return _Patched(step, places, edits_of(query, self.tree, step, places, self._keep, self.width))

    def _keep(self, site: Site, span: Span) -> list[Slot]:
        if site.component == "pattern":
            return [patterns.keep(site, self._attending(span.prompt), index) for index in span.at]
        places = [self.unpatched[node] for node in self.tree.nodes(span)]
        return [step.keep(site, at) for step, at in places]

    def _attending(self, prompt: Prompt) -> patterns.Attending:
        """For a prompt's tokens, unpatched."""
        path = self.tree.path(prompt)
        return lambda index: attending(
            self.tree, self.unpatched[path[index]][0], self.branch_of[path[index]], path[index]
        )

    def _keep_earliest(self, site: Site, span: Span) -> list[Slot]:
        """As `_keep`, so that every step makes a given edit from the very same states."""
        places = [self.earliest[node] for node in self.tree.nodes(span)]
        return [step.keep(site, at) for step, at in places]

    def _answer(self, query: Query, key: Key) -> Answer:
        """Ask for each of a query's reads: in its patched pass where that reaches, and elsewhere unpatched."""
        patched = self.patched.get(key)
        path = self.tree.path(query.prompt)

        def locate(node: int) -> tuple[Step, int]:
            if patched and node in patched.places:
                return patched.step, patched.places[node]
            return self.unpatched[node]

        answer = scores_of(query, self.tree, locate, self.earliest.__getitem__)
        answer.norms = patched.norms if patched else []
        for read in query.reads:
            match read:
                case Distribution():
                    step, at = locate(path[-1])
                    answer.summary = step.summary(at, self.branches if patched else step)
                case Survey(start):
                    following = [*query.prompt.tokens[start + 1 :], None]
                    surveyed = zip(map(locate, path[start:]), following, strict=True)
                    answer.survey = [step.survey(at, token) for (step, at), token in surveyed]
                case Capture(site):
                    places = [self.unpatched[path[index]] for index in site.at]
                    answer.states[site] = [step.send(site, at) for step, at in places]
        if not query.edits:
            patterns.add_reads(query, answer, self._attending(query.prompt))
        return answer


def _places(row: Row, start: int) -> Places:
    return {node: at for at, node in enumerate(row, start)}


def _side_by_side(mask: np.ndarray, context_length: int, copies: int) -> np.ndarray:
    """The mask for several copies of each row. A copy sees the row's context and itself, and no other copy."""
    of_context = np.tile(mask[..., :context_length], (1, copies, 1))
    of_itself = np.kron(np.eye(copies, dtype=bool), mask[..., context_length:])
    return np.concatenate([of_context, of_itself], axis=-1)
