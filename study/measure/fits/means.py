"""The mean state at a site, for an ablation; the states' SD, for noise; and a pair's mean difference, for steering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.means import DESCRIBED
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.study.errors import Refusal
from patchstudy.traces.job.edits import Vector

from ..cells import Grid
from ..scorer import Scorer
from .fitting import MOST_NUMBERS
from .folds import Fold, membership, scoring
from .states import Oriented, over_tokens, token_states

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Averaging:
    """The sites whose means are to be fitted, and on which families."""

    folds: Sequence[Fold]
    sites: Sequence[NamedSite]
    by_token: bool  # a span also gets a mean at each of its tokens, for each length that it has
    with_spread: bool = False  # each site also gets the SD of its states' entries

    def _spans(self, pairs: Sequence[Oriented]) -> list[tuple[NamedSite, int]]:
        """Each site that gets a mean at each token, with each length that it has in these pairs."""
        found = []
        for site in self.sites:
            if self.by_token and site.is_a_span:
                lengths = {len(span.at) for pair in pairs for span in pair.spans.get(site.region, ())}
                found += [(site, length) for length in sorted(lengths)]
        return found

    def check(self, pairs: Sequence[Oriented], checkpoint: Checkpoint) -> None:
        """Refuse a fold that has nothing to fit on, and means too large to store."""
        width = max(checkpoint.width(site.place) for site in self.sites)
        if len(self.folds) * sum(length for _, length in self._spans(pairs)) * width > MOST_NUMBERS:
            raise Refusal(
                f"A mean for each token of each length of span would pass the limit of {MOST_NUMBERS:,} numbers. "
                "Take fewer sites or shorter spans, or prompts of fewer lengths."
            )
        for fold in self.folds:
            present = {region for pair in pairs if pair.labels["family"] in fold.fitted for region in pair.spans}
            if missing := [site.region for site in self.sites if site.region not in present]:
                raise Refusal(
                    f"The families to take the mean over ({fold.name}) have no pair with the region {missing[0]}, "
                    "leaving out any that repeat a family to be scored. Add families, or choose other regions."
                )

    def fit(self, scorer: Scorer, pairs: Sequence[Oriented]) -> xr.Dataset:
        """Fit the means, for each fold and site. `Means` reads the Dataset."""
        numbers = {site: number for number, site in enumerate(self.sites)}
        widths = np.array([scorer.checkpoint.width(site.place) for site in self.sites])
        axes = {"fold": [fold.name for fold in self.folds], "site": [str(site) for site in self.sites]}
        state, difference = (Grid(**axes, unit=range(widths.max())) for _ in range(2))
        tokens, counts = np.zeros((2, len(self.folds), len(self.sites)), int)
        squares = np.zeros(tokens.shape)
        for grid in (state, difference):
            grid.data[:, np.arange(widths.max()) < widths[:, None]] = 0  # NaN pads a narrow site
        of_tokens = _TokenMeans(self._spans(pairs), len(self.folds), widths.max())

        for pair, by_site in token_states(scorer, pairs, self.sites, "States to average, in groups"):
            folds = [number for number, fold in enumerate(self.folds) if pair.labels["family"] in fold.fitted]
            for site, by_token in by_site.items():
                of_tokens.add(folds, site, by_token)
                by_prompt = over_tokens(by_token)
                lengths = np.array([len(span.at) for span in pair.spans[site.region]])
                number, width = numbers[site], by_prompt.shape[1]
                state.data[folds, number, :width] += lengths @ by_prompt.astype(float)
                difference.data[folds, number, :width] += by_prompt[-1].astype(float) - by_prompt[0]
                squares[folds, number] += sum(np.square(each, dtype=float).mean(axis=1).sum() for each in by_token)
                tokens[folds, number] += lengths.sum()
                counts[folds, number] += 1
        state.data /= tokens[..., None]
        difference.data /= counts[..., None]

        variables = {
            "mean_state": state.array("mean over the fitted prompts and the site's tokens").astype(np.float32),
            "pairs_fitted": xr.DataArray(counts, axes, attrs={"long_name": "pairs", "units": "1"}),
            **membership(self.folds, {pair.labels["family"] for pair in pairs}),
        }
        if self.with_spread:
            variance = (squares / tokens - np.nanmean(state.data, axis=-1) ** 2).clip(0)
            spread = xr.DataArray(np.sqrt(variance), axes)
            variables["state_sd"] = labelled(spread, "SD of the entries of the site's states, over the fitted prompts")
        if of_tokens.rows:
            variables["token_mean_state"] = of_tokens.array()
        if len(pairs[0].conditions) == 2:
            long_name = "mean over the fitted pairs of source less base, or the reverse in a pair that is turned"
            variables["mean_difference"] = difference.array(long_name).astype(np.float32)
        return xr.Dataset(variables, attrs={"result": "means", "title": "Means"})


class _TokenMeans:
    """The mean state at each token of some spans, each a site with a length. Their tokens lie end to end."""

    def __init__(self, spans: Sequence[tuple[NamedSite, int]], folds: int, width: int) -> None:
        self.rows: dict[tuple[NamedSite, int], slice] = {}
        self.tokens: list[tuple[str, int, int]] = []  # each one's site, its span's length, and its index in that
        for site, length in spans:
            self.rows[site, length] = slice(len(self.tokens), len(self.tokens) + length)
            self.tokens += [(str(site), length, index) for index in range(length)]
        self.sums = np.zeros((folds, len(self.tokens), width))
        self.counts = np.zeros((folds, len(self.tokens), 1))

    def add(self, folds: list[int], site: NamedSite, by_prompt: list[np.ndarray]) -> None:
        """Add a pair's states, each (token, unit), to these folds."""
        for states in by_prompt:
            length, width = states.shape
            if rows := self.rows.get((site, length)):
                self.sums[folds, rows, :width] += states
                self.sums[folds, rows, width:] = np.nan
                self.counts[folds, rows] += 1

    def array(self) -> xr.DataArray:
        """The means. They are NaN where a fold has no span of that length, and past a narrow site's width."""
        means = self.sums / np.where(self.counts, self.counts, np.nan)
        sites, lengths, indices = map(list, zip(*self.tokens, strict=True))
        coords = {"token_site": ("token", sites), "token_span": ("token", lengths), "token_index": ("token", indices)}
        array = xr.DataArray(means.astype(np.float32), coords, ("fold", "token", "unit"))
        return labelled(array, "mean at one token of a span, over the fitted prompts whose span is as long")


class Means:
    """The means in a Dataset that `Averaging.fit` made. Each family gets those of the fold that may score it."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.dataset = dataset
        self.folds = scoring(dataset)
        self.attrs = {key: dataset.attrs[key] for key in DESCRIBED if key in dataset.attrs}
        self._vector = cache(self._read)
        self._by_token = cache(self._read_by_token)
        self._spread = cache(self._read_spread)

    def _read_spread(self, fold: str, site: NamedSite) -> float:
        return float(self.dataset["state_sd"].sel(fold=fold, site=str(site)))

    def _read(self, name: str, fold: str, site: NamedSite) -> Vector:
        values = self.dataset[name].sel(fold=fold, site=str(site)).values
        return Vector.of(values[~np.isnan(values)])

    def _read_by_token(self, fold: str, site: NamedSite, length: int) -> Vector | None:
        """A row for each token of a span, or None if the fit has none for a span so long."""
        if "token_mean_state" not in self.dataset:
            return None
        means = self.dataset["token_mean_state"].sel(fold=fold)
        rows = means.values[(means["token_site"].values == str(site)) & (means["token_span"].values == length)]
        return None if np.isnan(rows).all() else Vector.of(rows[:, ~np.isnan(rows[0])])

    def has_tokens(self, family: str, site: NamedSite, length: int) -> bool:
        """Whether a span of so many tokens has a mean at each."""
        return self._by_token(self.folds[family], site, length) is not None

    def state(self, family: str, site: NamedSite, length: int) -> Vector:
        """The mean at each of a site's `length` tokens if there is one, and otherwise over all its tokens."""
        fold = self.folds[family]
        return self._by_token(fold, site, length) or self._vector("mean_state", fold, site)

    def spread(self, family: str, site: NamedSite) -> float:
        """The SD of the entries of a site's states."""
        return self._spread(self.folds[family], site)

    def difference(self, family: str, site: NamedSite) -> Vector:
        """From the first prompts' mean to the second's."""
        return self._vector("mean_difference", self.folds[family], site)
