"""What every result of a study of minimal pairs must disclose about its design."""

from __future__ import annotations

from collections.abc import Iterator

from patchstudy.analysis.deviations import Deviation, note, other_study, warning
from patchstudy.analysis.pairs.gate import GATE_FRACTION
from patchstudy.analysis.stamps import subspace_in_words
from patchstudy.analysis.wording.phrases import listed

from ..inputs.files import TextFile
from ..inputs.settings import differences
from ..inputs.split import SIDES
from ..measure.sites import in_order
from ..record.kind import Unplanned
from .design import BUILT_IN, Design, Study


def of(design: Design) -> list[Deviation]:
    return [*choices(design), *copies(design), *_shared_prompts(design), *_warnings(design)]


def choices(design: Design) -> Iterator[Deviation]:
    study = design.study
    if design.chat:
        yield note("Each prompt is inside the tokenizer's chat template")
    if folder := BUILT_IN.get(study.name.casefold()):
        changes = differences(Study.parse(TextFile.read(folder / "study.toml")).flat(), study.flat())
        if changes := changes + ["other pairs"] * (design.shipped != folder.name):
            yield other_study(f"Not the built-in study {folder.name}", changes)
    if study.gate.fraction != GATE_FRACTION:
        yield note(f"The gate asks for {study.gate.fraction:.1%} of the prompts, not the usual {GATE_FRACTION:.0%}")
    if len(design.pairs) < len(design.table):
        yield note(f"Only some of the table's constructions: {', '.join(design.constructions)}")


def copies(design: Design) -> Iterator[Deviation]:
    families = dict.fromkeys(pair.family for pair in design.pairs)
    if later := [f"{name} with {design.units[name]}" for name in families if design.units[name] != name]:
        yield note(f"Families that share a pair count as one: {listed(later)}")


def unplanned(design: Design) -> Iterator[Unplanned]:
    """What a confirmation tests that the study file did not say."""
    study, sites = design.study, in_order(design.study.sites)
    if design.sites != sites:
        yield Unplanned("The sites were", " + ".join(map(str, sites)))
    planned = study.subspace and study.subspace.among(design.constructions)
    if design.subspace != planned:
        named = subspace_in_words(planned.model_dump()) if planned else "the whole state" if sites else ""
        yield Unplanned(f"The {'subspace' if design.subspace else 'whole state'} was", named)


def _shared_prompts(design: Design) -> Iterator[Deviation]:
    development, confirmation = ({own.text for p in design.side(side) for own in p.prompts.values()} for side in SIDES)
    if both := sorted(development & confirmation):
        count, more = (f"{len(both)} prompts stand", ", …") if len(both) > 1 else ("1 prompt stands", "")
        yield note(f"{count} on both sides of the split, in development and in confirmation: {both[0]!r:.120}{more}")


def _warnings(design: Design) -> Iterator[Deviation]:
    gated = {pair.construction for pair in design.side("development")}
    if ungated := [name for name in design.constructions if name not in gated]:
        yield warning(f"no development family has {', '.join(ungated)}, so the gate does not test that")
    for name in design.weights()["contrast"].values:
        planned = name in design.study.contrasts or name in [own.contrast for own in design.study.hypotheses.values()]
        if planned and design.families_with(name) < 2:
            yield warning(f"{name} gets no interval, as under two confirmation families have all its constructions")
