"""The gate of a study of minimal pairs: can the model do the task, unpatched?"""

from __future__ import annotations

import pandas as pd
import xarray as xr

from ..cells import labelled, required
from .tasks import ONE_ANSWER, ROLES, directions_of, task_of
from .values import margin

GATE_FRACTION = 0.75


def gated_conditions(development: xr.Dataset) -> list[str]:
    """The conditions whose margins the gate counts: each recipient's, but only once a margin that a pair shares."""
    recipients = [ROLES[direction][1] for direction in directions_of(development.attrs)]
    return recipients[:1] if task_of(development) is ONE_ANSWER else recipients


def gate(development: xr.Dataset) -> xr.Dataset:
    """Whether enough margins are positive, in each construction (a `stratum`). Ties fail."""
    margins, task = margin(development), task_of(development)
    gated = gated_conditions(development)
    strata = pd.unique(development["construction"].values).tolist()
    is_member = xr.DataArray(strata, {"stratum": strata}) == development["construction"].reset_coords(drop=True)
    correct = ((margins.sel(condition=gated) > 0).sum("condition") * is_member).sum("pair")
    prompts = len(gated) * is_member.sum("pair")
    needed = prompts.copy(data=[required(count, development.attrs["gate_fraction"]) for count in prompts.values])
    return xr.Dataset(
        {
            "prompts": labelled(prompts, f"development {task.unit} of the construction"),
            "prompts_correct": labelled(correct, f"{task.unit} that {task.succeed}"),
            "prompts_required": labelled(needed, f"{task.unit} that the construction needs"),
            "stratum_passed": labelled(correct >= needed, f"the construction has enough {task.unit} right"),
            "passed": labelled((correct >= needed).all("stratum"), "every construction passed"),
            "margin": margins,
        }
    )
