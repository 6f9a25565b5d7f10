"""Intervals over families, items or entities. docs/statistics.md gives their coverage, and why they were chosen.

A function on plain arrays takes the families along the last axis.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ..cells import ResultError, complete, labelled

MOST_EXACT = 16  # families up to which every pattern of signs is enumerated
_MOST_DRAWS = 2_000_000  # that are held in memory at once
STUDENTISED = "the wider of t and the studentised bootstrap"  # a result's `interval`, if its intervals are so
WIDER_END = "the wider of a t interval's and a studentised bootstrap's (the latter widened by √(n/(n − 1)))"
Ends = tuple[np.ndarray, np.ndarray]  # the lower and the upper


def interval(values: xr.DataArray, *, dim: str | None = None, seed: int = 0, replicates: int = 10_000) -> xr.Dataset:
    """The `mean` over `dim`, with the 95% interval that reports give, from `low` to `high`. For V4's, see `bootstrap`.

    By default `dim` is the array's dimension of families or of items. Each mean leaves out the families that are NaN
    in it, as those that lack a contrast are. With fewer than two it has no interval.
    """
    dim = dim or next((name for name in ("family_name", "family", "item") if name in values.dims), "family")
    if dim not in values.dims:
        raise ResultError(f"The values have no {dim} dimension. Give dim= one of: {', '.join(map(str, values.dims))}.")
    values = values.isel({dim: np.argsort(values[dim].values)}).transpose(..., dim).astype(float)
    rows = values.values.reshape(-1, values.sizes[dim])
    ends = np.full((2, len(rows)), np.nan)
    patterns, pattern_of_row = np.unique(~np.isnan(rows), axis=0, return_inverse=True)
    for number, is_present in enumerate(patterns):
        if is_present.sum() > 1:
            alike = pattern_of_row == number
            ends[:, alike] = Rule(seed, replicates, is_studentised=True).of_mean(rows[alike][:, is_present])
    mean = values.mean(dim)
    return _like(mean, mean=mean.values, low=ends[0].reshape(mean.shape), high=ends[1].reshape(mean.shape))


def bootstrap(values: xr.DataArray, *, dim: str = "family", seed: int = 0, replicates: int = 10_000) -> xr.Dataset:
    """The `mean` over `dim`, with the 95% percentile interval that V4 prescribes, from `low` to `high`.

    Labels are sorted first, and every estimate gets the draws of a fresh `default_rng(seed)`. With few families it is
    too narrow, so other studies' reports give `interval`.
    """
    return Rule(seed, replicates, is_studentised=False).over(values, dim)


def pseudo_values(values: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """The delta method: numbers whose mean is the ratio of these two means, and whose standard error is the ratio's."""
    ratio = values.mean(axis=-1, keepdims=True) / wholes.mean()
    return ratio + (values - ratio * wholes) / wholes.mean()


@dataclass(frozen=True)
class Rule:
    """How a result's intervals are made."""

    seed: int
    replicates: int
    is_studentised: bool  # or else they are percentile intervals, as in V4 itself and in some older runs

    @classmethod
    def of(cls, attrs: Mapping[Any, Any]) -> Rule:
        """The rule that a result's attributes record."""
        return cls(
            seed=int(attrs.get("bootstrap_seed", 0)),
            replicates=int(attrs.get("bootstrap_replicates", 10_000)),
            is_studentised=attrs.get("interval") == STUDENTISED,
        )

    @property
    def attrs(self) -> dict[str, Any]:
        """The inverse of `of`."""
        attrs: dict[str, Any] = {"bootstrap_seed": self.seed, "bootstrap_replicates": self.replicates}
        return attrs | ({"interval": STUDENTISED} if self.is_studentised else {})

    def over(self, values: xr.DataArray, dim: str) -> xr.Dataset:
        """The `mean` over `dim`, and its interval from `low` to `high`. Labels are sorted first."""
        values = _sample(values, dim)
        low, high = self.of_mean(values.values)
        return _like(values.mean(dim), mean=values.mean(dim).values, low=low, high=high)

    def of_mean(self, values: np.ndarray) -> Ends:
        """The 95% interval of the values' mean."""
        if self.is_studentised:
            return studentised_interval(values, 0.95, self.seed, self.replicates)
        return percentiles(self._resampled(values))

    def of_ratio(self, values: np.ndarray, wholes: np.ndarray) -> Ends:
        """The 95% interval of the values' mean over the wholes' mean. It is NaN if that divisor may be zero."""
        if not self.is_positive(wholes):
            return np.full(values.shape[:-1], np.nan), np.full(values.shape[:-1], np.nan)
        if not self.is_studentised:
            return percentiles(self._resampled(values) / self._resampled(wholes))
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

    def too_narrow(self, count: int) -> list[str]:
        """A warning, if there are so few families that the intervals cover less often than they claim."""
        if not 1 < count < 12:
            return []
        if self.is_studentised:
            return [f"With only {count} families, intervals may be too narrow for a skewed effect."]
        return [f"With {count} families, bootstrap intervals are too narrow. The supplementary table has t intervals."]

    def in_words(self, units: str = "families") -> str:
        resamples = f"{self.replicates:,} resamples of the {units}, seed {self.seed}"
        if self.is_studentised:
            return f"Each end of an effect's 95% interval is {WIDER_END}, from {resamples}."
        return f"Intervals are 95% percentile intervals from {resamples}."

    def _resampled(self, values: np.ndarray) -> np.ndarray:
        return resampled_means(values, self.seed, self.replicates)


def percentiles(replicates: np.ndarray) -> Ends:
    """The two ends of the 95% percentile interval of the replicates, which lie along the last axis."""
    low, high = np.quantile(replicates, [0.025, 0.975], axis=-1)
    return low, high


def resampled_means(values: np.ndarray, seed: int, replicates: int) -> np.ndarray:
    """Resample the last axis with replacement, and return each resample's mean: (..., units) to (..., replicates)."""
    size = values.shape[-1]
    rng = np.random.default_rng(seed)
    step = max(1, _MOST_DRAWS // size)  # replicates at a time, to spare memory
    means = []
    for start in range(0, replicates, step):
        counts = resamples(size, rng, min(step, replicates - start))
        means.append(values @ counts.T / size)
    return np.concatenate(means, axis=-1)


def resamples(size: int, seed: int | np.random.Generator, replicates: int) -> np.ndarray:
    """How often each of `size` units is drawn in each replicate, as (replicates, size)."""
    draws = np.random.default_rng(seed).integers(size, size=(replicates, size))
    draws += size * np.arange(replicates)[:, None]  # separate bins for each replicate, so that one count serves all
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)


def t_critical(level: float, size: int) -> float:
    """The critical value of a two-sided t interval at this level, for the mean of `size` values."""
    from scipy import special

    return float(special.stdtrit(size - 1, (1 + level) / 2))


def t_interval(values: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends of the t interval of the mean along the last axis."""
    size = values.shape[-1]
    mean = values.mean(axis=-1)
    half_width = t_critical(level, size) * values.std(axis=-1, ddof=1) / np.sqrt(size)
    return mean - half_width, mean + half_width


def studentised_interval(values: np.ndarray, level: float, seed: int, replicates: int) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends of an interval of the mean along the last axis.

    Each end is the t interval's or the studentised bootstrap's, whichever is wider. The bootstrap follows the values'
    skew, which a t interval ignores. A small sample shows less skew than its source has, so the bootstrap's ends are
    widened by √(n / (n − 1)), a factor that was chosen by simulation.
    """
    size = values.shape[-1]
    rows = values.reshape(-1, size)
    step = max(1, _MOST_DRAWS // replicates)  # rows at a time, to spare memory
    tails = [(1 - level) / 2, (1 + level) / 2]
    parts = [_resampled_t(rows[start : start + step], seed, replicates, tails) for start in range(0, len(rows), step)]
    quantiles = np.concatenate(parts, axis=-1).reshape(2, *values.shape[:-1])
    lowest_t, highest_t = quantiles * np.sqrt(size / (size - 1))

    mean = values.mean(axis=-1)
    standard_error = values.std(axis=-1, ddof=1) / np.sqrt(size)
    critical = t_critical(level, size)
    # t is (sample mean − true mean) / standard error, so a high t gives the lower end.
    low = mean - np.maximum(highest_t, critical) * standard_error
    high = mean - np.minimum(lowest_t, -critical) * standard_error
    return low, high


def _resampled_t(rows: np.ndarray, seed: int, replicates: int, quantiles: list[float]) -> np.ndarray:
    """Quantiles of each row's t statistic over its resamples, as (quantiles, rows).

    A resample that repeats a single value has no t statistic, and counts as 0.
    """
    deviations = rows - rows.mean(axis=-1, keepdims=True)
    means, squares = resampled_means(np.stack([deviations, deviations**2]), seed, replicates)
    variances = squares - means**2
    varies = variances > 1e-12 * squares
    errors = np.sqrt(np.where(varies, variances, 1) / (rows.shape[-1] - 1))
    return np.quantile(np.where(varies, means / errors, 0), quantiles, axis=-1)


def supplementary(values: xr.DataArray, *, dim: str = "family") -> xr.Dataset:
    """Small-sample companions to `bootstrap`, which are no part of the protocol.

    `t_low` and `t_high` bound the 95% t interval. `sign_flip_p` is the two-sided sign-flip test of a zero
    mean: exact up to 16 families, and from 9,999 seeded flips beyond. `leave_one_out_low` and
    `leave_one_out_high` are the extremes of the mean without one family.
    """
    from scipy import stats

    values = _sample(values, dim)
    sample, size = values.values, values.sizes[dim]
    t_low, t_high = t_interval(sample, 0.95)
    flipped = stats.permutation_test(
        (sample,),
        np.mean,
        permutation_type="samples",
        n_resamples=np.inf if size <= MOST_EXACT else 9_999,
        batch=2_000,
        axis=-1,
        random_state=0,
    )
    means_without_one = (sample.sum(axis=-1, keepdims=True) - sample) / (size - 1)
    result = _like(
        values.mean(dim),
        t_low=t_low,
        t_high=t_high,
        sign_flip_p=flipped.pvalue,
        leave_one_out_low=means_without_one.min(axis=-1),
        leave_one_out_high=means_without_one.max(axis=-1),
    )
    result["sign_flip_p"].attrs["units"] = "1"
    return result


def _sample(values: xr.DataArray, dim: str) -> xr.DataArray:
    """The values as floats, with `dim` sorted by label and last. It must be complete, and have two or more."""
    if complete(values, **{dim: None}).sizes[dim] < 2:
        raise ResultError(f"An interval needs at least two values along {dim}.")
    return values.isel({dim: np.argsort(values[dim].values)}).transpose(..., dim).astype(float)


def _like(template: xr.DataArray, **arrays: np.ndarray) -> xr.Dataset:
    """A Dataset of these arrays, each with the template's dimensions, labels and units."""
    units = template.attrs.get("units", "1")
    return xr.Dataset(
        {name: labelled(template.copy(data=array), name.replace("_", " "), units) for name, array in arrays.items()}
    )
