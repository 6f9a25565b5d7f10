"""The stages that follow a gate."""

from __future__ import annotations

from dataclasses import replace

from patchstudy.analysis import Run
from patchstudy.analysis.runs.history import Published
from patchstudy.analysis.spec.sites import Sweep
from patchstudy.analysis.spec.tests import Circuit, from_request
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.flags import Flags
from patchstudy.study.measure.models import Model

from ..folder.opened import Opened
from ..folder.paths import quoted
from ..kind import D, Gated
from .driver import drive, fit


def _after_gate(run: Opened[D]) -> tuple[Gated[D], Model]:
    """What the run's kind adds for its gate, and the last model whose gate finished. Refuses a run with neither."""
    if not run.kind.gated:
        raise Refusal(f"{run.folder.path} holds a run of another kind ({run.kind.name}), which has no gate.")
    return run.kind.gated, run.last_gated


def _as_written(run: Opened[D]) -> D:
    """The design as it was frozen, without the patches that a confirmation has chosen since."""
    return run.kind.design(run.files, run.registration)


def _searched(run: Opened[D], model: Model) -> list[Circuit]:
    """How each finished `circuit` on this model scored, leaving aside its margin. A size can be taken from any."""
    finished = [each for each in run.folder.events.attempts() if each.published and each.model == model.name]
    found: list[Circuit] = []
    for request in (each.started.request or {} for each in finished if each.stage.startswith("circuit")):
        keys = {key: value for key, value in request.items() if key != "outcome"}
        search = from_request(keys | {"circuit": {"size": 1, "steps": request["steps"]}}, run.folder.attachment)
        if isinstance(search, Circuit) and search not in found:
            found.append(search)
    return found


def confirm(run: Opened[D], flags: Flags, fit_only: bool = False) -> Run:
    """Score the confirmation families on the model that passed the gate. With `fit_only`, only run its fits."""
    gated, model = _after_gate(run)
    here = quoted(run.folder.path)
    if not run.folder.events.of(Published, "development")[-1].passed:
        raise Refusal(
            f"No model has passed the gate in {here} ({model.name} failed), so the confirmation families stay unseen. "
            f"Run `patchstudy explore --run {here}` (make explore), or gate another model."
        )
    run = replace(run, design=gated.with_flags(run.design, flags, _searched(run, model)))
    _require_as_registered(run, gated)
    stage = gated.confirmation(run.design)
    if not fit_only:
        return drive(run, stage, model)
    if not stage.fits:
        raise Refusal("--fit-only is for a subspace or a mean. Add --subspace mean, --subspace das or --edit mean.")
    return [*fit(run, stage, model).values()][-1]


def _require_as_registered(run: Opened[D], gated: Gated[D]) -> None:
    """Refuse a patch other than the one that the preregistration names.

    A confirmation that has started is frozen already, and goes on as it began.
    """
    if not run.folder.preregistration or run.folder.chosen:
        return
    if planned := [each.planned for each in gated.unplanned(run.design) if each.planned]:
        amend = f'patchstudy amend {quoted(run.path)} my-study --reason "..."'
        raise Refusal(
            f"The preregistration names {', with '.join(planned)}, and `confirm` cannot override that. "
            f"Leave out --site, --edit, --circuit and the like or, to test something else, run: {amend}"
        )


def explore(run: Opened[D], flags: Flags) -> Run:
    """Patch the development families at the flags' sites, or else with the confirmation's or the study file's."""
    gated, model = _after_gate(run)
    chosen = run.folder.chosen
    if chosen.get("sites") and flags.keys().isdisjoint(["sites", "circuit", "test"]):
        confirmed = from_request(chosen, run.folder.attachment, run.registration.rules)
        # Another edit does not take over the confirmation's doses, vector and receivers.
        keys = [
            "sites",
            "given",
            "outcome",
            "control",
            *(["dictionary"] if "given" not in flags or ".feature" in " ".join(chosen["sites"]) else []),
            *([] if "edit" in flags else ["edit", "dose", "vector", "keys", "to"]),
        ]
        if "read" in flags or "read" in chosen:
            is_the_same = "edit" not in flags and flags.get("read", chosen.get("read")) == chosen.get("read")
            keys = ["sites", "given", *(["read", "keys"] if is_the_same else [])]
        flags = {key: getattr(confirmed, key) for key in keys if key in chosen or key == "edit"} | dict(flags)
    run = replace(run, design=gated.with_flags(_as_written(run), flags, _searched(run, model)))
    return drive(run, gated.exploration(run.design), model)


def map_sites(run: Opened[D], flags: Flags, asked: Sweep) -> Run:
    """Patch the development families at each site in turn.

    A study file's edit and subspace are for its sites, so a map has only those that it is asked for.
    A subspace that it is asked for has the study file's settings, such as its rank.
    """
    gated, model = _after_gate(run)
    untested = gated.without_tests(_as_written(run), "subspace" in flags)
    run = replace(run, design=gated.with_flags(untested, flags, ()))
    return drive(run, gated.map(run.design, asked), model)


def find_circuit(run: Opened[D], flags: Flags, search: Flags) -> Run:
    """Score every edge, or every unit, on the development families, and measure the circuits of the largest."""
    gated, model = _after_gate(run)
    if not gated.circuit:
        raise Refusal("`circuit` is for a study of minimal pairs. Gate one with --pairs or --study.")
    run = replace(run, design=gated.with_flags(_as_written(run), flags, ()))
    return drive(run, gated.circuit(run.design, search), model)
