"""Fit subspaces, by the mean difference or by DAS, for any kind of study that has pairs of prompts."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.subspace import ALL, Subspace
from patchstudy.analysis.subspaces import ANSWERS
from patchstudy.study.errors import Refusal
from patchstudy.traces.job.edits import Basis
from patchstudy.traces.job.fits import Example, Fit

from ..cells import Grid
from ..controls import random_basis, random_seed
from ..scorer import Scorer
from .folds import Fold, membership
from .states import Answers, Oriented, states

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

MOST_NUMBERS = 100_000_000  # in all the bases of one stage
MOST_TRANSFERS = 12  # constructions, past which each does not get a separate fit
Groups = Sequence[Sequence[NamedSite]]  # the sites of one group are patched, and so trained, together


@dataclass(frozen=True)
class Fitting:
    """What is to be fitted, and on which families."""

    subspace: Subspace
    folds: Sequence[Fold]
    groups: Groups
    transfers: Sequence[str] = ()  # constructions that also get a separate fit
    arbitrary: tuple[int, ...] = ()  # two tokens, which stand for a first and a second prompt's answer
    recipients: Collection[str] = ()  # the conditions whose prompts DAS patches

    @property
    def sites(self) -> list[NamedSite]:
        return [site for group in self.groups for site in group]

    @property
    def main(self) -> str:
        """What the main fit is made on: one construction, or all."""
        return self.subspace.fit_on or ALL

    def members(self, pairs: Sequence[Oriented], fold: Fold, fitted_on: str, region: str) -> list[Oriented]:
        """The pairs that one fit is made on: those of the fold and the construction that have the region."""
        in_fold = [pair for pair in pairs if pair.labels["family"] in fold.fitted]
        return [pair for pair in in_fold if region in pair.spans and fitted_on in (ALL, pair.construction)]

    def fitted_on(self, pairs: Sequence[Oriented]) -> list[str]:
        """The names of the fits: the main one, and then each transfer that every fold has pairs for."""
        names = [self.main]
        region = self.sites[0].region
        if 1 < len(self.transfers) <= MOST_TRANSFERS and not self.subspace.fit_on:
            for construction in self.transfers:
                if all(self.members(pairs, fold, construction, region) for fold in self.folds):
                    names.append(construction)
        return names

    def check(self, pairs: Sequence[Oriented], checkpoint: Checkpoint) -> None:
        """Refuse a rank that a site is too narrow for, bases too large to store, and a fold with nothing to fit on."""
        rank = self.subspace.rank
        widths = [checkpoint.width(site.place) for site in self.sites]
        if rank > min(widths):
            raise Refusal(f"The state at {self.sites[np.argmin(widths)]} has {min(widths)} units. Lower --rank.")
        bases = len(ANSWERS) * len(self.folds) * len(self.fitted_on(pairs)) * len(self.sites)
        if bases * max(widths) * rank > MOST_NUMBERS:
            raise Refusal(
                f"The subspaces would pass the limit of {MOST_NUMBERS:,} numbers. Lower --rank, or fit fewer."
            )
        regions = dict.fromkeys(site.region for site in self.sites)
        for fold, region in itertools.product(self.folds, regions):
            if not self.members(pairs, fold, self.main, region):
                of = "" if self.main == ALL else f" of {self.main}"
                raise Refusal(
                    f"The families to fit on ({fold.name}) have no pair{of} with the region {region}, leaving out any "
                    "that repeat a family to be scored. Add families, or choose other regions."
                )

    def fit(self, scorer: Scorer, pairs: Sequence[Oriented]) -> xr.Dataset:
        """Fit a basis for each fold, fit, kind of answer and site. `fitted.Fitted` reads the Dataset."""
        axes = {
            "fold": [fold.name for fold in self.folds],
            "fitted_on": self.fitted_on(pairs),
            "answers": list(ANSWERS if self.arbitrary else ANSWERS[:1]),
            "site": [str(site) for site in self.sites],
        }
        pairs = [pair for pair in pairs if self.main in (ALL, pair.construction)]
        means, counts = _means(scorer, self, pairs, axes["fitted_on"])

        dataset = xr.Dataset(attrs={"result": "subspace", "title": "Subspace"} | self.subspace.attrs)
        if self.subspace.method == "das":
            columns, dataset["loss"] = _das(scorer, self, pairs, axes)
        else:
            columns = _mean_differences(means, axes)
        basis, centre = _bases_and_centres(columns, means, axes, self, scorer.checkpoint)

        dataset = dataset.assign(
            basis=basis.array("orthonormal columns U; zero where a mean difference is zero").astype(np.float32),
            centre=centre.array("the fitted prompts' mean state, on the first axis"),
            pairs_fitted=labelled(
                xr.DataArray(counts, {dim: axes[dim] for dim in ("fold", "fitted_on", "site")}), "pairs"
            ),
        ).assign(membership(self.folds, {pair.labels["family"] for pair in pairs}))
        dataset.attrs["together"] = int(len(self.groups) == 1)
        if self.arbitrary:
            dataset["arbitrary_token"] = labelled(xr.DataArray([*self.arbitrary], dims="side"), "token id")
            dataset.attrs["arbitrary_answers"] = spelled(self.arbitrary, scorer.checkpoint)
        return dataset


class _Index(NamedTuple):
    """One basis, by its index along each dimension. The main fit and the real answers have index 0."""

    fold: int
    fitted_on: int
    answers: int
    site: int


def spelled(arbitrary: Sequence[int], checkpoint: Checkpoint) -> str:
    """The two arbitrary answers, for a sentence."""
    return " and ".join(repr(checkpoint.tokenizer.decode([token]).strip()) for token in arbitrary)


def _means(
    scorer: Scorer, fitting: Fitting, pairs: Sequence[Oriented], fitted_on: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean state as (fold, fitted_on, site, prompt, unit), and the number of pairs in each."""
    numbers = {site: number for number, site in enumerate(fitting.sites)}
    width = max(scorer.checkpoint.width(site.place) for site in numbers)
    counts = np.zeros((len(fitting.folds), len(fitted_on), len(numbers)), int)
    sums = np.zeros((*counts.shape, 2, width))
    pairs = [pair for pair in pairs if any(pair.labels["family"] in fold.fitted for fold in fitting.folds)]
    for pair, by_site in states(scorer, pairs, fitting.sites, "States to fit on, in groups"):
        folds = [number for number, fold in enumerate(fitting.folds) if pair.labels["family"] in fold.fitted]
        fits = [number for number, name in enumerate(fitted_on) if name in (ALL, pair.construction)]
        for fold, on, (site, state) in itertools.product(folds, fits, by_site.items()):
            sums[fold, on, numbers[site], :, : state.shape[1]] += state
            counts[fold, on, numbers[site]] += 1
    return sums / counts[..., None, None], counts


def _indices(axes: dict[str, list[str]]) -> list[_Index]:
    """Every basis that is fitted. Only the main fit is also made toward arbitrary answers."""
    every = itertools.starmap(_Index, np.ndindex(*(len(axes[dim]) for dim in _Index._fields)))
    return [index for index in every if index.fitted_on == 0 or index.answers == 0]


def _mean_differences(means: np.ndarray, axes: dict[str, list[str]]) -> dict[_Index, np.ndarray]:
    """For each basis, one unit column from the first prompts' mean to the second's. It is zero if they are equal."""
    columns = {}
    for index in _indices(axes):
        difference = np.diff(means[index.fold, index.fitted_on, index.site], axis=0).T
        columns[index] = difference / (np.linalg.norm(difference) or 1)
    return columns


def _bases_and_centres(
    columns: dict[_Index, np.ndarray],
    means: np.ndarray,
    axes: dict[str, list[str]],
    fitting: Fitting,
    checkpoint: Checkpoint,
) -> tuple[Grid, Grid]:
    """Each basis, turned to face its mean difference; and the prompts' midpoint on the main fit's first axis."""
    sites = fitting.sites
    basis = Grid(**axes, unit=range(means.shape[-1]), axis=range(fitting.subspace.rank))
    centre = Grid(fold=axes["fold"], site=axes["site"])
    for index in _indices(axes):
        width = checkpoint.width(sites[index.site].place)
        first, second = means[index.fold, index.fitted_on, index.site, :, :width]
        turned = _facing(columns[index][:width], second - first)
        basis.data[index][:width] = turned
        if index.fitted_on == 0 and index.answers == 0:
            centre.data[index.fold, index.site] = (first + second) / 2 @ turned[:, 0]
    return basis, centre


def _facing(columns: np.ndarray, difference: np.ndarray) -> np.ndarray:
    """The same subspace, turned so that its first axis points along its share of the mean difference."""
    turn, upper = np.linalg.qr(np.column_stack([difference @ columns, np.eye(columns.shape[1])]))
    return columns @ turn * np.copysign(1, upper[0, 0])


def _das(
    scorer: Scorer, fitting: Fitting, pairs: Sequence[Oriented], axes: dict[str, list[str]]
) -> tuple[dict[_Index, np.ndarray], xr.DataArray]:
    """Train every basis by DAS. Gives their columns, and the loss at each step."""
    subspace = fitting.subspace
    targets = [(name, ANSWERS[0]) for name in axes["fitted_on"]] + [(fitting.main, ANSWERS[1])]
    fits = []
    labels_by_fit = []  # of each of a fit's bases, along `axes`
    for fold, (fitted_on, answers) in itertools.product(fitting.folds, targets):
        arbitrary = tuple((token,) for token in fitting.arbitrary) if answers == ANSWERS[1] else ()
        batches: dict[tuple[str, ...], tuple[tuple[Example, ...], ...]] = {}  # shared by groups with the same regions
        for group in fitting.groups:
            regions = tuple(site.region for site in group)
            if regions not in batches:
                members = fitting.members(pairs, fold, fitted_on, regions[0])
                batches[regions] = _batches(members, regions, arbitrary, subspace, fitting.recipients)
            starts = tuple(_start(site, subspace, scorer.checkpoint) for site in group)
            fits.append(Fit(tuple(site.place for site in group), starts, batches[regions]))
            labels_by_fit.append([(fold.name, fitted_on, answers, str(site)) for site in group])

    families = {pair.labels["family"] for pair in pairs} & {name for fold in fitting.folds for name in fold.fitted}
    columns_by_fit, curves = scorer.train(fits, subspace.learning_rate, families)

    loss = Grid(**axes, step=range(1, subspace.steps + 1))
    columns = {}
    for fit_labels, fit_columns, curve in zip(labels_by_fit, columns_by_fit, curves, strict=True):
        for labels, trained in zip(fit_labels, fit_columns, strict=True):
            index = _Index(*(loss.places[dim][label] for dim, label in zip(axes, labels, strict=True)))
            columns[index] = trained
            loss.data[index] = curve
    return columns, loss.array("cross-entropy on the donor's answer; NaN where no patch can move it", "nats")


def _start(site: NamedSite, subspace: Subspace, checkpoint: Checkpoint) -> Basis:
    """The seeded random basis from which DAS starts at a site."""
    seed = random_seed("das", subspace.seed, site)
    return random_basis(seed, checkpoint.width(site.place), subspace.rank)


def _batches(
    pairs: Sequence[Oriented],
    regions: Sequence[str],
    arbitrary: Answers,
    subspace: Subspace,
    recipients: Collection[str],
) -> tuple[tuple[Example, ...], ...]:
    """A batch of examples for each step of DAS, teaching the donor's answer or else the `arbitrary` one for its side.

    Each of a pair's `recipients` gives one, so its reversal adds nothing. They are shuffled whenever all are used.
    """
    distinct: dict[tuple[object, ...], Example] = {}
    for pair, side in itertools.product(pairs, (0, 1)):
        if pair.conditions[side] not in recipients:
            continue
        donor_side = 1 - side
        recipient = tuple(pair.spans[region][side] for region in regions)
        donor = tuple(pair.spans[region][donor_side] for region in regions)
        key = recipient[0].prompt, donor[0].prompt, pair.answers[donor_side]
        distinct.setdefault(key, Example(recipient, donor, (arbitrary or pair.answers)[donor_side]))
    examples = list(distinct.values())
    needed = subspace.steps * subspace.batch
    rng = np.random.default_rng(subspace.seed)
    shuffles = [rng.permutation(len(examples)) for _ in range(0, needed, len(examples))]
    order = np.concatenate(shuffles)[:needed].reshape(subspace.steps, -1)
    return tuple(tuple(examples[index] for index in batch) for batch in order)
