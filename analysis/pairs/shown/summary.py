"""The rows that open a report on minimal pairs: one for each hypothesis or, where none was tested, for each test."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import xarray as xr

from ...spec.edits import Whole
from ...spec.hypothesis import BASELINE, OF_CIRCUITS, Hypothesis
from ...spec.outcomes import LOG_ODDS
from ...spec.patch import OTHERS
from ...spec.units import EDGES
from ...stats import hypotheses
from ...stored import circuit_of, patch_of, read_of, share_of
from ...wording.estimates import Estimate
from ...wording.phrases import numbers, weights_in_words
from .. import directions, several, words
from ..circuits.measures import size_to_show
from ..effects import NO_CONTROL, OVERALL
from ..reads import sections as read_sections
from ..tasks import FACT, ONE_ANSWER, ROLES, directions_of, task_of
from . import ablations

# Each estimate in words, around the test that it is of.
_MEASURES = {
    "cross": "{}",
    "cross_minus_random": "{}, minus a random control",
    "selectivity": "{}, minus the same for arbitrary answers",
    "share_recovered": "share of the prompts' difference recovered by {}",
    "faithfulness": "faithfulness: share of the prompts' difference that {} gives alone",
    "necessity": "necessity: share of the prompts' difference that is lost without {}",
}
_SHARES = {
    Whole.MARGIN: "share of the answer's margin removed by {}",
    Whole.GIVEN: "share of what the given edits changed that is recovered by {}",
}


def estimates(result: xr.Dataset) -> list[Estimate]:
    by_test = several.split(result)
    rows = hypotheses.estimates(result, partial(_measure, by_test))
    if all(row.verdict == hypotheses.NOT_TESTED for row in rows):
        rows = [row for name, test in by_test.items() for row in _of_a_test(name, test)] + rows
    return rows


def _of_a_test(name: str, result: xr.Dataset) -> Iterator[Estimate]:
    if read := read_of(result):
        measure = _capitalised(read_sections.subject(read).removesuffix(","))
        if not read.keeps_patterns:  # whose weights sum to 1
            yield Estimate.of(read_sections.overall(result), "read", name or read.read, measure)
        return
    shown = several.at_largest_dose(result)
    for at_dose, each in shown.items():
        _, recipient = ROLES[directions_of(each.attrs)[0]]
        for row in _at_one_dose(name, at_dose, each):
            yield replace(row, name=f"{row.name}, {recipient}") if len(shown) > 1 else row


def _at_one_dose(name: str, at_dose: str, result: xr.Dataset) -> Iterator[Estimate]:
    """A test's overall estimate, at its largest dose, beside its random control."""
    overall, what = result.sel(contrast=OVERALL), _in_words(result, at_dose)
    if circuit_of(result):
        [random] = numbers(overall["random_faithfulness"].mean().item())
        measure = _capitalised(_measure_of(result, "faithfulness").format(what))
        yield Estimate.of(overall, "faithfulness", name or "circuit", measure, control=f"random circuits: {random}")
    elif directions.has_losses(result):  # its effect would hide a loss that both prompts have
        random_losses = ablations.losses(result, "random")["effect_mean"]
        for prompt, (mean, low, high) in ablations.losses(result).iterrows():
            measure = f"Log probability that the answer loses after the {prompt} prompt, by {what}"
            control = _control(result, random_losses[prompt])
            yield Estimate(f"{name or 'ablation'}, {prompt}", measure, mean, low, high, "nats", control)
    else:
        control = _control(result, overall["effect_mean"].sel(estimate="random").item())
        name = name or patch_of(result).edit.label
        yield Estimate.of(overall.sel(estimate="cross"), "effect", name, _capitalised(what), control=control)


def _measure_of(result: xr.Dataset, estimate: str) -> str:
    """A set of units has a share of what all those of its kind carry, which may be far less than the whole."""
    circuit = circuit_of(result)
    if circuit and circuit.of != EDGES:
        return _MEASURES[estimate].replace("the prompts' difference", f"all the {circuit.of}' effect")
    return _MEASURES[estimate]


def _control(result: xr.Dataset, value: float) -> str:
    if NO_CONTROL in result.attrs:
        return "none"
    return f"{'other heads' if patch_of(result).control == OTHERS else 'random'}: {numbers(value)[0]}"


def _in_words(result: xr.Dataset, at_dose: str) -> str:
    """What one test did, as in "patching block 2's output at “subject”"."""
    if circuit := circuit_of(result):
        margin = "" if circuit.outcome == LOG_ODDS else f", measured by {circuit.outcome.label},"
        return f"a circuit of {size_to_show(result):,} {circuit.of}{margin}"
    patch = patch_of(result)
    action = words.action(patch, at_dose).removesuffix(",")
    return (
        action[0].lower() + action[1:] + ("" if patch.outcome == LOG_ODDS else f", measured by {patch.outcome.label}")
    )


def _measure(by_test: dict[str, xr.Dataset], hypothesis: Hypothesis) -> str:
    """What a hypothesis is about."""
    test = by_test[hypothesis.test or next(iter(by_test))]

    def of(result: xr.Dataset) -> str:
        where = "" if hypothesis.condition == "both" else f" in the {hypothesis.condition} prompts"
        if read := read_of(result):
            return (read_sections.subject(read) + where).removesuffix(",")
        doses = patch_of(result).dose
        dose = doses[0] if doses and hypothesis.dose is None else hypothesis.dose
        measure = _measure_of(result, hypothesis.estimate)
        if hypothesis.estimate == "share_recovered":
            measure = _SHARES.get(share_of(result), measure)
        if patch_of(result).control == OTHERS:
            measure = measure.replace("a random control", "the same edit of other heads")
        return measure.format(_in_words(result, (f" at the dose {dose:g}" if doses else "") + where))

    if hypothesis.estimate == BASELINE:
        text = _unpatched(test, hypothesis.condition)
    elif bool(circuit_of(test)) != (hypothesis.estimate in OF_CIRCUITS):
        return "A patch, in whose place the circuit was tested"
    elif hypothesis.minus and hypothesis.estimate == "cross":
        text = f"{of(test)}, minus {of(by_test[hypothesis.minus])}"
    elif hypothesis.minus:
        text = f"{of(test)}; less the same of “{hypothesis.minus}”"
    else:
        text = of(test)
    if weights := weights_in_words(test, hypothesis.contrast):
        text += f", in the contrast {weights}"
    elif hypothesis.contrast != OVERALL:
        text += f", in “{hypothesis.contrast}” items"
    return _capitalised(text)


def _unpatched(result: xr.Dataset, condition: str) -> str:
    if task_of(result) is ONE_ANSWER:
        return "unpatched log probability of the answer: source minus base"
    if task_of(result) is FACT:
        return FACT.margin
    return "unpatched log odds of the right answer" + ("" if condition == "both" else f" after the {condition} prompt")


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
