"""The stages that fit a test's subspace, its means and those of its given edits, ahead of one that patches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from patchstudy.analysis.spec.patch import OTHERS
from patchstudy.analysis.spec.sites import NamedSite, tidied
from patchstudy.analysis.spec.tests import Patch

from ..measure.fits.fitting import Groups
from ..measure.fits.folds import Fold
from ..measure.fits.means import Averaging
from ..record.kind import Stage
from ..record.stages import fits
from . import fitting
from .design import Design
from .passes import others

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def of_test(
    design: Design, name: str, test: Patch, split: str, asked: dict[str, Any], groups: Callable[[Checkpoint], Groups]
) -> dict[str, Stage[Design]]:
    """Any fits of one test, by their keys. `asked` is its stage's request, and `groups` gives its sites."""
    if not test.needs_a_fit:
        return {}
    folds = fitting.folds(design, split)
    stages: dict[str, Stage[Design]] = {}
    if test.fitted_subspace:
        stages[fitting.key("subspace", name)] = fits.stage(
            "subspace", asked, folds, lambda design, model: fitting.subspace(design, test, model, folds, groups(model))
        )

    def sites(checkpoint: Checkpoint) -> list[NamedSite]:
        own = [site for group in groups(checkpoint) for site in group]
        return others.in_every_head(own, checkpoint) if test.control == OTHERS else own

    if test.needs_means:
        request = asked | ({"in_every_head": True} if test.control == OTHERS else {})
        stages[fitting.key("means", name)] = _means(design, test, [test], request, folds, sites)
    if given := [patch for patch in test.given if patch.needs_means]:
        texts = tidied(site for patch in given for site in patch.sites)
        request = {"sites": list(texts), **design.direction_request}
        if files := list(dict.fromkeys(file for patch in given for file in patch.used_dictionaries)):
            request["dictionary"] = [file.request for file in files]
        bound = Patch(texts, dictionary=files).named_sites
        stages[fitting.key("given_means", name)] = _means(design, test, given, request, folds, lambda _: bound)
    return stages


def _means(
    design: Design,
    test: Patch,
    served: Sequence[Patch],
    asked: dict[str, Any],
    folds: Sequence[Fold],
    sites: Callable[[Checkpoint], list[NamedSite]],
) -> Stage[Design]:
    """The fit of what the `served` edits need: a test's own, or its given ones."""
    by_token = any(
        region.endswith(".all")
        for patch in served
        for region in patch.regions or asked["regions"]
        if design.takes_means_by_token(patch.replace(given=()))
    )
    with_spread = any(patch.edit.needs_spread for patch in served)
    further = {key: True for key, has in (("by_token", by_token), ("with_spread", with_spread)) if has}
    return fits.stage(
        "means",
        asked | further,
        folds,
        lambda design, model: fitting.means(design, test, model, Averaging(folds, sites(model), by_token, with_spread)),
    )
