"""Distributed alignment search (Geiger et al. 2024): train subspaces through a frozen model, many fits at once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .. import kernel
from ..engine import Engine
from ..job.edits import Basis, BasisInTraining, Edit, Swap
from ..job.fits import Example, Fit
from ..job.prompts import Span
from ..job.queries import Job, Query
from ..job.reads import Candidate
from ..job.scores import Score
from ..plans import literal
from ..plans.tree import Tree
from .passes import Trunk

WARM_UP = 0.1  # of the steps
TRUNK_TOKENS = 512  # past which attention over a trunk, which grows as their square, costs more than sharing saves
LESSON_SIZE = 8_000  # see `_size`. It bounds what one backward pass holds in memory.


class Training:
    """Adam on unconstrained columns, which QR makes orthonormal. The fits share passes, but no gradient."""

    def __init__(
        self, engine: Engine, method: str, fits: Sequence[Fit], rate: float, saved: dict[str, Any] | None
    ) -> None:
        self.engine, self.method, self.fits, self.rate = engine, method, fits, rate
        self.layout = {**engine.checkpoint.layout, "dtype": engine.numerics.dtype, "head_rows": False}
        starts = [torch.from_numpy(start.columns) for fit in fits for start in fit.starts]
        self.widths = [*map(len, starts)]
        self.firsts = [
            0,
            *itertools.accumulate(len(fit.places) for fit in fits),
        ]  # the number of each fit's first basis
        live = [n for n, fit in enumerate(fits) if any(self._moves(fit, e) for batch in fit.batches for e in batch)]
        self.live = sorted(live, key=lambda number: min(place.point for place in fits[number].places))
        # A head's columns are padded with zeros, which get no gradient.
        weights = torch.from_numpy(saved["weights"]) if saved else torch.nn.utils.rnn.pad_sequence(starts, True)
        self.weights = weights.requires_grad_()
        self.adam = torch.optim.Adam([self.weights])
        self.step, self.loss = 0, np.full((len(fits), len(fits[0].batches)), np.nan)
        if saved:
            self.adam.state[self.weights] = {key: torch.tensor(saved[key]) for key in ("step", "exp_avg", "exp_avg_sq")}
            self.step, self.loss = int(saved["step"]), saved["loss"]

    def state(self) -> dict[str, Any]:
        moments = {key: value.numpy() for key, value in self.adam.state[self.weights].items()}
        return moments | {"weights": self.weights.detach().numpy(), "loss": self.loss}

    def columns(self) -> list[list[np.ndarray]]:
        padded = torch.linalg.qr(self.weights.detach()).Q.numpy()
        every = [own[:width] for own, width in zip(padded, self.widths, strict=True)]
        return [every[start:stop] for start, stop in itertools.pairwise(self.firsts)]

    def steps(self) -> Iterator[dict[Query, Score]]:
        """Take each remaining step. Each gives the scores of its best fit, for a cross-check."""
        for steps in self._stretches():
            if self.step not in steps:
                continue
            trunk = memory = None
            if self.method == "tree" and self.live:
                model, queries = self.engine.checkpoint, (query for step in steps for _, query in self._queries(step))
                trunk = Trunk(queries, model.widths, model.windows)
                memory = self.engine.call("tree", kernel.run_trunk, self.layout, trunk.step.forward, trunk.step.how)
            while self.step in steps:
                yield self._take_step(trunk, memory)

    def _stretches(self) -> Iterator[range]:
        """Steps that share a trunk. They never depend on where a run resumed, so that it rounds alike."""
        tree, start, steps = Tree(), 0, self.loss.shape[1]
        for step in range(steps):
            for example in {each for number in self.live for each in self.fits[number].batches[step]}:
                tree.path(example.recipient[0].prompt)
                tree.path(example.donor[0].prompt)
            if len(tree.tokens) > TRUNK_TOKENS or step == steps - 1:
                yield range(start, step + 1)
                tree, start = Tree(), step + 1

    def _moves(self, fit: Fit, example: Example) -> bool:
        """Not if the prompts are the same up to each site, or if no block carries the site to the answer."""

        def upto(span: Span) -> tuple[Any, ...]:
            return span.prompt.tokens[: span.at[-1] + 1], span.prompt.positions[: span.at[-1] + 1]

        last = self.engine.checkpoint.blocks - 1
        return any(
            upto(own) != upto(donor) and (place.layer < last or own.at[-1] == own.prompt.last)
            for place, own, donor in zip(fit.places, example.recipient, example.donor, strict=True)
        )

    def _queries(self, step: int) -> Iterator[tuple[int, Query]]:
        for number in self.live:
            for example in self.fits[number].batches[step]:
                spans = enumerate(zip(self.fits[number].places, example.recipient, example.donor, strict=True))
                edits = tuple(
                    Edit(replace(place, at=own.at), Swap(donor), BasisInTraining(self.firsts[number] + index))
                    for index, (place, own, donor) in spans
                )
                yield number, Query(example.recipient[0].prompt, (Candidate("answer", example.answer),), edits)

    @torch.enable_grad()
    def _take_step(self, trunk: Trunk | None, memory: Any) -> dict[Query, Score]:
        orthonormal, gradient = torch.linalg.qr(self.weights).Q, torch.zeros_like(self.weights)
        bases = [own[:width] for own, width in zip(orthonormal.detach(), self.widths, strict=True)]
        scored: dict[int, list[tuple[Query, Score]]] = {number: [] for number in self.live}
        for lesson in self._lessons():
            queries = [query for _, query in lesson]
            plan = trunk.plan(queries) if trunk else literal.plan(Job(tuple(queries)), self.engine.checkpoint.widths)
            used = {_basis_number(edit): bases[_basis_number(edit)] for query in queries for edit in query.edits}
            results, parts = self.engine.call(self.method, kernel.run_lesson, self.layout, plan.message(), memory, used)
            for index, part in parts.items():
                gradient[index, : len(part)] += part
            for (number, query), score in zip(lesson, plan.scores(results), strict=True):
                scored[number].append((query, score))
        for number, own in scored.items():
            self.loss[number, self.step] = -np.mean([score.totals["answer"] for _, score in own])
            gradient[self.firsts[number] : self.firsts[number + 1]] /= len(own)
        [self.weights.grad] = torch.autograd.grad(orthonormal, self.weights, gradient)
        best = scored[min(scored, key=lambda number: self.loss[number, self.step])] if scored else []
        self.adam.param_groups[0]["lr"] = self.rate * self._schedule()
        self.adam.step()
        self.step += 1
        return {_with_fixed_bases(query, bases): score for query, score in best}

    def _schedule(self) -> float:
        """Up from zero, and then down to it, in straight lines."""
        steps = self.loss.shape[1]
        warm_up = int(WARM_UP * steps)
        return self.step / warm_up if self.step < warm_up else (steps - self.step) / (steps - warm_up)

    def _lessons(self) -> list[list[tuple[int, Query]]]:
        lessons: list[list[tuple[int, Query]]] = []
        size = LESSON_SIZE
        for number, query in self._queries(self.step):
            if size >= LESSON_SIZE:
                lessons.append([])
                size = 0
            lessons[-1].append((number, query))
            size += self._size(query)
        return lessons

    def _size(self, query: Query) -> int:
        """Its tokens times the blocks that they pass, with allowances for attention and for the output head."""
        layer, answer = min(edit.site.layer for edit in query.edits), len(query.candidates[0].tokens)
        start = min(edit.site.at[0] for edit in query.edits) if self.method == "tree" else 0
        return (query.prompt.last + answer - start) * (self.engine.checkpoint.blocks - layer + 4) + 16 * answer


def _basis_number(edit: Edit) -> int:
    assert isinstance(edit.within, BasisInTraining)
    return edit.within.number


def _with_fixed_bases(query: Query, bases: list[torch.Tensor]) -> Query:
    """A training query with its bases as they now stand, so that either engine can score it."""
    edits = (replace(edit, within=Basis.of(bases[_basis_number(edit)].numpy())) for edit in query.edits)
    return replace(query, edits=tuple(edits))
