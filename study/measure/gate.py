"""Baselines for a gate, which rounding in the tree must never decide."""

from __future__ import annotations

from collections.abc import Sequence

from patchstudy.analysis.cells import ROUNDING_MARGIN
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.scores import Score

from .cells import Cells
from .scorer import Scorer

NEAR_TIE = 1e-3


def baselines(groups: Sequence[Cells[Query]], scorer: Scorer, stem: int = 0) -> tuple[Cells[Score], Cells[bool]]:
    """The scores of queries with two candidates, and which were near ties and so come from the literal engine."""
    scores = scorer.score(groups, "Development families", stem)
    checks, near = scorer.checks, -1.0
    if scorer.method == "tree":
        near = max(NEAR_TIE, checks.tolerances["engines"], ROUNDING_MARGIN * checks.largest["engines"])
    close = scores.map(lambda score: max(score.totals.values()) - min(score.totals.values()) <= near)
    if not (ties := Cells(cell for cell in close if cell[1])):
        return scores, close
    again = scorer.literally(Cells.join(groups).at(ties), "Near ties")
    clear = Cells(cell for cell in close if not cell[1])
    return Cells.join([scores.at(clear), again]).at(scores), close
