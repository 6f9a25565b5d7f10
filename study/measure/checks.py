"""The numerical checks on a stage's scores, and telling rounding from a fault when one is exceeded."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.analysis.cells import ROUNDING_MARGIN
from patchstudy.traces import crosscheck
from patchstudy.traces.job.attribution import Comparison
from patchstudy.traces.job.edits import Masked, Rewire, Vector
from patchstudy.traces.job.graph import Edges
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query, rewired
from patchstudy.traces.job.reads import Divergence, Measure
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.screening import Screen
from patchstudy.traces.job.sites import Site

from ..errors import Refusal
from .noise import Noise

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

Answers = dict[Query, Score]
Sample = dict[Query, Query]  # some of a batch's queries, each with the thinned form that is scored again
_CAUSES = {
    "identity": "An identity patch moved a score",
    "causal_prefix": "The causal-prefix assertion failed: a candidate moved its prompt's logits",
    "engines": "The tree and literal engines differ",
    "states": "The tree and literal engines differ in a state or a norm, relative to its size,",
    "graph": "With no edges, or with all, the model's graph differs from the model",
    "gradients": "A gradient differs from a small real patch, relative to the largest,",
}
_UNTRUSTED = "These scores cannot be trusted, so no result was written."
_USE_LITERAL = "Start a new run with --engine literal"
_DRAWN, _STRONGEST = 3, 20  # so many estimates are drawn from so many, since a weak one's patch is mostly rounding
_GRADIENT_TOLERANCE = 0.02
_LEAST_SCORE = 0.01  # nats, that an error is taken relative to
# Rounding has a heavy tail, so a few queries understate it. It is measured on up to so many more, so many at a time.
_FOR_ROUNDING, _AT_A_TIME = 64, 8
_BETWEEN_ENGINES = {"engines": crosscheck.Scale.NATS, "states": crosscheck.Scale.RELATIVE}


class Checks:
    """Runs the checks of one stage, and keeps what they saw. One that fails raises a Refusal."""

    def __init__(self, engine: Engine, tolerances: dict[str, float]) -> None:
        self.engine = engine
        self.tolerances = tolerances | {"states": tolerances["engines"]}
        self.exact_tolerances = self.tolerances  # for a test in float64, which has no noise to allow for
        self.noise: Noise | None = None  # in a study that is frozen below float32
        self.largest: dict[str, float] = {}  # the largest error seen by each check
        self.in_float64: dict[str, float] = {}  # where that passed its tolerance: the same check in float64
        self.rounding = 0.0  # if it was measured: how far float32 put a literal score from float64, in nats

    def allow_for(self, noise: Noise) -> None:
        """Widen each tolerance to what this noise needs."""
        self.noise = noise
        self.tolerances = {check: max(limit, noise.tolerances[check]) for check, limit in self.tolerances.items()}

    def in_one_engine(self, answers: Answers, method: str) -> None:
        """Run the checks that need no second engine: of identity patches, and of the causal prefix."""
        for query, score in answers.items():
            if query.is_identity and query.unpatched in answers:
                # In bfloat16, one rounding can send a token to another expert. Float32 gets no such second chance.
                retest = partial(self._identity_in_float64, query, method) if self.noise else None
                self._hold("identity", crosscheck.difference(score, answers[query.unpatched]), retest)
        if method != "literal":
            return
        if with_rivals := [query for query in answers if len(query.candidates) > 1]:
            worst = max(with_rivals, key=lambda query: answers[query].prefix_error)

            def in_float64() -> float:
                return self._score([worst], method, float64=True)[worst].prefix_error

            self._hold("causal_prefix", answers[worst].prefix_error, in_float64)

    def across_engines(self, tree: Answers, batch_in_float64: Callable[[], Answers] | None = None) -> bool:
        """Hold the tree's answers to the literal engine's on a sample. Gives whether its patch moves its score.

        `batch_in_float64` scores the batch again just as it was scored. By default its queries make one job.
        """
        least_move = max(crosscheck.MOVES, self.tolerances["engines"])
        job, moved = crosscheck.sample(tree, self.engine.checkpoint.blocks, seed=0, least_move=least_move)
        sample = {query: crosscheck.thinned(query, tree[query]) for query in job.queries}
        literal = self._score(list(sample.values()), "literal")
        self.in_one_engine(literal, "literal")
        batch_in_float64 = batch_in_float64 or partial(self._score, list(tree), "tree", float64=True)
        for check, scale in _BETWEEN_ENGINES.items():
            # A check with nothing to compare must not be reported as passed.
            if any(crosscheck.has_values(score, scale) for score in literal.values()):
                retest = partial(self._remeasure, check, tree, sample, literal, batch_in_float64)
                self._hold(check, _gap(check, _of_sample(tree, sample), literal), retest)
        return moved

    def of_graph(self, query: Query, method: str) -> None:
        """Hold the graph, on one query's prompt, to the model: to a donor with no edges, and to itself with all."""
        query = crosscheck.thinned(query)
        prompt, change = query.prompt.under(()), query.edits[0].change
        reads = tuple(read for read in query.reads if not isinstance(read, Divergence | Measure))
        if isinstance(change, Rewire):
            donor, at = change.donor.prompt, change.donor.at
        else:  # a path has no whole donor, so the prompt's last tokens are changed to make one
            at = tuple(range(max(0, prompt.last - 2), prompt.last + 1))
            others = tuple((token + 1) % self.engine.checkpoint.vocabulary for token in prompt.tokens[at[0] :])
            donor = Prompt(prompt.tokens[: at[0]] + others, prompt.positions)
        # With no edges, each sender computes the donor's value, and would hide a wrong change. So the donor's scores
        # must also come of leaving out only the input's edges, and only those to the logits.
        none, every, from_input, to_logits = (np.zeros(self.engine.checkpoint.graph.size) for _ in range(4))
        every[:] = from_input[:, 0] = to_logits[-1] = 1
        outsides = [every, from_input, to_logits, none]
        circuits = [rewired(prompt, Span(donor, at), reads, Edges.of(outside)) for outside in outsides]
        unpatched = [Query(each, reads) for each in (donor, prompt)]

        def error(float64: bool) -> float:
            [on_graph] = self.engine.score([Job(tuple(circuits))], method, float64)
            [[donors, own]] = self.engine.score([Job(tuple(unpatched))], "literal", float64)
            return max(map(crosscheck.difference, on_graph, [donors, donors, donors, own]))

        self._add("graph", self.tolerances["engines"], self.exact_tolerances["engines"])
        self._hold("graph", error(float64=False), partial(error, float64=True))

    def of_edges(self, comparison: Comparison, method: str) -> None:
        """Hold a few seeded edges' gradients, on a comparison's first prompt, to small real patches of those edges."""
        from patchstudy.traces.gradients import attribution

        # A divergence from that prompt has no gradient there, so the one from the other prompt is tested.
        comparison = replace(comparison, points=((0.0, 1.0),), reference=comparison.reference and comparison.second)
        scores = attribution.edge_scores(self.engine, method, [comparison])
        edges = _some_strong(scores)
        self._of_gradients(
            scores.flat[edges], partial(attribution.patched_scores, self.engine, method, comparison, edges)
        )

    def of_estimates(self, screens: Sequence[Screen], estimates: np.ndarray, method: str) -> None:
        """Hold a few seeded estimates, of these screens' edits in order, to small real patches."""
        from patchstudy.traces.gradients import screening

        edits = [(screen, edit) for screen in screens for edit in screen.query.edits]
        chosen = _some_strong(estimates)
        self._of_gradients(
            estimates[chosen], partial(screening.patched, self.engine, method, [edits[i] for i in chosen])
        )

    def of_units(self, screen: Screen, places: Sequence[Site], method: str) -> bool:
        """Hold a few seeded scores, on a screen's own prompt, to small real patches. Gives whether any is not 0."""
        from patchstudy.traces.gradients import screening, units

        edits = screen.query.edits[-len(places) :]
        screen = replace(screen, query=replace(screen.query, edits=edits))
        scores = units.scores(self.engine, method, [screen], places)
        chosen, patches = _some_strong(scores), []
        ends = np.cumsum([self.engine.checkpoint.width(place) for place in places])
        for index in chosen:
            number = int(np.searchsorted(ends, index, side="right"))
            mask = np.split(np.arange(len(scores)) == index, ends)[number]
            patches.append((screen, replace(edits[number], change=Masked(edits[number].change, Vector.of(mask)))))
        self._of_gradients(scores[chosen], partial(screening.patched, self.engine, method, patches))
        return bool(scores.any())

    def _of_gradients(self, estimates: np.ndarray, patched: Callable[[float, bool], np.ndarray]) -> None:
        """`patched(step, float64)` measures what the estimates stand for."""

        def error(step: float, float64: bool) -> float:
            return float(abs(patched(step, float64) - estimates).max() / max(abs(estimates).max(), _LEAST_SCORE))

        self._add("gradients", _GRADIENT_TOLERANCE, _GRADIENT_TOLERANCE)
        found = error(2**-4, float64=False)
        if found > _GRADIENT_TOLERANCE:  # the patch may be too large to be linear, and a smaller one needs float64
            found = error(2**-8, float64=True)
        self._hold("gradients", found)

    def _add(self, check: str, tolerance: float, exact_tolerance: float) -> None:
        """Give a tolerance to a check that only some stages make."""
        self.tolerances = self.tolerances | {check: tolerance}
        self.exact_tolerances = self.exact_tolerances | {check: exact_tolerance}

    def _identity_in_float64(self, query: Query, method: str) -> float:
        return crosscheck.difference(*self._score([query, query.unpatched], method, float64=True).values())

    def _remeasure(
        self, check: str, tree: Answers, sample: Sample, literal: Answers, batch_in_float64: Callable[[], Answers]
    ) -> float:
        """The engines' difference in float64, which a fault survives and rounding does not.

        If the tree's own scores are off, a fault might need the whole batch to show itself, so all that is run again.
        One might also lie in the shortcuts, which float64 does not take. So this refuses scores that are further off
        than the literal engine's rounding can explain.
        """
        exact = self._score(list(literal), "literal", float64=True)
        self.rounding = max(self.rounding, _gap("engines", literal, exact))
        tree_error = _gap(check, _of_sample(tree, sample), exact)
        if tree_error <= self.tolerances[check]:
            return _gap(check, self._score(list(literal), "tree", float64=True), exact)
        remaining = _gap(check, _of_sample(batch_in_float64(), sample), exact)
        if remaining <= self.exact_tolerances[check]:
            others = [query for query in tree if query not in sample]
            self._require_rounding(check, tree_error, _gap(check, literal, exact), others)
        return remaining

    def _require_rounding(self, check: str, tree_error: float, rounding: float, others: list[Query]) -> None:
        """Refuse an error far past the literal engine's: its `rounding` on the sample, or that on some `others`."""
        drawn = random.Random(0).sample(others, min(_FOR_ROUNDING, len(others)))
        for start in range(0, len(drawn), _AT_A_TIME):
            if tree_error <= ROUNDING_MARGIN * rounding:
                return
            queries = [crosscheck.thinned(query) for query in drawn[start : start + _AT_A_TIME]]
            literal, exact = (self._score(queries, "literal", float64) for float64 in (False, True))
            self.rounding = max(self.rounding, _gap("engines", literal, exact))
            rounding = max(rounding, _gap(check, literal, exact))
        if tree_error > ROUNDING_MARGIN * rounding:
            raise Refusal(
                f"The tree and literal engines differ. They agree in float64, but the tree's own scores lie "
                f"{tree_error:.2g} from those, where the literal engine's lie at most {rounding:.2g}, on the sample "
                f"and {len(drawn)} more queries. {_UNTRUSTED} {_USE_LITERAL}, and report this."
            )

    def _score(self, queries: Sequence[Query], method: str, float64: bool = False) -> Answers:
        [scores] = self.engine.score([Job(tuple(queries))], method, float64=float64)
        return dict(zip(queries, scores, strict=True))

    def _hold(self, check: str, error: float, in_float64: Callable[[], float] | None = None) -> None:
        """Record a check's error, and refuse if it is past the tolerance, unless `in_float64` brings it within."""
        tolerance = self.tolerances[check]
        earlier = self.largest.get(check, 0.0)
        self.largest[check] = max(error, earlier)
        if error <= max(tolerance, earlier):  # an earlier error as large has been shown to be rounding
            return
        remedy = "Try another device" if check in ("identity", "causal_prefix") else _USE_LITERAL
        if in_float64 and self.engine.backend.is_remote:
            remedy = f"A server cannot test in float64 whether that is only rounding, so run it locally. {remedy}"
        elif in_float64 and (self.noise or self.engine.numerics.dtype == "float32"):
            if (remaining := in_float64()) <= self.exact_tolerances[check]:
                self.in_float64[check] = max(remaining, self.in_float64.get(check, 0.0))
                return
            remedy = f"A test in float64 shows that this is not rounding. {remedy}"
        raise Refusal(
            f"{_CAUSES[check]} by {error:.2g}, past the tolerance of {tolerance:.2g}. "
            f"{_UNTRUSTED} {remedy}, and report this."
        )


def _some_strong(estimates: np.ndarray) -> list[int]:
    """The flat indices of a few seeded estimates, among the largest."""
    strongest = np.argsort(-abs(estimates), axis=None, kind="stable")[:_STRONGEST]
    strongest = strongest[abs(estimates.flat[strongest]) >= abs(estimates).max() / 10]
    return random.Random(0).sample(strongest.tolist(), min(_DRAWN, len(strongest)))


def _of_sample(answers: Answers, sample: Sample) -> Answers:
    """What a batch's answers say of the sample's thinned queries."""
    return {thin: crosscheck.restricted(answers[query], query, thin) for query, thin in sample.items()}


def _gap(check: str, answers: Answers, sample: Answers) -> float:
    """The largest difference between `answers` and `sample` over the sample's queries, on the check's scale."""
    scale = _BETWEEN_ENGINES[check]
    return max(crosscheck.largest_gap(scale, answers[query], score) for query, score in sample.items())
