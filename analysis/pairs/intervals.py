"""Intervals over families for minimal pairs. docs/statistics.md gives their coverage, and why they were chosen.

Each function takes families along the last axis, and gives the lower and the upper end.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..stats.intervals import STUDENTISED, WIDER_END, percentiles, resampled_means, studentised_interval, t_critical

Ends = tuple[np.ndarray, np.ndarray]


def pseudo_values(values: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """The delta method: numbers whose mean is the ratio of these two means, and whose standard error is the ratio's."""
    ratio = values.mean(axis=-1, keepdims=True) / wholes.mean()
    return ratio + (values - ratio * wholes) / wholes.mean()


@dataclass(frozen=True)
class Rule:
    """How a result's intervals are made."""

    seed: int
    replicates: int
    is_studentised: bool  # or else they are percentile intervals, as in runs of format 2

    @classmethod
    def of(cls, attrs: Mapping[Any, Any]) -> Rule:
        """The rule that a result's attributes record."""
        return cls(
            seed=int(attrs.get("bootstrap_seed", 0)),
            replicates=int(attrs.get("bootstrap_replicates", 10_000)),
            is_studentised=attrs.get("interval") == STUDENTISED,
        )

    def of_mean(self, values: np.ndarray) -> Ends:
        """The 95% interval of the values' mean."""
        if self.is_studentised:
            return studentised_interval(values, 0.95, self.seed, self.replicates)
        low, high = percentiles(self._resampled(values))
        return low, high

    def of_ratio(self, values: np.ndarray, wholes: np.ndarray) -> Ends:
        """The 95% interval of the values' mean over the wholes' mean. It is NaN if that divisor may be zero."""
        if not self.is_positive(wholes):
            return np.full(values.shape[:-1], np.nan), np.full(values.shape[:-1], np.nan)
        if not self.is_studentised:
            low, high = percentiles(self._resampled(values) / self._resampled(wholes))
            return low, high
        return self.of_mean(pseudo_values(values, wholes))

    def is_positive(self, values: np.ndarray) -> bool:
        """Whether the interval of these values' mean lies above zero."""
        return bool(self.of_mean(values)[0] > 0)

    def of_share(self, shares: np.ndarray) -> Ends:
        """The 95% interval of the mean of shares, which lie between 0 and 1.

        It is Wilson's, for as many independent trials as would vary as these do (Korn and Graubard 1998).
        """
        if not self.is_studentised:
            return self.of_mean(shares)
        families = shares.shape[-1]
        share = shares.mean(axis=-1)
        # A few families can look more alike than they are, so one more is added that varies as much as any can.
        variance = (shares.var(axis=-1) * families + share * (1 - share)) / families**2
        trials = np.divide(share * (1 - share), variance, out=np.full(share.shape, float(families)), where=variance > 0)
        spread = t_critical(0.95, families) ** 2 / trials
        half = np.sqrt(spread * share * (1 - share) + spread**2 / 4)
        return (share + spread / 2 - half) / (1 + spread), (share + spread / 2 + half) / (1 + spread)

    def in_words(self) -> str:
        resamples = f"{self.replicates:,} resamples of the families, seed {self.seed}"
        if self.is_studentised:
            return f"Each end of an effect's 95% interval is {WIDER_END}, from {resamples}."
        return f"Intervals are 95% percentile intervals from {resamples}."

    def _resampled(self, values: np.ndarray) -> np.ndarray:
        return resampled_means(values, self.seed, self.replicates)
