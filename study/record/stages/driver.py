"""The one stage driver. It wraps a kind's `measure` with loading, checking, resuming, stamping and publishing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import Run, columns, deviations, subspaces
from patchstudy.analysis.results import result_type
from patchstudy.analysis.runs.history import Observed, Published, same_weights
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.stats import hypotheses
from patchstudy.study import progress
from patchstudy.study.errors import Refusal
from patchstudy.study.measure import batches, code, loading, noise, numerics
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.options import Options
from patchstudy.study.measure.processes import teams
from patchstudy.study.measure.processes.team import Team
from patchstudy.study.measure.scorer import Scorer, Unsaved, method_for

from ..evidence import ledger, recording, rules
from ..evidence.relatives import tell_ancestors
from ..folder import older, parts
from ..folder.attempt import attempt
from ..folder.opened import Opened
from ..kind import D, Kind, Stage
from . import workers
from .limit import time_limit
from .publishing import FailedChecks, of_one_model, publish, verified
from .requests import has_result, naming, require_as_chosen, result_name
from .stamp import stamp, with_history, with_provenance

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint


def first_stage(run: Opened[D]) -> Run:
    """Run the first stage on each model of the ladder in turn, until a gate is passed. An error stops it.

    With no gate, every model is scored.
    """
    stage = run.kind.first
    for model in run.ladder:
        if run.kind.gated and not has_result(run.folder, stage, model):
            progress.note(rules.forecast(run, model))
        drive(run, stage, model)
        if run.kind.gated and not run.folder.events.of(Published, stage.name)[-1].passed:
            recording.note_failed_gate(run)
        if run.folder.events.finished(stage.name):
            break
        if run.kind.gated:
            progress.note(f"{model.name} failed the gate, so the ladder moves on")
    return Run(run.path, stage.name, rules.forecast(run, run.last_gated) if run.kind.gated else None)


def drive(run: Opened[D], stage: Stage[D], model: Model) -> Run:
    """Run a stage on one model, after any fits, unless the run has its result."""
    folder = run.folder
    with loading.keeping():
        if stage.fits:
            stage = _with_fits(run, stage, fit(run, stage, model))
        if not has_result(folder, stage, model):
            with folder.locked():
                if not has_result(folder, stage, model):  # another process may have got there first
                    name = result_name(folder, stage, model)
                    _run(run, stage, model, name)
                    for change in older.of_result(run.kind, folder, name):
                        progress.note(f"{change.text}.")
    return Run(folder.path, current=result_name(folder, stage, model))


def fit(run: Opened[D], stage: Stage[D], model: Model) -> dict[str, Run]:
    """Run only the stage's fits. Whatever would refuse the stage, or any of them, is checked before that work."""
    require_as_chosen(run.folder, stage)
    if to_run := [each for each in stage.fits.values() if not has_result(run.folder, each, model)]:
        for each in (stage, *to_run):
            _check(run.design, each, model, run.options)
    return {key: drive(run, each, model) for key, each in stage.fits.items()}


def _with_fits(run: Opened[D], stage: Stage[D], fitted: dict[str, Run]) -> Stage[D]:
    """Hand finished fits to their stage. Their hashes join the request, so the history has them before any score."""
    fits = {}
    named: dict[str, str] = {}
    for key, finished in fitted.items():
        name = str(finished.current)
        sha256 = run.folder.events.of(Published, name)[-1].sha256
        fits[key] = finished[name].assign_attrs(naming(stage.fits[key].name, name, sha256))
        named |= naming(key, name, sha256)

    def measure(design: D, scorer: Scorer) -> xr.Dataset:
        return stage.measure(design, scorer, fits=fits).assign_attrs(named)

    def check(design: D, checkpoint: Checkpoint) -> None:
        stage.check(design, checkpoint)
        stage.check_fits(design, checkpoint, fits)

    return replace(stage, measure=measure, check=check, request=(stage.request or {}) | named)


def _check(design: D, stage: Stage[D], model: Model, options: Options) -> None:
    """Refuse a stage that cannot run on this model or with these options. No weights are loaded."""
    if stage.without_gradients and options.remote:
        raise Refusal(f"An NDIF server's sandbox passes no gradients, so no job was sent. {stage.without_gradients}")
    code.require_runnable(stage.code, options)
    stage.check(design, model.checkpoint())


def _run(run: Opened[D], stage: Stage[D], model: Model, name: str) -> None:
    """Make one attempt at a stage, whose result is to have this name. The caller holds the folder's lock."""
    if _finish_from_scores(run, stage, model, name):
        return
    teams.start(run.options)
    _require_ready(run, stage, model)
    loading.fetch(model, run.options, run.registration.precision)
    if stage.code or stage.needs_a_trial:  # before the attempt, which would freeze what a flag names
        with loading.connect(model, run.options, run.registration.precision, set_waiting=lambda _: None) as engine:
            stage.trial(run.design, engine)
    _share_looks(run, stage)
    for data in stage.attachments:
        run.folder.attach(data)
    with _scoring(run, stage, model, name) as (scorer, look):
        scores = _measure_and_stamp(run, stage, name, scorer, look)
        if stage.evidence == "confirmatory":
            parts.keep_scores(run.folder, name, scores)
        _analyse_and_publish(run, stage, model, name, scores)


def _finish_from_scores(run: Opened[D], stage: Stage[D], model: Model, name: str) -> bool:
    """Finish, with no model, a stage that had all its scores when it stopped. Says whether it could."""
    scores = parts.kept_scores(run.folder, name)
    if scores is None:
        return False
    run.folder.require_source(run.options.disclose)
    progress.note("Every score had been saved earlier, so no model is loaded")
    try:
        with attempt(run.folder, name, model.name, stage.request, run.options):
            _analyse_and_publish(run, stage, model, name, scores)
    except FailedChecks:  # the fault may lie in the scores, which a mended engine would make again
        return False
    return True


def _require_ready(run: Opened[D], stage: Stage[D], model: Model) -> None:
    """Refuse if the model or patchstudy's source is not what was frozen, or if the stage cannot run."""
    run.require_unchanged(model)
    _check(run.design, stage, model, run.options)
    run.folder.require_source(run.options.disclose)


def _share_looks(run: Opened[D], stage: Stage[D]) -> None:
    """Let the run's ancestors find it, and let the ledger learn what it and its neighbours have scored."""
    tell_ancestors(run.folder)
    if stage.evidence in ("gate", "confirmatory"):
        recording.catch_up(run)


@contextmanager
def _scoring(run: Opened[D], stage: Stage[D], model: Model, name: str) -> Iterator[tuple[Scorer, ledger.Recorder]]:
    """Start an attempt and its clock, and load the model. Gives a scorer that saves as it goes, and its look."""
    study = run.design.study
    precision = run.registration.precision
    scorer = None
    team, loads = teams.begin_loading(model, run.options, precision)
    with (
        attempt(run.folder, name, model.name, stage.request, run.options) as hardware,
        time_limit(study.time_limit_minutes) as clock,
        team.watched(),
        loading.connect(model, run.options, precision, clock.set_waiting) as engine,
    ):
        try:
            tolerances = numerics.tolerances(engine, run.options, precision, study.tolerances)
            observed = _observe(run, model, name, engine)
            workers.require_alike(team, loads, engine, observed.products)
            run.folder.append(observed)
            look = recording.recorder(run, stage, model)
            store = parts.Parts(run.folder, name, engine, clock.stop_if_late, look)
            scorer = Scorer(model, engine, run.options, tolerances, store, observed.batch_bytes, team)
            _allow_for_noise(run.kind, run.design, scorer, precision)
            yield scorer, look
        finally:
            hardware.update(engine.backend.hardware(), processes=team.size)
            hardware.update(batch_size=scorer.largest_batch if scorer else None)


def _allow_for_noise(kind: Kind[D], design: D, scorer: Scorer, precision: str) -> None:
    """In a study that is frozen below float32, measure rounding's noise and set the checks' tolerances by it."""
    if precision != FLOAT32 and kind.noise_sample:
        progress.note(f"Measuring the noise of {precision}")
        scorer.checks.allow_for(noise.measure(scorer.engine, kind.noise_sample(design, scorer.checkpoint)))


def _observe(run: Opened[D], model: Model, name: str, engine: Engine) -> Observed:
    """Describe the loaded model and its numerics for the history, and settle the tree's products and its memory.

    A resumed stage keeps both, to round as it would have.
    """
    precision = run.registration.precision
    findings = numerics.deviations(engine, run.options, precision)
    weights = engine.backend.fingerprint() if name == run.kind.first.name else None
    findings += _same_as_earlier_models(run, model, weights)
    earlier = next(reversed(run.folder.events.of(Observed, name)), None)
    products = None
    if method_for(engine, run.options) == "tree":
        products = engine.backend.products(earlier.products if earlier else None)
    return Observed(
        stage=name,
        **asdict(engine.numerics),
        blocks=engine.checkpoint.blocks,
        weights=weights,
        products=products,
        batch_bytes=batches.memory(engine, run.options, earlier.batch_bytes if earlier else None),
        reduced=numerics.is_reduced(engine, run.options, precision),
        deviations=deviations.texts(findings),
        deviation_codes=deviations.codes(findings),
    )


def _same_as_earlier_models(run: Opened[D], model: Model, weights: str | None) -> list[deviations.Deviation]:
    """Warn of each of the run's other models that had these very weights."""
    observed = {
        each.model: each.observed.weights
        for each in run.folder.events.attempts()
        if each.observed and each.observed.weights
    }
    twins = [name for name, theirs in observed.items() if name != model.name and same_weights(weights, theirs)]
    return [deviations.warning(f"{model.name} has the same weights as {name}, so they are one model") for name in twins]


def _measure_and_stamp(run: Opened[D], stage: Stage[D], name: str, scorer: Scorer, look: ledger.Recorder) -> xr.Dataset:
    """Score the stage, and stamp its scores. The rules of evidence judge it both before and after it scores."""
    model = scorer.model
    judged = rules.already_judged(run.folder)
    if deviations.spoil(rules.judge(run, stage, model, judged)):
        progress.note(rules.forecast(run, model))
    scores = stage.measure(run.design, scorer)
    disclosed = rules.judge(run, stage, model, judged)  # another run may have looked meanwhile
    disclosed += [*look.disclosures, *older.text_warnings(run.kind, run.folder)]
    return stamp(scores, run.folder, name, scorer, stage.evidence, disclosed)


def _analyse_and_publish(run: Opened[D], stage: Stage[D], model: Model, name: str, scores: xr.Dataset) -> None:
    """Do all that needs no model: analyse the stamped scores, add a confirmation's verdicts, and write the result."""
    dataset = stage.analyse(run.design, with_history(scores, run.folder, name, model.name))
    stated = run.design.study.stated if stage.evidence == "confirmatory" else {}
    publish(run, name, model, hypotheses.with_verdicts(dataset, stated, result_type(dataset).sample))


@contextmanager
def _connected(model: Model, options: Options, precision: str) -> Iterator[tuple[Engine, Team]]:
    """Load the model for a stage with no folder, here and in any workers."""
    with teams.keeping():
        team, loads = teams.begin_loading(model, options, precision)
        with team.watched(), loading.connect(model, options, precision, set_waiting=lambda _: None) as engine:
            products = engine.backend.products() if method_for(engine, options) == "tree" else None
            workers.require_alike(team, loads, engine, products)
            yield engine, team


def unrecorded(
    kind: Kind[D], design: D, stage: Stage[D], model: Model, options: Options, precision: str = FLOAT32
) -> xr.Dataset:
    """Run a stage with all its numerical checks, but with no folder. Nothing is saved but its look, in the ledger."""
    for each in (stage, *stage.fits.values()):
        _check(design, each, model, options)
    loading.fetch(model, options, precision)
    with _connected(model, options, precision) as (engine, team):
        if stage.code or stage.needs_a_trial:
            stage.trial(design, engine)
        look = recording.notebook_recorder(kind, design, stage, model, engine)
        tolerances = numerics.tolerances(engine, options, precision, design.study.tolerances)
        scorer = Scorer(model, engine, options, tolerances, Unsaved(look), team=team)
        _allow_for_noise(kind, design, scorer, precision)
        disclosed = [deviations.REHEARSAL] if model.is_rehearsal else []
        disclosed += [*stage.deviations, *numerics.deviations(engine, options, precision)]
        if stage.fits:
            fits = {key: verified(each.measure(design, scorer)) for key, each in stage.fits.items()}
            dataset = stage.analyse(design, stage.measure(design, scorer, fits=fits))
            for key, fitted in fits.items():
                dataset = subspaces.with_fit(dataset, fitted, "given_" if key.startswith("given_") else "")
        else:
            scores = stage.measure(design, scorer)
            dataset = of_one_model(stage.analyse(design, scores))
        dataset = with_provenance(dataset, scorer, design.study.name, stage.evidence, disclosed + look.disclosures)
        return columns.unprefixed(verified(dataset))
