"""Turn a test's edit, and its given edits, into what `traces` runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache

from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.files import Directions, VectorFile
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.edits import (
    Apply,
    Basis,
    Change,
    Edit,
    Knockout,
    RandomTokens,
    Replace,
    Steer,
    Swap,
    Vector,
    Zero,
)
from patchstudy.traces.job.prompts import Prompt, Span

from ...measure import code
from ...measure.controls import random_seed
from ...measure.fits.means import Means
from ..design import Design
from ..prompts import Item

OTHER = {"base": "source", "source": "base"}


@dataclass(frozen=True)
class Passes:
    """A pair's prompts by condition, under a test's given edits."""

    item: Item
    recipients: dict[str, Prompt]  # under all of them
    donors: dict[str, Prompt]  # under those that change the model

    def recipient(self, condition: str, region: str) -> Span:
        return Span(self.recipients[condition], self.item.tokens[condition].at(region))

    def donor(self, recipient: str, region: str) -> Span:
        """The region in the other prompt."""
        return Span(self.donors[OTHER[recipient]], self.item.tokens[OTHER[recipient]].at(region))


@dataclass(frozen=True)
class Editor:
    """Makes one patch's changes."""

    design: Design
    patch: Patch
    means: Means | None = None  # if its edit needs them
    turned: set[int] = field(default_factory=set)  # the pairs whose source is like the others' base

    def change(self, passes: Passes, recipient: str, site: NamedSite, dose: float = 0) -> Change:
        """What the edit makes of the recipient's state at a site."""
        pair, tokens = passes.item.pair, passes.item.tokens[recipient]
        toward_donor = 1 if recipient == "base" else -1
        match self.patch.edit:
            case edits.Swap():
                return Swap(passes.donor(recipient, site.region))
            case edits.Restore():
                return Swap(tokens.span(site.region))
            case edits.Knockout():
                return Knockout(tokens.at(self.patch.keys))
            case edits.Zero():
                return Zero()
            case edits.Mean() if self.means:
                return Replace(self.means.state(pair.family, site, len(tokens.at(site.region))))
            case edits.Steer() if self.patch.vector:
                return Steer(_vector(self.patch.vector), toward_donor * dose)
            case edits.Steer() if self.means:
                toward_donor *= -1 if pair.number in self.turned else 1
                return Steer(self.means.difference(pair.family, site), toward_donor * dose)
            case edits.Noise() if self.means:
                place = site.place.layer, site.place.component, site.place.head
                seed = random_seed(self.design.study.seeds.random, "noise", *place, *tokens.prompt.tokens)
                return Steer(RandomTokens(seed), dose * self.means.spread(pair.family, site))
            case edits.OwnEdit() as own:
                function = code.edit(own.code, f"{pair.number} {recipient}", f"the {recipient} of {pair.name}")
                has_donor = OTHER[recipient] in passes.donors and not tokens.is_onward(site.region)
                return Apply(function, passes.donor(recipient, site.region) if has_donor else None)
        raise ValueError(f"there is no {self.patch.edit} edit here")

    def as_given(self, passes: Passes, condition: str) -> list[Edit]:
        """The patch as given edits of one prompt."""
        tokens, directions = passes.item.tokens[condition], self.patch.subspace
        within = _basis(directions) if isinstance(directions, Directions) else None
        return [
            Edit(
                replace(site.place, at=tokens.at(site.region)),
                self.change(passes, condition, site, *self.patch.dose),
                within,
                onward=tokens.is_onward(site.region),
            )
            for site in self.patch.named_sites
        ]


def passes_of(item: Item, given: list[Editor]) -> Passes:
    """A pair's prompts under these edits. Those that change the model come first, since any donor's pass has them."""
    unedited = {condition: tokens.prompt for condition, tokens in item.tokens.items()}

    def under(editors: list[Editor], passes: Passes) -> dict[str, Prompt]:
        return {
            condition: prompt.under(tuple(edit for each in editors for edit in each.as_given(passes, condition)))
            for condition, prompt in unedited.items()
        }

    passes = Passes(item, unedited, unedited)
    if not given:
        return passes
    passes = replace(passes, donors=under([each for each in given if each.patch.edit.changes_the_model], passes))
    return replace(passes, recipients=under(given, passes))


@cache
def _vector(file: VectorFile) -> Vector:
    return Vector.of(file.values)


@cache
def _basis(directions: Directions) -> Basis:
    return Basis.of(directions.columns)
