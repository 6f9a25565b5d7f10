"""How the model does on the confirmation families, unpatched, where its passing the gate could mislead."""

from __future__ import annotations

import xarray as xr

from . import deviations, stamps
from .deviations import Code


def sentences(attrs: stamps.Attributes, margins: xr.DataArray, unit: str, fraction: float = 0) -> list[str]:
    """Give a confirmation's share of positive margins, if an earlier gate failed or that is below `fraction`."""
    right, count = (margins > 0).sum().item(), margins.count().item()
    has_failed = any(each.code is Code.FAILED_GATE for each in deviations.of(attrs))
    if attrs.get("split") != "confirmation" or not (has_failed or right < fraction * count):
        return []
    accuracy = f"right on {right} of the {count} {unit} of the confirmation families ({right / count:.0%})"
    if has_failed:
        return [f"This model failed an earlier gate on these materials. Unpatched, it is {accuracy}."]
    return [f"Unpatched, the model is only {accuracy}, though the gate asks for {fraction:.0%} in development."]
