"""Which families other runs have scored, on which model and under which study."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from patchstudy.analysis.runs.history import Attempt, Observed, Published
from patchstudy.analysis.runs.registration import Registration
from patchstudy.analysis.stamps import FITS
from patchstudy.study.inputs.settings import Settings
from patchstudy.study.inputs.split import SIDES
from patchstudy.study.measure.models import Model

from ..folder.run_folder import RunFolder
from ..folder.source import digest
from ..kind import D, Families, Kind
from .ledger import Look

# Settings in which two runs of the same study may differ. `study_key` adds the patches as they resolve.
_INCIDENTAL = (
    "name",
    "question",
    "time_limit_minutes",
    "models",
    "precision",
    "text",
    "tolerances",
    "site",
    "sites",
    "subspace",
    "edit",
    "dose",
    "to",
    "circuit",
    "steps",
    "directions_file",
)
# The stages that search the development families, and the command of each.
COMMANDS = {"exploration": "explore", "map": "map", "circuit": "circuit"}


class Sighting(Look, frozen=True):
    """A look, with what it saw and the names by which a sentence tells of it."""

    name: str  # of the run's folder
    model: str
    families: Families
    patched: list[str] = Field(default_factory=list)  # the commands that patched its development families
    recipients: list[str] = Field(default_factory=list)  # the keys of the prompts that it patched
    in_development: list[str] = Field(default_factory=list)  # the names of those that were its development families
    failed_gate: bool = False

    @property
    def keys(self) -> set[str]:
        return keys_of(self.families)

    @property
    def subject(self) -> str:
        """Who looked, as the subject of a sentence. A look through `study.patch` has no run."""
        return f"the run {self.name}" if self.run else self.name


def keys_of(families: Families) -> set[str]:
    """The keys of all these families together."""
    return {key for keys in families.values() for key in keys}


def having(families: Families, keys: set[str]) -> list[str]:
    """The names of the families that have any of these keys."""
    return [name for name, own in families.items() if not keys.isdisjoint(own)]


def together(*several: Families) -> Families:
    """Each family of any of these, with all its keys."""
    found: Families = {}
    for families in several:
        for name, keys in families.items():
            found[name] = [*found.get(name, ()), *keys]
    return found


def of_every_side(kind: Kind[D], design: D) -> Families:
    """A gated design's families, with their own keys."""
    assert kind.gated
    return together(*(kind.gated.families(design, side) for side in ("train", *SIDES)))


def all_keys(kind: Kind[D], design: D) -> Families:
    """Every family of a design, or else every text, with all the keys by which another study may know it was scored."""
    if kind.gated:
        return together(of_every_side(kind, design), kind.prompts(design))
    return together(kind.prompts(design), kind.sentences(design))


def what_is_tested(study: Settings) -> dict[str, Any]:
    """A study's settings, without those that leave it the same study."""
    return {key: value for key, value in study.flat().items() if key.split(".")[0] not in _INCIDENTAL}


def what_was_chosen(registration: Registration) -> dict[str, Any]:
    """A run's frozen choices that bear on what it tests.

    The materials show whatever difference the text rule made, and a study in another precision is the same study.
    """
    return {name: value for name, value in registration.choices.items() if name not in ("text", "precision")}


def study_key(kind: Kind[D], design: D, registration: Registration, blocks: int | None) -> str:
    """Hash what a run tests. It is the same for the same study at the same site, whatever the runs are called."""
    assert kind.gated
    settings = what_is_tested(design.study)
    sides = [sorted(kind.gated.families(design, side)) for side in SIDES]
    return digest([settings, design.materials, what_was_chosen(registration), sides, kind.gated.site(design, blocks)])


def observed(run: RunFolder, model: str) -> Observed | None:
    """What the run's first stage last observed of this model, such as its weights and its number of blocks."""
    attempts = run.events.attempts()
    for attempt in reversed(attempts):
        if attempt.stage == attempts[0].stage and attempt.model == model and attempt.observed:
            return attempt.observed
    return None


def look_by(kind: Kind[D], design: D, run: RunFolder, model: Model) -> Look:
    """The look that a run takes on this model, with this design."""
    first = observed(run, model.name)
    study = study_key(kind, design, run.registration, first.blocks if first else None) if kind.gated else kind.name
    weights = first.weights if first else None
    return Look(run=run.id, study=study, revision=model.source.revision, weights=weights, rehearsal=model.is_rehearsal)


def stage_of(attempt: Attempt) -> str:
    """The stage that an attempt is at, such as `map` for map-2."""
    return attempt.stage.split("-")[0]


def search_command(attempt: Attempt) -> str | None:
    """The command of an attempt at a map or an exploration, such as `map` for map-2. None for any other stage."""
    return COMMANDS.get(stage_of(attempt))


def search_commands_used(run: RunFolder, model: str) -> list[str]:
    """The commands with which the run has patched its development families on this model."""
    attempts = [attempt for attempt in run.events.attempts() if attempt.model == model]
    used = {search_command(attempt) for attempt in attempts if has_scored(run, attempt)}
    return [command for command in COMMANDS.values() if command in used]


def has_scored(run: RunFolder, attempt: Attempt) -> bool:
    """Whether an attempt saved a score of any family."""
    return _has_scored_all(run, attempt) or bool(saved_families(attempt))


def saved_families(attempt: Attempt) -> set[str]:
    """The families that an attempt's saved parts name."""
    return {family for event in attempt.saved for family in event.families or ()}


def _has_scored_all(run: RunFolder, attempt: Attempt) -> bool:
    """Whether an attempt counts as having scored every family of its stage."""
    has_unnamed_parts = any(event.families is None for event in attempt.saved)  # format 1 does not name them
    has_unrecorded_result = attempt.stage not in run.results and (run.path / f"{attempt.stage}.nc").exists()
    return bool(attempt.published) or has_unnamed_parts or has_unrecorded_result


def _scored_by(run: RunFolder, attempt: Attempt, sides: dict[str, list[str]]) -> list[str]:
    """The names of the families that one attempt scored, given those on each side of the split."""
    names = sides["confirmation" if attempt.stage == "confirmation" else "development"]
    if attempt.stage.startswith(FITS):  # a fit's saved parts name every family that it has used
        names = names + sides["train"]
    elif _has_scored_all(run, attempt):
        return names
    saved = saved_families(attempt)
    return [name for name in names if name in saved]


def sightings(kind: Kind[D], run: RunFolder, called: str | None = None) -> list[Sighting]:
    """Read from a run's history what it has scored: a sighting for each model on which it scored anything.

    `called` is the run's name in sentences, if that is not its folder's.
    """
    design = run.design(kind)
    keys = all_keys(kind, design)
    sides = {side: [*kind.gated.families(design, side)] for side in ("train", *SIDES)} if kind.gated else {}
    found = []
    for model in run.ladder:
        looks = []  # the stage, the request and the families of each
        for attempt in run.events.attempts():
            if attempt.model == model.name:
                every_text = [*keys] if attempt.saved or attempt.published else []
                names = _scored_by(run, attempt, sides) if kind.gated else every_text
                looks.append((stage_of(attempt), attempt.started.request or {}, names))
        if "confirmation" in run.unrecorded(kind):  # its history was cut short, so any of its models may have run
            looks.append(("confirmation", {"sites": "unknown"}, sides["confirmation"]))
        scored = dict.fromkeys(name for _, _, names in looks for name in names)
        if not scored:
            continue

        recipients: Families = {}
        for stage, request, names in looks:
            patched = kind.recipients(design, stage, request) if names else {}
            recipients = together(recipients, {name: patched[name] for name in names if name in patched})
        look = dict(look_by(kind, design, run, model), day=[*run.events][-1].time[:10])
        if run.altered_inputs():
            look["study"] = "unknown"
        gates = run.events.of(Published, "development")
        found.append(
            Sighting(
                **look,
                name=called or run.path.name,
                model=model.name,
                families={name: sorted({*keys[name], *recipients.get(name, ())}) for name in scored},
                patched=search_commands_used(run, model.name),
                recipients=sorted(keys_of(recipients)),
                in_development=[name for name in sides.get("development", ()) if name in scored],
                failed_gate=any(event.model == model.name and event.passed is False for event in gates),
            )
        )
    return found
