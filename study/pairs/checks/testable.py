"""Refuse a hypothesis that its tests cannot give an estimate for, or that could not fail."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs import directions
from patchstudy.analysis.pairs.tasks import CONDITIONS, ONE_ANSWER
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.hypothesis import BASELINE, OF_CIRCUITS, SHARES, Hypothesis
from patchstudy.analysis.spec.outcomes import OfAnswers, Reading
from patchstudy.analysis.spec.tests import Circuit, Patch, Read, Test

from ...errors import Refusal, refuse_any
from ..design import Design
from ..passes import others
from ..prompts import Item

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_controls(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse a hypothesis that subtracts a test's control, if there are too few other heads or tokens for that."""
    test = design.patches[name]
    reason = others.why_no_control(test, test.named_sites, items, checkpoint)
    for title, hypothesis in design.study.hypotheses.items():
        is_of_this_test = len(design.tests) == 1 or name in (hypothesis.test, hypothesis.minus)
        if reason and is_of_this_test and hypothesis.estimate == "cross_minus_random":
            raise Refusal(
                f"The hypothesis {title} needs a control that its test cannot have, since {reason}. "
                "No confirmation family was scored. Take fewer heads or keys, or another control."
            )


def require_hypotheses(design: Design, names: Iterable[str]) -> None:
    """Refuse a design whose tests cannot give what one of these hypotheses is about."""
    problems = []
    for name in names:
        problems += [f"hypotheses.{name} {problem}" for problem in _problems(design, design.study.hypotheses[name])]
    refuse_any("These hypotheses cannot be tested, so no confirmation family was scored:", problems)


def _problems(design: Design, hypothesis: Hypothesis) -> Iterator[str]:
    if hypothesis.estimate == BASELINE:
        if hypothesis.condition != "both" and design.task is ONE_ANSWER:
            yield "has a condition, but with one answer the margin is between the two prompts"
        elif hypothesis.condition not in ("both", *design.conditions):
            yield "is about the source, which the table lacks"
        return
    names = [hypothesis.test or next(iter(design.tests)), *filter(None, [hypothesis.minus])]
    tests = [design.tests[name] for name in names]
    if hypothesis.condition not in ("both", *design.recipients):
        yield f"is about the {hypothesis.condition}, which is no recipient"
    if any(isinstance(test, Read) for test in tests):
        yield from _read_problems(hypothesis, tests)
        return
    is_of_circuits = hypothesis.estimate in OF_CIRCUITS
    if any(isinstance(test, Circuit) != is_of_circuits for test in tests):
        # A circuit may take the place of a study's sites. Hypotheses about those are then reported as not tested.
        if is_of_circuits or isinstance(design.planned[names[0]], Circuit) or names[0]:
            which = "only a circuit has" if is_of_circuits else "a circuit does not have"
            yield f"is about {hypothesis.estimate}, which {which}"
        return
    patches = [test for test in tests if isinstance(test, Patch)]
    if len({test.outcome for test in tests if not isinstance(test, Read)}) > 1:
        yield "subtracts one test from another, and they have different outcomes"
    for patch in patches:
        yield from _outcome_problems(design, hypothesis, patch)
    if hypothesis.estimate == "selectivity" and not all(patch.subspace for patch in patches):
        yield "is about selectivity, which needs a subspace"
    if hypothesis.estimate in SHARES:
        scored = (
            design
            if hypothesis.condition == "both"
            else replace(design, directions=[directions.to(hypothesis.condition)])
        )
        yield from dict.fromkeys(_why_no_share(scored, patch) for patch in patches if not scored.has_a_share(patch))
        if (design.weights().sel(contrast=hypothesis.contrast) < 0).any():
            yield "is about a share, and its contrast is a difference between constructions"
    steering = [patch for patch in patches if patch.dose]
    if hypothesis.dose is not None and not steering:
        yield "has a dose, but is not about steering or noise"
    for test in steering:
        doses = ", ".join(f"{dose:g}" for dose in test.dose)
        if hypothesis.dose not in test.dose and (hypothesis.dose is not None or len(test.dose) > 1):
            yield f"needs a dose: choose from {doses}"
        elif hypothesis.dose == 0:
            yield "is about a dose of 0, which changes nothing"


def cannot_fail_on_a_distance(hypothesis: Hypothesis) -> bool:
    """Whether it would be foregone if it were about what cannot be negative."""
    return hypothesis.estimate == "cross" and hypothesis.above <= 0 and not hypothesis.minus


def _outcome_problems(design: Design, hypothesis: Hypothesis, patch: Patch) -> Iterator[str]:
    outcome = patch.outcome
    if hypothesis.estimate == "selectivity" and not outcome.is_of_logp:
        yield f"is about selectivity, which {outcome.label} does not have"
    if outcome.is_a_distance and not patch.given and cannot_fail_on_a_distance(hypothesis):
        yield (
            f"is about {outcome.label}, which any edit raises, so it could not fail: give it an `above` over 0, "
            "a `minus`, or the estimate cross_minus_random"
        )
    if design.precision != FLOAT32 and outcome.reads in (Reading.LEADS, Reading.FUNCTION):
        yield f"is about {outcome.label}, and the noise of {design.precision} is known only in nats: use float32"


def _read_problems(hypothesis: Hypothesis, tests: list[Test]) -> Iterator[str]:
    reads = [test for test in tests if isinstance(test, Read)]
    if len(reads) < len(tests) or len({test.read for test in reads}) > 1:
        yield "subtracts one test from another, and they do not read the same"
    if hypothesis.estimate != "cross" or hypothesis.dose is not None:
        yield "is about a read, and so takes no estimate and no dose"
    if any(test.keeps_patterns for test in reads):
        yield "is about attention, and so needs a test with keys"
    elif not reads[0].read.is_a_margin and cannot_fail_on_a_distance(hypothesis):
        yield "is about attention, which cannot be negative, so it could not fail: give it `minus`, or `above` over 0"
    elif not reads[0].read.is_a_margin and abs(hypothesis.above) >= 1:
        yield f"is about attention, which lies between 0 and 1, so `above` = {hypothesis.above:g} decides it beforehand"


def _why_no_share(design: Design, patch: Patch) -> str:
    is_of_margin = design.share_of(patch) is edits.Whole.MARGIN
    if not (isinstance(patch.outcome, OfAnswers) if is_of_margin else patch.outcome.has_a_share):
        return f"is about a share, which {patch.edit.noun} does not have when it is measured by {patch.outcome.label}"
    if design.conditions == CONDITIONS:
        return "is about an ablation's share of the pair's margin, which needs both prompts ablated"
    return "is about a share, which needs a source" + (" or a rival answer" if is_of_margin else "")
