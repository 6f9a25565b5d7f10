"""Patches within fitted subspaces. Each family is scored with the fold that was not fitted on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import xarray as xr

from patchstudy.analysis.subspaces import ANSWERS, DESCRIBED
from patchstudy.traces.job.edits import Basis, Edit
from patchstudy.traces.job.prompts import Span

from . import controls
from .cells import Cells
from .fitting import Oriented, states
from .scorer import Scorer
from .sites import NamedSite


class Fitted:
    """The subspaces in a Dataset that `fitting.fit` made."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.dataset = dataset
        self.rank = dataset.sizes["axis"]
        self.fitted_on: list[str] = dataset["fitted_on"].values.tolist()  # the main fit comes first
        held_out = dataset["held_out"].to_series()
        self.folds: dict[str, str] = {family: fold for fold, family in held_out.index[held_out]}  # which scores each
        self.arbitrary: list[int] = dataset["arbitrary_token"].values.tolist() if "side" in dataset.dims else []
        self.attrs = {key: dataset.attrs[key] for key in DESCRIBED if key in dataset.attrs}
        self._basis = cache(self._read)

    def _read(self, fold: str, fitted_on: str, answers: str, site: NamedSite) -> Basis:
        """One basis, without the NaN that pads a narrow site's columns."""
        columns = self.dataset["basis"].sel(fold=fold, fitted_on=fitted_on, answers=answers, site=str(site)).values
        return Basis.of(columns[~np.isnan(columns[:, 0])])

    def basis(self, family: str, site: NamedSite, answers: str = ANSWERS[0], fitted_on: str = "") -> Basis:
        """The basis that may score a family at a site. By default it is the main fit's, toward the real answers."""
        return self._basis(self.folds[family], fitted_on or self.fitted_on[0], answers, site)

    def edit(
        self,
        kind: str,
        site: NamedSite,
        family: str,
        recipient: Span,
        donor: Span,
        seed: int,
        lexical: Span | None = None,
        fitted_on: str = "",
    ) -> Edit:
        """The edit of one kind, within the subspace that may score this family.

        The kinds are those of `controls.edit`, except three, which are the cross patch in another subspace or in none:

        whole      no subspace
        arbitrary  the subspace that was fitted toward arbitrary answers
        random     a random subspace of the same rank
        """
        cross = controls.edit("cross", site.place, recipient, donor, seed)
        basis = self.basis(family, site, fitted_on=fitted_on)
        match kind:
            case "whole":
                return cross
            case "arbitrary":
                return replace(cross, within=self.basis(family, site, ANSWERS[1]))
            case "random":
                return replace(cross, within=controls.random_basis(seed, len(basis.columns), self.rank))
        return replace(controls.edit(kind, site.place, recipient, donor, seed, lexical), within=basis)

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
