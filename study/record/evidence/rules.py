"""The rules of evidence, for every kind of study that has a gate. docs/runs.md states them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from patchstudy.analysis import deviations, stamps
from patchstudy.analysis.deviations import Code, Deviation, Severity, note
from patchstudy.analysis.runs.history import Judged, Published, same_weights
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.measure.models import LoadedModel, Model

from ..folder.opened import Draft, Opened
from ..folder.run_folder import RunFolder
from ..kind import D, Stage
from . import ledger, looks, searches
from .sightings import Families, Sighting, keys_of, observed, saved_families, study_key

_MOST_NAMED = 12


@dataclass(frozen=True)
class Verdict:
    """What earlier looks mean for a confirmation."""

    findings: list[Deviation]
    has_searched: bool  # another run or a notebook has patched the development families


@dataclass(frozen=True)
class _Test:
    """The confirmation that earlier looks are weighed against."""

    families: Families
    development: Families
    ancestors: set[str]  # their ids
    revision: str
    weights: str | None  # their checksum, if it is known
    study_keys: set[str]  # with the site as it is written, and as it resolves in this model

    def has_model_of(self, sighting: Sighting) -> bool:
        return sighting.revision == self.revision or same_weights(self.weights, sighting.weights)


def weigh(run: Draft[D], model: Model, judged: Collection[str] = ()) -> Verdict:
    """Weigh every earlier look against a confirmation on this model, leaving out the families already `judged`."""
    assert run.kind.gated
    seen = looks.seen_of(run)
    weights, blocks = _identity(run, model, seen.sightings)
    held_back = run.kind.gated.families(run.design, "confirmation")
    test = _Test(
        families={name: keys for name, keys in held_back.items() if name not in judged},
        development=run.kind.gated.families(run.design, "development"),
        ancestors=set(run.registration.ancestors.values()),
        revision=model.source.revision,
        weights=weights,
        study_keys={study_key(run.kind, run.design, run.registration, count) for count in (blocks, None)},
    )
    findings = []
    has_searched = False
    if names := _shared(test.families, test.development):
        text = f"Confirmation families that the gate scores under another name: {names}"
        findings.append(Deviation(Code.SECOND_LOOK, text))
    for sighting in seen.sightings:
        if model.is_rehearsal or not sighting.rehearsal:  # a dry run uses up nothing for a real model
            searched = [*_searches(test, sighting)]
            has_searched = has_searched or bool(searched)
            findings += [*searched, *_scores(test, sighting)]
    if read := looks.read_as_sentences(run, model):
        named = listed(read, _MOST_NAMED)
        findings.append(note(f"`surprisal` has scored these families' sentences on this model: {named}"))
    findings += map(note, _unknown(seen, test.ancestors))
    return Verdict(_in_order(findings), has_searched)


def _searches(test: _Test, sighting: Sighting) -> Iterator[Deviation]:
    """Disclose an earlier look that patched the development families."""
    if sighting.run in test.ancestors:
        for command in sighting.patched:
            yield note(f"An ancestor's `{command}` patched its development families")
        return
    has_patched = sighting.patched or not sighting.run  # a notebook's look has no run, and always patches
    if has_patched and test.has_model_of(sighting) and _shared(test.development, sighting.families):
        commands = f", with {listed([f'`{command}`' for command in sighting.patched])}" if sighting.patched else ""
        yield note(f"The development families were patched before by {sighting.subject}{commands}")


def _scores(test: _Test, sighting: Sighting) -> Iterator[Deviation]:
    """Judge an earlier look that scored any of the confirmation families."""
    is_ancestor = sighting.run in test.ancestors
    subject = sighting.subject
    names = _shared(test.families, sighting.families, by_name=is_ancestor)
    if not names:
        return
    seen_before = f"Confirmation families already seen by an earlier study: {names}"
    scored = f"{subject[0].upper()}{subject[1:]} scored these families"
    if is_ancestor:
        yield Deviation(Code.SECOND_LOOK, f"{seen_before} (its ancestor, {subject})")
    elif not test.has_model_of(sighting):
        doubt = "" if test.weights and sighting.weights else ", whose weights could not be compared with this model's"
        yield Deviation(Code.SCORED_ELSEWHERE, f"{scored} on {sighting.model}{doubt}: {names}")
    elif sighting.study in test.study_keys:
        yield Deviation(Code.SCORED_ELSEWHERE, f"{scored} for the same study and site: {names}")
    else:
        yield Deviation(Code.SECOND_LOOK, f"{seen_before} ({subject}, on this model, with another study or site)")


def _unknown(seen: looks.Seen, ancestors: set[str]) -> Iterator[str]:
    """Say what could not be searched."""
    if not seen.has_ledger:
        yield ledger.UNREADABLE
    if ancestors - seen.around.ids:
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
    if not gate and (loaded := LoadedModel.find(model, run.options, None)):
        return loaded.backend.fingerprint(), blocks
    checksums = (each.weights for each in seen if each.weights and each.revision == model.source.revision)
    return next(checksums, None), blocks


def _shared(families: Families, seen: Families, by_name: bool = False) -> str:
    """List those of the families that are among the ones seen: by their keys or, if asked, by their names too."""
    seen_keys = keys_of(seen)
    seen_names = {name.casefold() for name in seen} if by_name else set()
    shared = [name for name, keys in families.items() if name.casefold() in seen_names or seen_keys.intersection(keys)]
    more = f" and {len(shared) - _MOST_NAMED} more" if len(shared) > _MOST_NAMED else ""
    return ", ".join(shared[:_MOST_NAMED]) + more


def _in_order(findings: list[Deviation]) -> list[Deviation]:
    """Keep each finding once, and put those that spoil the stamp last."""
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity is Severity.SPOILS)


def _parted(findings: list[Deviation]) -> tuple[list[Deviation], list[Deviation]]:
    """Part the findings that spoil the stamp from the rest."""
    against = [finding for finding in findings if finding.severity is Severity.SPOILS]
    return against, [finding for finding in findings if finding not in against]


def already_judged(folder: RunFolder) -> set[str]:
    """Families that this run's confirmation has saved under a verdict. A later look cannot undo their test."""
    attempts = [each for each in folder.events.attempts() if each.stage == "confirmation" and each.judged]
    return {family for attempt in attempts for family in saved_families(attempt)}


def judge(run: Opened[D], stage: Stage[D], model: Model, judged: Collection[str]) -> list[Deviation]:
    """The deviations that the rules add to a stage's stamp. A confirmation's verdict is written to the history."""
    if stage.evidence != "confirmatory":
        return list(stage.deviations)
    folder = run.folder
    verdict = weigh(run, model, judged)
    earlier = folder.events.attempts()[-1].judged
    if not earlier or earlier[-1].findings != verdict.findings:
        against, disclosed = _parted(verdict.findings)
        event = Judged(
            stage=stage.name,
            against=deviations.texts(against),
            disclosed=deviations.texts(disclosed),
            disclosed_codes=deviations.codes(disclosed),
        )
        folder.append(event)
    chosen = searches.how_chosen(run, has_searched=verdict.has_searched or searches.has_searched_first(folder))
    return [*stage.deviations, *chosen, *_with_history(folder, [])]


def _with_history(folder: RunFolder, findings: list[Deviation]) -> list[Deviation]:
    """Add this run's searches of the development families, and what its earlier verdicts found."""
    earlier = [finding for event in folder.events.of(Judged) for finding in event.findings]
    return _in_order([*searches.of_run(folder), *earlier, *findings])


def forecast(run: Draft[D], model: Model) -> str:
    """One sentence: the stamp that a confirmation on this model would get, and why."""
    assert run.kind.gated
    if run.kind.gated.families_with(run.design, stamps.ALL) < 2:
        return "This study cannot be confirmed, since it holds back fewer than two families. It can be explored."
    subject = "After a passed gate, a confirmation"
    if not isinstance(run, Opened):
        return _sentence(subject, weigh(run, model).findings, model)
    folder = run.folder
    gates = {event.model: event.passed for event in folder.events.of(Published, "development")}
    if gates.get(model.name) and folder.events.finished("confirmation"):
        stamp = stamps.evidence(folder["confirmation"].attrs)
        return f"The confirmation on {model.name} has run, and is stamped {stamp}."
    if model.name in gates:
        subject = "A confirmation" if gates[model.name] else "Had the gate passed, a confirmation"
    findings = _with_history(folder, weigh(run, model, already_judged(folder)).findings)
    scored = [attempt for attempt in folder.events.attempts() if attempt.saved and attempt.model == model.name]
    if any(attempt.observed and attempt.observed.reduced for attempt in scored):
        findings.append(Deviation(Code.REDUCED_PRECISION, "It has run below the protocol's precision"))
    return _sentence(subject, findings, model)


def _sentence(subject: str, findings: list[Deviation], model: Model) -> str:
    """Say which stamp these findings would give, in a sentence that opens with `subject`."""

    def joined(some: list[Deviation]) -> str:
        return "; ".join(text[0].lower() + text[1:] for text in deviations.texts(some))

    opening = f"{subject} on {model.name} would be stamped"
    against, disclosed = _parted(findings)
    if against:
        return f"{opening} exploratory, for this reason: {joined(against)}."
    stamp = "confirmatory (a rehearsal)" if model.is_rehearsal else "confirmatory"
    reason = "no ancestor, and no other study or notebook on this model, is known to have scored its families"
    also = f"; it would disclose that {joined(disclosed)}" if disclosed else ""
    return f"{opening} {stamp}, since {reason}{also}."
