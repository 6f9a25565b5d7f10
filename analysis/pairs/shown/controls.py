"""How a patch compares with its controls, in words."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ...spec.edits import Whole
from ...spec.patch import OTHERS
from ...stats.intervals import Rule
from ...stored import patch_of, share_of
from ...wording.phrases import amount, listed, numbers, units_of
from .. import words
from ..effects import NO_CONTROL, OVERALL
from ..tasks import outcome_of


def why_none(result: xr.Dataset) -> str:
    return f"It has no control, since {result.attrs[NO_CONTROL]}." if NO_CONTROL in result.attrs else ""


def sentence(cell: xr.Dataset) -> str:
    """A sentence on the controls of one contrast at one site, with the share recovered if that is well defined."""

    def of(estimate: str) -> str:
        return amount(cell.sel(estimate=estimate))

    if "whole" in cell["estimate"]:
        placebo = (
            f"A random change as large as the subspace's gave {of('placebo')}. "
            if "placebo" in cell["estimate"]
            else ""
        )
        has_selectivity = "selectivity" in cell["estimate"]
        selectivity = f"Selectivity over two arbitrary answers was {of('selectivity')}." if has_selectivity else ""
        whole = f"The whole state gave {of('whole')}, and a random subspace of the same rank {of('random')}."
        return f"{whole} {placebo}{selectivity}".strip()
    if NO_CONTROL in cell.attrs:
        return why_none(cell)
    is_of_others = patch_of(cell).control == OTHERS
    control = "the same edit of other heads" if is_of_others else "a random patch of the same size"
    if words.has_patterns(patch_of(cell)) and not is_of_others:
        control = "a knockout of other tokens" if patch_of(cell).keys else "the same weights in a random order"
    control += f" gave {of('random')}."
    other = "changing to the other prompt" if patch_of(cell).edit.is_ablation else "the donor's whole prompt"
    cross = cell.sel(estimate="cross")
    if share_of(cell) is Whole.DONOR and cross["share_recovered"] >= 0 and np.isfinite(cross["share_recovered_low"]):
        return f"That is {cross['share_recovered'].item():.0%} of what {other} does, and {control}"
    return control[0].upper() + control[1:]


def past_the_whole(site: xr.Dataset) -> list[str]:
    """A warning, if a subspace moves the answer more than the whole state does.

    Each construction is judged too, since the others can hide it in the overall effect.
    """
    if "whole" not in site["estimate"] or not outcome_of(site).has_a_sign:
        return []
    found = []
    for name in dict.fromkeys([OVERALL, *site["stratum"].values]):
        cross = site.sel(contrast=name, estimate="cross")
        whole = site.sel(contrast=name, estimate="whole")
        if cross["effect_low"] > 0 and _is_larger(cross, whole):
            where = "overall" if name == OVERALL else f"in “{name}”"
            sizes = " against ".join(numbers(cross["effect_mean"].item(), whole["effect_mean"].item()))
            found.append(f"{where} ({sizes} {units_of(cross)})")
    warning = f"The subspace moves the answer more than the whole state does {listed(found, 8)}"
    return [f"{warning}, so it may use a pathway that is idle."] if found else []


def _is_larger(one: xr.Dataset, other: xr.Dataset) -> bool:
    """Whether one effect is clearly larger than the other.

    Where families' values are kept, the interval of their differences must lie above the engines' rounding. In a map,
    which keeps none, the two intervals must not overlap.
    """
    if "family_effect" not in one.data_vars:
        return bool(one["effect_low"] > other["effect_high"])
    differences = (one["family_effect"] - other["family_effect"]).dropna("family_name").values
    low, _ = Rule.of(one.attrs).of_mean(differences)
    return bool(low > one.attrs["tolerance_engines"])
