"""The rows that open a report on minimal pairs: one for each hypothesis or, where none was tested, for each test."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import xarray as xr

from ..spec.hypothesis import BASELINE, OF_CIRCUITS, Hypothesis
from ..stats import hypotheses
from ..stored import circuit_of, is_share_of_margin, patch_of
from ..wording.estimates import Estimate
from ..wording.phrases import numbers, weights_in_words
from . import ablations, outcomes, several, words
from .effects import OVERALL

# Each estimate in words, around the test that it is of.
_MEASURES = {
    "cross": "{}",
    "cross_minus_random": "{}, minus a random control",
    "selectivity": "{}, minus the same for arbitrary answers",
    "share_recovered": "share of the prompts' difference recovered by {}",
    "faithfulness": "faithfulness: share of the prompts' difference that {} gives alone",
    "necessity": "necessity: share of the prompts' difference that is lost without {}",
}
_REMOVED = "share of the answer's margin removed by {}"


def estimates(result: xr.Dataset) -> list[Estimate]:
    by_test = several.split(result)
    rows = hypotheses.estimates(result, partial(_measure, by_test))
    if all(row.verdict == hypotheses.NOT_TESTED for row in rows):
        rows = [row for name, test in by_test.items() for row in _of_a_test(name, test)] + rows
    return rows


def _of_a_test(name: str, result: xr.Dataset) -> Iterator[Estimate]:
    """A test's overall estimate, at its largest dose, beside its random control."""
    at_dose, result = several.at_each_dose(result).popitem()
    overall, what = result.sel(contrast=OVERALL), _in_words(result, at_dose)
    if circuit_of(result):
        [random] = numbers(overall["random_faithfulness"].mean().item())
        measure = _capitalised(_MEASURES["faithfulness"].format(what))
        yield Estimate.of(overall, "faithfulness", name or "circuit", measure, control=f"random circuits: {random}")
    elif ablations.has_losses(result):  # its effect would hide a loss that both prompts have
        random_losses = ablations.losses(result, "random")["effect_mean"]
        for prompt, (mean, low, high) in ablations.losses(result).iterrows():
            measure = f"Log probability that the answer loses after the {prompt} prompt, by {what}"
            control = f"random: {numbers(random_losses[prompt])[0]}"
            yield Estimate(f"{name or 'ablation'}, {prompt}", measure, mean, low, high, "nats", control)
    else:
        [random] = numbers(overall["effect_mean"].sel(estimate="random").item())
        name = name or patch_of(result).edit.label
        yield Estimate.of(
            overall.sel(estimate="cross"), "effect", name, _capitalised(what), control=f"random: {random}"
        )


def _in_words(result: xr.Dataset, at_dose: str) -> str:
    """What one test did, as in "patching block 2's output at “subject”"."""
    if circuit_of(result):
        return f"a circuit of {result.sizes['edge']:,} edges"
    action = words.action(patch_of(result), at_dose).removesuffix(",")
    return action[0].lower() + action[1:]


def _measure(by_test: dict[str, xr.Dataset], hypothesis: Hypothesis) -> str:
    """What a hypothesis is about."""
    test = by_test[hypothesis.test or next(iter(by_test))]

    def of(result: xr.Dataset) -> str:
        doses = patch_of(result).dose
        dose = doses[0] if doses and hypothesis.dose is None else hypothesis.dose
        is_removed = hypothesis.estimate == "share_recovered" and is_share_of_margin(result)
        measure = _REMOVED if is_removed else _MEASURES[hypothesis.estimate]
        return measure.format(_in_words(result, f" at the dose {dose:g}" if doses else ""))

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
    if outcomes.of(result).task is outcomes.ONE_ANSWER:
        return "unpatched log probability of the answer: source minus base"
    return "unpatched log odds of the right answer" + ("" if condition == "both" else f" after the {condition} prompt")


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
