"""The mean state at a site, for an ablation, and the mean difference between a pair's states, for steering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.means import DESCRIBED
from patchstudy.study.errors import Refusal
from patchstudy.traces.job.edits import Vector

from ..cells import Grid
from ..scorer import Scorer
from ..sites import NamedSite
from .folds import Fold, membership, scoring
from .states import Oriented, states

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Averaging:
    """The sites whose means are to be fitted, and on which families."""

    folds: Sequence[Fold]
    sites: Sequence[NamedSite]

    def check(self, pairs: Sequence[Oriented], _: Checkpoint) -> None:
        """Refuse a fold that has nothing to fit on."""
        for fold in self.folds:
            present = {region for pair in pairs if pair.labels["family"] in fold.fitted for region in pair.spans}
            if missing := [site.region for site in self.sites if site.region not in present]:
                raise Refusal(
                    f"The families to take the mean over ({fold.name}) have no pair with the region {missing[0]}, "
                    "leaving out any that repeat a family to be scored. Add families, or choose other regions."
                )

    def fit(self, scorer: Scorer, pairs: Sequence[Oriented]) -> xr.Dataset:
        """Fit both means, for each fold and site. `Means` reads the Dataset."""
        numbers = {site: number for number, site in enumerate(self.sites)}
        widths = np.array([scorer.checkpoint.width(site.place) for site in self.sites])
        axes = {"fold": [fold.name for fold in self.folds], "site": [str(site) for site in self.sites]}
        state, difference = (Grid(**axes, unit=range(widths.max())) for _ in range(2))
        tokens, counts = np.zeros((2, len(self.folds), len(self.sites)), int)
        for grid in (state, difference):
            grid.data[:, np.arange(widths.max()) < widths[:, None]] = 0  # NaN pads a narrow site

        for pair, by_site in states(scorer, pairs, self.sites, "States to average, in groups"):
            folds = [number for number, fold in enumerate(self.folds) if pair.labels["family"] in fold.fitted]
            for site, by_prompt in by_site.items():
                lengths = np.array([len(span.at) for span in pair.spans[site.region]])
                number, width = numbers[site], by_prompt.shape[1]
                state.data[folds, number, :width] += lengths @ by_prompt.astype(float)
                difference.data[folds, number, :width] += by_prompt[-1].astype(float) - by_prompt[0]
                tokens[folds, number] += lengths.sum()
                counts[folds, number] += 1
        state.data /= tokens[..., None]
        difference.data /= counts[..., None]

        variables = {
            "mean_state": state.array("mean over the fitted prompts and the site's tokens").astype(np.float32),
            "pairs_fitted": xr.DataArray(counts, axes, attrs={"long_name": "pairs", "units": "1"}),
            **membership(self.folds, {pair.labels["family"] for pair in pairs}),
        }
        if len(pairs[0].conditions) == 2:
            long_name = "mean over the fitted pairs of source less base, all turned alike"
            variables["mean_difference"] = difference.array(long_name).astype(np.float32)
        return xr.Dataset(variables, attrs={"result": "means", "title": "Means"})


class Means:
    """The means in a Dataset that `Averaging.fit` made. Each family gets those of the fold that may score it."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.dataset = dataset
        self.folds = scoring(dataset)
        self.attrs = {key: dataset.attrs[key] for key in DESCRIBED if key in dataset.attrs}
        self._vector = cache(self._read)

    def _read(self, name: str, fold: str, site: NamedSite) -> Vector:
        values = self.dataset[name].sel(fold=fold, site=str(site)).values
        return Vector.of(values[~np.isnan(values)])

    def state(self, family: str, site: NamedSite) -> Vector:
        return self._vector("mean_state", self.folds[family], site)

    def difference(self, family: str, site: NamedSite) -> Vector:
        """From the first prompts' mean to the second's."""
        return self._vector("mean_difference", self.folds[family], site)
