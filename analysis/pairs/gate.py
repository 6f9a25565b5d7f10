"""The gate of a study of minimal pairs: can the model do the task, unpatched?"""

from __future__ import annotations

import pandas as pd
import xarray as xr

from ..cells import labelled, required
from .effects import margin

GATE_FRACTION = 0.75


def gate(development: xr.Dataset) -> xr.Dataset:
    """Whether enough prompts prefer their own answer, in each construction (a `stratum`). Ties fail."""
    margins = margin(development["baseline_logp"])
    strata = pd.unique(development["construction"].values).tolist()
    is_member = xr.DataArray(strata, {"stratum": strata}) == development["construction"].reset_coords(drop=True)
    correct = ((margins > 0).sum("condition") * is_member).sum("pair")
    prompts = 2 * is_member.sum("pair")
    needed = prompts.copy(data=[required(count, development.attrs["gate_fraction"]) for count in prompts.values])
    return xr.Dataset(
        {
            "prompts": labelled(prompts, "development prompts of the construction"),
            "prompts_correct": labelled(correct, "prompts that prefer their own answer"),
            "prompts_required": labelled(needed, "prompts that the construction needs"),
            "stratum_passed": labelled(correct >= needed, "the construction has enough prompts right"),
            "passed": labelled((correct >= needed).all("stratum"), "every construction passed"),
            "margin": margins,
        }
    )
