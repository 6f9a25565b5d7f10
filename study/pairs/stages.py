"""The stages that make named tests, and that find a circuit. Each refuses a bad request before weights load."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.spec.hypothesis import BASELINE, OF_CIRCUITS, Hypothesis
from patchstudy.analysis.spec.tests import Circuit, Patch, Read, Test
from patchstudy.analysis.spec.units import EDGES

from ..errors import Refusal
from ..inputs.flags import Flags, search_of
from ..measure.fits.fitted import Fits
from ..measure.fits.fitting import Groups
from ..record.kind import Stage
from . import battery, dictionaries, fit_stages, fitting, generating, measure, prompts
from .checks import foregone, foregone_reads, meaning, readable, testable, trial
from .circuits import finding, testing, unit_finding, unit_testing, units
from .design import Design
from .passes import patterns
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_confirmable(design: Design) -> None:
    """Refuse a new study that `confirm` would refuse as it stands, as far as that can be told without a model."""
    for test in design.planned.values():
        if isinstance(test, Circuit) and test.is_found:
            finding.require_float32(design.precision)
        if isinstance(test, Patch):
            meaning.require_one_way_round(design, test)
        if test.is_named:
            dictionaries.used_by([test])
            _require_of_table(design, test, design.side("confirmation") or design.pairs)
    if design.study.hypotheses or design.derivation:  # any other small table may be meant only for exploring
        meaning.require_two_families(design)

    def is_left_open(hypothesis: Hypothesis) -> bool:
        """Whether it waits for flags: `confirm` may name sites if the study does not, or else a circuit for them."""
        test = design.patches.get("")
        if test is None or hypothesis.estimate == BASELINE:
            return False
        return not test.is_named or hypothesis.estimate in OF_CIRCUITS

    stated = design.study.hypotheses
    testable.require_hypotheses(design, [name for name, each in stated.items() if not is_left_open(each)])


def _require_of_table(design: Design, test: Test, pairs: list[Pair]) -> None:
    """Refuse a test that needs what these pairs, or their table, lack."""
    if patch := _as_a_patch(test):
        meaning.require_regions([*patch.regions, *patch.given_regions], pairs)
    if isinstance(test, Read):
        readable.require_of_table(design, test)
    else:
        meaning.require_of_table(design, test)


def _as_a_patch(test: Test) -> Patch | None:
    """What has a test's sites and given edits. A circuit has none."""
    if isinstance(test, Circuit):
        return None
    return test.setting if isinstance(test, Read) else test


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
        _require_of_table(design, test, pairs)
        if patch := _as_a_patch(test):
            asked = test.request | design.direction_request
            before |= fit_stages.of_test(design, name, patch, split, asked, partial(_together, patch))
        elif isinstance(test, Circuit):
            before |= _means(design, name, test, split)
            if test.is_found:
                before[fitting.key("circuit", name)] = _search(design, test)

    def check(design: Design, checkpoint: Checkpoint) -> None:
        for name in design.tests:
            _check(design, name, pairs, checkpoint, is_confirmatory=evidence == "confirmatory")

    def try_code(design: Design, engine: Engine) -> None:
        for patch in filter(None, map(_as_a_patch, design.tests.values())):
            trial.of_patch(design, patch, patch.named_sites, pairs, engine)

    def check_fits(design: Design, checkpoint: Checkpoint, found: Fits) -> None:
        for name, test in design.tests.items():
            if isinstance(test, Circuit) and test.is_found and test.of == EDGES:
                testing.require_a_path(test, checkpoint, found[fitting.key("circuit", name)])
            elif isinstance(test, Circuit) and test.is_found:
                unit_testing.require_scores(test, found[fitting.key("circuit", name)])

    stage: Stage[Design] = Stage(
        title.lower(),
        partial(battery.scored, title=title, split=split),
        evidence,
        disclosed,
        request=design.request,
        check=check,
        fits=before,
        check_fits=check_fits,
        attachments=design.attachments,
        code=design.code,
        trial=try_code,
        analyse=battery.analysed,
    )
    return dictionaries.checked(stage, design.tests.values())


def _check(design: Design, name: str, pairs: list[Pair], checkpoint: Checkpoint, is_confirmatory: bool) -> None:
    """Refuse a test that this model cannot make in these pairs or, in a confirmation, that could not fail."""
    match test := design.tests[name]:
        case Circuit() if test.of != EDGES:
            unit_testing.check(design, test, pairs, checkpoint)
        case Circuit():
            testing.check(design, test, pairs, checkpoint)
            if is_confirmatory:
                testing.require_a_test(test, checkpoint)
        case Read():
            items = prompts.build(design, pairs, checkpoint, test.setting)
            readable.require_of_model(test, test.named_sites, items, checkpoint)
            if is_confirmatory:
                foregone_reads.require_a_test(design, name, items, checkpoint)
        case Patch():
            meaning.require_of_model(test, test.named_sites, checkpoint)
            items = prompts.build(design, pairs, checkpoint, test)
            patterns.require_of_pairs(test, test.named_sites, items, checkpoint)
            generating.require_room(test, items, checkpoint)
            if is_confirmatory:
                foregone.require_a_test(design, name, items, checkpoint)
                testable.require_controls(design, name, items, checkpoint)


def _together(patch: Patch, _: Checkpoint) -> Groups:
    return [patch.named_sites]


def circuit(design: Design, flags: Flags) -> Stage[Design]:
    """Score every edge or unit, by default as the study's first circuit of that kind needs."""
    return _search(design, search_of(design.planned.values(), flags))


def _search(design: Design, search: Circuit) -> Stage[Design]:
    meaning.require_of_table(design, search)
    finding.require_float32(design.precision)
    of_edges = search.of == EDGES
    stage: Stage[Design] = Stage(
        "circuit",
        partial(finding.measure if of_edges else unit_finding.measure, search=search),
        "exploratory",
        request={"steps": search.steps} | search.setting_request | design.direction_request,
        check=finding.check if of_edges else partial(unit_finding.check, search=search),
        fits=_means(design, "", search, "development"),
        attachments=[file.data for file in search.dictionary],
        without_gradients="Find the circuit on this machine, with `circuit --local`. The server can then run it.",
        analyse=finding.analysed,
    )
    return dictionaries.checked(stage, [search])


def _means(design: Design, name: str, test: Circuit, split: str) -> dict[str, Stage[Design]]:
    """The fit of any means that replace the units outside a set."""
    asked = {key: value for key, value in test.setting_request.items() if key != "region"}
    asked |= {"regions": [test.region], **design.direction_request}
    patch = Patch(edit=test.edit)
    return fit_stages.of_test(design, name, patch, split, asked, lambda model: [units.sites_of(test, model)])
