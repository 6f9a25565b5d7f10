"""The value of each pass that a test is measured against, from the stored scores: its baseline, and its whole."""

from __future__ import annotations

from collections.abc import Sized

import numpy as np
import xarray as xr

from ..cells import complete, labelled
from ..spec.edits import Whole
from ..spec.outcomes import OfAnswers, Outcome
from .tasks import (
    CONDITIONS,
    FACT,
    ONE_ANSWER,
    ROLES,
    TWO_ANSWERS,
    conditions_of,
    directions_of,
    outcome_of,
    task_of,
)

# A test with given edits, or whose outcome the answers' log probabilities do not give, stores these two.
BASELINE_VALUE = "the outcome's value on the recipient, with any given edits and no other"
REFERENCE_VALUE = "the outcome's value on the donor's pass or, for a restoration, on the recipient with no edit at all"


def unedited_logp(result: xr.Dataset) -> xr.DataArray:
    """Each answer's log probability with no edit at all. `baseline_logp` has any given edits in force."""
    return result["unedited_logp" if "unedited_logp" in result else "baseline_logp"]


def margin(scores: xr.Dataset) -> xr.DataArray:
    """Each unedited prompt's log odds of its own answer, against the other prompt's.

    Where one answer follows both prompts, both have the pair's margin: its log p after the source, less after the base.
    A fact's is against the likeliest other token, and so is itself a raw score.
    """
    task, conditions = task_of(scores), conditions_of(scores.attrs)
    if task is FACT:
        return complete(scores["margin"], pair=None, condition=conditions)
    logp = complete(unedited_logp(scores), condition=conditions)
    complete(logp, pair=None, candidate=task.candidates)
    if task is ONE_ANSWER:
        logp = logp.squeeze("candidate", drop=True)
        gain = logp.sel(condition="source", drop=True) - logp.sel(condition="base", drop=True)
        return labelled(gain.broadcast_like(logp).transpose(*logp.dims), task.margin, "nats")
    odds_of_base = logp.sel(candidate="base", drop=True) - logp.sel(candidate="source", drop=True)
    signs = xr.DataArray([1, -1], {"condition": CONDITIONS}).sel(condition=conditions)
    return labelled(odds_of_base * signs, task.margin, "nats")


def of_logp(outcome: Outcome, logp_by_direction: dict[str, xr.DataArray]) -> xr.DataArray:
    """The outcome's value along `direction`, from each direction's log probabilities along `candidate`."""
    values = []
    for direction, logp in logp_by_direction.items():
        by_answer = {name: logp.sel(candidate=name, drop=True) for name in logp["candidate"].values}
        values.append(outcome.value(by_answer, *ROLES[direction]))
    stacked = np.stack([value.values for value in values])
    coords = {"direction": list(logp_by_direction), **values[0].coords}
    return xr.DataArray(stacked, coords, ["direction", *values[0].dims])


def of_prompts(result: xr.Dataset, logp: xr.DataArray, of_donor: bool = False) -> xr.DataArray:
    """The outcome's value in each direction, from `logp` after the recipient's prompt, or else after the donor's."""
    logp_by_direction = {}
    for direction in directions_of(result.attrs):
        donor, recipient = ROLES[direction]
        logp_by_direction[direction] = logp.sel(condition=donor if of_donor else recipient, drop=True)
    return of_logp(outcome_of(result), logp_by_direction)


def unpatched_logp(result: xr.Dataset) -> xr.DataArray:
    """The log probabilities in a result that has no given edits, as far as its outcome needs them.

    Log odds need only `margin`, which is all that their map keeps. That then stands for a prompt's own answer, and 0
    for the other.
    """
    conditions = conditions_of(result.attrs)
    if not outcome_of(result).needs_only_odds:
        return complete(result["baseline_logp"].reset_coords(drop=True), condition=conditions)
    margins = complete(result["margin"].reset_coords(drop=True), condition=conditions)
    is_its_answer = xr.DataArray(np.eye(2), {"condition": CONDITIONS, "candidate": CONDITIONS})
    return margins * is_its_answer


def stores_values(result: xr.Dataset) -> bool:
    return "baseline_value" in result


def baseline(result: xr.Dataset) -> xr.DataArray:
    """The value without the test's edit, by pair and direction."""
    if stores_values(result):
        return complete(result["baseline_value"].reset_coords(drop=True))
    return of_prompts(result, unpatched_logp(result))


def has_a_whole(outcome: Outcome, share_of: Whole, conditions: Sized, candidates: Sized, directions: Sized) -> bool:
    """Whether a share has a meaning, in a study with these prompts, answers and directions."""
    if share_of is Whole.MARGIN:
        # With one answer the margin is between the two prompts, so both must be edited.
        return isinstance(outcome, OfAnswers) and (len(candidates) == 2 or len(directions) == 2)
    return outcome.has_a_share and (share_of is Whole.GIVEN or len(conditions) == 2)


def whole_effect(result: xr.Dataset, share_of: Whole) -> xr.DataArray:
    """By pair and direction, the effect whose share is 1. It is 0 where a share has no meaning.

    That is the effect of the donor's whole prompt, of undoing the given edits, or of leaving the model with no
    preference. One answer has none once its two prompts meet, having each gone half the way on average.
    """
    unpatched = baseline(result)
    shape = conditions_of(result.attrs), task_of(result).candidates, directions_of(result.attrs)
    if not has_a_whole(outcome_of(result), share_of, *shape):
        return 0 * unpatched
    if share_of is Whole.MARGIN:
        return -unpatched
    if stores_values(result):
        return complete(result["reference_value"].reset_coords(drop=True)) - unpatched
    return of_prompts(result, unpatched_logp(result), of_donor=True) - unpatched


def orientation(result: xr.Dataset, share_of: Whole) -> xr.DataArray | None:
    """Where a whole may have either sign: its mean's in each direction, by which a share's two terms are turned."""
    if share_of is not Whole.GIVEN and outcome_of(result).has_a_sign:
        return None
    return xr.apply_ufunc(np.sign, whole_effect(result, share_of).mean("pair"))


def can_prefer_the_donor(result: xr.Dataset) -> bool:
    """Whether a positive value means that the model prefers the donor's answer, as an interchange accuracy needs."""
    return isinstance(outcome_of(result), OfAnswers) and task_of(result) is TWO_ANSWERS
