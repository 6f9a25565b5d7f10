"""Which families a subspace or a mean is fitted on, and which it may then score."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.study.errors import Refusal

from ..controls import random_seed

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
        raise Refusal(
            "A subspace, a mean or an SD never scores a family that it was fitted on, so it needs two. Add families."
        )
    dealt = sorted(families, key=lambda name: (sorted(strata.get(name, ())), random_seed("fold", name)))
    one = {name: families[name] for name in dealt[0::2]}
    other = {name: families[name] for name in dealt[1::2]}
    return [apart("first half", one, other), apart("second half", other, one)]


def membership(folds: Sequence[Fold], used: Collection[str]) -> dict[str, xr.DataArray]:
    """A fit's variables `fitted` and `held_out`. Only the families that were `used` count as fitted."""
    families = sorted({family for fold in folds for family in fold.fitted | fold.held_out})
    coords = {"fold": [fold.name for fold in folds], "family": families}
    fitted = [[family in fold.fitted and family in used for family in families] for fold in folds]
    held_out = [[family in fold.held_out for family in families] for fold in folds]
    return {
        "fitted": labelled(xr.DataArray(fitted, coords), "the fold was fitted on the family"),
        "held_out": labelled(xr.DataArray(held_out, coords), "the fold may score the family"),
    }


def scoring(fit: xr.Dataset) -> dict[str, str]:
    """For each family, the fold of a fit that may score it."""
    held_out = fit["held_out"].to_series()
    return {family: fold for fold, family in held_out.index[held_out]}
