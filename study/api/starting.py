"""The commands that check a study or start a run. Each imports its work when called, to keep `--help` quick."""

from typing import TYPE_CHECKING, Any

from . import option
from .results import compare

if TYPE_CHECKING:
    from patchstudy.analysis import Run

    from .calls import Findings


@option.takes(option.MATERIALS, option.CHOICES)
def check(
    run: option.RunToCheck = None,
    *,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    facts: option.Facts = None,
    wordings: option.Wordings = None,
    **options: Any,
) -> "Findings":
    """Show the prompts, their alignment, the memory needed and the stamp to expect, without weights.

    Returns the text, to print.
    """
    from ..record.stages import check as checking
    from . import arguments, calls, lookup

    request = arguments.gated_request(run, model, study, options, arguments.address_files(facts, wordings))
    kind = lookup.kind_to_check(request, has_facts=bool(facts or wordings))
    return calls.Findings(checking.check(kind, request))


@option.takes(option.MATERIALS, option.CHOICES)
def register(
    run: option.NewRun = None,
    *,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Freeze a study with no inference, and write its preregistration.md.

    Returns the run. `dev_gate(run)` goes on from there.
    """
    from ..record.stages import preregistration, start
    from . import arguments, lookup

    request = arguments.gated_request(run, model, study, options)
    return preregistration.register(start.look_up(lookup.gated_kind(request), request))


@option.takes(option.MATERIALS, option.CHOICES)
def dev_gate(
    run: option.NewRun = None,
    *,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Freeze a study, and gate each model on its development families.

    Returns the run. A failed gate is a result, not an error.
    """
    from ..record.stages import driver, start
    from . import arguments, lookup

    request = arguments.gated_request(run, model, study, options)
    return driver.first_stage(start.begin(lookup.gated_kind(request), request))


@option.takes(option.MATERIALS, option.CHOICES)
def panel(
    run: option.PanelRun = None,
    *,
    model: option.Models = None,
    study: option.StudyFile = None,
    map: option.AlsoMap = False,
    register_only: option.RegisterOnly = False,
    out: option.ComparisonFolder = option.COMPARISON,
    **options: Any,
) -> "list[Run]":
    """Run one study on several models: register, gate and confirm each, and compare them all.

    Returns a run for each model. Only those that pass the gate are confirmed, and the comparison is in `out`.
    """
    from patchstudy.analysis import Run
    from patchstudy.analysis.reports.comparison import twins

    from .. import progress
    from ..record.stages import panel as panels
    from . import arguments, lookup, outputs

    out = outputs.for_comparison(arguments.path(out))
    request = arguments.gated_request(run, model, study, options)
    kind = lookup.gated_kind(request)
    model_requests = panels.register(kind, request, map)
    folders = [model_request.run for model_request in model_requests if model_request.run]
    if not register_only:
        for model_request in model_requests:
            panels.carry_out(kind, model_request, map)
        for warning in twins([Run(folder) for folder in folders]):
            progress.note(f"Warning: {warning}")
        progress.note(f"Wrote {compare(folders, out=out)}")
    return [Run(folder) for folder in folders]


def run_address(
    run: option.NewRun = None,
    *,
    model: option.Models = None,
    study: option.StudyFile = None,
    facts: option.Facts = None,
    wordings: option.Wordings = None,
    continent: option.Continent = None,
    entity_splice: option.EntitySplice = None,
    **options: Any,
) -> "Run":
    """Run ADDRESS-BUILD-1: transplants and readers at every block.

    Returns the run.
    """
    from ..address.kind import ADDRESS
    from ..record.stages import driver, start
    from . import arguments, lookup

    choices = {"continent": continent, "entity_splice": entity_splice}
    request = arguments.request(run, model, study, options, arguments.address_files(facts, wordings), choices)
    lookup.require_kind(ADDRESS, request)
    return driver.first_stage(start.begin(ADDRESS, request))


def run_surprisal(
    run: option.NewRun = None,
    *,
    model: option.Models = None,
    items: option.Items = None,
    leading_space: option.LeadingSpace = None,
    bos: option.Bos = None,
    ambiguous: option.Ambiguous = None,
    unambiguous: option.Unambiguous = None,
    critical_region: option.CriticalRegion = None,
    patch: option.BlocksToPatch = None,
    map: option.PatchEveryBlock = False,
    words_before: option.WordsBefore = None,
    lines: option.Lines = None,
    sentence_column: option.SentenceColumn = None,
    word_column: option.WordColumn = None,
    group_column: option.GroupColumn = None,
    region_column: option.RegionColumn = None,
    window: option.Window = None,
    stride: option.Stride = None,
    text: option.Text = None,
    **options: Any,
) -> "Run":
    """Score texts word by word on each model, with any garden-path costs, regions or accuracy.

    Returns the run. `patch` or `map` adds patches to it.
    """
    from patchstudy.analysis.spec.values import several

    from ..record.stages import driver, start
    from ..surprisal import kind as surprisal
    from . import arguments

    if isinstance(critical_region, str) and critical_region.isdecimal():
        critical_region = int(critical_region)
    choices = {
        "bos": bos,
        "leading_space": leading_space,
        "ambiguous": ambiguous,
        "unambiguous": unambiguous,
        "critical_region": critical_region,
        "lines": lines,
        "window": window,
        "stride": stride,
        "text": text,
        "sentence_column": several(sentence_column) or None,
        "word_column": several(word_column) or None,
        "group_column": several(group_column) or None,
        "region_column": several(region_column) or None,
    }
    choices = surprisal.with_layout(arguments.path(items) if items else None, choices)
    patch_stages = surprisal.patches(several(patch), map, several(words_before))
    request = arguments.request(run, model, None, options, {"items": items}, choices)
    opened = start.begin(surprisal.SURPRISAL, request, patch_stages)
    result = driver.first_stage(opened)
    for stage in patch_stages:
        for ladder_model in opened.ladder:
            result = driver.drive(opened, stage, ladder_model)
    return result
