"""The rules of evidence, for every kind of study that has a gate. docs/runs.md states them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from patchstudy.analysis.history import Judged, Published

from ..measure.models import Model
from .folder import RunFolder
from .kind import D, Stage
from .lineage import Lineage
from .sightings import Sighting, look_around, scored, study_key
from .start import Draft, Opened

_MOST_NAMED = 12


@dataclass
class Verdict:
    against: list[str] = field(default_factory=list)  # any one of these makes a confirmation exploratory
    disclosed: list[str] = field(default_factory=list)


def weigh(run: Draft[D], model: Model, weights: str | None, judged: Collection[str] = ()) -> Verdict:
    """What other runs' scores mean for a confirmation on this model, leaving out the families already `judged`."""
    assert run.kind.gated
    families = run.kind.gated.families(run.design, "confirmation")
    families = {name: keys for name, keys in families.items() if name not in judged}
    ancestors, study = set(run.registration.ancestors.values()), study_key(run.kind, run.design, run.registration)
    around, verdict = look_around(run.kind, run.path, run.registration.ancestors), Verdict()
    found = {other.id for other in around.runs}
    lineages = [Lineage.among(files) for files in (run.files, *(other.frozen for other in around.runs))]
    seen = [*around.sightings, *(each for lineage in filter(None, lineages) for each in lineage.remembered(found))]
    weights = weights or next((s.weights for s in seen if s.weights and s.revision == model.source.revision), None)
    for sighting in seen:
        is_ancestor = sighting.run in ancestors
        names = _shared(families, sighting, by_name=is_ancestor)
        if not names or (sighting.rehearsal and not model.is_rehearsal):
            continue
        same_model = sighting.revision == model.source.revision or (weights and sighting.weights == weights)
        earlier = f"Confirmation families already seen by an earlier study: {names}"
        if is_ancestor:
            verdict.against.append(f"{earlier} (its ancestor, the run {sighting.name})")
        elif same_model and sighting.study != study:
            verdict.against.append(f"{earlier} (the run {sighting.name}, on this model, with another study or site)")
        elif same_model:
            verdict.disclosed.append(
                f"The run {sighting.name} scored these families for the same study and site: {names}"
            )
        else:
            verdict.disclosed.append(f"The run {sighting.name} scored these families on {sighting.model}: {names}")
    if ancestors - found:
        verdict.disclosed.append("An ancestor could not be found, so what it scored after the amendment is unknown")
    verdict.disclosed += [
        f"The run {name} could not be read, so what it scored is unknown" for name in around.unreadable
    ]
    return Verdict([*dict.fromkeys(verdict.against)], [*dict.fromkeys(verdict.disclosed)])


def _shared(families: dict[str, list[str]], sighting: Sighting, by_name: bool) -> str:
    """A family is the same by its content and, within a lineage, by its name too."""
    keys = {key for own in sighting.families.values() for key in own}
    names = {name.casefold() for name in sighting.families} if by_name else set()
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
    verdict = weigh(run, model, _weights(folder, model), judged)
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


def _weights(folder: RunFolder, model: Model) -> str | None:
    attempts = [each for each in folder.events.attempts() if each.model == model.name]
    return next((each.observed.weights for each in attempts if each.observed and each.observed.weights), None)


def _with_history(folder: RunFolder, verdict: Verdict) -> Verdict:
    """Add this run's own looks at the development families, and what its earlier verdicts found."""
    looked = {each.stage.split("-")[0] for each in folder.events.attempts() if scored(folder, each) != set()}
    commands = [command for stage, command in {"exploration": "explore", "map": "map"}.items() if stage in looked]
    own = [f"An earlier `{command}` patched the development families" for command in commands]
    earlier = folder.events.of(Judged)
    against = [*(line for event in earlier for line in event.against), *verdict.against]
    disclosed = [*own, *(line for event in earlier for line in event.disclosed), *verdict.disclosed]
    return Verdict([*dict.fromkeys(against)], [*dict.fromkeys(disclosed)])


def forecast(run: Draft[D], model: Model) -> str:
    """One sentence: the stamp that a confirmation on this model would get, and why."""
    opening = f"After a passed gate, a confirmation on {model.name} would be stamped"
    if not isinstance(run, Opened):
        return _sentence(opening, weigh(run, model, None), model)
    folder = run.folder
    gates = {event.model: event.passed for event in folder.events.of(Published, "development")}
    if gates.get(model.name) and folder.events.finished("confirmation"):
        return f"The confirmation on {model.name} has run, and is stamped {folder['confirmation'].attrs['evidence']}."
    if model.name in gates:
        opening = (
            f"{'A' if gates[model.name] else 'Had the gate passed, a'} confirmation on {model.name} would be stamped"
        )
    verdict = _with_history(folder, weigh(run, model, _weights(folder, model), already_judged(folder)))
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
        f"{opening} confirmatory{', as a dry run' * model.is_rehearsal}, since no ancestor, and no other study of this "
        f"model beside it, has scored its families{'; it would disclose that ' * bool(verdict.disclosed)}"
        f"{joined(verdict.disclosed)}."
    )
