"""preregistration.md: a frozen study in words, written once and before any inference."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from patchstudy.analysis import Run
from patchstudy.analysis.reports import provenance
from patchstudy.analysis.reports.answer import question
from patchstudy.analysis.runs.history import Registered
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.runs.run import PREREGISTRATION, sha256
from patchstudy.analysis.spec.subspace import ALL
from patchstudy.analysis.stats import hypotheses
from patchstudy.analysis.wording.markup import markdown
from patchstudy.analysis.wording.parts import Bullets, Heading, Part, Table
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.split import SIDES

from ..evidence import looks, rules
from ..evidence.sightings import having
from ..folder import storage
from ..folder.opened import Draft, Opened
from ..kind import D, Families, Gated, Stage
from . import start


def planned(draft: Draft[D]) -> list[Stage[D]]:
    """The confirmation and any fits that it needs, if the study file says what it tests."""
    gated = draft.kind.gated
    assert gated
    if not gated.site(draft.design, None):
        return []
    confirmation = gated.confirmation(draft.design)
    return [confirmation, *confirmation.fits.values()]


def register(draft: Draft[D]) -> Run:
    """Freeze the run and write its preregistration, unless it has one. No weights are loaded."""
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
    """Refuse to replace a preregistration.md of the user's."""
    path = run.path / PREREGISTRATION
    if not storage.is_taken(path):
        return
    copy = run.path / "frozen" / PREREGISTRATION
    is_ours = copy.is_file() and storage.as_hashed(path, sha256(copy.read_bytes()))  # left by a kill before its event
    if not is_ours:
        raise Refusal(f"{path} is a file of yours, which registering would replace. Move it.")


def _require_unused(run: Opened[D]) -> None:
    """Refuse to register a run that has already used a model."""
    if run.folder.events.attempts() and not run.folder.preregistration:
        raise Refusal(
            f"{run.path} has already used a model, so it is too late to register it. Register in a new folder beside "
            "it, with --run: the preregistration will say what has been scored."
        )


def _document(run: Opened[D]) -> Iterator[Part]:
    """The preregistration, section by section."""
    gated = run.kind.gated
    assert gated
    frozen = run.registration
    blocks = {model.name: model.checkpoint().blocks for model in run.ladder}
    yield f"Frozen on {frozen.created} by patchstudy, before this run used any model."
    yield Heading("Question")
    yield question(frozen)
    yield from _hypotheses(run, gated)
    yield from _seen(run, gated)
    yield from _models(run, blocks)
    yield from gated.plan(run.design, blocks)
    yield from provenance.design(frozen)
    yield from _split(run, gated)
    yield from _power(run, gated)
    if frozen.deviations:
        yield Heading("Deviations and amendments")
        yield Bullets("", [text for deviation in frozen.disclosed for text in deviation.in_full])
        yield from provenance.amendments(frozen)
    yield Heading("Hashes")
    yield provenance.hashes(run.folder)
    yield "The files themselves are in the run's folder, under frozen/. Every result will carry this document's SHA256."


def _hypotheses(run: Opened[D], gated: Gated[D]) -> Iterator[Part]:
    """The hypotheses, and the rule for their verdicts."""
    yield Heading("Hypotheses")
    if stated := run.design.study.stated:
        yield from provenance.hypotheses(run.registration)
        yield hypotheses.rule(stated, gated.is_studentised(run.design), run.registration.precision != FLOAT32)
    else:
        yield "None gets a verdict. Every contrast will be reported as an estimate, with its interval."


def _models(run: Opened[D], blocks: dict[str, int]) -> Iterator[Part]:
    """The ladder, with each model's revision and number of blocks, and the precision of the scores."""
    yield Heading("Models")
    rows = [(model.name, model.revision, blocks[model.name]) for model in run.registration.models]
    caption = "The models"
    if len(rows) > 1:
        caption += ". Each is tried only if the one before fails the gate"
    yield Table("models", caption, pd.DataFrame(rows, columns=["model", "revision", "blocks"]))
    frozen = run.registration
    yield (
        f"Scores are computed in {frozen.precision} by the {frozen.settings.get('engine', 'tree')} engine. "
        "A result below that precision is stamped exploratory."
    )


def _split(run: Opened[D], gated: Gated[D]) -> Iterator[Part]:
    """The families on each side."""
    yield Heading("Split")
    for side in SIDES:
        names = sorted(gated.families(run.design, side))
        yield f"The {len(names)} {side} families: {', '.join(names)}."
    yield "The sample is fixed: every confirmation family is scored once, and none is excluded."


def _seen(run: Opened[D], gated: Gated[D]) -> Iterator[Part]:
    """What others have already scored of this run's families, and the stamp that a confirmation would get."""
    yield Heading("Data collected so far")
    keys = looks.known_by(run.kind, run.design)
    sides = {side: {name: keys[name] for name in gated.families(run.design, side)} for side in SIDES}
    lines = []
    for sighting in looks.seen_of(run).sightings:
        if scored := _counted(sides, sighting.keys):
            subject = sighting.subject[0].upper() + sighting.subject[1:]
            commands = f", with {listed(sighting.patched)}" if sighting.patched else ""
            lines.append(f"{subject} scored {listed(scored)} on {sighting.model}{commands}.")
    if lines:
        yield Bullets(
            "This run has scored nothing. These have, by its lineage, its neighbours and the ledger:",
            list(dict.fromkeys(lines)),
        )
    else:
        yield "No look at any of these families was found in this run's lineage, its neighbours or the ledger."
    for model in run.ladder:
        yield rules.forecast(run, model)


def _counted(sides: dict[str, Families], seen_keys: set[str]) -> list[str]:
    """Say how many families of each side have any of these keys, as in "3 of the development families"."""
    phrases = []
    for side, families in sides.items():
        count = len(having(families, seen_keys))
        if count:
            phrases.append(f"{count} of the {side} families")
    return phrases


def _power(run: Opened[D], gated: Gated[D]) -> Iterator[Part]:
    """The effect that the confirmation could detect: for each hypothesis or, with none, for any contrast."""
    from patchstudy.analysis.stats.power import detectable

    yield Heading("Planned power")
    stated = run.design.study.stated
    studentised = gated.is_studentised(run.design)
    if not stated:
        count = gated.families_with(run.design, ALL)
        yield (
            f"With {count} confirmation families, a 95% {'' if studentised else 't '}interval excludes zero 80% of "
            f"the time for an effect of {detectable(count, 0.95, studentised):.2f} standard deviations "
            "between families."
        )
        return
    rows = []
    for name, hypothesis in stated.items():
        count = gated.families_with(run.design, hypothesis.contrast)
        size = detectable(count, hypotheses.level(len(stated)), studentised)
        rows.append((name, count, size, (hypothesis.smallest_effect or float("nan")) / size))
    table = pd.DataFrame(rows, columns=["hypothesis", "families", "effect in SDs", "largest SD"])
    caption = (
        "The effect for which each corrected interval excludes zero 80% of the time, in standard deviations between "
        "families. Where there is a smallest effect of interest, it has that power up to the SD given."
    )
    yield Table("power", caption, table.dropna(axis="columns", how="all"), digits=2)
