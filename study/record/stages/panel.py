"""One study on several models: a run for each, and whether given runs can stand side by side."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import xarray as xr

from patchstudy.analysis import Run, stamps
from patchstudy.analysis.pairs.several import doses_of
from patchstudy.analysis.pairs.tasks import directions_of
from patchstudy.analysis.reports.comparison import compared
from patchstudy.analysis.runs.history import Published
from patchstudy.analysis.spec.code import Code
from patchstudy.analysis.spec.edits import SWAP
from patchstudy.analysis.spec.sites import Sweep
from patchstudy.analysis.stored import circuit_of, patch_of, test_of
from patchstudy.study import progress
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.inputs.settings import differences
from patchstudy.study.inputs.split import SIDES

from ..evidence.sightings import what_is_tested, what_was_chosen
from ..folder import changes
from ..folder.opened import Draft, Request
from ..folder.run_folder import RunFolder
from ..kind import D, Kind
from . import driver, gated, preregistration, start


def register(kind: Kind[D], request: Request, with_map: bool) -> list[Request]:
    """Register a run for each model, and give a request for each. All are checked before any is registered."""
    whole = start.look_up(kind, replace(request, run=None))
    given = request.models or whole.design.study.models
    if len(given) < 2:
        raise Refusal("A panel needs two models or more. Repeat --model, or list them in the study file.")
    if with_map and kind.gated:  # which refuses a study that cannot take its map
        kind.gated.map(kind.gated.without_tests(whole.design, False), Sweep())
    panel = {model.name: model.source.revision for model in whole.ladder}
    drafts: list[Draft[D]] = []
    for number, model in enumerate(given, 1):
        path = request.run.with_name(f"{request.run.name}-{number}") if request.run else None
        draft = start.look_up(kind, replace(request, run=path, models=[model], panel=panel))
        start.check(draft, preregistration.planned(draft), runs_here=False)
        drafts.append(draft)
    registered = [preregistration.register(draft) for draft in drafts]
    return [replace(draft.request, run=run.path) for draft, run in zip(drafts, registered, strict=True)]


def carry_out(kind: Kind[D], request: Request, with_map: bool) -> None:
    """Run one model of a panel: the gate, any map and, after a pass, the confirmation at the study file's sites."""
    run = start.begin(kind, request)
    progress.note(f"{run.ladder[0].name}, in {run.path}")
    driver.first_stage(run)
    if with_map:
        gated.map_sites(run, {}, Sweep())
    if run.folder.events.of(Published, "development")[-1].passed and preregistration.planned(run):
        gated.confirm(run, {})


def require_comparable(runs: Sequence[RunFolder], kind_of: Callable[[Run], Kind[D]]) -> None:
    """Refuse runs that cannot stand side by side: unfinished ones, other studies, or other sites."""
    if len(runs) < 2:
        raise Refusal("A comparison needs two different runs or more. Name their folders.")
    for run in runs:
        if not run.undamaged(kind_of(run)).results:
            raise Refusal(f"{run.path} has no result yet. Finish it, or leave it out.")
        if len(run.ladder) > 1 and not kind_of(run).gated:
            raise Refusal(f"{run.path} holds several models, which its own report compares. Leave it out.")
    first, *others = runs
    problems = []
    for run in others:
        problems += [f"{run.path}: {difference}" for difference in _differences(first, run, kind_of(first))]
    refuse_any(f"These runs are not of the same study as {first.path}, so they cannot be compared:", problems)
    refuse_any("These runs patch different things, so they cannot be compared:", [*_other_sites(runs)])


def _differences(first: RunFolder, run: RunFolder, kind: Kind[D]) -> Iterator[str]:
    """Say how a run's study differs from the first run's."""
    if run.registration.kind != kind.name:
        yield f"it is of another kind ({run.registration.kind}, not {kind.name})"
        return
    old, new = first.design(kind), run.design(kind)
    yield from differences(what_is_tested(old.study), what_is_tested(new.study))
    for change in differences(what_was_chosen(first.registration), what_was_chosen(run.registration)):
        yield f"the choice {change}"
    _, other_materials = changes.between(old, new)
    if other_materials:
        yield f"it has other {' and '.join(other_materials)}"
    elif kind.gated and any(kind.gated.families(old, side) != kind.gated.families(new, side) for side in SIDES):
        yield "its families are split otherwise"


def _other_sites(runs: Sequence[RunFolder]) -> Iterator[str]:
    """Name each two runs that patch different things.

    Blocks and heads may differ between models, but regions, components, edits and subspaces may not.
    """
    results = {run.path: result for run in runs if (result := compared(run)) is not None}
    for (one, first), (other, second) in itertools.combinations(results.items(), 2):
        first_within, second_within = _what_is_changed(first), _what_is_changed(second)
        if first.attrs["revision"] == second.attrs["revision"]:
            first_site, second_site = _in_full(first), _in_full(second)
            is_alike = first_site == second_site
        else:
            first_site, second_site = stamps.site(first.attrs), stamps.site(second.attrs)
            is_alike = _without_numbers(first_site) == _without_numbers(second_site)

        if first_within != second_within:
            yield f"{one} patches {first_within}, and {other} patches {second_within}"
        elif not is_alike:
            yield (
                f"{one} patches {first_site} in {first.attrs['model']}, "
                f"and {other} patches {second_site} in {second.attrs['model']}"
            )


def _in_full(result: xr.Dataset) -> str:
    """A result's sites with any receivers, or its circuit, with the start of any file's hash."""
    return stamps.site_or_circuit(result) + "".join(f" ({file.sha256:.8})" for file in test_of(result).files)


def _what_is_changed(result: xr.Dataset) -> str:
    """A result's subspace, or else the whole state, with all else that sets its patch apart from a plain swap."""
    patch, directions = patch_of(result), directions_of(result.attrs)
    further = [] if patch.edit == SWAP else [str(patch.edit)]
    further += directions if len(directions) == 1 else []
    further += [
        f"{file.name}, {file.sha256:.40}" if isinstance(file, Code) else f"{file.sha256:.40}" for file in patch.files
    ]
    further += [f"{key} {result.attrs[key]}" for key in ("read", "keys", "outcome", "control") if key in result.attrs]
    further += [f"given {_without_blocks(result.attrs['given'])}"] if "given" in result.attrs else []
    further += [f"to {re.sub('[0-9]+', 'n', patch.path)}"] if patch.to else []
    further += ["a circuit"] if circuit_of(result) else []
    further += [f"dose {dose:g}" for dose in doses_of(result)]
    within = str(patch.subspace or "the whole state")
    return f"{within} ({', '.join(further)})" if further else within


def _without_numbers(sites: str) -> set[str]:
    """The sites without their blocks and heads: "subject@2 + end@4.1" gives "subject@" and "end@.head"."""
    return set(_without_blocks(sites).split(" + "))


def _without_blocks(text: str) -> str:
    return re.sub(r"@\.\d+", "@.head", re.sub(r"@[\d-]+", "@", text))
