"""Writing looks to the ledger: a stage's own as it scores, and any that the ledger lacks of the runs at hand."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from patchstudy.study.measure.models import Model

from ..folder.opened import Opened
from ..kind import D, Kind, Stage
from . import ledger
from .looks import EARLIER, EARLIER_UNPATCHED, FAILED_GATE, WITHOUT_PATCHES, of_other_kinds
from .relatives import look_around
from .sightings import COMMANDS, Sighting, all_keys, keys_of, look_by, of_every_side, sightings, together

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine


def recorder(run: Opened[D], stage: Stage[D], model: Model) -> ledger.Recorder:
    """Make the recorder of a stage's look. Call it once the stage's numerics are in the history."""
    return _recorder(look_by(run.kind, run.design, run.folder, model), run.kind, run.design, stage)


def notebook_recorder(kind: Kind[D], design: D, stage: Stage[D], model: Model, engine: Engine) -> ledger.Recorder:
    """Make the recorder of a measurement that has no run, such as `study.patch`."""
    look = ledger.Look(
        run="",
        study="" if kind.gated else kind.name,
        revision=model.source.revision,
        weights=engine.backend.fingerprint(),
        rehearsal=model.is_rehearsal,
    )
    return _recorder(look, kind, design, stage)


def _recorder(look: ledger.Look, kind: Kind[D], design: D, stage: Stage[D]) -> ledger.Recorder:
    """Make a recorder of the design's families. A kind with no gate has none, so its texts are noted at once."""
    recipients = kind.recipients(design, stage.name, stage.request or {})
    if not kind.gated:
        scored = recipients or all_keys(kind, design)
        recorder = ledger.Recorder(look, {stage.name: scored})
        recorder(scored)
        return recorder
    families = together(of_every_side(kind, design), recipients)
    others = {name: {*keys} - {*families[name]} for name, keys in kind.prompts(design).items()}
    return ledger.Recorder(look, {stage.name: families, ledger.UNPATCHED: others})


def catch_up(run: Opened[D]) -> None:
    """Add to the ledger what it lacks of the looks by this run, its neighbours and its relatives.

    A look that was taken on another machine, before the ledger, or while that could not be written, must still count
    once its run is deleted.
    """
    around = look_around(run.kind, run.path, run.registration.ancestors)
    _remember([*around.sightings, *of_other_kinds(around), *sightings(run.kind, run.folder)])


def note_failed_gate(run: Opened[D]) -> None:
    """Add to the ledger that this run's gate has failed, so that a later run on its families can say so."""
    _remember(sightings(run.kind, run.folder))


def _remember(found: list[Sighting]) -> None:
    with suppress(ledger.Unavailable):  # which the stage's own look discloses
        for sighting in found:
            _add_what_is_missing(sighting)


def _add_what_is_missing(sighting: Sighting) -> None:
    """Add to the ledger what it lacks of one sighting. Raises Unavailable."""
    recorded: ledger.ByStage = {}
    for look, by_stage in ledger.looks_at(sighting.keys).items():
        if (look.run, look.revision) == (sighting.run, sighting.revision):
            for stage, keys in by_stage.items():
                recorded.setdefault(stage, set()).update(keys)

    recipients = {*sighting.recipients}
    of_development = keys_of({name: sighting.families[name] for name in sighting.in_development})
    as_patched = set().union(*(keys for stage, keys in recorded.items() if stage not in WITHOUT_PATCHES))
    missing = sighting.keys.difference(*recorded.values())
    wanted = {EARLIER: recipients - as_patched, "development": missing & of_development}
    wanted[EARLIER_UNPATCHED] = missing - of_development
    if sighting.failed_gate and FAILED_GATE not in recorded:
        wanted[FAILED_GATE] = of_development
    for stage, command in COMMANDS.items():
        if command in sighting.patched and stage not in recorded:
            wanted[stage] = of_development & recipients
    for stage, keys in wanted.items():
        if keys:
            ledger.record(sighting, stage, keys)
