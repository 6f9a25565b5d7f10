"""The stages that patch minimal pairs: at named sites, or as a map. Each refuses a bad request before weights load."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.spec.patch import OTHERS
from patchstudy.analysis.spec.sites import Sweep
from patchstudy.analysis.spec.tests import Circuit, Patch

from ..errors import Refusal
from ..measure import sites
from ..measure.fits.fitted import Fits
from ..measure.fits.fitting import Groups
from ..record.kind import Stage
from . import (
    fit_stages,
    fitting,
    foregone,
    generating,
    maps,
    meaning,
    measure,
    prompts,
    screening,
    testable,
    trial,
)
from .circuits import finding, testing
from .design import Design, regions_of

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint


def confirmation(design: Design) -> Stage[Design]:
    """Make the design's tests in the confirmation families."""
    meaning.require_two_families(design)
    if design.tests.keys() != design.planned.keys():
        raise Refusal(
            f"The study file has the tests {', '.join(design.planned)}, which `confirm` makes as they stand. "
            "Leave out --site, --edit, --circuit and the like, or amend the study."
        )
    if not set(design.directions) <= set(design.gated_directions):
        raise Refusal(
            f"This run's gate tested only the recipients of {design.gated_directions[0]}, so only that patch can be "
            "confirmed. Leave out --direction."
        )
    if replace(design, gated_directions=design.directions).units != design.units:
        raise Refusal(
            f"Some families share the prompt that {design.directions[0]} patches, so in that direction alone they "
            "count as one. Give --direction to `dev-gate`, which then splits them so."
        )
    if design.is_about_behaviour:
        stage: Stage[Design] = Stage(
            "confirmation", measure.unpatched, "confirmatory", request=design.request, analyse=measure.with_margins
        )
    else:
        stage = at_sites(design, "Confirmation", "confirmation", "confirmatory", [])
    testable.require_hypotheses(design, design.study.hypotheses)
    return stage


def exploration(design: Design) -> Stage[Design]:
    """Make the design's tests in the development families."""
    return at_sites(design, "Exploration", "development", "exploratory", [])


def at_sites(
    design: Design,
    title: str,
    split: str,
    evidence: Literal["confirmatory", "exploratory"],
    disclosed: list[Deviation],
) -> Stage[Design]:
    """Make each of the design's tests in the pairs of `split`. The title, in lower case, names the result."""
    if not all(test.is_named for test in design.tests.values()):
        raise Refusal(
            "No site is named. Add --site REGION@BLOCK, as in --site end@3, or list `sites` in the study file. "
            "`patchstudy map` shows where a patch moves the answer."
        )
    pairs = fitting.scored(design, split)
    before: dict[str, Stage[Design]] = {}
    for name, test in design.tests.items():
        meaning.require_of_table(design, test)
        match test:
            case Patch():
                meaning.require_regions([*test.regions, *test.given_regions], pairs)
                asked = test.request | design.direction_request
                before |= fit_stages.of_test(design, name, split, asked, partial(_together, test))
            case Circuit(file=None):
                before[fitting.key("circuit", name)] = circuit(design, test.steps, test.outcome)

    def check(design: Design, checkpoint: Checkpoint) -> None:
        for name, test in design.tests.items():
            if isinstance(test, Circuit):
                testing.check(design, test, pairs, checkpoint)
                if evidence == "confirmatory":
                    testing.require_a_test(test, checkpoint)
                continue
            meaning.require_of_model(test, test.named_sites, checkpoint)
            items = prompts.build(design, pairs, checkpoint, test)
            generating.require_room(test, items, checkpoint)
            if evidence == "confirmatory":
                foregone.require_a_test(design, name, items, checkpoint)
                testable.require_controls(design, name, checkpoint)

    def try_code(design: Design, engine: Engine) -> None:
        for patch in design.patches.values():
            trial.of_patch(design, patch, patch.named_sites, pairs, engine)

    def check_fits(design: Design, checkpoint: Checkpoint, found: Fits) -> None:
        for name, test in design.tests.items():
            if isinstance(test, Circuit) and not test.file:
                testing.require_a_path(test, checkpoint, found[fitting.key("circuit", name)])

    return Stage(
        title.lower(),
        partial(measure.at_sites, title=title, split=split),
        evidence,
        disclosed,
        request=design.request,
        check=check,
        fits=before,
        check_fits=check_fits,
        attachments=_attachments(design),
        code=design.code,
        try_code=try_code,
        analyse=measure.analysed,
    )


def _together(patch: Patch, _: Checkpoint) -> Groups:
    return [patch.named_sites]


def patch_map(design: Design, asked: Sweep) -> Stage[Design]:
    """Patch one component of each block in turn, in the development families."""
    test, pairs = design.only_patch, design.side("development")
    if asked.tokens and asked.regions:
        raise Refusal("--tokens maps every token, in place of regions. Leave out --region.")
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
        meaning.require_of_model(test, [site for [site] in one_by_one(checkpoint)], checkpoint)
        items = prompts.build(design, pairs, checkpoint, test)
        prompts.require_regions(items, named, test.edit, checkpoint)
        if absent := [region for region in named if not any(item.has_region(region) for item in items)]:
            raise Refusal(f"No development pair has {absent[0]}. Choose from: {', '.join(regions_of(pairs))}.")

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
        fits=fit_stages.of_test(design, "", "development", request, one_by_one),
        attachments=_attachments(design),
        code=design.code,
        try_code=try_code,
    )


def circuit(design: Design, steps: int | None, outcome: str | None) -> Stage[Design]:
    """Score every edge, by default in the steps, and by the margin, of the study's first circuit."""
    meaning.require_a_source(design)
    finding.require_float32(design.precision)
    planned = [test for test in design.planned.values() if isinstance(test, Circuit) and not test.file]
    search = [*planned, Circuit(1)][0]
    search = search.replace(steps=steps or search.steps, outcome=outcome or search.outcome)
    return Stage(
        "circuit",
        partial(finding.measure, search=search),
        "exploratory",
        request={"steps": search.steps} | search.margin_request | design.direction_request,
        check=finding.check,
        without_gradients="Find the circuit on this machine, with `circuit --local`. The server can then run it.",
        analyse=finding.analysed,
    )


def _attachments(design: Design) -> list[bytes]:
    return [file.data for test in design.tests.values() for file in test.files]
