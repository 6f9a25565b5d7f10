"""The rules of evidence, for every kind of study that has a gate. docs/runs.md states them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from patchstudy.analysis import deviations, stamps
from patchstudy.analysis.deviations import Code, Deviation, Severity, note
from patchstudy.analysis.runs.history import Judged, Published, same_weights
from patchstudy.analysis.spec.hypothesis import BASELINE
from patchstudy.analysis.spec.subspace import ALL
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.inputs.keys import numbered
from patchstudy.study.measure.models import LoadedModel, Model

from ..folder.opened import Draft, Opened
from ..folder.run_folder import RunFolder
from ..kind import D, Families, Stage
from . import ledger, looks, searches
from .sightings import Sighting, having, keys_of, observed, saved_families, study_key, together

_MOST_NAMED, _MOST_ROWS = 12, 100  # families, and rows' numbers


@dataclass(frozen=True)
class Verdict:
    """What earlier looks mean for a confirmation."""

    findings: list[Deviation]
    has_searched: bool  # another run or a notebook has patched the development families
    is_provisional: bool  # some look was on a model that may yet prove to be this one
    moved: list[str]  # confirmation families that are spoiled because another run had them in development


@dataclass(frozen=True)
class _Test:
    """The confirmation that earlier looks are weighed against."""

    families: Families
    development: Families
    prompts: Families  # of the families on both sides
    sentences: Families  # of the confirmation families
    has_baseline: bool  # a hypothesis is about the unpatched scores
    ancestors: set[str]  # their ids
    model: str
    revision: str
    weights: str | None  # their checksum, if it is known
    study_keys: set[str]  # with the site as it is written, and as it resolves in this model

    def has_model_of(self, sighting: Sighting) -> bool:
        return sighting.revision == self.revision or same_weights(self.weights, sighting.weights)

    def prompts_in(self, families: Families) -> Families:
        return {name: self.prompts.get(name, []) for name in families}

    def seen_in(self, sighting: Sighting) -> list[str]:
        """The confirmation families of which a look has shown what the confirmation would.

        It has if it scored the same family, or patched any of its prompts in whatever table. If a hypothesis is about
        the unpatched scores, any score of its prompts or sentences shows that.
        """
        is_ancestor = sighting.run in self.ancestors
        shown = sighting.keys if self.has_baseline else {*sighting.recipients}
        if is_ancestor:  # a lineage may search a prompt that development shares, as a run itself may
            shown -= keys_of(self.prompts_in(self.development))
        found = {
            *_shared(self.families, sighting.families, by_name=is_ancestor),
            *having(together(self.prompts_in(self.families), self.sentences), shown),
        }
        return [name for name in self.families if name in found]


def weigh(run: Draft[D], model: Model, judged: Collection[str] = ()) -> Verdict:
    """Weigh every earlier look against a confirmation on this model, leaving out the families already `judged`."""
    assert run.kind.gated
    seen = looks.seen_of(run)
    weights, blocks = _identity(run, model, seen.sightings)
    held_back = run.kind.gated.families(run.design, "confirmation")
    test = _Test(
        families={name: keys for name, keys in held_back.items() if name not in judged},
        development=run.kind.gated.families(run.design, "development"),
        prompts=run.kind.prompts(run.design),
        sentences=run.kind.sentences(run.design),
        has_baseline=any(each.estimate == BASELINE for each in run.design.study.stated.values())
        or run.kind.gated.reads_margins(run.design),
        ancestors=set(run.registration.ancestors.values()),
        model=model.name,
        revision=model.source.revision,
        weights=weights,
        study_keys={study_key(run.kind, run.design, run.registration, count) for count in (blocks, None)},
    )
    findings = []
    has_searched = False
    moved: list[str] = []
    if names := _shared(test.families, test.development):
        text = f"Confirmation families that the gate scores under another name: {_named(names)}"
        findings.append(Deviation(Code.SECOND_LOOK, text))
    for sighting in seen.sightings:
        if sighting.rehearsal and not model.is_rehearsal:  # a dry run uses up nothing for a real model
            continue
        searched = [*_searches(test, sighting)]
        has_searched = has_searched or bool(searched)
        scored = [*_scores(test, sighting, len(held_back)), *_sentences(test, sighting), *_namesakes(test, sighting)]
        findings += [*searched, *scored]
        if deviations.spoil(scored):
            moved += _shared(test.families, {name: sighting.families[name] for name in sighting.in_development})
        is_of_these = _shared(held_back | test.development, sighting.families)
        if sighting.failed_gate and is_of_these and test.has_model_of(sighting):
            findings.append(_failed_gate(run, sighting, seen))
    findings += map(note, _unknown(seen, test.ancestors))
    is_provisional = not test.weights and any(
        each.weights and not test.has_model_of(each) and test.seen_in(each) for each in seen.sightings
    )
    return Verdict(_in_order(findings), has_searched, is_provisional, [*dict.fromkeys(moved)])


def _searches(test: _Test, sighting: Sighting) -> Iterator[Deviation]:
    """Disclose an earlier look that patched the development families."""
    if sighting.run in test.ancestors:
        for command in sighting.patched:
            yield note(f"An ancestor's `{command}` patched its development families")
        return
    has_searched = sighting.patched or not sighting.run  # a notebook's look has no run, and always patches
    has_searched_them = has_searched and _shared(test.development, sighting.families)
    has_patched_them = having(test.prompts_in(test.development), {*sighting.recipients})
    if test.has_model_of(sighting) and (has_searched_them or has_patched_them):
        commands = f", with {listed([f'`{command}`' for command in sighting.patched])}" if sighting.patched else ""
        yield note(f"The development families were patched before by {sighting.subject}{commands}")


def _scores(test: _Test, sighting: Sighting, count: int) -> Iterator[Deviation]:
    """Judge an earlier look at any of the confirmation families, of which there are `count`."""
    seen = test.seen_in(sighting)
    if not seen:
        return
    subject, names = sighting.subject, _named(seen)
    seen_before = f"Confirmation families already seen by an earlier study: {names}"
    scored = f"{subject[0].upper()}{subject[1:]} scored {len(seen)} of the {count} confirmation families"
    if sighting.run in test.ancestors:
        yield Deviation(Code.SECOND_LOOK, f"{seen_before} (its ancestor, {subject})")
    elif not test.has_model_of(sighting):
        doubt = "" if test.weights and sighting.weights else ", whose weights could not be compared with this model's"
        yield Deviation(Code.SCORED_ELSEWHERE, f"{scored} on {sighting.model}{doubt}: {names}")
    elif sighting.study in test.study_keys:
        yield Deviation(Code.SCORED_ELSEWHERE, f"{scored} on {test.model}, for the same study and site: {names}")
    else:
        yield Deviation(Code.SECOND_LOOK, f"{seen_before} ({subject}, on this model, {_how(test, sighting)})")


def _how(test: _Test, sighting: Sighting) -> str:
    """How a look by another study came to spoil the confirmation."""
    if _shared(test.families, sighting.families):
        return "with another study or site"
    if having(test.prompts_in(test.families), {*sighting.recipients}):
        return "which patched the same prompts"
    return "whose unpatched scores give away a `baseline` hypothesis"


def _sentences(test: _Test, sighting: Sighting) -> Iterator[Deviation]:
    """Disclose unpatched scores from `surprisal`, where they spoil nothing."""
    read = having(test.sentences, sighting.keys)
    if read and test.has_model_of(sighting) and not test.seen_in(sighting):
        yield note(f"`surprisal` has scored these families' sentences on this model: {_named(read)}")


def _namesakes(test: _Test, sighting: Sighting) -> Iterator[Deviation]:
    """Disclose that an ancestor scored other prompts under the same numbers. They may be new, or only reworded."""
    seen = test.seen_in(sighting)
    alike = [name for name in test.families if name in sighting.families and name not in seen]
    if alike and sighting.run in test.ancestors:
        yield note(f"An ancestor scored other prompts under the same numbers, and these count as new: {_named(alike)}")


def _failed_gate(run: Draft[D], sighting: Sighting, seen: looks.Seen) -> Deviation:
    """Warn that this model failed an earlier gate on some of these families, and say which rows have gone since."""
    assert run.kind.gated
    failed = f"Warning: this model failed an earlier gate on these materials, in {sighting.subject}"
    earlier = next((other for other in seen.around.runs if other.id == sighting.run), None)
    if earlier is None:
        return Deviation(Code.FAILED_GATE, f"{failed}. Without that run, nothing shows which rows have gone since")
    then, now = run.kind.gated.rows(earlier.design(run.kind)), run.kind.gated.rows(run.design)
    gone = [row for key, row in then.items() if key not in now]
    if not gone:
        return Deviation(Code.FAILED_GATE, f"{failed}. All its rows are still here")
    which = _named([*dict.fromkeys(row.family for row in gone)])
    if numbers := [str(row.number) for row in gone if row.number]:
        which += f" (row{'s' if len(numbers) > 1 else ''} {listed(numbers, _MOST_ROWS)})"
    return Deviation(
        Code.FAILED_GATE, f"{failed}. Of its {len(then)} rows, {len(gone)} went or changed since: in {which}"
    )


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


def _shared(families: Families, seen: Families, by_name: bool = False) -> list[str]:
    """Those of the families that are among the ones seen: by their keys or, if asked, by a name that is no number."""
    seen_keys = keys_of(seen)
    seen_names = {name.casefold() for name in seen.keys() - numbered({*families, *seen})} if by_name else set()
    return [name for name, keys in families.items() if name.casefold() in seen_names or seen_keys.intersection(keys)]


def _named(families: list[str]) -> str:
    more = f" and {len(families) - _MOST_NAMED} more" if len(families) > _MOST_NAMED else ""
    return ", ".join(families[:_MOST_NAMED]) + more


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
    """Say which stamp a confirmation on this model would get, and why."""
    assert run.kind.gated
    if run.kind.gated.families_with(run.design, ALL) < 2:
        return "This study cannot be confirmed, since it holds back fewer than two families. It can be explored."
    subject = "After a passed gate, a confirmation"
    if not isinstance(run, Opened):
        verdict = weigh(run, model)
        return _sentence(subject, verdict.findings, model) + _advice(verdict)
    folder = run.folder
    gates = {event.model: event.passed for event in folder.events.of(Published, "development")}
    if gates.get(model.name) and folder.events.finished("confirmation"):
        stamp = stamps.evidence(folder["confirmation"].attrs)
        return f"The confirmation on {model.name} has run, and is stamped {stamp}."
    if model.name in gates:
        subject = "A confirmation" if gates[model.name] else "Had the gate passed, a confirmation"
    verdict = weigh(run, model, already_judged(folder))
    findings = _with_history(folder, verdict.findings)
    scored = [attempt for attempt in folder.events.attempts() if attempt.saved and attempt.model == model.name]
    if any(attempt.observed and attempt.observed.reduced for attempt in scored):
        findings.append(Deviation(Code.REDUCED_PRECISION, "It has run below the protocol's precision"))
    return _sentence(subject, findings, model) + _advice(verdict)


def _advice(verdict: Verdict) -> str:
    """What to do about families that have crossed the split, or else whether the stamp may yet change."""
    if verdict.moved:  # as adding or deleting others can make them do
        return (
            f" These were development families there, and have crossed the split: {_named(verdict.moved)}. To keep "
            "them on their side, make your changes in a copy from `patchstudy amend RUN FOLDER --reason ...`, or mark "
            "them as development in a table's `split` column."
        )
    if verdict.is_provisional and not deviations.spoil(verdict.findings):
        return " If this model proves to be a copy of that one, the stamp may be exploratory: its gate will say."
    return ""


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
