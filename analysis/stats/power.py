"""What a study of a given size can show."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, stats

from ..cells import ResultError, required
from .intervals import studentised_interval, t_critical, t_interval

MOST_FAMILIES = 100_000
_STUDIES = 2_000  # that are simulated
_REPLICATES = 2_000  # of each one's bootstrap
_MOST_SIMULATED = 200  # families, past which the two intervals agree on normal values


def _t_power(effect: float, sizes: Any, level: float) -> Any:
    """How often a t interval excludes zero, for an effect in standard deviations."""
    shift = effect * np.sqrt(sizes)
    critical = stats.t.ppf((1 + level) / 2, sizes - 1)
    above_zero = stats.nct.sf(critical, sizes - 1, shift)
    below_zero = np.nan_to_num(stats.nct.sf(critical, sizes - 1, -shift))
    return above_zero + below_zero


@functools.cache
def _simulated_ends(size: int, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The lower ends of the t interval and of the studentised one, in seeded studies of normal values with mean 0."""
    values = np.random.default_rng(0).standard_normal((_STUDIES, size))
    return t_interval(values, level)[0], studentised_interval(values, level, 0, _REPLICATES)[0]


def chance(effect: float, size: int, level: float, studentised: bool) -> float:
    """How often the interval over so many normal families excludes zero, for an effect in standard deviations."""
    power = float(_t_power(effect, size, level))
    if not studentised or size > _MOST_SIMULATED:
        return power
    # Only the studies that the wider interval loses are simulated, which leaves little noise.
    t_low, studentised_low = _simulated_ends(size, level)
    is_lost = (t_low + effect > 0) & (studentised_low + effect <= 0)
    return power - float(np.mean(is_lost))


def detectable(families: int, level: float = 0.95, studentised: bool = False) -> float:
    """The effect, in standard deviations between families, whose interval excludes zero 80% of the time."""
    if families < 2:
        return np.nan
    enough = 3 * (t_critical(level, families) + 1) / np.sqrt(families)
    while chance(enough, families, level, studentised) < 0.8:
        enough *= 2
    return optimize.brentq(lambda effect: chance(effect, families, level, studentised) - 0.8, 0, enough)


def families_needed(
    spread: float, effect: float, power: float = 0.8, studentised: bool = False, level: float = 0.95
) -> int:
    """The fewest confirmation families for which an interval at this level excludes zero with this probability."""
    if not (np.isfinite([spread, effect]).all() and spread > 0 and effect != 0 and 0 < power < 1):
        raise ResultError("Power needs pilot values that vary, an effect other than 0 and a power between 0 and 1.")
    standardised = abs(effect) / spread
    for counts in (np.arange(2, 1_000), np.arange(1_000, MOST_FAMILIES + 1)):  # the quick search first
        is_enough = _t_power(standardised, counts, level) >= power
        if is_enough.any():
            families = int(counts[np.argmax(is_enough)])  # for a t interval. A studentised one may need more.
            # Among very few families, one more can lower the power.
            while min(chance(standardised, size, level, studentised) for size in (families, families + 1)) < power:
                families += 1
            return families
    raise ResultError(f"An effect of {effect:g} would need more than {MOST_FAMILIES:,} families.")


def gate_chance(accuracy: float, families: int = 6, strata: int = 8, fraction: float = 0.75) -> float:
    """The chance of passing V4's gate for a model that gets each prompt right, independently, with this probability."""
    return chance_in_each(accuracy, [families] * strata, fraction, prompts=2)


def chance_in_each(accuracy: float, sizes: Sequence[int], fraction: float, prompts: int = 1) -> float:
    """The chance that at least `fraction` of the units are right in every stratum, for strata of these sizes.

    A unit is right if all its `prompts` are, and each prompt is right, independently, with probability `accuracy`.
    """
    if not 0 <= accuracy <= 1:
        raise ResultError("Give the accuracy as a share from 0 to 1, such as 0.9.")
    chances = [stats.binom.sf(required(size, fraction) - 1, size, accuracy**prompts) for size in sizes]
    return float(np.prod(chances))
