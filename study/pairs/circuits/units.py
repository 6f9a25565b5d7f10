"""A model's heads, neurons or features, and the queries that run a set of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec import units as unit_names
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Circuit, Patch
from patchstudy.analysis.subspaces import FOLD
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.fits.fitted import Fits
from patchstudy.study.measure.fits.means import Means
from patchstudy.study.measure.sites import require_site
from patchstudy.traces.job.edits import Edit, Masked, Swap, Vector
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Read
from patchstudy.traces.job.sites import Site

from .. import fitting, prompts
from ..checks import caveats
from ..design import Design
from ..passes.editor import OTHER, Editor, passes_of
from ..prompts import Item
from ..table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Units:
    """All of one kind. A set of them is a boolean array, in the order of `names`."""

    places: tuple[Site, ...]  # each has a block's units side by side
    counts: tuple[int, ...]
    widths: tuple[int, ...]  # of one unit at each place: a head has several entries

    @classmethod
    def of(cls, test: Circuit, checkpoint: Checkpoint) -> Units:
        """Those that a circuit is chosen from. Refuses a model that lacks them."""
        component = "heads" if test.of == unit_names.HEADS else "neuron"
        places = [file.place for file in test.used_dictionaries] or [
            Site(layer, (), component) for layer in range(checkpoint.blocks)
        ]
        for place in places:
            require_site(NamedSite(test.region, place), checkpoint)
        counts = [checkpoint.heads if test.of == unit_names.HEADS else checkpoint.width(place) for place in places]
        widths = [checkpoint.width(place) // count for place, count in zip(places, counts, strict=True)]
        return cls(tuple(places), tuple(counts), tuple(widths))

    @property
    def size(self) -> int:
        return sum(self.counts)

    @cached_property
    def names(self) -> list[str]:
        blocks = zip(self.places, self.counts, strict=True)
        return [unit_names.name(place, index) for place, count in blocks for index in range(count)]

    def chosen(self, names: Sequence[str]) -> np.ndarray:
        """The set of these. Refuses one that the model, or its dictionaries, lack."""
        if unknown := sorted(set(names) - set(self.names)):
            raise Refusal(f"There is no unit {unknown[0]}. They run from {self.names[0]} to {self.names[-1]}.")
        return np.isin(self.names, names)

    def by_place(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.counts)[:-1])

    def summed(self, entries: np.ndarray) -> np.ndarray:
        """From a value for each entry of each place, end to end, to each unit's sum."""
        widths = np.repeat(self.widths, self.counts)
        return np.add.reduceat(entries, np.cumsum(widths) - widths)

    def random_set(self, inside: np.ndarray, pool: np.ndarray, seed: int) -> np.ndarray:
        """A seeded set from `pool`, with as many units as this one in each block."""
        generator, drawn = np.random.default_rng(seed), np.zeros(self.size, bool)
        for ours, allowed, theirs in zip(*map(self.by_place, (inside, pool, drawn)), strict=True):
            theirs[generator.choice(np.flatnonzero(allowed), ours.sum(), replace=False)] = True
        return drawn


def sites_of(test: Circuit, checkpoint: Checkpoint) -> list[NamedSite]:
    return [NamedSite(test.region, place) for place in Units.of(test, checkpoint).places]


def items_of(design: Design, test: Circuit, pairs: Sequence[Pair], checkpoint: Checkpoint) -> list[Item]:
    """Tokenize these pairs, and refuse any that lack the region."""
    # Any one site there is enough to check its tokens.
    part = "feature" if test.of == unit_names.FEATURES else "mlp"
    return prompts.build(design, pairs, checkpoint, Patch(f"{test.region}@0.{part}", edit=edits.ZERO))


def matched(item: Item, recipient: str, region: str) -> tuple[tuple[int, ...], Span]:
    """The region's tokens that a swap can change, and the donor's token for each.

    They are matched from the region's end. Where the recipient has more, those take the donor's first differing token.
    """
    ours, theirs = item.tokens[recipient], item.tokens[OTHER[recipient]]
    at, donors = ours.at(region), theirs.at(region)
    while min(len(at), len(donors)) > 1 and ours.prompt.tokens[: at[0] + 1] == theirs.prompt.tokens[: donors[0] + 1]:
        at, donors = at[1:], donors[1:]
    return at, Span(theirs.prompt, (donors[:1] * len(at) + donors)[-len(at) :])


def is_aligned(item: Item, region: str) -> bool:
    """Whether a pair's prompts match token for token, in their lengths, their answers and a region."""
    base, source = ((each.prompt.last, each.candidates, each.at(region)) for each in item.tokens.values())
    return base == source


class Replacer:
    """Gives what replaces a test's units, and the tokens at which that can change anything."""

    def __init__(self, design: Design, name: str, test: Circuit, checkpoint: Checkpoint, fits: Fits) -> None:
        self.test = test
        self.units = Units.of(test, checkpoint)
        key = fitting.key("means", name)
        self._editor = Editor(design, Patch(edit=test.edit), Means(fits[key]) if key in fits else None)
        self._latest: tuple[object, list[Edit]] = None, []  # since many sets in a row ask for one prompt's

    def of_all(self, item: Item, recipient: str) -> list[Edit]:
        """For each place, the edit that replaces all its units."""
        if self._latest[0] != (item.pair.number, recipient):
            self._latest = (item.pair.number, recipient), self._edits(item, recipient)
        return self._latest[1]

    def _edits(self, item: Item, recipient: str) -> list[Edit]:
        region, places = self.test.region, self.units.places
        if self.test.edit == edits.SWAP:
            at, donor = matched(item, recipient, region)
            return [Edit(replace(place, at=at), Swap(donor)) for place in places]
        at, passes = item.tokens[recipient].at(region), passes_of(item, [])
        changes = (self._editor.change(passes, recipient, NamedSite(region, place)) for place in places)
        return [Edit(replace(place, at=at), change) for place, change in zip(places, changes, strict=True)]

    def disclosed(self, result: xr.Dataset, items: Sequence[Item]) -> xr.Dataset:
        """The result, with whose means each pair got, or a note of any pairs whose tokens were matched unevenly."""
        if means := self._editor.means:
            folds = xr.DataArray([means.folds[item.pair.family] for item in items], dims="pair")
            site = NamedSite(self.test.region, self.units.places[0])
            pooled = [*caveats.of_pooled_means(self._editor, items, site)] if site.is_a_span else []
            disclosed = deviations.as_attrs([*deviations.of(result.attrs), *pooled])
            return result.assign(fold=labelled(folds, FOLD)).assign_attrs(disclosed)
        region = self.test.region
        uneven = [item.pair.name for item in items if len({len(each.at(region)) for each in item.tokens.values()}) > 1]
        if not uneven or self.test.edit != edits.SWAP:
            return result
        note = deviations.note(
            f"In {len(uneven)} of {len(items)} pairs the prompts have unequal numbers of tokens in {region}, so those "
            f"were matched from its end: {listed(uneven)}"
        )
        return result.assign_attrs(deviations.as_attrs([*deviations.of(result.attrs), note]))

    def set_of(self, inside: np.ndarray) -> UnitSet:
        by_place = zip(self.units.by_place(~inside), self.units.widths, strict=True)
        return UnitSet(self, tuple(Vector.of(outside.repeat(width)) for outside, width in by_place))


@dataclass(frozen=True)
class UnitSet:
    """Runs one set."""

    replacer: Replacer
    outside: tuple[Vector, ...]  # by place

    def __call__(self, item: Item, recipient: str, reads: tuple[Read, ...]) -> Query:
        masked = zip(self.replacer.of_all(item, recipient), self.outside, strict=True)
        made = tuple(Edit(edit.site, Masked(edit.change, mask)) for edit, mask in masked)
        return Query(item.tokens[recipient].prompt, reads, made)
