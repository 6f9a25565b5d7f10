"""Fit subspaces, by the mean difference or by DAS, for any kind of study that has pairs of prompts."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.stamps import ALL
from patchstudy.analysis.subspaces import ANSWERS
from patchstudy.traces.job.fits import Example, Fit
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Capture

from ..errors import Refusal
from ..inputs.subspace import Subspace
from .cells import Cells, Grid, Labels
from .controls import random_basis, random_seed
from .folds import Fold
from .scorer import Scorer
from .sites import NamedSite

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

MOST_NUMBERS = 100_000_000  # in all the bases of one stage
MOST_TRANSFERS = 12  # constructions, past which each does not get a fit of its own
_JOB_TOKENS = 256
Answers = tuple[tuple[int, ...], ...]
Groups = Sequence[Sequence[NamedSite]]  # the sites of one group are patched, and so trained, together


@dataclass(frozen=True)
class Oriented:
    """A pair of prompts. A direction leads from the first to the second."""

    labels: Labels  # with its family
    construction: str
    conditions: tuple[str, str]
    spans: dict[str, tuple[Span, ...]]  # by region
    answers: Answers = ()


@dataclass(frozen=True)
class Fitting:
    """What is to be fitted, and on which families."""

    subspace: Subspace
    folds: Sequence[Fold]
    groups: Groups
    transfers: Sequence[str] = ()  # constructions that also get a fit of their own
    arbitrary: tuple[int, ...] = ()  # two tokens, which stand for a first and a second prompt's answer

    @property
    def sites(self) -> list[NamedSite]:
        return [site for group in self.groups for site in group]

    @property
    def main(self) -> str:
        return self.subspace.fit_on or ALL

    def members(self, pairs: Sequence[Oriented], fold: Fold, fitted_on: str, region: str) -> list[Oriented]:
        own = (pair for pair in pairs if pair.labels["family"] in fold.fitted and region in pair.spans)
        return [pair for pair in own if fitted_on in (ALL, pair.construction)]

    def fitted_on(self, pairs: Sequence[Oriented]) -> list[str]:
        """The main fit, and then each transfer that every fold has pairs for."""
        region = self.sites[0].region
        others = self.transfers if 1 < len(self.transfers) <= MOST_TRANSFERS and not self.subspace.fit_on else ()
        return [self.main, *(name for name in others if all(self.members(pairs, f, name, region) for f in self.folds))]

    def check(self, pairs: Sequence[Oriented], checkpoint: Checkpoint) -> None:
        rank, widths = self.subspace.rank, [checkpoint.widths[site.place.component] for site in self.sites]
        if rank > min(widths):
            raise Refusal(f"The state at {self.sites[np.argmin(widths)]} has {min(widths)} units. Lower --rank.")
        if 2 * len(self.folds) * len(self.fitted_on(pairs)) * len(widths) * max(widths) * rank > MOST_NUMBERS:
            raise Refusal(
                f"The subspaces would pass the limit of {MOST_NUMBERS:,} numbers. Lower --rank, or fit fewer."
            )
        for fold, region in itertools.product(self.folds, dict.fromkeys(site.region for site in self.sites)):
            if not self.members(pairs, fold, self.main, region):
                of = f" of {self.main}" * (self.main != ALL)
                raise Refusal(
                    f"The families to fit on ({fold.name}) have no pair{of} with the region {region}, leaving out any "
                    "that repeat a family to be scored. Add families, or choose other regions."
                )


def states(
    scorer: Scorer, pairs: Sequence[Oriented], sites: Sequence[NamedSite], title: str
) -> Iterator[tuple[Oriented, dict[NamedSite, np.ndarray]]]:
    """Each pair's unpatched states, as (prompt, unit), at those of the sites whose regions it has."""
    regions = {site.region for site in sites}
    pairs = [pair for pair in pairs if regions & pair.spans.keys()]
    spans = [span for pair in pairs for region in regions & pair.spans.keys() for span in pair.spans[region]]
    stem = len(os.path.commonprefix([span.prompt.tokens[: span.at[0]] for span in spans]))  # noqa: RUF071
    size = max(1, _JOB_TOKENS // (2 * max(len(span.prompt.tokens) - stem for span in spans)))
    jobs = [pairs[start : start + size] for start in range(0, len(pairs), size)]

    def query(pair: Oriented, side: int) -> Query:
        own = [(site.place, pair.spans[site.region][side]) for site in sites if site.region in pair.spans]
        return Query(own[0][1].prompt, tuple(Capture(replace(place, at=span.at)) for place, span in own))

    groups = (Cells((pair.labels | {"side": s}, query(pair, s)) for pair in job for s in (0, 1)) for job in jobs)
    for scores, job in zip(scorer.stream(groups, len(jobs), title, stem), jobs, strict=True):
        for pair, *both in zip(job, scores.values[::2], scores.values[1::2], strict=True):
            found = {}
            for site in (site for site in sites if site.region in pair.spans):
                places = (replace(site.place, at=span.at) for span in pair.spans[site.region])
                found[site] = np.concatenate([score.states[at] for score, at in zip(both, places, strict=True)])
            yield pair, found


def fit(scorer: Scorer, fitting: Fitting, pairs: Sequence[Oriented]) -> xr.Dataset:
    subspace, sites, widths = fitting.subspace, fitting.sites, scorer.checkpoint.widths
    axes = {"fold": [fold.name for fold in fitting.folds], "fitted_on": fitting.fitted_on(pairs)}
    pairs = [pair for pair in pairs if fitting.main in (ALL, pair.construction)]
    means, counts = _means(scorer, fitting, pairs, axes["fitted_on"])
    axes |= {"answers": ANSWERS if fitting.arbitrary else ANSWERS[:1], "site": [*map(str, sites)]}
    keys = [*itertools.product(*map(range, map(len, axes.values())))]
    keys = [key for key in keys if not (key[1] and key[2])]  # only the main fit is made toward arbitrary answers
    dataset = xr.Dataset(attrs={"result": "subspace", "title": "Subspace"} | attributes(subspace))
    if subspace.method == "das":
        columns, dataset["loss"] = _das(scorer, fitting, pairs, axes)
    else:
        columns = {key: _unit(np.diff(means[key[0], key[1], key[3]], axis=0).T) for key in keys}
    basis = Grid(**axes, unit=range(means.shape[-1]), axis=range(subspace.rank))
    centre = Grid(fold=axes["fold"], site=axes["site"])
    for fold, on, answers, at in keys:
        first, second = means[fold, on, at, :, : widths[sites[at].place.component]]
        own = _facing(columns[fold, on, answers, at][: len(first)], second - first)
        basis.data[fold, on, answers, at, : len(own)] = own
        if not (on or answers):
            centre.data[fold, at] = (first + second) / 2 @ own[:, 0]
    families = sorted({family for fold in fitting.folds for family in fold.fitted | fold.held_out})
    used = {pair.labels["family"] for pair in pairs}

    def table(members: list[Collection[str]], long_name: str) -> xr.DataArray:
        rows = [[family in own for family in families] for own in members]
        return labelled(xr.DataArray(rows, {"fold": axes["fold"], "family": families}), long_name)

    dataset = dataset.assign(
        basis=basis.array("orthonormal columns U; zero where a mean difference is zero").astype(np.float32),
        centre=centre.array("the fitted prompts' mean state, on the first axis"),
        pairs_fitted=labelled(xr.DataArray(counts, {d: axes[d] for d in ("fold", "fitted_on", "site")}), "pairs"),
        fitted=table([fold.fitted & used for fold in fitting.folds], "the fold was fitted on the family"),
        held_out=table([fold.held_out for fold in fitting.folds], "the fold may score the family"),
    )
    dataset.attrs["together"] = int(len(fitting.groups) == 1)
    if fitting.arbitrary:
        dataset["arbitrary_token"] = labelled(xr.DataArray([*fitting.arbitrary], dims="side"), "token id")
        words = (scorer.checkpoint.tokenizer.decode([token]).strip() for token in fitting.arbitrary)
        dataset.attrs["arbitrary_answers"] = " and ".join(map(repr, words))
    return dataset


def attributes(subspace: Subspace | None) -> dict[str, object]:
    """For each result that is made with it."""
    if not subspace:
        return {}
    own = {"subspace": subspace.method, "rank": subspace.rank, "fit_on": subspace.fit_on or ALL}
    recipe = subspace.model_dump(include={"seed", "steps", "batch", "learning_rate"})
    return own | ({f"das_{key}": value for key, value in recipe.items()} if subspace.method == "das" else {})


def _means(
    scorer: Scorer, fitting: Fitting, pairs: Sequence[Oriented], fitted_on: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean state as (fold, fitted_on, site, prompt, unit), and the number of pairs in each."""
    numbers = {site: number for number, site in enumerate(fitting.sites)}
    width = max(scorer.checkpoint.widths[site.place.component] for site in numbers)
    counts = np.zeros((len(fitting.folds), len(fitted_on), len(numbers)), int)
    sums = np.zeros((*counts.shape, 2, width))
    pairs = [pair for pair in pairs if any(pair.labels["family"] in fold.fitted for fold in fitting.folds)]
    for pair, found in states(scorer, pairs, fitting.sites, "States to fit on, in groups"):
        folds = [number for number, fold in enumerate(fitting.folds) if pair.labels["family"] in fold.fitted]
        fits = [number for number, name in enumerate(fitted_on) if name in (ALL, pair.construction)]
        for fold, on, (site, state) in itertools.product(folds, fits, found.items()):
            sums[fold, on, numbers[site], :, : state.shape[1]] += state
            counts[fold, on, numbers[site]] += 1
    return sums / counts[..., None, None], counts


def _das(
    scorer: Scorer, fitting: Fitting, pairs: Sequence[Oriented], axes: dict[str, list[str]]
) -> tuple[dict[tuple[int, ...], np.ndarray], xr.DataArray]:
    subspace, widths, fits, keys = fitting.subspace, scorer.checkpoint.widths, [], []
    targets = [(name, ANSWERS[0]) for name in axes["fitted_on"]] + [(fitting.main, ANSWERS[1])]
    for fold, (fitted_on, answers) in itertools.product(fitting.folds, targets):
        arbitrary = tuple((token,) for token in fitting.arbitrary if answers == ANSWERS[1])
        batches: dict[tuple[str, ...], tuple[tuple[Example, ...], ...]] = {}
        for group in fitting.groups:
            if (regions := tuple(site.region for site in group)) not in batches:
                members = fitting.members(pairs, fold, fitted_on, regions[0])
                batches[regions] = _batches(members, regions, arbitrary, subspace)
            seeds = [(random_seed("das", subspace.seed, site), widths[site.place.component]) for site in group]
            starts = tuple(random_basis(seed, width, subspace.rank) for seed, width in seeds)
            fits.append(Fit(tuple(site.place for site in group), starts, batches[regions]))
            keys.append([(fold.name, fitted_on, answers, str(site)) for site in group])
    families = {pair.labels["family"] for pair in pairs} & {name for fold in fitting.folds for name in fold.fitted}
    trained, curves = scorer.train(fits, subspace.learning_rate, families)
    loss, columns = Grid(**axes, step=range(1, subspace.steps + 1)), {}
    for own_keys, own, curve in zip(keys, trained, curves, strict=True):
        for labels, each in zip(own_keys, own, strict=True):
            key = tuple(loss.places[dim][label] for dim, label in zip(axes, labels, strict=True))
            columns[key], loss.data[key] = each, curve
    return columns, loss.array("cross-entropy on the donor's answer; NaN where no patch can move it", "nats")


def _batches(
    pairs: Sequence[Oriented], regions: Sequence[str], arbitrary: Answers, subspace: Subspace
) -> tuple[tuple[Example, ...], ...]:
    """Each pair in both directions, shuffled anew whenever all have been used. A pair's reversal adds nothing."""
    examples: dict[tuple[object, ...], Example] = {}
    for pair, side in itertools.product(pairs, (0, 1)):
        own, donor = (tuple(pair.spans[region][each] for region in regions) for each in (side, 1 - side))
        key = own[0].prompt, donor[0].prompt, pair.answers[1 - side]
        examples.setdefault(key, Example(own, donor, (arbitrary or pair.answers)[1 - side]))
    listed, rng, needed = [*examples.values()], np.random.default_rng(subspace.seed), subspace.steps * subspace.batch
    order = np.concatenate([rng.permutation(len(listed)) for _ in range(0, needed, len(listed))])[:needed]
    return tuple(tuple(listed[index] for index in batch) for batch in order.reshape(subspace.steps, -1))


def _unit(column: np.ndarray) -> np.ndarray:
    return column / (np.linalg.norm(column) or 1)


def _facing(columns: np.ndarray, difference: np.ndarray) -> np.ndarray:
    """The same subspace, turned so that its first axis points along its share of the mean difference."""
    turn, upper = np.linalg.qr(np.column_stack([difference @ columns, np.eye(columns.shape[1])]))
    return columns @ turn * np.copysign(1, upper[0, 0])
