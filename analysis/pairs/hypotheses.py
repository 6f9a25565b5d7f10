"""The families' values that a hypothesis on minimal pairs is judged on."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from ..spec.hypothesis import BASELINE, OF_CIRCUITS, SHARES, Hypothesis
from ..stats.hypotheses import Sample
from ..stats.intervals import Rule, pseudo_values
from ..stored import circuit_of, patch_of, read_of, share_of
from . import directions, effects, families, several, values
from .circuits import measures
from .reads import measures as read_measures
from .tasks import CONDITIONS

ESTIMATES = ("cross", "cross_minus_random", "selectivity", *SHARES, BASELINE)  # that a hypothesis can be about
_OF_CIRCUITS = (*OF_CIRCUITS, measures.CONTROL)
_ONLY_THE_INPUT = "cutting just the circuit's edges from the input would pass too"
_OPPOSITE = "its two directions have opposite signs, so their mean may hide two effects"
_NO_PATH = "every path from the input to the logits goes through the circuit, so it would pass in any model"


def sample(confirmation: xr.Dataset, hypothesis: Hypothesis) -> Sample:
    """A value for each family that has the hypothesis's contrast. One of necessity comes with its control."""
    by_test = several.split(confirmation)
    test = by_test[hypothesis.test or next(iter(by_test))]
    found = _sample(test, by_test, hypothesis)
    if hypothesis.estimate not in (BASELINE, *SHARES) and _cancels(test, by_test, hypothesis):
        return replace(found, why_not_equivalent=_OPPOSITE)
    if hypothesis.estimate != "necessity" or measures.CONTROL not in measures.ratios_of(test):
        return found
    if all(map(measures.leaves_no_path, [test, by_test[hypothesis.minus]] if hypothesis.minus else [test])):
        return replace(found, control=found, control_reason=_NO_PATH)
    control = _sample(test, by_test, hypothesis.replace(estimate=measures.CONTROL))
    return replace(found, control=control, control_reason=_ONLY_THE_INPUT)


def _cancels(test: xr.Dataset, by_test: dict[str, xr.Dataset], hypothesis: Hypothesis) -> bool:
    """Whether a hypothesis is about the mean of two directions that may cancel, and that do have opposite signs."""
    if hypothesis.condition != "both" or circuit_of(test) or read_of(test) or not directions.may_cancel(test):
        return False
    base, source = (_sample(test, by_test, hypothesis.replace(condition=each)).values for each in CONDITIONS)
    return bool(len(base)) and base.mean() * source.mean() < 0


def _sample(test: xr.Dataset, by_test: dict[str, xr.Dataset], hypothesis: Hypothesis) -> Sample:
    contrast = hypothesis.contrast
    if hypothesis.estimate == BASELINE:
        return Sample(baselines(test, contrast, hypothesis.condition).to_numpy())
    if bool(circuit_of(test)) != (hypothesis.estimate in _OF_CIRCUITS):
        return Sample(np.empty(0), is_tested=False)
    terms = [(1, test), (-1, by_test[hypothesis.minus])] if hypothesis.minus else [(1, test)]
    if read_of(test):
        reads = [sign * read_measures.family_values(each, contrast, hypothesis.condition) for sign, each in terms]
        return Sample(sum(reads[1:], reads[0]).to_numpy(), len(terms))
    if hypothesis.condition != "both":
        terms = [(sign, _in_one_direction(result, hypothesis.condition)) for sign, result in terms]
    gains = [sign * _effects(result, hypothesis) for sign, result in terms]
    if hypothesis.estimate not in (*SHARES, measures.CONTROL):
        return Sample(sum(gains[1:], gains[0]).to_numpy(), len(terms))

    wholes = [_wholes(terms[0][1], result, hypothesis)[gains[0].index].to_numpy() for _, result in terms]
    if not all(len(each) and each.mean() > 0 for each in wholes):
        return Sample(np.full(len(gains[0]), np.nan), has_interval=False)
    has_interval = len(gains[0]) > 1 and all(map(Rule.of(test.attrs).is_positive, wholes))
    shares = [pseudo_values(each.to_numpy(), whole) for each, whole in zip(gains, wholes, strict=True)]
    return Sample(np.sum(shares, axis=0), sum(1 / each.mean() for each in wholes), has_interval)


def _in_one_direction(result: xr.Dataset, recipient: str) -> xr.Dataset:
    scores = directions.only(result, directions.to(recipient))
    return scores.assign(effects.contrasts(scores))


def _wholes(first: xr.Dataset, test: xr.Dataset, hypothesis: Hypothesis) -> pd.Series:
    """Each family's divisor of the share that `test` has. Two tests with the same baselines use the `first` one's."""
    if hypothesis.estimate in _OF_CIRCUITS:
        are_of_edges = measures.dim_of(first) == measures.dim_of(test) == "edge"
        return measures.family_values(first if are_of_edges else test, hypothesis.estimate, hypothesis.contrast)[1]
    if values.stores_values(first) or values.stores_values(test):
        by_pair = effects.pair_values(test)["whole"]
    else:
        by_pair = values.whole_effect(first, share_of(test)).mean("direction")
    return families.in_contrast(first, by_pair, hypothesis.contrast)[0]


def baselines(result: xr.Dataset, contrast: str, condition: str = "") -> pd.Series:
    """Each family's unpatched margin in a contrast: after one prompt, or else as the mean over its prompts."""
    margins = result["margin"]
    by_pair = margins.sel(condition=condition) if condition in CONDITIONS else margins.mean("condition")
    return families.in_contrast(result, by_pair, contrast)[0]


def _effects(result: xr.Dataset, hypothesis: Hypothesis) -> pd.Series:
    """Each family's effect in one test, at the hypothesis's dose if the test has any."""
    if hypothesis.estimate in _OF_CIRCUITS:
        return measures.family_values(result, hypothesis.estimate, hypothesis.contrast)[0]
    if patch_of(result).dose:
        result = result.isel(dose=0) if hypothesis.dose is None else result.sel(dose=hypothesis.dose)
    if hypothesis.estimate in SHARES and values.orientation(result, share_of(result)) is not None:
        gains = effects.pair_values(result)["gain"].sel(estimate="cross")
        return families.in_contrast(result, gains, hypothesis.contrast)[0]
    estimate = "cross" if hypothesis.estimate in SHARES else hypothesis.estimate
    return result["family_effect"].sel(contrast=hypothesis.contrast, estimate=estimate).to_series().dropna()
