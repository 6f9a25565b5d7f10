"""A test's two directions, each by itself, for where their mean would hide what they show."""

from __future__ import annotations

from collections.abc import Mapping

import xarray as xr

from ..spec.outcomes import OfAnswers
from ..stored import patch_of
from .tasks import DIRECTIONS, ONE_ANSWER, ROLES, directions_of, outcome_of, task_of

PREFIX = "direction_"  # of each measure's variable that has it by direction
_OF_BOTH = ("families", "transfer_mean", "transfer_low", "transfer_high")


def has_losses(result: xr.Dataset) -> bool:
    """Whether it ablates prompts that share one answer. Its effect then hides any loss that they have in common."""
    is_of_logp = outcome_of(result) == "logp_change"
    return patch_of(result).edit.is_ablation and task_of(result) is ONE_ANSWER and is_of_logp


def may_cancel(result: xr.Dataset) -> bool:
    """Whether its directions may have opposite signs though the edit does the same in both.

    The user's own outcome has no sign of ours. One answer's is reversed for the source, as only a donor's effect is.
    """
    outcome, patch = outcome_of(result), patch_of(result)
    is_reversed = isinstance(outcome, OfAnswers) and task_of(result) is ONE_ANSWER and not patch.edit.needs_source
    is_in_doubt = not outcome.has_a_sign or (is_reversed and not has_losses(result))
    return is_in_doubt and directions_of(result.attrs) == DIRECTIONS


def to(condition: str) -> str:
    """The direction in which this condition's prompt is the recipient."""
    return next(name for name, (_, recipient) in ROLES.items() if recipient == condition)


def only(result: xr.Dataset, direction: str) -> xr.Dataset:
    """A result's scores in one direction. Its contrasts are still those of both."""
    return result.sel(direction=[direction]).assign_attrs(only_direction=direction)


def joined(by_direction: Mapping[str, xr.Dataset]) -> dict[str, xr.DataArray]:
    """Each direction's contrasts, as the variables that a result keeps."""
    each = [found.drop_vars(_OF_BOTH, errors="ignore") for found in by_direction.values()]
    stacked = xr.concat(each, "direction", data_vars="all").assign_coords(direction=list(by_direction))
    return {f"{PREFIX}{name}": values for name, values in stacked.data_vars.items()}


def each(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """A result as it is shown: whole or, if its directions may cancel, each with its own contrasts.

    Each is under words such as " in the base prompts". A whole one's are empty.
    """
    names = [str(name) for name in result.data_vars if str(name).startswith(PREFIX)]
    if not names:
        return {"": result}
    shown = {}
    for direction, (_, recipient) in ROLES.items():
        own = {name.removeprefix(PREFIX): result[name].sel(direction=direction, drop=True) for name in names}
        shown[f" in the {recipient} prompts"] = only(result.drop_vars(names), direction).assign(own)
    return shown
