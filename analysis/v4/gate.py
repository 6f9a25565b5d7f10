"""The development gate, and why a model failed it."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ..cells import ResultError, complete, labelled, required
from .protocol import CANDIDATES, REVERSALS, Marks, log_odds, sign_or_weights

STRATUM = ("construction", "question")


def _clean(baseline_logp: xr.DataArray) -> xr.DataArray:
    """The clean condition, which is all that a gate's own result has."""
    return baseline_logp.sel(condition="clean", drop=True) if "condition" in baseline_logp.dims else baseline_logp


def gate(baseline_logp: xr.DataArray) -> xr.Dataset:
    """Whether enough families are right, under both reversals, in each construction × question. Ties fail.

    Returns `families_correct`, `families_required`, `stratum_passed`, `passed` and each prompt's `margin`
    (log odds of the right answer). Other dimensions, such as `model`, are kept.
    """
    baseline_logp = _clean(baseline_logp)
    complete(baseline_logp, family=None, construction=None, question=None, reversal=REVERSALS, candidate=CANDIDATES)
    sign = complete(sign_or_weights(baseline_logp, "answer_sign"))
    marks = Marks.of(baseline_logp)
    if marks.strata and sign.size != marks.strata:
        raise ResultError(f"The gate needs all {marks.strata} strata, and cells are missing: {sign.size} are here.")
    margin = log_odds(baseline_logp) * sign
    correct = (margin > 0).all("reversal").sum("family").transpose(..., *STRATUM)
    needed = required(margin.sizes["family"], marks.gate_fraction)
    return xr.Dataset(
        {
            "families_correct": labelled(correct, "families right under both reversals"),
            "families_required": labelled(xr.DataArray(needed), "families that each stratum needs"),
            "stratum_passed": labelled(correct >= needed, "the stratum has enough families right"),
            "passed": labelled((correct >= needed).all(STRATUM), "every stratum passed"),
            "margin": labelled(margin, "log odds of the right answer", "nats"),
        }
    )


def diagnose(baseline_logp: xr.DataArray) -> xr.Dataset:
    """`gate`'s result, with what explains it.

    `candidate_mass` is each prompt's probability on its two candidates. `chose_first` and `chose_second`
    count a construction's prompts by the participant preferred. `position_bias` flags a stratum that passes
    while the model also gives that same position to most of the construction's prompts where it is wrong,
    or while that position is right in every stratum.
    """
    baseline_logp = _clean(baseline_logp)
    result = gate(baseline_logp)
    odds = log_odds(baseline_logp)
    sign = sign_or_weights(baseline_logp, "answer_sign")
    prompts = ["family", "question", "reversal"]
    is_wrong = result["margin"] < 0
    wrongly_first = is_wrong.where(sign == -1).mean(prompts)
    wrongly_second = is_wrong.where(sign == 1).mean(prompts)
    biased = xr.where(sign > 0, wrongly_first, wrongly_second) > 0.5
    biased |= bool(one_sided_warnings(sign))
    mass = xr.apply_ufunc(np.exp, baseline_logp).sum("candidate")
    return result.assign(
        candidate_mass=labelled(mass, "probability on the two candidates"),
        chose_first=labelled((odds > 0).sum(prompts), "prompts answered with the first participant"),
        chose_second=labelled((odds < 0).sum(prompts), "prompts answered with the second participant"),
        position_bias=labelled(result["stratum_passed"] & biased, "passes only through a position bias"),
    )


def one_sided_warnings(sign: xr.DataArray) -> list[str]:
    """A warning if a model could pass by always giving the same position."""
    if len(np.unique(sign)) > 1:
        return []
    position = "first" if sign.max() > 0 else "second"
    return [f"every right answer is the {position} participant, so a position bias alone passes this gate"]


def biased_strata(found: xr.Dataset) -> list[str]:
    """Name the strata that pass only through a position bias, given `diagnose`'s result for one model."""
    flags = found["position_bias"].transpose(*STRATUM).to_series()
    return [f"{construction}/{question}" for construction, question in flags.index[flags]]


def bias_warnings(development: xr.Dataset) -> list[str]:
    """Give a warning for each model that passed a stratum only through a position bias."""
    found = diagnose(development["baseline_logp"])
    warnings = []
    for model in found["model"].values:
        strata = biased_strata(found.sel(model=model))
        if strata:
            warnings.append(f"{', '.join(strata)} passed only through a position bias on {model}")
    return warnings
