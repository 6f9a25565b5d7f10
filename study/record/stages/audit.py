"""Check a run from its folder alone: no model, no torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from patchstudy.analysis import ResultError, subspaces
from patchstudy.analysis.cells import CHECKS, GRAPH_CHECKS
from patchstudy.analysis.results import result_type
from patchstudy.analysis.runs.history import Published, Registered, Started
from patchstudy.analysis.runs.run import PREREGISTRATION
from patchstudy.analysis.stamps import FITS
from patchstudy.analysis.stats import hypotheses
from patchstudy.study.errors import Refusal, refuse_any

from ..evidence.sightings import saved_families
from ..folder import source
from ..folder.run_folder import RunFolder
from ..kind import D, Kind
from .requests import fits_named

_CHOSEN_FIRST = (*FITS, "circuit")  # stages whose results a later stage may take


def _checks(kind: Kind[D], folder: RunFolder) -> dict[str, Callable[[], list[str]]]:
    """The checks that apply to this run, by what each claims. A check gives the problems that it finds."""
    checks: dict[str, Callable[[], list[str]]] = {
        "the record, frozen files, results and history match their hashes": partial(folder.problems, kind),
        "the source snapshots match their hashes": partial(_sources, folder),
    }
    for name in folder.results:
        checks[f"{name}.nc follows from its raw scores, within its tolerances"] = partial(_result, folder, name)
    if kind.audit:
        checks["the results' cells and settings are the frozen study's"] = partial(_design, kind, folder)
    if "confirmation" in folder.results:
        checks["any verdicts follow from the frozen hypotheses and the scores"] = partial(_verdicts, kind, folder)
    if any(name.startswith(_CHOSEN_FIRST) for name in folder.results):
        claim = "each subspace, mean or circuit was hashed before it was used, and fitted on no family that it tests"
        checks[claim] = partial(_fits, kind, folder)
    if folder.events.of(Registered) or (folder.path / PREREGISTRATION).exists():
        checks[f"{PREREGISTRATION} came before any inference, and the results name it"] = partial(
            _preregistration_problems, folder
        )
    if kind.gated:
        checks["the gate came before any confirmation inference"] = partial(_order, folder)
    return checks


def audit(kind: Kind[D], folder: RunFolder) -> list[str]:
    """Run every check, and give a line for each. Refuses if any fails."""
    lines = []
    problems = []
    for claim, check in _checks(kind, folder).items():
        try:
            found = check()
        except (ResultError, Refusal) as error:
            found = [str(error)]
        except (KeyError, ValueError, IndexError) as error:
            found = [f"cannot check that {claim}: something is missing or misshapen ({error})"]
        lines.append(f"{'FAILED' if found else 'ok    '} {claim}")
        problems += found
    refuse_any(f"The audit of {folder.path} failed:", problems, lines)
    return [*lines, f"The audit passed ({folder.state})."]


def _sources(folder: RunFolder) -> list[str]:
    """Check the snapshot of each version of patchstudy that the run has used."""
    return [problem for each in folder.sources for problem in source.snapshot_problems(folder.path, each)]


def _result(folder: RunFolder, name: str) -> list[str]:
    """Check that a result follows from its raw scores, and that its numerical checks were made and passed."""
    dataset = folder[name]
    try:
        problems = result_type(dataset).verify(dataset)
    except ResultError as error:
        problems = [str(error)]
    attrs = dataset.attrs
    for check, key in (CHECKS | GRAPH_CHECKS).items():
        if key in attrs and attrs.get(f"{key}_float64", attrs[key]) > attrs[f"tolerance_{check}"]:
            problems.append(f"{key} is past its tolerance")
    # A fit of means reads only states.
    across = "state_difference" if attrs.get("result") in FITS else "engine_difference"
    if attrs["engine"] == "tree" and not attrs[across] >= 0:
        problems.append("the tree engine was not cross-checked")
    return [f"{name}.nc: {problem}" for problem in problems]


def _design(kind: Kind[D], folder: RunFolder) -> list[str]:
    """Check each result against the frozen design, as its kind of study does that."""
    assert kind.audit
    design = folder.design(kind)
    return [f"{name}.nc: {problem}" for name in folder.results for problem in kind.audit(design, name, folder[name])]


def _verdicts(kind: Kind[D], folder: RunFolder) -> list[str]:
    """Check that the confirmation's verdicts follow from the frozen hypotheses."""
    dataset = folder["confirmation"]
    problems = hypotheses.problems(dataset, folder.design(kind).study.stated, result_type(dataset).sample)
    return [f"confirmation.nc: {problem}" for problem in problems]


def _fits(kind: Kind[D], folder: RunFolder) -> list[str]:
    """Check that no fit used a confirmation family, and that each stage used the fit that was frozen for it."""
    assert kind.gated
    held_back = kind.gated.families(folder.design(kind), "confirmation")
    problems = []
    hashes = {}  # of the results that had been published by each attempt
    for attempt in folder.events.attempts():
        stage = attempt.stage
        if attempt.published:
            hashes[stage] = attempt.published.sha256
        if stage.startswith(_CHOSEN_FIRST) and saved_families(attempt).intersection(held_back):
            problems.append(f"{stage} used a confirmation family")
        for key, (fit, sha256) in fits_named(attempt.started.request or {}).items():
            if hashes.get(fit) != sha256:
                problems.append(f"{stage} started before {fit}.nc had the hash that it names")
            if attempt.published:
                if folder[stage].attrs.get(f"{key}_sha256") != sha256:
                    problems.append(f"{stage}.nc does not name the {key.replace('_', ' ')} that was frozen for it")
                if fit.startswith(FITS):
                    problems += [f"{stage}.nc: {line}" for line in subspaces.leaks(folder[fit], folder[stage])]
    return problems


def _preregistration_problems(folder: RunFolder) -> list[str]:
    """Check that the preregistration came before any inference, and that every result holds its hash."""
    if not folder.preregistration:
        return [f"{PREREGISTRATION} is not in the history, so nothing ties it to this run"]
    problems = []
    first = next(event for event in folder.events if isinstance(event, Registered | Started))
    if isinstance(first, Started):
        problems.append(f"inference started before {PREREGISTRATION} was written")
    for name in folder.results:
        if folder[name].attrs.get("preregistration") != folder.preregistration.sha256:
            problems.append(f"{name}.nc does not name this {PREREGISTRATION}")
    return problems


def _order(folder: RunFolder) -> list[str]:
    """Check that a model passed the gate before its confirmation, and that the history's gates match the scores."""
    problems = []
    passer = None  # the model that had passed by each event
    for event in folder.events:
        if isinstance(event, Published) and event.passed:
            passer = event.model
        elif isinstance(event, Started) and event.stage == "confirmation" and event.model != passer:
            problems.append(f"confirmation inference on {event.model} started before that model had passed the gate")
    gates = folder.events.of(Published, "development")
    for gate in gates:
        if bool(folder["development"]["passed"].sel(model=gate.model)) != gate.passed:
            problems.append(f"the history's gate outcome for {gate.model} is not what its scores give")
    if "development" in folder.results and folder["development"].sizes["model"] > len(gates):
        problems.append("development.nc has a model whose gate is not in the history: run `dev-gate` again")
    return problems
