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
from ..plans.prefixes import Tree
from ..plans.wire import Memory
from .passes import Trunk

WARM_UP = 0.1  # of the steps
TRUNK_TOKENS = 512  # past which attention over a trunk, which grows as their square, costs more than sharing saves
BATCH_COST = 8_000  # at which a training batch is full: see `_cost`. It bounds the memory of one backward pass.

FitQuery = tuple[int, Query]  # with the number of the fit that it trains


class Training:
    """Trains several fits by Adam, on unconstrained columns that QR makes orthonormal.

    The fits share passes, but no gradient. Their bases are numbered in order, fit by fit and place by place.
    `saved` is an earlier `state()` to resume from.
    """

    def __init__(
        self, engine: Engine, method: str, fits: Sequence[Fit], rate: float, saved: dict[str, Any] | None
    ) -> None:
        self.engine = engine
        self.method = method
        self.fits = fits
        self.rate = rate
        starts = [torch.from_numpy(start.columns) for fit in fits for start in fit.starts]
        self.widths = [len(start) for start in starts]
        # The number of each fit's first basis, and then the number of bases.
        self.firsts = [0, *itertools.accumulate(len(fit.places) for fit in fits)]
        trainable = [number for number, fit in enumerate(fits) if self._is_trainable(fit)]
        self.trainable = sorted(trainable, key=lambda number: min(place.point for place in fits[number].places))

        # (basis, unit, axis). A head's columns are padded with zeros, which get no gradient.
        weights = torch.from_numpy(saved["weights"]) if saved else torch.nn.utils.rnn.pad_sequence(starts, True)
        self.weights = weights.requires_grad_()
        self.adam = torch.optim.Adam([self.weights])
        self.step = 0
        self.loss = np.full((len(fits), len(fits[0].batches)), np.nan)  # (fit, step)
        if saved:
            self.adam.state[self.weights] = {key: torch.tensor(saved[key]) for key in ("step", "exp_avg", "exp_avg_sq")}
            self.step = int(saved["step"])
            self.loss = saved["loss"]

    def state(self) -> dict[str, Any]:
        """The arrays from which training can resume."""
        moments = {key: value.numpy() for key, value in self.adam.state[self.weights].items()}
        return moments | {"weights": self.weights.detach().numpy(), "loss": self.loss}

    def columns(self) -> list[list[np.ndarray]]:
        """Each fit's orthonormal columns, at each of its places."""
        bases = self._unpadded(torch.linalg.qr(self.weights.detach()).Q.numpy())
        return [bases[start:stop] for start, stop in itertools.pairwise(self.firsts)]

    def steps(self) -> Iterator[dict[Query, Score]]:
        """Take each remaining step. Each gives the scores of its best fit, for a cross-check."""
        for steps in self._steps_by_trunk():
            if self.step not in steps:
                continue
            trunk = memory = None
            if self.method == "tree" and self.trainable:
                trunk = self._trunk(steps)
            if trunk:
                memory = self.engine.call("tree", kernel.run_trunk, trunk.step.forward, trunk.step.how)
            while self.step in steps:
                yield self._take_step(trunk, memory)

    def _trunk(self, steps: range) -> Trunk | None:
        """The trunk for these steps, or None if it would pass the model's limits, so that they must run literally."""
        checkpoint = self.engine.checkpoint
        queries = [query for step in steps for _, query in self._queries(step)]
        if not all(map(checkpoint.limits.fits_a_tree, queries)):
            return None
        trunk = Trunk(queries, checkpoint.width, checkpoint.windows)
        return None if checkpoint.limits.is_too_wide(trunk.step) else trunk

    def _unpadded(self, padded: Any) -> list[Any]:
        return [columns[:width] for columns, width in zip(padded, self.widths, strict=True)]

    def _steps_by_trunk(self) -> Iterator[range]:
        """Split the steps into runs that share a trunk.

        The split never depends on where training resumed, so that a resumed run rounds as an unbroken one does.
        """
        steps = self.loss.shape[1]
        tree = Tree()
        start = 0
        for step in range(steps):
            examples = {example for number in self.trainable for example in self.fits[number].batches[step]}
            for example in examples:
                tree.path(example.recipient[0].prompt)
                tree.path(example.donor[0].prompt)
            if len(tree.tokens) > TRUNK_TOKENS or step == steps - 1:
                yield range(start, step + 1)
                tree = Tree()
                start = step + 1

    def _is_trainable(self, fit: Fit) -> bool:
        return any(self._can_move(fit, example) for batch in fit.batches for example in batch)

    def _can_move(self, fit: Fit, example: Example) -> bool:
        """Whether a patch can move an example's answer.

        At some place the prompts must differ by then, and the site must be the last token or be carried to it later.
        """

        def prefix(span: Span) -> tuple[Any, ...]:
            return span.prompt.tokens[: span.at[-1] + 1], span.prompt.positions[: span.at[-1] + 1]

        checkpoint = self.engine.checkpoint
        for place, recipient, donor in zip(fit.places, example.recipient, example.donor, strict=True):
            reaches_answer = checkpoint.reaches_later_tokens(place) or recipient.at[-1] == recipient.prompt.last
            if reaches_answer and prefix(recipient) != prefix(donor):
                return True
        return False

    def _queries(self, step: int) -> Iterator[FitQuery]:
        """A query for each example of a step, in each trainable fit."""
        for number in self.trainable:
            fit = self.fits[number]
            for example in fit.batches[step]:
                edits = []
                for index, place in enumerate(fit.places):
                    site = replace(place, at=example.recipient[index].at)
                    edits.append(Edit(site, Swap(example.donor[index]), BasisInTraining(self.firsts[number] + index)))
                yield number, Query(example.recipient[0].prompt, (Candidate("answer", example.answer),), tuple(edits))

    @torch.enable_grad()
    def _take_step(self, trunk: Trunk | None, memory: Memory | None) -> dict[Query, Score]:
        """Take one step of Adam on each fit's mean loss. Gives the scores of the fit whose loss was least."""
        orthonormal = torch.linalg.qr(self.weights).Q
        bases = self._unpadded(orthonormal.detach())
        gradient = torch.zeros_like(self.weights)  # in `orthonormal`
        scored: dict[int, list[tuple[Query, Score]]] = {number: [] for number in self.trainable}
        for batch in self._training_batches():
            scores, gradients = self._run([query for _, query in batch], bases, trunk, memory)
            for index, part in gradients.items():
                gradient[index, : len(part)] += part
            for (number, query), score in zip(batch, scores, strict=True):
                scored[number].append((query, score))
        for number, examples in scored.items():
            self.loss[number, self.step] = -np.mean([score.totals["answer"] for _, score in examples])
            gradient[self.firsts[number] : self.firsts[number + 1]] /= len(examples)
        best = scored[min(scored, key=lambda number: self.loss[number, self.step])] if scored else []

        [self.weights.grad] = torch.autograd.grad(orthonormal, self.weights, gradient)
        self.adam.param_groups[0]["lr"] = self.rate * self._schedule()
        self.adam.step()
        self.step += 1
        return {_with_fixed_bases(query, bases): score for query, score in best}

    def _run(
        self, queries: list[Query], bases: list[torch.Tensor], trunk: Trunk | None, memory: Memory | None
    ) -> tuple[list[Score], dict[int, torch.Tensor]]:
        """Run a training batch. Gives its scores, and the gradient of its summed loss in each basis that it uses."""
        method = "tree"
        plan = trunk.plan(queries) if trunk else None
        if not plan or any(map(self.engine.checkpoint.limits.is_too_wide, plan.steps)):
            method, memory = "literal", None
            plan = self.engine.plan(Job(tuple(queries)), method)
        numbers = [_basis_number(edit) for query in queries for edit in query.edits]
        used = {number: bases[number] for number in numbers}
        results, gradients = self.engine.call(method, kernel.run_training_batch, plan.message(), memory, used)
        return plan.scores(results), gradients

    def _schedule(self) -> float:
        """This step's share of the learning rate: up from zero, and then down to it, in straight lines."""
        steps = self.loss.shape[1]
        warm_up = int(WARM_UP * steps)
        if self.step < warm_up:
            return self.step / warm_up
        return (steps - self.step) / (steps - warm_up)

    def _training_batches(self) -> list[list[FitQuery]]:
        """This step's queries, split into batches that each take one backward pass."""
        batches: list[list[FitQuery]] = []
        cost = 0
        for number, query in self._queries(self.step):
            if not batches or cost >= BATCH_COST:
                batches.append([])
                cost = 0
            batches[-1].append((number, query))
            cost += self._cost(query)
        return batches

    def _cost(self, query: Query) -> int:
        """A query's tokens times the blocks that they pass, with allowances for attention and for the output head."""
        answer_tokens = len(query.candidates[0].tokens)
        start = query.first_edited if self.method == "tree" else 0
        tokens = query.prompt.last + answer_tokens - start
        blocks = self.engine.checkpoint.blocks - min(edit.site.layer for edit in query.edits)
        return tokens * (blocks + 4) + 16 * answer_tokens


def _basis_number(edit: Edit) -> int:
    assert isinstance(edit.within, BasisInTraining)
    return edit.within.number


def _with_fixed_bases(query: Query, bases: list[torch.Tensor]) -> Query:
    """A training query with its bases as they now stand, so that either engine can score it."""
    edits = (replace(edit, within=Basis.of(bases[_basis_number(edit)].numpy())) for edit in query.edits)
    return replace(query, edits=tuple(edits))
