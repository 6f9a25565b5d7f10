"""What every result of a study of minimal pairs must disclose about its design."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from patchstudy.analysis.deviations import Deviation, note, other_study, warning
from patchstudy.analysis.pairs.gate import GATE_FRACTION
from patchstudy.analysis.pairs.tasks import FACT
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.tests import Patch, Test
from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.settings import differences
from patchstudy.study.record.kind import Unplanned

from ..design import BUILT_IN, Design
from ..settings import Plan


def of(design: Design) -> list[Deviation]:
    return [*choices(design), *copies(design), *_shared_prompts(design), *_warnings(design)]


def choices(design: Design) -> Iterator[Deviation]:
    """The settings that are not the usual ones, and any changes to a study that bears a built-in one's name."""
    study = design.study
    if design.chat:
        yield note("Each prompt is inside the tokenizer's chat template")
    if not design.bos:
        yield note("No BOS is put before the prompts")
    if folder := BUILT_IN.get(study.name.casefold()):
        built_in = Plan.parse(TextFile.read(folder / "study.toml"))
        changes = differences(built_in.resolved(), study.replace(precision=None).resolved())
        if design.shipped != study.name.casefold():
            changes = [*changes, "other pairs"]
        if changes:
            yield other_study(f"Not the built-in study {study.name.casefold()}", changes)
    if design.task is FACT:
        yield note("The table has no source and no rival: each row is one prompt, with its answer")
    elif "source" not in design.conditions:
        yield note("The table has no source: each row is one prompt, with its answer and a rival")
    elif len(design.gated_directions) == 1:
        yield note(f"The study is gated, and patched, in one direction: {design.gated_directions[0]}")
    if design.derivation:
        yield note(f"The file has no families, so they were derived: {design.derivation} are one family")
    if study.gate.fraction != GATE_FRACTION:
        yield note(f"The gate asks for {study.gate.fraction:.1%} of the prompts, not the usual {GATE_FRACTION:.0%}")
    if len(design.pairs) < len(design.table):
        yield note(f"Only some of the table's constructions: {', '.join(design.constructions)}")


def copies(design: Design) -> Iterator[Deviation]:
    """A note that names each family which shares a pair with an earlier one, and so counts with it."""
    families = dict.fromkeys(pair.family for pair in design.pairs)
    merged = [f"{name} with {design.units[name]}" for name in families if design.units[name] != name]
    if merged:
        shared = "a pair" if len(design.gated_directions) > 1 else "a patched prompt"
        yield note(f"Families that share {shared} count as one: {listed(merged)}")


def unplanned(design: Design) -> Iterator[Unplanned]:
    """What a confirmation tests that the study file did not say."""
    if design.directions != design.gated_directions:
        is_planned = any(test.is_named for test in design.planned.values())
        yield Unplanned("The direction was", "both directions" if is_planned else "")
    as_planned = replace(design, tests=design.planned)
    if as_planned.is_about_behaviour and not design.is_about_behaviour:
        yield Unplanned("The patch was", "no patch")
    elif "" in design.planned and "" in design.tests:  # named tests are made only as they are planned
        yield from _changes(design.planned[""], design.tests[""])


def _changes(planned: Test, test: Test) -> Iterator[Unplanned]:
    """Where a test departs from the planned one. A study file that names sites also means its default edit there."""
    if not (isinstance(test, Patch) and isinstance(planned, Patch)):
        if test != planned:
            subject = "The sites were" if isinstance(test, Patch) else f"The {type(test).__name__.lower()} was"
            yield Unplanned(subject, planned.where if isinstance(planned, Patch) else str(planned))
        return
    if test.to != planned.to:
        yield Unplanned("The receivers were", planned.path or ("no receivers" if planned.sites else ""))
    if test.named_sites != planned.named_sites:
        yield Unplanned("The sites were", planned.where)
    if any(getattr(test, key) != getattr(planned, key) for key in ("edit", "dose", "vector", "keys")):
        is_planned = planned.sites or planned.edit != edits.SWAP
        yield Unplanned("The edit was", planned.edit.at(planned.dose) if is_planned else "")
    for key, subject, as_planned in (
        ("given", "The given edits were", planned.background or "no given edit"),
        ("dictionary", "The dictionary was", " + ".join(file.name for file in planned.dictionary) or "no dictionary"),
        ("outcome", "The outcome was", f"the outcome {planned.outcome}"),
        ("control", "The control was", f"the control {planned.control}"),
    ):
        if getattr(test, key) != getattr(planned, key):
            yield Unplanned(subject, as_planned if planned.sites or key in planned.set_keys else "")
    if test.subspace != planned.subspace:
        within = str(planned.subspace or ("the whole state" if planned.sites else ""))
        yield Unplanned("The subspace was" if test.subspace else "The whole state was", within)


def _shared_prompts(design: Design) -> Iterator[Deviation]:
    """A note, if any prompt stands both in development and in confirmation."""

    def prompts_in(side: str) -> set[str]:
        return {prompt.text for pair in design.side(side) for prompt in pair.prompts.values()}

    shared = sorted(prompts_in("development") & prompts_in("confirmation"))
    if not shared:
        return
    where = f"on both sides of the split, in development and in confirmation: {shared[0]!r:.120}"
    if len(shared) == 1:
        yield note(f"1 prompt stands {where}")
    else:
        yield note(f"{len(shared)} prompts stand {where}, …")


def _warnings(design: Design) -> Iterator[Deviation]:
    """Warn of constructions that the gate cannot test, and of planned contrasts that will get no interval."""
    gated = {pair.construction for pair in design.side("development")}
    ungated = [name for name in design.constructions if name not in gated]
    if ungated:
        yield warning(f"no development family has {', '.join(ungated)}, so the gate does not test that")
    planned = {*design.study.contrasts, *(hypothesis.contrast for hypothesis in design.study.hypotheses.values())}
    for name in design.weights()["contrast"].values:
        if name in planned and design.families_with(name) < 2:
            yield warning(f"{name} gets no interval, as under two confirmation families have all its constructions")
