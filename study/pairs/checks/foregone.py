"""Sites at which an edit's result is known before any model runs.

A site is idle if the edit there cannot move the answer. Where a swap replaces all that the answer is read from, it
gives the donor's answer, and an ablation there erases the prompts' difference.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import foregone
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.spec.hypothesis import BASELINE, OF_CIRCUITS
from patchstudy.analysis.spec.sites import NamedSite, parse
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.sites import Site

from ...errors import Refusal
from ...measure.cells import Cells
from ..design import Design
from ..prompts import Item
from . import idle, levelling
from .testable import cannot_fail_on_a_distance

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_REMEDY = "No confirmation family was scored. Choose another site: `patchstudy map` marks those whose outcome is known."


def _known_result(test: Patch) -> str:
    """What a test's edit does where it replaces all that the answer is read from."""
    if test.edit.needs_given:
        return foregone.UNDONE
    if test.edit.copies_donor:
        return foregone.DONORS_ANSWER
    return foregone.ERASED if test.edit.is_ablation else foregone.OPEN


def _levelled_pairs(
    design: Design, test: Patch, items: Sequence[Item], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> Iterator[bool]:
    """For each pair, whether edits at these sites leave nothing of how its prompts differ, or of its given edits."""
    replaces_the_state = _known_result(test) != foregone.OPEN and not (test.subspace or test.to)
    given = [site for patch in test.given for site in patch.named_sites]

    def is_levelled(item: Item) -> bool:
        if test.edit.needs_given:
            is_covered = all(idle.covers(item, sites, site) for site in given)  # as single heads may be
            return is_covered or levelling.undoes(item, sites, test.given, checkpoint)
        # Ablations make two prompts alike, which fixes only the sum of their losses.
        if test.edit.copies_donor or len(design.directions) == 2:
            return levelling.leaves_no_difference(item, sites, test.given, checkpoint)
        return levelling.replaces_the_output(item, sites, checkpoint)

    return (replaces_the_state and is_levelled(item) for item in items)


def in_a_map(
    design: Design,
    test: Patch,
    items: Sequence[Item],
    regions: Sequence[str],
    windows: Cells[list[Site]],
    checkpoint: Checkpoint,
) -> xr.DataArray:
    """A map's `foregone` variable: what is known beforehand at each region and block."""
    by_layer = {labels["layer"]: places for labels, places in windows}  # a block's heads are all alike in this
    having = {region: [item for item in items if item.has_region(region)] for region in regions}

    def at(region: str, layer: int) -> str:
        sites = [NamedSite(region, place) for place in by_layer[layer]]
        if all(idle.in_pairs(design, test, having[region], sites, checkpoint)):
            return foregone.IDLE
        if all(_levelled_pairs(design, test, having[region], sites, checkpoint)):
            return _known_result(test)
        return foregone.OPEN

    return foregone.variable(regions, list(by_layer), at)


def require_a_test(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse a confirmation whose result is foregone: in every pair, or in those that decide a hypothesis.

    Each site must be able to move the answer. A range of blocks is idle only if all of it is.
    """
    test = design.patches[name]
    edit = test.edit.noun
    for written in test.sites:
        sites = parse(written)
        if idle.is_made_already(test, items, sites):
            raise Refusal(f"{written} is idle: a given edit has ablated it already. {_REMEDY}")
        if all(idle.in_pairs(design, test, items, sites, checkpoint)):
            reason = idle.why_idle(design, test, items, sites[0], checkpoint)[0]
            raise Refusal(f"{written} is idle: {edit} there cannot move the answer, since {reason}. {_REMEDY}")
    _require_given_to_matter(design, name, items, checkpoint)
    is_idle = idle.in_pairs(design, test, items, test.named_sites, checkpoint)
    about = _pairs_of_hypotheses(design, name, items)
    for title, indices in about.items():
        if all(is_idle[index] for index in indices):
            needed = ", ".join(sorted({items[index].pair.construction for index in indices}))
            raise Refusal(
                f"The hypothesis {title} cannot be tested, since the sites are idle in {needed}: "
                f"{edit} there cannot move the answer. {_REMEDY}"
            )
    if not design.rules.refuses_foregone_tests:  # such a run had only a warning, and may have begun its confirmation
        return
    is_levelled = list(_levelled_pairs(design, test, items, test.named_sites, checkpoint))
    if not test.edit.is_ablation and all(map(any, zip(is_idle, is_levelled, strict=True))):
        raise Refusal(f"This test cannot fail: {_what_levelling_does(test)}. {_REMEDY}")
    if test.edit.is_ablation:  # a knock-out of the words that differ is a usual control, and only gets its warning
        is_levelled = [
            levelled and levelling.replaces_the_output(item, test.named_sites, checkpoint)
            for levelled, item in zip(is_levelled, items, strict=True)
        ]
    for title, indices in about.items():
        levelled = sum(is_levelled[index] for index in indices)
        if 2 * levelled > len(indices) and not design.study.hypotheses[title].minus:  # another test leaves that open
            raise Refusal(
                f"The hypothesis {title} is no test: in {levelled} of its {len(indices)} pairs, "
                f"{_what_levelling_does(test)}. {_REMEDY}"
            )


def _require_given_to_matter(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse a hypothesis that a distance will rise, if no given edit lets it fall."""
    test = design.patches[name]
    if not (test.given and test.outcome.is_a_distance):
        return
    if all(all(idle.in_pairs(design, each, items, each.named_sites, checkpoint)) for each in test.given):
        for title in _pairs_of_hypotheses(design, name, items):
            if cannot_fail_on_a_distance(design.study.hypotheses[title]):
                raise Refusal(
                    f"The hypothesis {title} could not fail: its given edits are idle, so any edit raises "
                    f"{test.outcome.label}. {_REMEDY}"
                )


def _pairs_of_hypotheses(design: Design, name: str, items: Sequence[Item]) -> dict[str, list[int]]:
    """For each hypothesis about this test's edit, the indices of the items that it is judged on, if there are any."""
    found = {}
    for title, hypothesis in design.study.hypotheses.items():
        is_of_this_test = len(design.tests) == 1 or name in (hypothesis.test, hypothesis.minus)
        if is_of_this_test and hypothesis.estimate not in (BASELINE, *OF_CIRCUITS):
            needed = design.constructions if hypothesis.contrast == OVERALL else design.needed_by(hypothesis.contrast)
            found[title] = [index for index, item in enumerate(items) if item.pair.construction in needed]
    return {title: indices for title, indices in found.items() if indices}


def _what_levelling_does(test: Patch) -> str:
    where = f"{test.edit.noun} at {test.where}"
    result = foregone.MEANINGS[_known_result(test)]
    return f"{where} {result}, whatever the model does, so it says nothing of where that is held"


def warnings(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> Iterator[Deviation]:
    """Warn of pairs in which a test's sites are idle, or leave no difference between the prompts."""
    test = design.patches[name]
    if count := sum(idle.in_pairs(design, test, items, test.named_sites, checkpoint)):
        sites = f"the sites of “{name}”" if name else "the sites"
        yield warning(f"in {count} of {len(items)} pairs {sites} are idle, so {test.edit.noun} cannot move the answer")
    if levelled := sum(_levelled_pairs(design, test, items, test.named_sites, checkpoint)):
        which = "" if levelled == len(items) else f"in {levelled} of {len(items)} pairs "
        yield warning(which + _what_levelling_does(test))
