"""All that is known to have been scored of a run's families: from its lineage, its neighbours and the ledger."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from patchstudy.analysis import ResultError
from patchstudy.analysis.stamps import FITS
from patchstudy.study.errors import Refusal

from ..folder.opened import Draft, Opened
from ..kind import STUDY_KINDS, D, Families, Kind
from . import ledger
from .lineage import Lineage
from .relatives import Around, look_around
from .sightings import (
    COMMANDS,
    Sighting,
    all_keys,
    having,
    keys_of,
    look_by,
    search_command,
    sightings,
    stage_of,
    together,
)

# Beside a run's own stages, and `ledger.UNPATCHED`, the ledger has these.
EARLIER = "earlier"  # a look that it learnt of afterwards, from a run's history
EARLIER_UNPATCHED = "earlier, unpatched"  # all of that look but its recipients and its development families
FAILED_GATE = "failed gate"
# Under any other stage, a prompt's key says that it was patched. Format 3 also put the donors' there.
WITHOUT_PATCHES = ("development", "means", ledger.UNPATCHED, EARLIER_UNPATCHED, FAILED_GATE)
_OF_DEVELOPMENT = ("development", *COMMANDS, *FITS)


@dataclass(frozen=True)
class Seen:
    """The earlier looks that a run can learn of, and where it has searched for them."""

    sightings: list[Sighting]
    around: Around
    has_ledger: bool  # it could be read


def known_by(kind: Kind[D], design: D) -> Families:
    """Each family of a gated design, with every key that may show an earlier look at it."""
    return together(all_keys(kind, design), kind.sentences(design))


def seen_of(run: Draft[D]) -> Seen:
    """Gather every earlier look: by the runs at hand, by the ancestors that lineages remember, and in the ledger."""
    around = look_around(run.kind, run.path, run.registration.ancestors)
    known = [*around.sightings, *of_other_kinds(around), *_remembered(run, around)]
    try:
        return Seen([*known, *_in_the_ledger(run, around, known)], around, has_ledger=True)
    except ledger.Unavailable:
        return Seen(known, around, has_ledger=False)


def of_other_kinds(around: Around) -> list[Sighting]:
    """What the neighbours of other kinds have scored. A corpus is slow to read, so any in the ledger is left to it."""
    found = []
    for name, run in around.of_other_kinds.items():
        stages = {stage_of(attempt) for attempt in run.events.attempts() if attempt.saved or attempt.published}
        with suppress(ledger.Unavailable):
            stages -= ledger.stages_of(run.id)
        if stages and run.registration.kind in STUDY_KINDS:
            try:
                found += sightings(STUDY_KINDS[run.registration.kind], run, name)
            except (ResultError, Refusal, KeyError):
                around.damaged.append(name)
    return found


def _remembered(run: Draft[D], around: Around) -> Iterator[Sighting]:
    """The looks that are written in the lineage of this run, or of any run around it."""
    names = {(sighting.run, sighting.model): sighting.name for sighting in around.sightings}
    for files in (run.files, *(other.frozen for other in around.runs)):
        if lineage := Lineage.from_files(files):
            for sighting in lineage.remembered(around.ids):
                name = names.get((sighting.run, sighting.model), sighting.name)  # so that each run has one name
                yield sighting.model_copy(update={"name": name})


def _in_the_ledger(run: Draft[D], around: Around, known: list[Sighting]) -> Iterator[Sighting]:
    """The looks that neither this run's own history nor a run that is still at hand tells of."""
    families = known_by(run.kind, run.design)
    prompts, sentences = run.kind.prompts(run.design), run.kind.sentences(run.design)
    for look, stages in ledger.looks_at(keys_of(families)).items():
        by_stage = {
            stage: keys
            for stage, keys in stages.items()
            if not (_is_by(run, look, stage, keys) or any(_tells_of(each, look, stage, keys) for each in known))
        }
        if not by_stage:
            continue
        scored = set().union(*by_stage.values())
        patched = set().union(*(keys for stage, keys in by_stage.items() if stage not in WITHOUT_PATCHES))
        # In format 3, `surprisal` noted only the sentences that it patched, and not their prompts.
        patched.update(keys_of({name: prompts[name] for name in having(sentences, by_stage.get("patches", set()))}))
        in_development = set().union(*(keys for stage, keys in by_stage.items() if stage in _OF_DEVELOPMENT))
        yield Sighting(
            **dict(look),
            name=_name(look, around, is_of_sentences=scored <= keys_of(sentences)),
            model=_model_name(look.revision, run, around),
            families={name: sorted(scored.intersection(families[name])) for name in having(families, scored)},
            patched=[COMMANDS[stage] for stage in by_stage if stage in COMMANDS],
            recipients=sorted(patched & keys_of(prompts)),
            in_development=having(families, in_development),
            failed_gate=FAILED_GATE in by_stage,
        )


def _name(look: ledger.Look, around: Around, is_of_sentences: bool) -> str:
    """What a sentence calls the run, or the function, that took a look."""
    if not look.run:
        return f"`study.{'word_surprisal' if is_of_sentences else 'patch'}` on {look.day}"
    at_hand = (name for name, run in around.of_other_kinds.items() if run.id == look.run)
    return next(at_hand, f"{look.run[:8]} of {look.day} (not at hand)")


def _model_name(revision: str, run: Draft[D], around: Around) -> str:
    """The name of the model of a revision, which the ledger does not keep: from a run at hand, or the Hub's cache."""
    from huggingface_hub import constants

    others = [*around.runs, *around.of_other_kinds.values()]
    for registration in (run.registration, *(other.registration for other in others)):
        for model in registration.models:
            if model.revision == revision:
                return model.name
    short_revision = revision.rpartition(":")[2][:8]  # without a prefix such as sha256: or memory:
    for snapshot in Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*"):
        if snapshot.name == revision:
            return snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    where = "in a folder or in memory" if ":" in revision else "from the Hub"
    return f"a model {where} that is not at hand (revision {short_revision})"


def _is_by(run: Draft[D], look: ledger.Look, stage: str, scored: set[str]) -> bool:
    """Whether a stage of a look, which scored these keys, is this run's.

    The id is not enough: a copy of the run has it too, and may have gone on to search, or to confirm at another site.
    """
    assert run.kind.gated
    if not isinstance(run, Opened) or look.run != run.folder.id:
        return False
    if stage in COMMANDS:
        return any(search_command(attempt) == COMMANDS[stage] for attempt in run.folder.events.attempts())
    held_back = keys_of(run.kind.gated.families(run.design, "confirmation"))
    if stage == "confirmation" or (stage in (EARLIER, EARLIER_UNPATCHED) and scored & held_back):
        return any(look.study == look_by(run.kind, run.design, run.folder, model).study for model in run.ladder)
    return True


def _tells_of(sighting: Sighting, look: ledger.Look, stage: str, keys: set[str]) -> bool:
    """Whether a sighting already says all that the ledger does about this stage of a look, which scored these keys."""
    if (sighting.run, sighting.revision) != (look.run, look.revision):
        return False
    if stage in COMMANDS and COMMANDS[stage] not in sighting.patched:
        return False
    if stage == FAILED_GATE and not sighting.failed_gate:
        return False
    return keys <= sighting.keys and (stage != "confirmation" or look.study == sighting.study)
