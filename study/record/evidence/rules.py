"""The rules of evidence, for every kind of study that has a gate. docs/runs.md states them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import xarray as xr

from patchstudy.analysis import stamps
from patchstudy.analysis.runs.history import Judged, Published
from patchstudy.analysis.wording.parts import map_size, what_is_patched
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.measure.models import LoadedModel, Model

from ..folder.opened import Draft, Opened
from ..folder.run_folder import RunFolder
from ..kind import D, Stage
from . import ledger, looks
from .sightings import COMMANDS, Sighting, observed, scored, study_key

_MOST_NAMED = 12


@dataclass
class Verdict:
    against: list[str] = field(default_factory=list)  # any one of these makes a confirmation exploratory
    disclosed: list[str] = field(default_factory=list)
    has_searched: bool = False  # another run or a notebook has patched the development families


def weigh(run: Draft[D], model: Model, judged: Collection[str] = ()) -> Verdict:
    """What earlier looks mean for a confirmation on this model, leaving out the families already `judged`."""
    assert run.kind.gated
    families = run.kind.gated.families(run.design, "confirmation")
    families = {name: keys for name, keys in families.items() if name not in judged}
    development = run.kind.gated.families(run.design, "development")
    ancestors, seen, verdict = set(run.registration.ancestors.values()), looks.seen_of(run), Verdict()
    weights, blocks = _identity(run, model, seen.sightings)
    studies = {study_key(run.kind, run.design, run.registration, each) for each in (blocks, None)}
    if names := _shared(families, development, by_name=False):
        verdict.against.append(f"Confirmation families that the gate scores under another name: {names}")
    for sighting in seen.sightings:
        if sighting.rehearsal and not model.is_rehearsal:
            continue
        is_ancestor, subject = sighting.run in ancestors, sighting.subject
        same_model = sighting.revision == model.source.revision or bool(weights and sighting.weights == weights)
        if is_ancestor:
            verdict.disclosed += [
                f"An ancestor's `{each}` patched its development families" for each in sighting.patched
            ]
            verdict.has_searched |= bool(sighting.patched)
        elif same_model and (sighting.patched or not sighting.run) and _shared(development, sighting.families, False):
            commands = f", with {listed([f'`{each}`' for each in sighting.patched])}" if sighting.patched else ""
            verdict.disclosed.append(f"The development families were patched before by {subject}{commands}")
            verdict.has_searched = True
        if not (names := _shared(families, sighting.families, by_name=is_ancestor)):
            continue
        earlier, there = (
            f"Confirmation families already seen by an earlier study: {names}",
            subject[0].upper() + subject[1:],
        )
        if is_ancestor:
            verdict.against.append(f"{earlier} (its ancestor, {subject})")
        elif same_model and sighting.study not in studies:
            verdict.against.append(f"{earlier} ({subject}, on this model, with another study or site)")
        elif same_model:
            verdict.disclosed.append(f"{there} scored these families for the same study and site: {names}")
        else:
            doubt = "" if weights and sighting.weights else ", whose weights could not be compared with this model's"
            verdict.disclosed.append(f"{there} scored these families on {sighting.model}{doubt}: {names}")
    if read := looks.read_as_sentences(run, model):
        verdict.disclosed.append(f"`surprisal` has scored these families' sentences on this model: {listed(read, 12)}")
    verdict.disclosed += _unknown(seen, ancestors)
    return Verdict([*dict.fromkeys(verdict.against)], [*dict.fromkeys(verdict.disclosed)], verdict.has_searched)


def _unknown(seen: looks.Seen, ancestors: set[str]) -> Iterator[str]:
    """What could not be searched."""
    if not seen.has_ledger:
        yield ledger.UNREADABLE
    if ancestors - {other.id for other in seen.around.runs}:
        yield "An ancestor could not be found, so anything that it scored on another machine since is unknown"
    if seen.around.lost_amendments:
        yield "An amendment of this run could not be found, so anything that it scored on another machine is unknown"
    for name in seen.around.damaged:
        yield f"The run {name} is damaged, so anything that it scored on another machine is unknown"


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
    chosen = _how_chosen(run, has_searched=verdict.has_searched or bool(_own_searches(folder)))
    verdict = _with_history(folder, Verdict())
    stamp = "exploratory" if verdict.against else "confirmatory"
    return stamp, [*stage.deviations, *chosen, *verdict.disclosed, *verdict.against]


def _how_chosen(run: Opened[D], has_searched: bool) -> list[str]:
    """A line for each thing that the confirmation tests, and that the study file did not say."""
    assert run.kind.gated
    how = "chosen after exploring" if has_searched else "given to `confirm` with no search on record"
    lines = []
    for each in run.kind.gated.unplanned(run.design):
        planned = f"; the study file names {each.planned}" if each.planned else ""
        lines.append(f"{each.subject} {how}, and frozen before this run scored any confirmation family{planned}")
    return lines


def _own_searches(folder: RunFolder) -> list[str]:
    """A line for each map and exploration of this run that saved a score: over which sites, and when."""
    lines = {}
    for attempt in folder.events.attempts():
        command = COMMANDS.get(attempt.stage.split("-")[0])
        if command and scored(folder, attempt) != set():
            sites = _sites_of(folder[attempt.stage]) if attempt.published else "without finishing"
            day = attempt.started.time[:10]
            lines[attempt.stage] = f"An earlier `{command}` patched the development families {sites}, on {day}"
    return [*lines.values()]


def _sites_of(result: xr.Dataset) -> str:
    within = f", with {subspace}" if (subspace := stamps.subspace(result.attrs)) else ""
    if "layer" not in result.dims:
        return f"at {stamps.site(result.attrs)}{within}"
    return f"at {map_size(result)} sites, each {what_is_patched(result)}"


def _with_history(folder: RunFolder, verdict: Verdict) -> Verdict:
    """Add this run's own looks at the development families, and what its earlier verdicts found."""
    own = _own_searches(folder)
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
        return (
            f"The confirmation on {model.name} has run, and is stamped {stamps.evidence(folder['confirmation'].attrs)}."
        )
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
    stamp = "confirmatory (a rehearsal)" if model.is_rehearsal else "confirmatory"
    reason = "no ancestor, and no other study or notebook on this model, is known to have scored its families"
    disclosed = f"; it would disclose that {joined(verdict.disclosed)}" if verdict.disclosed else ""
    return f"{opening} {stamp}, since {reason}{disclosed}."
