"""preregistration.md: a frozen study in words, written once and before any inference."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from patchstudy.analysis import Run, stamps
from patchstudy.analysis.reports import provenance
from patchstudy.analysis.reports.answer import question
from patchstudy.analysis.runs.history import Registered
from patchstudy.analysis.runs.run import PREREGISTRATION, sha256
from patchstudy.analysis.stats import hypotheses
from patchstudy.analysis.wording.markup import markdown
from patchstudy.analysis.wording.parts import Bullets, Heading, Part, Table
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.split import SIDES

from ..evidence import looks, rules
from ..folder import storage
from ..folder.opened import Draft, Opened
from ..kind import D, Stage
from . import start


def planned(draft: Draft[D]) -> list[Stage[D]]:
    """The confirmation, if the study file gives its sites."""
    assert draft.kind.gated
    stages = [draft.kind.gated.confirmation(draft.design)] if draft.kind.gated.site(draft.design, None) else []
    return [*stages, *(stage.fit for stage in stages if stage.fit)]


def register(draft: Draft[D]) -> Run:
    if isinstance(draft, Opened):
        _require_unused(draft)
    run = start.commit(draft, planned(draft), runs_here=False)
    with run.folder.locked():
        _require_unused(run)
        if not run.folder.preregistration:
            text = markdown(_document(run), f"Preregistration: {run.registration.protocol}").encode()
            _require_no_other(run)
            storage.write(run.path / "frozen" / PREREGISTRATION, text)
            storage.write(run.path / PREREGISTRATION, text)
            run.folder.append(Registered(sha256=sha256(text)))
    return Run(run.path, outlook=rules.forecast(run, run.ladder[0]))


def _require_no_other(run: Opened[D]) -> None:
    """One that matches the frozen copy is ours, left by a kill before its event."""
    path, copy = run.path / PREREGISTRATION, run.path / "frozen" / PREREGISTRATION
    if storage.is_taken(path) and not (copy.is_file() and storage.as_hashed(path, sha256(copy.read_bytes()))):
        raise Refusal(f"{path} is a file of yours, which registering would replace. Move it.")


def _require_unused(run: Opened[D]) -> None:
    if run.folder.events.attempts() and not run.folder.preregistration:
        raise Refusal(
            f"{run.path} has already used a model, so it is too late to register it. Register in a new folder beside "
            "it, with --run: the preregistration will say what has been scored."
        )


def _document(run: Opened[D]) -> Iterator[Part]:
    assert run.kind.gated
    frozen, gated, design = run.registration, run.kind.gated, run.design
    blocks = {model.name: model.checkpoint().blocks for model in run.ladder}
    yield f"Frozen on {frozen.created} by patchstudy, before this run used any model."
    yield from (Heading("Question"), question(frozen), Heading("Hypotheses"))
    if stated := design.study.stated:
        yield from (*provenance.hypotheses(frozen), hypotheses.rule(len(stated), gated.is_studentised(design)))
    else:
        yield "None gets a verdict. Every contrast will be reported as an estimate, with its interval."
    yield Heading("Data collected so far")
    yield from _seen(run)
    yield Heading("Models")
    rows = [(model.name, model.revision, blocks[model.name]) for model in frozen.models]
    ladder = ". Each is tried only if the one before fails the gate" * (len(rows) > 1)
    yield Table("models", f"The models{ladder}", pd.DataFrame(rows, columns=["model", "revision", "blocks"]))
    yield (
        f"Scores are computed in float32 by the {frozen.settings.get('engine', 'tree')} engine. "
        "A result below that precision is stamped exploratory."
    )
    yield from gated.plan(design, blocks)
    yield from provenance.design(frozen)
    yield Heading("Split")
    for side in SIDES:
        names = sorted(gated.families(design, side))
        yield f"The {len(names)} {side} families: {', '.join(names)}."
    yield "The sample is fixed: every confirmation family is scored once, and none is excluded."
    yield from (Heading("Planned power"), *_power(run))
    if frozen.deviations:
        yield from (
            Heading("Deviations and amendments"),
            Bullets("", [text for each in frozen.disclosed for text in each.in_full]),
        )
        yield from provenance.amendments(frozen)
    yield from (Heading("Hashes"), provenance.hashes(run.folder))
    yield "The files themselves are in the run's folder, under frozen/. Every result will carry this document's SHA256."


def _seen(run: Opened[D]) -> Iterator[Part]:
    assert run.kind.gated
    sides = {side: run.kind.gated.families(run.design, side) for side in SIDES}
    lines = []
    for sighting in looks.seen_of(run).sightings:
        keys, subject = sighting.keys, sighting.subject[0].upper() + sighting.subject[1:]
        counts = {side: sum(not keys.isdisjoint(own) for own in sides[side].values()) for side in SIDES}
        if scored := [f"{count} of the {side} families" for side, count in counts.items() if count]:
            patched = f", with {listed(sighting.patched)}" * bool(sighting.patched)
            lines.append(f"{subject} scored {listed(scored)} on {sighting.model}{patched}.")
    if lines:
        yield Bullets(
            "This run has scored nothing. These have, by its lineage, its neighbours and the ledger:",
            [*dict.fromkeys(lines)],
        )
    else:
        yield "No look at any of these families was found in this run's lineage, its neighbours or the ledger."
    yield from (rules.forecast(run, model) for model in run.ladder)


def _power(run: Opened[D]) -> Iterator[Part]:
    from patchstudy.analysis.stats.power import detectable

    assert run.kind.gated
    gated, stated = run.kind.gated, run.design.study.stated
    studentised = gated.is_studentised(run.design)
    if not stated:
        count = gated.families_with(run.design, stamps.ALL)
        yield (
            f"With {count} confirmation families, a 95% {'' if studentised else 't '}interval excludes zero 80% of "
            f"the time for an effect of {detectable(count, 0.95, studentised):.2f} standard deviations "
            "between families."
        )
        return
    rows = []
    for name, own in stated.items():
        count = gated.families_with(run.design, own["contrast"])
        size = detectable(count, hypotheses.level(len(stated)), studentised)
        rows.append((name, count, size, (own["smallest_effect"] or float("nan")) / size))
    table = pd.DataFrame(rows, columns=["hypothesis", "families", "effect in SDs", "largest SD (nats)"])
    caption = (
        "The effect for which each corrected interval excludes zero 80% of the time, in standard deviations between "
        "families. Where there is a smallest effect of interest, it has that power up to the SD given."
    )
    yield Table("power", caption, table.dropna(axis="columns", how="all"), digits=2)
