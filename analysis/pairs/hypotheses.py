"""The families' values that a hypothesis on minimal pairs is judged on."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from ..stats.hypotheses import OF_CIRCUITS, SHARES, Hypothesis, Sample
from . import effects, families, several
from .circuits import measures
from .intervals import Rule, pseudo_values

BASELINE = "baseline"
ESTIMATES = ("cross", "cross_minus_random", "selectivity", *SHARES, BASELINE)  # that a hypothesis can be about


def sample(confirmation: xr.Dataset, hypothesis: Hypothesis) -> Sample:
    """A value for each family that has the hypothesis's contrast."""
    by_test = several.split(confirmation)
    test = by_test[hypothesis["test"] or next(iter(by_test))]
    contrast = hypothesis["contrast"]
    if hypothesis["estimate"] == BASELINE:
        return Sample(baselines(test, contrast, hypothesis["condition"]).to_numpy())
    if several.is_a_circuit(test) != (hypothesis["estimate"] in OF_CIRCUITS):
        return Sample(np.empty(0), is_tested=False)
    values = _effects(test, hypothesis)
    terms = 1
    if hypothesis["minus"]:
        values = values - _effects(by_test[hypothesis["minus"]], hypothesis)
        terms = 2
    if hypothesis["estimate"] not in SHARES:
        return Sample(values.to_numpy(), terms)
    if hypothesis["estimate"] in OF_CIRCUITS:
        _, by_family = measures.family_values(test, hypothesis["estimate"], contrast)
    else:
        by_family = _by_family(test, effects.whole_effect(test), contrast)
    wholes = by_family[values.index].to_numpy()
    if not (len(wholes) and wholes.mean() > 0):
        return Sample(np.full(len(wholes), np.nan), has_interval=False)
    has_interval = len(wholes) > 1 and Rule.of(test.attrs).is_positive(wholes)
    return Sample(pseudo_values(values.to_numpy(), wholes), terms / wholes.mean(), has_interval)


def baselines(result: xr.Dataset, contrast: str, condition: str = "") -> pd.Series:
    """Each family's unpatched margin in a contrast: after one prompt, or else as the mean over its prompts."""
    margins = result["margin"]
    by_pair = margins.sel(condition=condition) if condition in effects.CONDITIONS else margins.mean("condition")
    return _by_family(result, by_pair, contrast)


def _by_family(result: xr.Dataset, by_pair: xr.DataArray, contrast: str) -> pd.Series:
    weights = result["contrast_weight"].sel(contrast=contrast).to_series()
    return families.by_family(pd.DataFrame(by_pair.values, families.pair_index(result)), weights)[0]


def _effects(result: xr.Dataset, hypothesis: Hypothesis) -> pd.Series:
    """Each family's effect in one test, at the hypothesis's dose if the test has any."""
    if hypothesis["estimate"] in OF_CIRCUITS:
        return measures.family_values(result, hypothesis["estimate"], hypothesis["contrast"])[0]
    estimate = "cross" if hypothesis["estimate"] in SHARES else hypothesis["estimate"]
    values = result["family_effect"].sel(contrast=hypothesis["contrast"], estimate=estimate)
    if "dose" in values.dims:
        values = values.isel(dose=0) if np.isnan(hypothesis["dose"]) else values.sel(dose=hypothesis["dose"])
    return values.to_series().dropna()
