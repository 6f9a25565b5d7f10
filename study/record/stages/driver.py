"""The one stage driver. It wraps a kind's `measure` with loading, checking, resuming, stamping and publishing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import xarray as xr

from patchstudy.analysis import Run, columns, deviations, stamps, subspaces
from patchstudy.analysis.results import result_type
from patchstudy.analysis.runs.history import Observed, Published, Started
from patchstudy.analysis.stats import hypotheses
from patchstudy.study import progress
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.measure import loading, numerics
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.options import Options
from patchstudy.study.measure.scorer import Scorer, Unsaved, method_for

from ..evidence import ledger, looks, rules
from ..evidence.sightings import tell_ancestors
from ..folder import older, parts
from ..folder.attempt import attempt
from ..folder.opened import Opened
from ..folder.run_folder import RunFolder
from ..kind import D, Kind, Stage
from .limit import time_limit
from .stamp import after_earlier_models, stamp, with_history, with_provenance


class _FailedChecks(Refusal):
    """A result does not follow from its scores, or those are not as they must be."""


def first_stage(run: Opened[D]) -> Run:
    """A passed gate ends a ladder, and without a gate every model is scored. An error stops."""
    stage = run.kind.first
    for model in run.ladder:
        if run.kind.gated and not _has_result(run.folder, stage, model):
            progress.note(rules.forecast(run, model))
        drive(run, stage, model)
        if run.folder.events.finished(stage.name):
            break
        if run.kind.gated:
            progress.note(f"{model.name} failed the gate, so the ladder moves on")
    return Run(run.path, stage.name, rules.forecast(run, run.last_gated) if run.kind.gated else None)


def drive(run: Opened[D], stage: Stage[D], model: Model) -> Run:
    """Run a stage, unless it has its result."""
    folder = run.folder
    if stage.fit:
        stage = _with_fit(run, stage, fit(run, stage, model))
    if not _has_result(folder, stage, model):
        with folder.locked():
            if not _has_result(folder, stage, model):  # another process may have got there first
                _run(run, stage, model, _name(folder, stage, model))
    return Run(folder.path, current=_name(folder, stage, model))


def fit(run: Opened[D], stage: Stage[D], model: Model) -> Run:
    """Only the stage's fit. Whatever would refuse the stage itself comes before that work."""
    assert stage.fit
    _require_as_chosen(run.folder, stage)
    if not _has_result(run.folder, stage.fit, model):
        stage.check(run.design, model.checkpoint())
    return drive(run, stage.fit, model)


def _with_fit(run: Opened[D], stage: Stage[D], fitted: Run) -> Stage[D]:
    """The fit's hash joins the request, so the history has it before anything is scored."""
    name = str(fitted.current)
    named = {"subspace_result": name, "subspace_sha256": run.folder.events.of(Published, name)[-1].sha256}
    measure = partial(stage.measure, fitted=fitted[name].assign_attrs(named))
    return replace(stage, measure=measure, request=(stage.request or {}) | named)


def _check(design: D, stage: Stage[D], model: Model, options: Options) -> None:
    if stage.needs_gradients and options.remote:
        raise Refusal(
            "DAS cannot be trained on an NDIF server, whose sandbox passes no gradients, so no job was sent. "
            "Use --subspace mean, or --local. A subspace from `confirm --local --fit-only` can be tested on the server."
        )
    stage.check(design, model.checkpoint())


def _run(run: Opened[D], stage: Stage[D], model: Model, name: str) -> None:
    if _finish_from_scores(run, stage, model, name):
        return
    run.require_unchanged(model)
    _check(run.design, stage, model, run.options)
    run.folder.require_source(run.options.disclose)
    loading.fetch(model, run.options)
    tell_ancestors(run.folder)
    if stage.evidence in ("gate", "confirmatory"):
        looks.remember_neighbours(run)
    judged = rules.already_judged(run.folder)
    with _scorer(run, stage, model, name) as (scorer, look):
        if deviations.spoil(rules.judge(run, stage, model, judged)):
            progress.note(rules.forecast(run, model))
        scores = stage.measure(run.design, scorer)
        disclosed = rules.judge(run, stage, model, judged)  # another run may have looked meanwhile
        disclosed += [*look.disclosures, *older.text_warnings(run.kind, run.folder)]
        scores = stamp(scores, run.folder, name, scorer, stage.evidence, disclosed)
        if stage.evidence == "confirmatory":
            parts.keep_scores(run.folder, name, scores)
        _finish(run, stage, model, name, scores)


def _finish_from_scores(run: Opened[D], stage: Stage[D], model: Model, name: str) -> bool:
    """Finish, with no model, a stage that had all its scores when it stopped. Says whether it could."""
    if (scores := parts.kept_scores(run.folder, name)) is None:
        return False
    run.folder.require_source(run.options.disclose)
    progress.note("Every score had been saved earlier, so no model is loaded")
    try:
        with attempt(run.folder, name, model.name, stage.request, run.options):
            _finish(run, stage, model, name, scores)
    except _FailedChecks:  # the fault may lie in the scores, which a mended engine would make again
        return False
    return True


def _finish(run: Opened[D], stage: Stage[D], model: Model, name: str, scores: xr.Dataset) -> None:
    dataset = stage.analyse(run.design, with_history(scores, run.folder, name, model.name))
    stated = run.design.study.stated if stage.evidence == "confirmatory" else {}
    _publish(run, name, model, hypotheses.with_verdicts(dataset, stated))


@contextmanager
def _scorer(run: Opened[D], stage: Stage[D], model: Model, name: str) -> Iterator[tuple[Scorer, ledger.Recorder]]:
    folder, options, study = run.folder, run.options, run.design.study
    with (
        attempt(folder, name, model.name, stage.request, options) as hardware,
        time_limit(study.time_limit_minutes) as clock,
        loading.connect(model, options, clock.set_waiting) as engine,
    ):
        try:
            reduced, findings = numerics.is_reduced(engine, options), numerics.deviations(engine, options)
            weights = engine.backend.checksum() if stage.evidence == "gate" else None
            seen: dict[str, Any] = asdict(engine.numerics) | {"blocks": engine.checkpoint.blocks}
            tolerances = numerics.tolerances(engine, options, study.tolerances)
            if method_for(engine, options) == "tree":  # a resumed stage keeps its products, to round as it would have
                earlier = [each.products for each in folder.events.of(Observed) if each.stage == name]
                seen["products"] = engine.backend.products(earlier[-1] if earlier else None)
            seen |= {"deviations": deviations.texts(findings), "deviation_codes": deviations.codes(findings)}
            folder.append(Observed(stage=name, **seen, weights=weights, reduced=reduced))
            look = looks.recorder(run, stage, model)
            store = parts.Parts(folder, name, engine, clock.stop_if_late, look)
            yield Scorer(model, engine, options, tolerances, store), look
        finally:
            hardware.update(engine.backend.hardware())


def _publish(run: Opened[D], name: str, model: Model, dataset: xr.Dataset) -> None:
    """Nothing is published that `audit` would reject."""
    passed = bool(dataset["passed"].item()) if result_type(dataset).is_gate else None
    is_first = name == run.kind.first.name
    if is_first and len(run.ladder) == 1 and not run.kind.gated:
        dataset = _of_one_model(dataset)
    if name in run.folder.results:
        dataset = after_earlier_models(run.folder[name], dataset)
    final = bool(passed) or not is_first or model == run.ladder[-1]
    run.folder.publish(name, _verified(dataset), model.name, final=final, passed=passed)


def _of_one_model(dataset: xr.Dataset) -> xr.Dataset:
    return dataset.drop_vars("revision").squeeze("model", drop=True) if "model" in dataset.dims else dataset


def _verified(dataset: xr.Dataset) -> xr.Dataset:
    try:
        refuse_any("The scores failed their checks, so no result was written:", result_type(dataset).verify(dataset))
    except Refusal as refusal:
        raise _FailedChecks(str(refusal)) from None
    return dataset


def unrecorded(kind: Kind[D], design: D, stage: Stage[D], model: Model, options: Options) -> xr.Dataset:
    """A stage with all its numerical checks, but with no folder. Nothing is saved but its look, in the ledger."""
    for each in filter(None, (stage, stage.fit)):
        _check(design, each, model, options)
    loading.fetch(model, options)
    with loading.connect(model, options, lambda _: None) as engine:
        look = looks.notebook_recorder(kind, design, model, engine)
        tolerances = numerics.tolerances(engine, options, design.study.tolerances)
        scorer = Scorer(model, engine, options, tolerances, Unsaved(look))
        disclosed = [deviations.REHEARSAL] if model.is_rehearsal else []
        disclosed += [*stage.deviations, *numerics.deviations(engine, options)]
        if stage.fit:
            fitted = _verified(stage.fit.measure(design, scorer))
            dataset = subspaces.with_fit(stage.analyse(design, stage.measure(design, scorer, fitted=fitted)), fitted)
        else:
            dataset = _of_one_model(stage.analyse(design, stage.measure(design, scorer)))
        dataset = with_provenance(dataset, scorer, design.study.name, stage.evidence, disclosed + look.disclosures)
        return columns.unprefixed(_verified(dataset))


def _require_as_chosen(folder: RunFolder, stage: Stage[Any]) -> None:
    chosen, asked = folder.chosen, stage.request or {}
    if stage.evidence != "confirmatory" or not chosen:
        return
    if chosen.get("subspace") != asked.get("subspace") or any(chosen.get(key) != own for key, own in asked.items()):
        within = (
            f"with {stamps.subspace_in_words(chosen['subspace'])}" if "subspace" in chosen else "with the whole state"
        )
        raise Refusal(
            f"The confirmation in {folder.path} is frozen at {', '.join(chosen['sites'])}, {within}, and that cannot "
            "be changed. Leave out --site and the subspace's flags. `explore` tries others on the development families."
        )


def _name(folder: RunFolder, stage: Stage[Any], model: Model) -> str:
    """Each different request, and each model after a gate, keeps its own result: map, map-2 and so on."""
    _require_as_chosen(folder, stage)
    if stage.evidence in ("gate", "confirmatory", "descriptive"):
        return stage.name
    started = [event for event in folder.events.of(Started) if event.stage.split("-")[0] == stage.name]
    taken = {event.stage: (event.request or {}) | {"model": event.model} for event in started}
    fresh = f"{stage.name}-{len(taken) + 1}" if taken else stage.name
    return next(
        (name for name, asked in taken.items() if asked == (stage.request or {}) | {"model": model.name}), fresh
    )


def _has_result(folder: RunFolder, stage: Stage[Any], model: Model) -> bool:
    return any(e.final or e.model == model.name for e in folder.events.of(Published, _name(folder, stage, model)))
