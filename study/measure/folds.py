"""Which families a subspace is fitted on, and which it may then score."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..errors import Refusal
from .controls import random_seed

Families = Mapping[str, Collection[str]]  # by name, with the keys of each one's content


@dataclass(frozen=True)
class Fold:
    name: str
    fitted: frozenset[str]
    held_out: frozenset[str]


def apart(name: str, fitted: Families, held_out: Families) -> Fold:
    """A fold that fits on some families and scores others. One that repeats a held-out one's content is not fitted."""
    held_out_keys = {key for keys in held_out.values() for key in keys}
    distinct = [family for family, keys in fitted.items() if held_out_keys.isdisjoint(keys)]
    return Fold(name, frozenset(distinct), frozenset(held_out))


def two_folds(families: Families, strata: Mapping[str, Collection[str]]) -> list[Fold]:
    """Two halves, each scored with the other's fit. Families that have the same `strata` are dealt out evenly."""
    if len(families) < 2:
        raise Refusal("A subspace is never scored on a family that it was fitted on, so it needs two. Add families.")
    dealt = sorted(families, key=lambda name: (sorted(strata.get(name, ())), random_seed("fold", name)))
    one = {name: families[name] for name in dealt[0::2]}
    other = {name: families[name] for name in dealt[1::2]}
    return [apart("first half", one, other), apart("second half", other, one)]
