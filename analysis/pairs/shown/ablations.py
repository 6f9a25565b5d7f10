"""What an ablation removed, in words: its share of the margin and, with one answer, what each prompt lost."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from ...spec.edits import Whole
from ...stats.intervals import Rule
from ...stored import patch_of, share_of
from ...wording.phrases import amount, listed
from .. import families
from ..effects import EFFECT, OVERALL, SHARE
from ..tasks import ONE_ANSWER, ROLES, directions_of, outcome_of, task_of

SHARE_REMOVED = "An ablation's share is the mean loss of margin over the mean unpatched margin, so a knock-out is 1."


def losses(result: xr.Dataset, kind: str = "") -> pd.DataFrame:
    """How far the answer's log probability fell after each prompt, at one site, with its interval over families.

    `kind` names a control. By default it is the ablation itself.
    """
    changes = result[outcome_of(result).name]
    if (patch := patch_of(result)).is_named:  # a map has its controls in another variable
        changes = changes.sel(kind=kind or patch.edit.kind)
    rows = {}
    for direction in directions_of(result.attrs):
        _, recipient = ROLES[direction]
        # An effect is toward the donor: a rise after the base, and a fall after the source.
        loss = changes.sel(direction=direction).values * (-1 if recipient == "base" else 1)
        by_family = pd.Series(loss).groupby(families.units_of(result)).mean().dropna()
        rows[recipient] = families.mean_effect(by_family.to_numpy()[None], Rule.of(result.attrs))[:, 0]
    return pd.DataFrame.from_dict(rows, "index", columns=list(EFFECT)).rename_axis("prompt")


def cost(result: xr.Dataset, kind: str = "", first: bool = True) -> str:
    """The `losses`, as in "4.5 nats (95% interval 4.1 to 4.9) after the base and 6.4 (6.0 to 6.9) after the source"."""
    by_prompt = losses(result, kind).to_xarray()
    phrases: list[str] = []
    for prompt in by_prompt["prompt"].values:
        phrases.append(f"{amount(by_prompt.sel(prompt=prompt), first=first and not phrases)} after the {prompt}")
    return listed(phrases)


def removed(result: xr.Dataset) -> str:
    """The overall share at one site, as in "98% (93% to 104%) of the unpatched margin". Empty if it has none."""
    cross = result.sel(contrast=OVERALL, estimate="cross")
    share, low, high = (cross[name].item() for name in SHARE)
    if share_of(result) is Whole.DONOR or np.isnan(low):
        return ""
    margin = "the pair's margin" if task_of(result) is ONE_ANSWER else "the unpatched margin"
    if patch_of(result).given:
        margin = "the margin that the given edits left"
    if share_of(result) is Whole.GIVEN:
        margin = "what the given edits changed"
    return f"{share:z.0%} ({low:z.0%} to {high:z.0%}) of {margin}".replace("-", "−")


def that_removed(result: xr.Dataset) -> list[str]:
    """A sentence that gives the share that was `removed`, if there is one."""
    return [f"That {verb(result)} {share}."] if (share := removed(result)) else []


def verb(result: xr.Dataset) -> str:
    """What a test did to its share."""
    return "removed" if share_of(result) is Whole.MARGIN else "recovered"
