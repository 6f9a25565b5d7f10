"""Baselines for a gate, which rounding in the tree must never decide."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from patchstudy.analysis.cells import ROUNDING_MARGIN
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.scores import Score

from .cells import Cells
from .scorer import Scorer

NEAR_TIE = 1e-3


def between_candidates(scores: Cells[Score]) -> Cells[float]:
    """How far apart each score's two candidates are."""
    return scores.map(lambda score: max(score.totals.values()) - min(score.totals.values()))


def baselines(
    groups: Sequence[Cells[Query]],
    scorer: Scorer,
    stem: int = 0,
    margins: Callable[[Cells[Score]], Cells[float]] = between_candidates,
) -> tuple[Cells[Score], Cells[bool]]:
    """Score a gate's queries. Those whose `margins` are near zero are scored again, by the literal engine.

    Gives the scores, and which of them were near ties.
    """
    scores = scorer.score(groups, "Scoring the gate", stem)
    if scorer.method != "tree":
        return scores, scores.map(lambda _: False)
    checks = scorer.checks
    near = max(NEAR_TIE, checks.tolerances["engines"], ROUNDING_MARGIN * checks.largest.get("engines", 0))
    is_close = margins(scores).map(lambda margin: abs(margin) <= near)
    ties = Cells((labels, close) for labels, close in is_close if close)
    if not ties:
        return scores, is_close
    clear = Cells((labels, close) for labels, close in is_close if not close)
    rescored = scorer.literally(Cells.join(groups).at(ties), "Near ties")
    return Cells.join([scores.at(clear), rescored]).at(scores), is_close
