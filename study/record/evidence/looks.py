"""All that is known to have been scored of a run's families: from its lineage, its neighbours and the ledger."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchstudy.study.inputs.split import SIDES
from patchstudy.study.measure.models import Model

from ..folder.opened import Draft, Opened
from ..folder.run_folder import RunFolder
from ..kind import D, Kind, Stage
from . import ledger
from .lineage import Lineage
from .sightings import COMMANDS, Around, Sighting, look_around, observed, study_key

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine


@dataclass(frozen=True)
class Seen:
    sightings: list[Sighting]
    around: Around
    has_ledger: bool  # it could be read


def seen_of(run: Draft[D]) -> Seen:
    around = look_around(run.kind, run.path, run.registration.ancestors)
    found = {other.id for other in around.runs}
    lineages = [Lineage.among(files) for files in (run.files, *(other.frozen for other in around.runs))]
    names = {(each.run, each.model): each.name for each in around.sightings}  # so that each run has one name
    sightings = [*around.sightings]
    for lineage in filter(None, lineages):
        for each in lineage.remembered(found):
            sightings.append(each.model_copy(update={"name": names.get((each.run, each.model), each.name)}))
    try:
        return Seen([*sightings, *_in_the_ledger(run, sightings)], around, has_ledger=True)
    except ledger.Unavailable:
        return Seen(sightings, around, has_ledger=False)


def _in_the_ledger(run: Draft[D], known: list[Sighting]) -> Iterator[Sighting]:
    """The looks that neither this run's own history nor a run that is still at hand tells of."""
    assert run.kind.gated
    families = {name: keys for side in SIDES for name, keys in run.kind.gated.families(run.design, side).items()}
    models = {model.source.revision: model.name for model in run.ladder}
    for look, keys in ledger.looks_at({*itertools.chain(*families.values())}).items():
        if _is_its_own(run, look) or any(_tells_of(sighting, look, keys) for sighting in known):
            continue
        yield Sighting(
            run=look.run,
            name=f"{look.run[:8]} of {look.day}, which is not at hand" if look.run else f"`study.patch` on {look.day}",
            study=look.study,
            model=models.get(look.revision, f"the model of revision {look.revision.removeprefix('sha256:')[:8]}"),
            revision=look.revision,
            weights=look.weights or None,
            rehearsal=look.rehearsal,
            families={name: own_keys for name, own_keys in families.items() if not keys.isdisjoint(own_keys)},
            patched=[COMMANDS[look.stage]] if look.stage in COMMANDS else [],
        )


def _is_its_own(run: Draft[D], look: ledger.Look) -> bool:
    """A copy of a run has its id, and may have gone on to confirm at another site."""
    if not isinstance(run, Opened) or look.run != run.folder.id:
        return False
    return look.stage != "confirmation" or any(look.study == _study_of(run, model) for model in run.ladder)


def _tells_of(sighting: Sighting, look: ledger.Look, keys: set[str]) -> bool:
    if (sighting.run, sighting.revision) != (look.run, look.revision):
        return False
    return keys <= sighting.keys and (look.stage != "confirmation" or look.study == sighting.study)


def _study_of(run: Opened[D], model: Model) -> str:
    gate = observed(run.folder, model.name)
    return study_key(run.kind, run.design, run.registration, gate.blocks if gate else None)


def recorder(run: Opened[D], stage: Stage[D], model: Model) -> ledger.Recorder:
    """For a stage whose numerics have been observed."""
    gate = observed(run.folder, model.name)
    study, weights = (_study_of(run, model), gate.weights or "") if gate else ("", "")
    look = ledger.Look(run.folder.id, stage.name, study, model.source.revision, weights, model.is_rehearsal)
    return _recorder(look, run.kind, run.design)


def notebook_recorder(kind: Kind[D], design: D, model: Model, engine: Engine) -> ledger.Recorder:
    """For a measurement that has no run."""
    weights = engine.backend.checksum() if kind.gated else None
    return _recorder(
        ledger.Look("", "patch", "", model.source.revision, weights or "", model.is_rehearsal), kind, design
    )


def _recorder(look: ledger.Look, kind: Kind[D], design: D) -> ledger.Recorder:
    """A kind of study with no gate has no families, so its sentences are noted at once."""
    if kind.gated:
        sides = [kind.gated.families(design, side) for side in ("train", *SIDES)]
        return ledger.Recorder(look, {name: keys for side in sides for name, keys in side.items()})
    sentences = kind.sentences(design)
    recorder = ledger.Recorder(look, sentences)
    recorder(sentences)
    return recorder


def read_as_sentences(run: Draft[D], model: Model) -> list[str]:
    """The confirmation families that `surprisal` has scored on this model, as the openings of its texts."""
    families = run.kind.sentences(run.design)
    try:
        looks = ledger.looks_at({*itertools.chain(*families.values())})
    except ledger.Unavailable:  # which `seen_of` reports
        return []
    seen = {key for look, keys in looks.items() if look.revision == model.source.revision for key in keys}
    return [name for name, keys in families.items() if not seen.isdisjoint(keys)]


def remember_neighbours(run: Opened[D]) -> None:
    """Runs that came from another machine, or from before the ledger, must still count once they are deleted."""
    around = look_around(run.kind, run.path, run.registration.ancestors)
    days = {other.id: _last_day(other) for other in around.runs}
    with suppress(ledger.Unavailable):  # which the stage's own look discloses
        for each in around.sightings:
            looks = ledger.looks_at(each.keys)
            recorded = {key for look, keys in looks.items() if look.run == each.run for key in keys}
            if missing := each.keys - recorded:
                model = each.revision, each.weights or "", each.rehearsal
                ledger.record(ledger.Look(each.run, "earlier", each.study, *model, days[each.run]), missing)


def _last_day(run: RunFolder) -> str:
    return [*run.events][-1].time[:10]
