"""Patches within subspaces: the user's own, or fitted ones, of which each family gets one not fitted on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis.spec.files import Directions
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.subspaces import ANSWERS, DESCRIBED
from patchstudy.traces.job.edits import Basis, Change, Confined, Edit
from patchstudy.traces.job.prompts import Span

from .. import controls
from ..cells import Cells
from ..scorer import Scorer
from .folds import scoring
from .states import Oriented, states

Fits = Mapping[str, xr.Dataset]  # the results of a stage's fits, under its names for them
NO_FITS: Fits = MappingProxyType({})


class Subspaces(ABC):
    """A subspace for each family and site, and the patches within them."""

    arbitrary: list[int]  # two tokens, which stand for a first and a second prompt's answer
    attrs: dict[str, Any]  # for a result that is made with them

    @abstractmethod
    def basis(self, family: str, site: NamedSite, answers: str = ANSWERS[0], fitted_on: str = "") -> Basis:
        """The basis that may score a family at a site. By default it is the main one, for the real answers."""

    def edit(
        self,
        kind: str,
        site: NamedSite,
        family: str,
        recipient: Span,
        change: Change,
        seed: int,
        lexical: Span | None = None,
        fitted_on: str = "",
    ) -> Edit:
        """The edit of one kind, within the subspace that may score this family.

        The kinds are those of `controls.edit`, except for these:

        whole      the cross patch, in no subspace
        arbitrary  the cross patch, in the subspace that was fitted toward arbitrary answers
        random     the cross patch, in a random subspace of the same rank
        placebo    a random change, as large as the cross patch makes within the subspace
        """
        cross = controls.edit("cross", site.place, recipient, change, seed)
        basis = self.basis(family, site, fitted_on=fitted_on)
        match kind:
            case "whole":
                return cross
            case "arbitrary":
                return replace(cross, within=self.basis(family, site, ANSWERS[1]))
            case "random":
                return replace(cross, within=controls.random_basis(seed, *basis.columns.shape))
            case "placebo":
                return controls.edit("random", site.place, recipient, Confined(change, basis), seed)
        return replace(controls.edit(kind, site.place, recipient, change, seed, lexical), within=basis)


class Given(Subspaces):
    """The user's own directions, which serve every family and site."""

    def __init__(self, directions: Directions, arbitrary: Sequence[int], words: str) -> None:
        self.arbitrary = list(arbitrary)
        self.attrs = {"arbitrary_answers": words}
        self._basis = Basis.of(directions.columns)

    def basis(self, family: str, site: NamedSite, answers: str = ANSWERS[0], fitted_on: str = "") -> Basis:
        return self._basis


class Fitted(Subspaces):
    """The subspaces in a Dataset that `Fitting.fit` made."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.dataset = dataset
        self.fitted_on: list[str] = dataset["fitted_on"].values.tolist()  # the main fit comes first
        self.folds = scoring(dataset)
        self.arbitrary = dataset["arbitrary_token"].values.tolist() if "side" in dataset.dims else []
        self.attrs = {key: dataset.attrs[key] for key in DESCRIBED if key in dataset.attrs}
        self._basis = cache(self._read)

    def _read(self, fold: str, fitted_on: str, answers: str, site: NamedSite) -> Basis:
        """One basis, without the NaN that pads a narrow site's columns."""
        columns = self.dataset["basis"].sel(fold=fold, fitted_on=fitted_on, answers=answers, site=str(site)).values
        return Basis.of(columns[~np.isnan(columns[:, 0])])

    def basis(self, family: str, site: NamedSite, answers: str = ANSWERS[0], fitted_on: str = "") -> Basis:
        return self._basis(self.folds[family], fitted_on or self.fitted_on[0], answers, site)

    def projections(self, scorer: Scorer, pairs: Sequence[Oriented], sites: Sequence[NamedSite]) -> Cells[float]:
        """Each prompt's unpatched state on the first axis, from the middle of the prompts that were fitted on."""
        centres = self.dataset["centre"].to_series()
        cells = []
        for pair, by_site in states(scorer, pairs, sites, "Projections, in groups"):
            family = pair.labels["family"]
            for site, state in by_site.items():
                first_axis = self.basis(family, site).columns[:, 0]
                values = state.astype(float) @ first_axis - centres[self.folds[family], str(site)]
                for condition, value in zip(pair.conditions, values, strict=True):
                    cells.append((pair.labels | {"condition": condition, "site": str(site)}, value))
        return Cells(cells)
