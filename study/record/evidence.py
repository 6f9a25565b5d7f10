"""The rules of evidence, for every kind of study that has a gate. docs/runs.md states them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from patchstudy.analysis.history import Judged, Published
from patchstudy.analysis.stamps import evidence

from ..measure.models import LoadedModel, Model
from .folder import RunFolder
from .kind import D, Stage
from .lineage import Lineage
from .sightings import Sighting, look_around, observed, patched, study_key
from .start import Draft, Opened

_MOST_NAMED = 12


@dataclass
class Verdict:
    against: list[str] = field(default_factory=list)  # any one of these makes a confirmation exploratory
    disclosed: list[str] = field(default_factory=list)


def weigh(run: Draft[D], model: Model, judged: Collection[str] = ()) -> Verdict:
    """What other runs' scores mean for a confirmation on this model, leaving out the families already `judged`."""
    assert run.kind.gated
    families = run.kind.gated.families(run.design, "confirmation")
    families = {name: keys for name, keys in families.items() if name not in judged}
    ancestors = set(run.registration.ancestors.values())
    around, verdict = look_around(run.kind, run.path, run.registration.ancestors), Verdict()
    found = {other.id for other in around.runs}
    lineages = [Lineage.among(files) for files in (run.files, *(other.frozen for other in around.runs))]
    remembered = [each for lineage in filter(None, lineages) for each in lineage.remembered(found)]
    live = {(each.run, each.model): each.name for each in around.sightings}  # so that each run has one name
    seen = [*around.sightings, *(s.model_copy(update={"name": live.get((s.run, s.model), s.name)}) for s in remembered)]
    weights, blocks = _identity(run, model, seen)
    studies = {study_key(run.kind, run.design, run.registration, each) for each in (blocks, None)}
    if names := _shared(families, run.kind.gated.families(run.design, "development"), by_name=False):
        verdict.against.append(f"Confirmation families that the gate scores under another name: {names}")
    for sighting in seen:
        if sighting.rehearsal and not model.is_rehearsal:
            continue
        is_ancestor = sighting.run in ancestors
        if is_ancestor:
            verdict.disclosed += [
                f"An ancestor's `{each}` patched its development families" for each in sighting.patched
            ]
        if not (names := _shared(families, sighting.families, by_name=is_ancestor)):
            continue
        same_model = sighting.revision == model.source.revision or (weights and sighting.weights == weights)
        earlier, there = f"Confirmation families already seen by an earlier study: {names}", f"The run {sighting.name}"
        if is_ancestor:
            verdict.against.append(f"{earlier} (its ancestor, the run {sighting.name})")
        elif same_model and sighting.study not in studies:
            verdict.against.append(f"{earlier} (the run {sighting.name}, on this model, with another study or site)")
        elif same_model:
            verdict.disclosed.append(f"{there} scored these families for the same study and site: {names}")
        else:
            doubt = "" if weights and sighting.weights else ", whose weights could not be compared with this model's"
            verdict.disclosed.append(f"{there} scored these families on {sighting.model}{doubt}: {names}")
    if ancestors - found:
        verdict.disclosed.append("An ancestor could not be found, so what it scored after the amendment is unknown")
    if around.lost_amendments:
        verdict.disclosed.append("An amendment of this run could not be found, so what it scored is unknown")
    verdict.disclosed += [f"The run {name} is damaged, so what it scored is not known" for name in around.damaged]
    return Verdict([*dict.fromkeys(verdict.against)], [*dict.fromkeys(verdict.disclosed)])


def _identity(run: Draft[D], model: Model, seen: list[Sighting]) -> tuple[str | None, int | None]:
    """The checksum of a model's weights, if any run or notebook has loaded them here, and its number of blocks."""
    gate = observed(run.folder, model.name) if isinstance(run, Opened) else None
    if gate and gate.weights:
        return gate.weights, gate.blocks
    blocks = gate.blocks if gate else model.checkpoint().blocks
    if not gate and (loaded := LoadedModel.serving(model, run.options)):
        return loaded.backend.checksum(), blocks
    return next(
        (each.weights for each in seen if each.weights and each.revision == model.source.revision), None
    ), blocks


def _shared(families: dict[str, list[str]], seen: dict[str, list[str]], by_name: bool) -> str:
    """A family is the same by its content and, for an ancestor, by its name too."""
    keys = {key for own in seen.values() for key in own}
    names = {name.casefold() for name in seen} if by_name else set()
    shared = [name for name, own in families.items() if name.casefold() in names or not keys.isdisjoint(own)]
    return ", ".join(shared[:_MOST_NAMED]) + f" and {len(shared) - _MOST_NAMED} more" * (len(shared) > _MOST_NAMED)


def already_judged(folder: RunFolder) -> set[str]:
    """Families that this run's confirmation has saved under a verdict. A later look cannot undo their test."""
    attempts = [each for each in folder.events.attempts() if each.stage == "confirmation" and each.judged]
    return {family for attempt in attempts for event in attempt.saved for family in event.families or ()}


def judge(run: Opened[D], stage: Stage[D], model: Model, judged: Collection[str]) -> tuple[str, list[str]]:
    """The stamp, and the deviations that go with it. A confirmation's verdict is written to the history."""
    if stage.evidence != "confirmatory":
        return stage.evidence, list(stage.deviations)
    folder = run.folder
    verdict = weigh(run, model, judged)
    event = Judged(stage=stage.name, against=verdict.against, disclosed=verdict.disclosed)
    if [(e.against, e.disclosed) for e in folder.events.attempts()[-1].judged][-1:] != [
        (event.against, event.disclosed)
    ]:
        folder.append(event)
    verdict = _with_history(folder, Verdict())
    return "exploratory" if verdict.against else "confirmatory", [
        *stage.deviations,
        *verdict.disclosed,
        *verdict.against,
    ]


def _with_history(folder: RunFolder, verdict: Verdict) -> Verdict:
    """Add this run's own looks at the development families, and what its earlier verdicts found."""
    own = [f"An earlier `{command}` patched the development families" for command in patched(folder)]
    earlier = folder.events.of(Judged)
    against = [*(line for event in earlier for line in event.against), *verdict.against]
    disclosed = [*own, *(line for event in earlier for line in event.disclosed), *verdict.disclosed]
    return Verdict([*dict.fromkeys(against)], [*dict.fromkeys(disclosed)])


def forecast(run: Draft[D], model: Model) -> str:
    """One sentence: the stamp that a confirmation on this model would get, and why."""
    opening = f"After a passed gate, a confirmation on {model.name} would be stamped"
    if not isinstance(run, Opened):
        return _sentence(opening, weigh(run, model), model)
    folder = run.folder
    gates = {event.model: event.passed for event in folder.events.of(Published, "development")}
    if gates.get(model.name) and folder.events.finished("confirmation"):
        return f"The confirmation on {model.name} has run, and is stamped {evidence(folder['confirmation'].attrs)}."
    if model.name in gates:
        opening = (
            f"{'A' if gates[model.name] else 'Had the gate passed, a'} confirmation on {model.name} would be stamped"
        )
    verdict = _with_history(folder, weigh(run, model, already_judged(folder)))
    if any(
        each.observed.reduced
        for each in folder.events.attempts()
        if each.observed and each.saved and each.model == model.name
    ):
        verdict.against.append("It has run below the protocol's precision")
    return _sentence(opening, verdict, model)


def _sentence(opening: str, verdict: Verdict, model: Model) -> str:
    def joined(lines: list[str]) -> str:
        return "; ".join(line[0].lower() + line[1:] for line in lines)

    if verdict.against:
        return f"{opening} exploratory, for this reason: {joined(verdict.against)}."
    return (
        f"{opening} confirmatory{' (a rehearsal)' * model.is_rehearsal}, since no ancestor, and no other study of this "
        f"model beside it, has scored its families{'; it would disclose that ' * bool(verdict.disclosed)}"
        f"{joined(verdict.disclosed)}."
    )
