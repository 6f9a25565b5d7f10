"""The stage of a map: of a patch, or of a read. Each refuses a bad request before weights load."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from patchstudy.analysis.spec.patch import OTHERS
from patchstudy.analysis.spec.reads import DIRECT
from patchstudy.analysis.spec.sites import BLOCK_PATTERNS, Sweep
from patchstudy.analysis.spec.tests import Patch

from ..errors import Refusal
from ..measure import sites
from ..measure.fits.fitting import Groups
from ..record.kind import Stage
from . import dictionaries, fit_stages, prompts, reading
from .checks import meaning, readable, trial
from .design import Design, regions_of
from .mapping import maps, screening
from .passes import patterns
from .prompts import Item
from .table.marks import END
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint


def stage(design: Design, asked: Sweep) -> Stage[Design]:
    if asked.tokens and asked.regions:
        raise Refusal("--tokens maps every token, in place of regions. Leave out --region.")
    chosen = _read_map(design, asked) if design.reads else _patch_map(design, asked)
    return dictionaries.checked(chosen, design.tests.values())


def _read_map(design: Design, asked: Sweep) -> Stage[Design]:
    """Read one component of each block, in the development families."""
    test, pairs = design.reads[""], design.side("development")
    if asked.window > 1 or asked.component == BLOCK_PATTERNS or asked.screen or asked.controls:
        raise Refusal("A map of a read takes one pass, and has no --window, --screen or --controls. Leave those out.")
    if test.keeps_patterns:
        raise Refusal("A map of attention needs the region that is attended to. Add --keys, as in --keys subject.")
    if asked.component == "residual":  # as it is by default
        asked = replace(asked, component=test.read.components[0])
    if asked.component not in test.read.components:
        raise Refusal(f"{test.read} is read at {test.read.sites}. Leave out --component {asked.component}.")
    if test.read == DIRECT:
        if asked.tokens or {region.strip().lower() for region in asked.regions} - {END}:
            raise Refusal("Only the last token's senders reach the answer directly. Leave out --region and --tokens.")
        asked = replace(asked, regions=[END])
    readable.require_of_table(design, test)
    named = maps.named_regions(design, asked)
    meaning.require_regions([*named, *test.setting.given_regions], pairs)

    def check(design: Design, checkpoint: Checkpoint) -> None:
        items = prompts.build(design, pairs, checkpoint, test.setting)
        readable.require_of_model(test, [], items, checkpoint)
        _require_regions(items, named, test.setting, pairs, checkpoint)
        sites.sweep(asked.component, checkpoint)

    request = {"regions": named, "component": asked.component} | asked.further | test.request | design.direction_request
    del request["sites"]
    return Stage(
        "map",
        partial(reading.read_map, asked=asked),
        "exploratory",
        request=request,
        check=check,
        fits=fit_stages.of_test(design, "", test.setting, "development", request, lambda _: []),
        attachments=design.attachments,
        code=design.code,
        trial=lambda design, engine: trial.of_patch(design, test.setting, [], pairs, engine),
    )


def _require_regions(
    items: list[Item], regions: list[str], test: Patch, pairs: list[Pair], checkpoint: Checkpoint
) -> None:
    prompts.require_regions(items, regions, test.edit, checkpoint)
    if absent := [region for region in regions if not any(item.has_region(region) for item in items)]:
        raise Refusal(f"No development pair has {absent[0]}. Choose from: {', '.join(regions_of(pairs))}.")


def _patch_map(design: Design, asked: Sweep) -> Stage[Design]:
    """Patch one component of each block in turn, in the development families."""
    test, pairs = design.only_patch, design.side("development")
    if asked.window > 1 and test.fitted_subspace and test.fitted_subspace.method == "das":
        raise Refusal("A map trains DAS for one block at a time, so it has no --window. Use --subspace mean.")
    if asked.screen and test.to:
        raise Refusal("--screen does not estimate paths, as `circuit` does. Leave out --screen or --to.")
    if asked.screen and asked.window > 1 and asked.component == "residual" and not test.dose:
        raise Refusal(
            "In a window of the residual stream each block's patch overwrites the last, so their estimates cannot be "
            "added. Leave out --screen or --window."
        )
    if asked.screen:
        screening.require_served(design, test, asked)
    if test.generate:
        raise Refusal("A map has too many patches to read their text. Give --generate to `explore --site`.")
    if test.control == OTHERS and not asked.controls:
        raise Refusal("A map makes its controls only if it is asked to. Add --controls, or leave out --control.")
    meaning.require_of_table(design, test)
    named = maps.named_regions(design, asked)
    meaning.require_regions([*named, *test.given_regions], pairs)
    meaning.require_swappable(design, test, named)

    def one_by_one(checkpoint: Checkpoint) -> Groups:
        return sites.one_by_one(maps.regions_in(design, asked, checkpoint), asked.component, checkpoint)

    def check(design: Design, checkpoint: Checkpoint) -> None:
        every_site = [site for [site] in one_by_one(checkpoint)]
        meaning.require_of_model(test, every_site, checkpoint)
        items = prompts.build(design, pairs, checkpoint, test)
        _require_regions(items, named, test, pairs, checkpoint)
        patterns.require_of_pairs(test, every_site, items, checkpoint)

    def try_code(design: Design, engine: Engine) -> None:
        trial.of_patch(design, test, [site for [site] in one_by_one(engine.checkpoint)], pairs, engine)

    request: dict[str, Any] = {"regions": named, "kinds": maps.kinds_of(design, asked), "component": asked.component}
    request |= asked.further | test.request | design.direction_request
    del request["sites"]
    return Stage(
        "map",
        partial(maps.patch_map, asked=asked),
        "exploratory",
        request=request,
        check=check,
        without_gradients="Leave out --screen, or screen on this machine with --local." if asked.screen else "",
        fits=fit_stages.of_test(design, "", test, "development", request, one_by_one),
        attachments=design.attachments,
        code=design.code,
        trial=try_code,
    )
