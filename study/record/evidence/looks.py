"""All that is known to have been scored of a run's families: from its lineage, its neighbours and the ledger."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from patchstudy.study.inputs.split import SIDES
from patchstudy.study.measure.models import Model

from ..folder.opened import Draft, Opened
from ..folder.run_folder import RunFolder
from ..kind import D, Kind, Stage
from . import ledger
from .lineage import Lineage
from .relatives import Around, look_around
from .sightings import COMMANDS, Families, Sighting, keys_of, observed, search_command, sightings, study_key

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

_EARLIER = "earlier"  # the stage of a look that the ledger learnt of afterwards, from a run's history


@dataclass(frozen=True)
class Seen:
    """The earlier looks that a run can learn of, and where it has searched for them."""

    sightings: list[Sighting]
    around: Around
    has_ledger: bool  # it could be read


def seen_of(run: Draft[D]) -> Seen:
    """Gather every earlier look: by the runs at hand, by the ancestors that lineages remember, and in the ledger."""
    around = look_around(run.kind, run.path, run.registration.ancestors)
    known = [*around.sightings, *_remembered(run, around)]
    try:
        return Seen([*known, *_in_the_ledger(run, known)], around, has_ledger=True)
    except ledger.Unavailable:
        return Seen(known, around, has_ledger=False)


def _remembered(run: Draft[D], around: Around) -> Iterator[Sighting]:
    """The looks that are written in the lineage of this run, or of any run around it."""
    names = {(sighting.run, sighting.model): sighting.name for sighting in around.sightings}
    for files in (run.files, *(other.frozen for other in around.runs)):
        if lineage := Lineage.from_files(files):
            for sighting in lineage.remembered(around.ids):
                name = names.get((sighting.run, sighting.model), sighting.name)  # so that each run has one name
                yield sighting.model_copy(update={"name": name})


def _families_on(kind: Kind[D], design: D, sides: Sequence[str]) -> Families:
    """The families on any of these sides of the split."""
    assert kind.gated
    families: Families = {}
    for side in sides:
        families |= kind.gated.families(design, side)
    return families


def _in_the_ledger(run: Draft[D], known: list[Sighting]) -> Iterator[Sighting]:
    """The looks that neither this run's own history nor a run that is still at hand tells of."""
    families = _families_on(run.kind, run.design, SIDES)
    models = {model.source.revision: model.name for model in run.ladder}
    for look, scored in ledger.looks_at(keys_of(families)).items():
        if _is_by(run, look, scored) or any(_tells_of(sighting, look, scored) for sighting in known):
            continue
        short_revision = look.revision.rpartition(":")[2][:8]  # without a prefix such as sha256: or memory:
        yield Sighting(
            run=look.run,
            name=f"{look.run[:8]} of {look.day}, which is not at hand" if look.run else f"`study.patch` on {look.day}",
            study=look.study,
            model=models.get(look.revision, f"the model of revision {short_revision}"),
            revision=look.revision,
            weights=look.weights or None,
            rehearsal=look.rehearsal,
            families={name: keys for name, keys in families.items() if scored.intersection(keys)},
            patched=[COMMANDS[look.stage]] if look.stage in COMMANDS else [],
        )


def _is_by(run: Draft[D], look: ledger.Look, scored: set[str]) -> bool:
    """Whether a look, which scored these keys, is this run's.

    The id is not enough: a copy of the run has it too, and may have gone on to search, or to confirm at another site.
    """
    if not isinstance(run, Opened) or look.run != run.folder.id:
        return False
    if look.stage in COMMANDS:
        return any(search_command(attempt) == COMMANDS[look.stage] for attempt in run.folder.events.attempts())
    held_back = keys_of(_families_on(run.kind, run.design, ["confirmation"]))
    if look.stage == "confirmation" or (look.stage == _EARLIER and scored & held_back):
        return any(look.study == _study_of(run, model) for model in run.ladder)
    return True


def _tells_of(sighting: Sighting, look: ledger.Look, keys: set[str]) -> bool:
    """Whether a sighting already says all that the ledger does about this look, which scored these keys."""
    if (sighting.run, sighting.revision) != (look.run, look.revision):
        return False
    if look.stage in COMMANDS and COMMANDS[look.stage] not in sighting.patched:
        return False
    return keys <= sighting.keys and (look.stage != "confirmation" or look.study == sighting.study)


def _study_of(run: Opened[D], model: Model) -> str:
    """The run's `study_key` on this model."""
    gate = observed(run.folder, model.name)
    return study_key(run.kind, run.design, run.registration, gate.blocks if gate else None)


def recorder(run: Opened[D], stage: Stage[D], model: Model) -> ledger.Recorder:
    """Make the recorder of a stage's look. Call it once the stage's numerics are in the history."""
    gate = observed(run.folder, model.name)
    look = ledger.Look(
        run=run.folder.id,
        stage=stage.name,
        study=_study_of(run, model) if gate else "",
        revision=model.source.revision,
        weights=gate.weights if gate and gate.weights else "",
        rehearsal=model.is_rehearsal,
    )
    return _recorder(look, run.kind, run.design)


def notebook_recorder(kind: Kind[D], design: D, model: Model, engine: Engine) -> ledger.Recorder:
    """Make the recorder of a measurement that has no run, such as `study.patch`."""
    weights = engine.backend.fingerprint() if kind.gated else None
    look = ledger.Look(
        run="",
        stage="patch",
        study="",
        revision=model.source.revision,
        weights=weights or "",
        rehearsal=model.is_rehearsal,
    )
    return _recorder(look, kind, design)


def _recorder(look: ledger.Look, kind: Kind[D], design: D) -> ledger.Recorder:
    """Make a recorder of the design's families. A kind with no gate has none, so its sentences are noted at once."""
    if kind.gated:
        by_side = (kind.gated.as_seen(design, side) for side in ("train", *SIDES))
        return ledger.Recorder(look, {name: keys for families in by_side for name, keys in families.items()})
    sentences = kind.sentences(design)
    recorder = ledger.Recorder(look, sentences)
    recorder(sentences)
    return recorder


def read_as_sentences(run: Draft[D], model: Model) -> list[str]:
    """The confirmation families that `surprisal` has scored on this model, as the openings of its texts."""
    families = run.kind.sentences(run.design)
    try:
        looks = ledger.looks_at(keys_of(families))
    except ledger.Unavailable:  # which `seen_of` reports
        return []
    seen: set[str] = set()
    for look, keys in looks.items():
        if look.revision == model.source.revision:
            seen |= keys
    return [name for name, keys in families.items() if not seen.isdisjoint(keys)]


def catch_up(run: Opened[D]) -> None:
    """Add to the ledger what it lacks of the looks by this run, its neighbours and its relatives.

    A look that was taken on another machine, before the ledger, or while that could not be written, must still count
    once its run is deleted.
    """
    around = look_around(run.kind, run.path, run.registration.ancestors)
    days = {folder.id: _last_day(folder) for folder in (*around.runs, run.folder)}
    with suppress(ledger.Unavailable):  # which the stage's own look discloses
        for sighting in (*around.sightings, *sightings(run.kind, run.folder)):
            _remember(sighting, days[sighting.run])


def _remember(sighting: Sighting, day: str) -> None:
    """Add to the ledger what it lacks of one sighting. Raises Unavailable."""
    look = ledger.Look(
        run=sighting.run,
        stage=_EARLIER,
        study=sighting.study,
        revision=sighting.revision,
        weights=sighting.weights or "",
        rehearsal=sighting.rehearsal,
        day=day,
    )
    missing = sighting.keys
    recorded_stages = set()
    for recorded, keys in ledger.looks_at(sighting.keys).items():
        if (recorded.run, recorded.revision) == (sighting.run, sighting.revision):
            missing -= keys
            recorded_stages.add(recorded.stage)
    if missing:
        ledger.record(look, missing)
    for stage, command in COMMANDS.items():
        if command in sighting.patched and stage not in recorded_stages:
            ledger.record(replace(look, stage=stage), sighting.keys)


def _last_day(run: RunFolder) -> str:
    """The date of a run's latest event."""
    return [*run.events][-1].time[:10]
