"""A result's leading estimates: the rows of the table, and of the figure, that open its report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import xarray as xr

from ..spec.hypothesis import Hypothesis
from .phrases import numbers, units_of

SHARE = "share"  # in place of units


@dataclass(frozen=True)
class Estimate:
    """One number with its interval, and what it is of. A hypothesis's also has its verdict."""

    name: str  # short enough for a figure
    measure: str  # what was measured, for a reader who has no manual
    mean: float
    low: float
    high: float
    units: str
    control: str = ""  # what any controls gave
    hypothesis: Hypothesis | None = None
    verdict: str = ""

    @classmethod
    def of(cls, cell: xr.Dataset, prefix: str, name: str, measure: str, **more: Any) -> Estimate:
        """From a cell's variables `prefix`_mean, _low and _high. A share's mean has just the prefix for its name."""
        is_a_share = f"{prefix}_mean" not in cell
        mean = cell[prefix if is_a_share else f"{prefix}_mean"].item()
        keys: dict[str, Any] = {"units": SHARE if is_a_share else units_of(cell, prefix)} | more
        return cls(name, measure, mean, cell[f"{prefix}_low"].item(), cell[f"{prefix}_high"].item(), **keys)

    @property
    def statement(self) -> str:
        return self.hypothesis.statement if self.hypothesis else ""

    @property
    def predicted(self) -> str:
        """Where its hypothesis puts it, as in "above 0"."""
        if not self.hypothesis:
            return ""
        side = "above" if self.hypothesis.direction == "positive" else "below"
        return f"{side} {self.hypothesis.above:g}".replace("-", "−")

    @property
    def value(self) -> str:
        """Its mean with its units, as in "0.52 nats"."""
        if math.isnan(self.mean):
            return "none"
        mean, _, _ = numbers(self.mean, self.low, self.high)
        return f"{mean} nats" if self.units == "nats" else mean

    @property
    def interval(self) -> str:
        _, low, high = numbers(self.mean, self.low, self.high)
        return "no interval" if math.isnan(self.low) else f"{low} to {high}"

    @property
    def verdict_in_full(self) -> str:
        """Its verdict, with the bound within which any equivalence holds."""
        if self.hypothesis and self.verdict.startswith("equivalent"):
            return f"{self.verdict} (within ±{self.hypothesis.smallest_effect:g})"
        return self.verdict


def as_frame(estimates: Sequence[Estimate]) -> pd.DataFrame:
    """A row for each, as text, without the columns that none has."""
    rows = pd.DataFrame(
        {
            "hypothesis" if any(each.hypothesis for each in estimates) else "name": each.name,
            "statement": each.statement,
            "what was measured": each.measure,
            "predicted": each.predicted,
            "estimate": f"{each.value} ({each.interval})",
            "control": each.control,
            "verdict": each.verdict_in_full,
        }
        for each in estimates
    )
    return rows.loc[:, rows.ne("").any()]
