"""The stages that patch minimal pairs: at named sites, or as a map. Each refuses a bad request before weights load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.pairs.effects import KINDS

from ..errors import Refusal
from ..measure import sites
from ..measure.controls import kinds_in_a_map
from ..measure.fitting import Fitting, Groups, Oriented
from ..record.kind import Stage
from ..record.stages import fits
from . import foregone, measure, prompts, subspace
from .design import Design, regions_of
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def confirmation(design: Design) -> Stage[Design]:
    """Patch the design's sites in the confirmation families."""
    pairs = design.side("confirmation")
    if design.count(pairs) < 2:
        shared = " Families that share a pair count as one." if len(design.families(pairs)) > 1 else ""
        raise Refusal(
            f"A confirmation needs two confirmation families or more, for its interval.{shared} Add families."
        )
    return at_sites(design, "Confirmation", "confirmation", "confirmatory", [])


def exploration(design: Design) -> Stage[Design]:
    """Patch the design's sites in the development families."""
    return at_sites(design, "Exploration", "development", "exploratory", [])


def at_sites(
    design: Design,
    title: str,
    split: str,
    evidence: Literal["confirmatory", "exploratory"],
    disclosed: list[Deviation],
) -> Stage[Design]:
    """Patch the design's sites together, in the pairs of `split`. The title, in lower case, names the result."""
    if not design.sites:
        raise Refusal(
            "No site is named. Add --site REGION@BLOCK, as in --site end@3, or list `sites` in the study file. "
            "`patchstudy map` shows where a patch moves the answer."
        )
    pairs = subspace.scored(design, split)
    _require_regions([site.region for site in design.sites], pairs)

    def check(design: Design, checkpoint: Checkpoint) -> None:
        for site in design.sites:
            site.require_in(checkpoint)
        items = prompts.build(design, pairs, checkpoint, design.sites)
        if evidence == "confirmatory":
            foregone.require_a_test(design, items, checkpoint)

    stage: Stage[Design] = Stage(
        title.lower(),
        partial(measure.at_sites, title=title, split=split),
        evidence,
        disclosed,
        request={"sites": [str(site) for site in design.sites]},
        check=check,
        analyse=measure.analysed,
    )
    return _after_a_fit(design, stage, split, lambda _: [design.sites])


def patch_map(design: Design, regions: Sequence[str], controls: bool, component: str) -> Stage[Design]:
    """Patch one component of each block in turn, in the development families, at these regions or else at all."""
    pairs = design.side("development")
    kinds = kinds_in_a_map(KINDS, controls, bool(design.subspace))
    regions = list(dict.fromkeys(region.lower() for region in regions)) or regions_of(pairs)
    _require_regions(regions, pairs)
    stage: Stage[Design] = Stage(
        "map",
        partial(measure.patch_map, regions=regions, kinds=kinds, component=component),
        "exploratory",
        request={"regions": regions, "kinds": kinds, "component": component},
        check=lambda _, checkpoint: sites.require_component(component, checkpoint),
    )
    return _after_a_fit(design, stage, "development", partial(sites.one_by_one, regions, component))


def _after_a_fit(
    design: Design, stage: Stage[Design], split: str, groups: Callable[[Checkpoint], Groups]
) -> Stage[Design]:
    """If the design has a subspace, put the stage that fits it first. `groups` gives the sites fitted together."""
    if not design.subspace:
        return stage
    folds = subspace.folds(design, split)

    def prepare(design: Design, checkpoint: Checkpoint) -> tuple[Fitting, list[Oriented]]:
        return subspace.fitting(design, checkpoint, folds, groups(checkpoint))

    return fits.before(stage, design.subspace, folds, prepare)


def _require_regions(regions: Sequence[str], pairs: list[Pair]) -> None:
    """Refuse a region that no pair marks. A faulty row may be the one that marks it, and is refused later."""
    known = regions_of(pairs)
    unknown = [name for name in regions if name not in known]
    if unknown and not any(pair.fault for pair in pairs):
        raise Refusal(f"{', '.join(unknown)}: not a region of these pairs. Choose from: {', '.join(known)}.")
