"""What a study of a given size can show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, stats

from .cells import ResultError, required

MOST_FAMILIES = 100_000


def _power(effect: float, sizes: Any, level: float) -> Any:
    """How often a t interval excludes zero, for an effect in standard deviations."""
    shift, critical = effect * np.sqrt(sizes), stats.t.ppf((1 + level) / 2, sizes - 1)
    return stats.nct.sf(critical, sizes - 1, shift) + np.nan_to_num(stats.nct.sf(critical, sizes - 1, -shift))


def detectable(families: int, level: float = 0.95) -> float:
    """The effect, in standard deviations between families, for which that is 80% of the time."""
    if families < 2:
        return np.nan
    enough = 3 * (stats.t.ppf((1 + level) / 2, families - 1) + 1) / np.sqrt(families)
    return optimize.brentq(lambda effect: _power(effect, families, level) - 0.8, 0, enough)


def families_needed(spread: float, effect: float, power: float = 0.8) -> int:
    """The fewest confirmation families for which a 95% t interval excludes zero with this probability."""
    if not (np.isfinite([spread, effect]).all() and spread > 0 and effect != 0 and 0 < power < 1):
        raise ResultError("Power needs pilot values that vary, an effect other than 0 and a power between 0 and 1.")
    for sizes in (np.arange(2, 1_000), np.arange(1_000, MOST_FAMILIES + 1)):
        chance = _power(abs(effect) / spread, sizes, 0.95)
        if (chance >= power).any():
            return int(sizes[np.argmax(chance >= power)])
    raise ResultError(f"An effect of {effect:g} would need more than {MOST_FAMILIES:,} families.")


def gate_chance(accuracy: float, families: int = 6, strata: int = 8, fraction: float = 0.75) -> float:
    """The chance of passing V4's gate for a model that gets each prompt right, independently, with this probability."""
    return chance_in_each(accuracy, [families] * strata, fraction, prompts=2)


def chance_in_each(accuracy: float, sizes: Sequence[int], fraction: float, prompts: int = 1) -> float:
    """The same for strata of these sizes, where a unit counts if so many prompts are all right."""
    if not 0 <= accuracy <= 1:
        raise ResultError("Give the accuracy as a share from 0 to 1, such as 0.9.")
    return float(np.prod([stats.binom.sf(required(size, fraction) - 1, size, accuracy**prompts) for size in sizes]))
