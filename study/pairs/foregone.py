"""Sites at which an edit's result is known before any model runs.

A site is idle if the edit there cannot move the answer. Where a swap replaces all that the answer is read from, it
gives the donor's answer, and an ablation there erases the prompts' difference.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import foregone
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.hypothesis import BASELINE, OF_CIRCUITS
from patchstudy.analysis.spec.sites import NamedSite, parse
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.sites import PROJECTED, Site

from ..errors import Refusal
from ..measure.cells import Cells
from . import levelling
from .design import Design
from .prompts import Item, Tokens

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_BEFORE = "the two prompts do not differ until after it"
_SAME_TOKENS = "the two prompts have the same tokens there, which have not yet read any others"
_SAME_IN_ALL = "every prompt has the same state there"
_TOO_LATE = "no later block carries it to the last token"
_NO_EDGE = "it comes before none of the receivers"
_NO_DOSE = "its only dose is 0"
_REMEDY = "No confirmation family was scored. Choose another site: `patchstudy map` marks those whose outcome is known."


def _shared(prompts: Sequence[Tokens]) -> int:
    """How many opening tokens these prompts share."""
    return len(os.path.commonprefix([tokens.prompt.tokens for tokens in prompts]))  # noqa: RUF071


def is_shared(item: Item, region: str) -> bool:
    """Whether the region lies before a pair's prompts differ."""
    both = list(item.tokens.values())
    spans = {tokens.at(region) for tokens in both}
    return len(spans) == 1 and max(spans)[-1] < _shared(both)


def _why_alike(item: Item, site: NamedSite) -> str:
    """Why a pair's two states at the site are the same, or "" if they may differ."""
    if is_shared(item, site.region):
        return _BEFORE
    spans = [tokens.span(site.region) for tokens in item.tokens.values()]
    has_same_tokens = len({tuple(span.prompt.tokens[index] for index in span.at) for span in spans}) == 1
    is_first_projection = site.place.layer == 0 and site.place.component in PROJECTED and spans[0].at == spans[1].at
    return _SAME_TOKENS if has_same_tokens and (site.place.component == "embedding" or is_first_projection) else ""


def why_idle(design: Design, test: Patch, items: Sequence[Item], site: NamedSite, checkpoint: Checkpoint) -> list[str]:
    """For each pair, why the test's edit at this site cannot move its answers, or "" if it can."""
    if test.dose == (0,):
        return [_NO_DOSE] * len(items)
    reasons = [""] * len(items)
    if test.edit.needs_source:
        alike = [_why_alike(item, site) for item in items]
        if test.edit.copies_donor or all(alike):  # steering takes its direction from other pairs
            reasons = alike
    elif test.edit == edits.MEAN:
        prompts = [tokens for item in items for tokens in item.tokens.values()]
        span, *other_spans = {tokens.at(site.region) for tokens in prompts}
        is_its_own_mean = not other_spans and (len(span) == 1 or design.takes_means_by_token(test))
        if len(prompts) > 1 and is_its_own_mean and span[-1] < _shared(prompts):
            reasons = [_SAME_IN_ALL] * len(items)
    fed = [each for each in test.receivers if checkpoint.graph.feeds(site.place, each)]
    if test.to and not fed:
        return [_NO_EDGE] * len(items)
    carriers = (
        [Site(each.layer, (), each.component) for each in fed if each.component != "logits"] if fed else [site.place]
    )
    if any(map(checkpoint.reaches_later_tokens, carriers)):
        return reasons
    is_early = [all(each.at(site.region)[-1] < each.prompt.last for each in item.tokens.values()) for item in items]
    return [reason or (_TOO_LATE if early else "") for reason, early in zip(reasons, is_early, strict=True)]


def has_no_path(test: Patch, places: Sequence[Site], checkpoint: Checkpoint) -> bool:
    """Whether the test has receivers, and no edge leads to any of them from these places."""
    return bool(test.to) and not any(checkpoint.graph.feeds(place, each) for place in places for each in test.receivers)


def _idle_pairs(
    design: Design, test: Patch, items: Sequence[Item], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> list[bool]:
    """For each pair, whether all these sites are idle in it."""
    by_site = [why_idle(design, test, items, site, checkpoint) for site in sites]
    return [all(reasons) for reasons in zip(*by_site, strict=True)]


def _levelled_pairs(
    design: Design, test: Patch, items: Sequence[Item], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> Iterator[bool]:
    """For each pair, whether the edits at these sites leave nothing of how its prompts differ."""
    replaces_the_state = (test.edit.copies_donor or test.edit.is_ablation) and not (test.subspace or test.to)
    # Ablations make two prompts alike, which fixes only the sum of their losses.
    is_of_the_pair = test.edit.copies_donor or len(design.directions) == 2
    is_levelled = levelling.leaves_no_difference if is_of_the_pair else levelling.replaces_the_output
    return (replaces_the_state and is_levelled(item, sites, checkpoint) for item in items)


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
        if all(_idle_pairs(design, test, having[region], sites, checkpoint)):
            return foregone.IDLE
        if all(_levelled_pairs(design, test, having[region], sites, checkpoint)):
            return foregone.DONORS_ANSWER if test.edit.copies_donor else foregone.ERASED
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
        if all(_idle_pairs(design, test, items, sites, checkpoint)):
            reason = why_idle(design, test, items, sites[0], checkpoint)[0]
            raise Refusal(f"{written} is idle: {edit} there cannot move the answer, since {reason}. {_REMEDY}")
    is_idle = _idle_pairs(design, test, items, test.named_sites, checkpoint)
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
    if test.edit.copies_donor and all(idle or levelled for idle, levelled in zip(is_idle, is_levelled, strict=True)):
        raise Refusal(f"This test cannot fail: {_what_levelling_does(test)}. {_REMEDY}")
    if not test.edit.copies_donor:  # a knock-out of the words that differ is a usual control, and only gets its warning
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
    result = foregone.MEANINGS[foregone.DONORS_ANSWER if test.edit.copies_donor else foregone.ERASED]
    return f"{where} {result}, whatever the model does, so it says nothing of where that is held"


def warnings(design: Design, name: str, items: Sequence[Item], checkpoint: Checkpoint) -> Iterator[Deviation]:
    """Warn of pairs in which a test's sites are idle, or leave no difference between the prompts."""
    test = design.patches[name]
    if idle := sum(_idle_pairs(design, test, items, test.named_sites, checkpoint)):
        sites = f"the sites of “{name}”" if name else "the sites"
        yield warning(f"in {idle} of {len(items)} pairs {sites} are idle, so {test.edit.noun} cannot move the answer")
    if levelled := sum(_levelled_pairs(design, test, items, test.named_sites, checkpoint)):
        which = "" if levelled == len(items) else f"in {levelled} of {len(items)} pairs "
        yield warning(which + _what_levelling_does(test))
