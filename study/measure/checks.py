"""The numerical checks on a stage's scores, and telling rounding from a fault when one is exceeded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.cells import ROUNDING_MARGIN
from patchstudy.traces import crosscheck
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.scores import Score

from ..errors import Refusal

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

Answers = dict[Query, Score]
_CAUSES = {
    "identity": "An identity patch moved a score",
    "causal_prefix": "The causal-prefix assertion failed: a candidate moved its prompt's logits",
    "engines": "The tree and literal engines differ",
    "states": "The tree and literal engines differ in a state or a norm, relative to its size,",
}
_MEASURES = {"engines": crosscheck.difference, "states": crosscheck.relative_difference}


class Checks:
    def __init__(self, engine: Engine, tolerances: dict[str, float]) -> None:
        self.engine, self.tolerances = engine, tolerances | {"states": tolerances["engines"]}
        self.largest: dict[str, float] = {}  # the largest error seen by each check
        self.in_float64: dict[str, float] = {}  # where that passed its tolerance: the same check in float64
        self.rounding = 0.0  # if it was measured: how far float32 put a literal score from float64, in nats

    def within(self, answers: Answers, method: str) -> None:
        """The checks that need no second engine."""
        for query, score in answers.items():
            if query.is_identity and query.unpatched in answers:
                self._hold("identity", crosscheck.difference(score, answers[query.unpatched]))
        if method == "literal" and (asserted := [query for query in answers if len(query.candidates) > 1]):
            worst = max(asserted, key=lambda query: answers[query].prefix_error)
            self._hold(
                "causal_prefix", answers[worst].prefix_error, lambda: self._wide([worst], method)[worst].prefix_error
            )

    def across(self, packed: Answers) -> bool:
        """Hold the tree's answers to the literal engine's on a sample. Gives whether its patch moves its score."""
        sample, moved = crosscheck.sample(packed, self.engine.checkpoint.blocks, seed=0)
        literal = dict(zip(sample.queries, self.engine.score([sample], "literal")[0], strict=True))
        self.within(literal, "literal")
        for check in _that_apply(literal):
            self._hold(check, _gap(check, packed, literal), lambda check=check: self._remeasure(check, packed, literal))  # type: ignore[misc]
        return moved

    def _remeasure(self, check: str, packed: Answers, literal: Answers) -> float:
        """The engines' difference in float64, which a fault survives and rounding does not.

        A fault might need the whole batch to show itself. So the batch must also lie no further from the
        float64 scores than the literal engine's own rounding can explain.
        """
        exact = self._wide([*literal], "literal")
        self.rounding = max(self.rounding, _gap("engines", literal, exact))
        if (error := _gap(check, packed, exact)) > ROUNDING_MARGIN * _gap(check, literal, exact):
            return max(error, _gap(check, packed, literal))
        return _gap(check, self._wide([*literal], "tree"), exact)

    def _wide(self, queries: Sequence[Query], method: str) -> Answers:
        return dict(zip(queries, self.engine.score([Job(tuple(queries))], method, float64=True)[0], strict=True))

    def _hold(self, check: str, error: float, in_float64: Callable[[], float] | None = None) -> None:
        tolerance, before = self.tolerances[check], self.largest.get(check, 0.0)
        self.largest[check] = max(error, before)
        if error <= max(tolerance, before):  # an earlier error as large has been shown to be rounding
            return
        remedy = "Start a new run with --engine literal" if check in _MEASURES else "Try another device"
        if in_float64 and self.engine.backend.is_remote:
            remedy = f"A server cannot test in float64 whether that is only rounding, so run it locally. {remedy}"
        elif in_float64 and self.engine.numerics.dtype == "float32":
            if (remaining := in_float64()) <= tolerance:
                self.in_float64[check] = max(remaining, self.in_float64.get(check, 0.0))
                return
            remedy = f"A test in float64 shows that this is not rounding. {remedy}"
        raise Refusal(
            f"{_CAUSES[check]} by {error:.2g}, past the tolerance of {tolerance:g}. "
            f"These scores cannot be trusted, so no result was written. {remedy}, and report this."
        )


def _that_apply(sample: Answers) -> list[str]:
    """A check with nothing to compare must not be reported as passed."""
    scores = sample.values()
    applies = {
        "engines": any(own.candidates or own.probes or own.survey or own.summary for own in scores),
        "states": any(own.norms or own.states or own.summary for own in scores),
    }
    return [check for check in _MEASURES if applies[check]]


def _gap(check: str, one: Answers, sample: Answers) -> float:
    return max(_MEASURES[check](one[query], score) for query, score in sample.items())
