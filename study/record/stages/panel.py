"""One study on several models: a run for each, and whether given runs can stand side by side."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from patchstudy.analysis import Run, stamps
from patchstudy.analysis.reports.comparison import compared
from patchstudy.analysis.runs.history import Published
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


def register(kind: Kind[D], request: Request) -> list[Request]:
    """Every model's run is checked, and then registered, before any model is used. Gives a request for each."""
    whole = start.look_up(kind, replace(request, run=None))
    given = request.models or whole.design.study.models
    if len(given) < 2:
        raise Refusal("A panel needs two models or more. Repeat --model, or list them in the study file.")
    panel = {model.name: model.source.revision for model in whole.ladder}
    drafts: list[Draft[D]] = []
    for number, model in enumerate(given, 1):
        run = request.run and request.run.with_name(f"{request.run.name}-{number}")
        drafts.append(start.look_up(kind, replace(request, run=run, models=[model], panel=panel)))
        start.check(drafts[-1], preregistration.planned(drafts[-1]), runs_here=False)
    return [replace(draft.request, run=preregistration.register(draft).path) for draft in drafts]


def carry_out(kind: Kind[D], request: Request, with_map: bool) -> None:
    """The gate, any map, and after a pass the confirmation at the study file's sites."""
    run = start.begin(kind, request)
    progress.note(f"{run.ladder[0].name}, in {run.path}")
    driver.first_stage(run)
    if with_map:
        gated.map_sites(run, {}, regions=[], controls=False, component="residual")
    if run.folder.events.of(Published, "development")[-1].passed and preregistration.planned(run):
        gated.confirm(run, [], {})


def require_comparable(runs: Sequence[RunFolder], kind_of: Callable[[Run], Kind[D]]) -> None:
    if len(runs) < 2:
        raise Refusal("A comparison needs two different runs or more. Name their folders.")
    for run in runs:
        if not run.undamaged(kind_of(run)).results:
            raise Refusal(f"{run.path} has no result yet. Finish it, or leave it out.")
        if len(run.ladder) > 1 and not kind_of(run).gated:
            raise Refusal(f"{run.path} holds several models, which its own report compares. Leave it out.")
    problems = [f"{run.path}: {each}" for run in runs[1:] for each in _differences(runs[0], run, kind_of(runs[0]))]
    refuse_any(f"These runs are not of the same study as {runs[0].path}, so they cannot be compared:", problems)
    refuse_any("These runs patch different things, so they cannot be compared:", [*_other_sites(runs)])


def _differences(first: RunFolder, run: RunFolder, kind: Kind[D]) -> Iterator[str]:
    if run.registration.kind != kind.name:
        yield f"it is of another kind ({run.registration.kind}, not {kind.name})"
        return
    old, new = first.design(kind), run.design(kind)
    yield from differences(what_is_tested(old.study), what_is_tested(new.study))
    for change in differences(what_was_chosen(first.registration), what_was_chosen(run.registration)):
        yield f"the choice {change}"
    if other := changes.between(old, new)[1]:
        yield f"it has other {' and '.join(other)}"
    elif kind.gated and any(kind.gated.families(old, side) != kind.gated.families(new, side) for side in SIDES):
        yield "its families are split otherwise"


def _other_sites(runs: Sequence[RunFolder]) -> Iterator[str]:
    """Blocks and heads may differ between models, but regions and components may not."""

    def parts(site: str) -> set[str]:
        return {re.sub(r"\d+$", "head", re.sub(r"@\d+", "@", each)) for each in site.split(" + ")}

    found = [(run.path, own.attrs) for run in runs if (own := compared(run)) is not None]
    for (one, first), (other, second) in itertools.combinations(found, 2):
        old, new = stamps.site(first), stamps.site(second)
        if len(within := dict.fromkeys(stamps.subspace(attrs) or "the whole state" for attrs in (first, second))) > 1:
            yield "{} patches {}, and {} patches {}".format(*itertools.chain(*zip((one, other), within, strict=True)))
        elif parts(old) != parts(new) or (old != new and first["revision"] == second["revision"]):
            yield f"{one} patches {old} in {first['model']}, and {other} patches {new} in {second['model']}"
