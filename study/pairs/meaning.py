"""Refuse what has no meaning together: an edit, a subspace or a hypothesis that a table or a test cannot serve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs.effects import CONDITIONS
from patchstudy.analysis.pairs.hypotheses import BASELINE
from patchstudy.analysis.stamps import EDITS

from ..errors import Refusal, refuse_any
from ..inputs.subspace import Directions
from ..measure.sites import NamedSite
from .design import Design
from .intervention import SWAP, Intervention
from .settings import Hypothesis

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_of_table(design: Design, test: Intervention) -> None:
    """Refuse an edit or a subspace that needs what the table lacks."""
    subspace = test.fitted_subspace
    if design.conditions != CONDITIONS:
        if test.edit in (SWAP, "steer"):
            raise Refusal(
                f"The table has no source, so {EDITS[test.edit]} has no donor. Use --edit zero or --edit mean."
            )
        if subspace:
            raise Refusal(
                "The table has no source, so there is no difference to fit. Give --subspace a file of directions."
            )
    if subspace and subspace.method == "das":
        has_sets = any(len(each.members + each.ids) > 1 for pair in design.pairs for each in pair.answers.values())
        if has_sets or design.candidates != CONDITIONS:
            has = "sets of answers" if has_sets else "one answer for both prompts"
            raise Refusal(f"DAS teaches the donor's own answer, and this table has {has}. Use --subspace mean.")


def require_of_model(test: Intervention, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse a site that the model lacks, or whose states are not as wide as the user's directions."""
    for site in sites:
        site.require_in(checkpoint)
        if isinstance(test.subspace, Directions) and len(test.subspace.columns) != checkpoint.width(site.place):
            raise Refusal(
                f"The directions in {test.subspace.name} have {len(test.subspace.columns)} units, and the state at "
                f"{site} has {checkpoint.width(site.place)}. Give directions for this model and component, in rows."
            )


def require_of_hypotheses(design: Design) -> None:
    """Refuse a confirmation whose tests cannot give what a hypothesis is about."""
    problems = []
    for name, hypothesis in design.study.hypotheses.items():
        problems += [f"hypotheses.{name} {problem}" for problem in _problems(design, hypothesis)]
    refuse_any("These hypotheses cannot be tested, so no confirmation family was scored:", problems)


def _problems(design: Design, hypothesis: Hypothesis) -> Iterator[str]:
    if hypothesis.estimate == BASELINE:
        if hypothesis.condition != "both" and design.candidates != CONDITIONS:
            yield "has a condition, but with one answer the margin is between the two prompts"
        elif hypothesis.condition not in ("both", *design.conditions):
            yield "is about the source, which the table lacks"
        return
    names = [hypothesis.test or next(iter(design.tests)), *filter(None, [hypothesis.minus])]
    tests = [design.tests[name] for name in names]
    if hypothesis.estimate == "selectivity" and not all(test.subspace for test in tests):
        yield "is about selectivity, which needs a subspace"
    if hypothesis.estimate == "share_recovered":
        if design.conditions != CONDITIONS:
            yield "is about the share recovered, which needs a source"
        if (design.weights().sel(contrast=hypothesis.contrast) < 0).any():
            yield "is about the share recovered of a difference between constructions, which is no share of anything"
    steering = [test for test in tests if test.doses]
    if hypothesis.dose is not None and not steering:
        yield "has a dose, but is not about steering"
    for test in steering:
        doses = ", ".join(f"{dose:g}" for dose in test.doses)
        if hypothesis.dose not in test.doses and (hypothesis.dose is not None or len(test.doses) > 1):
            yield f"needs a dose: choose from {doses}"
        elif hypothesis.dose == 0:
            yield "is about a dose of 0, which changes nothing"
