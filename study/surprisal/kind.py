"""Surprisal as the record sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.surprisal import findings, layout, measures
from patchstudy.analysis.wording.parts import Part

from ..errors import Refusal
from ..inputs import keys
from ..inputs.files import MAX_LARGE_BYTES, TextFile
from ..inputs.text import Cell, Rule
from ..record.kind import STUDY_FILE, Kind, Stage
from . import items, measure, prompts
from . import patches as patching
from .design import Design
from .text import Items

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def patches(layers: Sequence[int], every_layer: bool, before: Sequence[int]) -> list[Stage[Design]]:
    """The stage that these flags ask for, if any."""
    if (layers and every_layer) or (before and not (layers or every_layer)):
        raise Refusal("Give either --patch BLOCK or --map; --words-before chooses their sites.")
    if not (layers or every_layer):
        return []
    layers = sorted(set(layers))
    before = sorted(set(before or ([1, 2] if every_layer else [1])))

    def check(design: Design, checkpoint: Checkpoint) -> None:
        if max(layers, default=0) >= checkpoint.blocks:
            name = checkpoint.source.location
            raise Refusal(f"--patch {max(layers)}: the blocks of {name} run from 0 to {checkpoint.blocks - 1}.")
        if not design.items.pairs:
            raise Refusal("Patches need pairs. Add --ambiguous, --unambiguous and --critical-region.")
        patching.align(design, checkpoint, before)

    request = {"layers": layers or "all", "words_before": before}
    return [
        Stage("patches", partial(patching.patches, layers=layers, before=before), "exploratory", (), request, check)
    ]


def _align(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    yield f"All {len(prompts.build(design, checkpoint))} texts align."


def _recipients(design: Design, stage: str, _request: dict[str, Any]) -> dict[str, list[str]]:
    """The prompts that `patches` patches: each sentence of a pair, up to its disambiguator."""
    if stage != "patches":
        return {}
    sentences = [design.items.texts[number].sentence for pair in design.items.pairs for number in pair.texts]
    return {each.text: keys.of_prompt(each.text[: each.critical[0]]) for each in sentences}


def _reading_today(design: Design, stored: xr.Dataset) -> Iterator[Deviation]:
    """Warn that an older run's intervals are too narrow, and give its first finding with today's."""
    if not any(str(name).endswith("_low") for name in stored.data_vars):
        return
    today = stored.assign_attrs(replace(design.interval_rule, is_studentised=True).attrs)
    if stored.attrs["result"] == "surprisal_patches":
        finding = findings.patches(today.assign(measures.patch_effects(today)))
    else:
        _, scores = next(layout.each_model(today))
        finding = findings.words(scores.assign(measures.summarise(scores)))
    yield warning(
        "this run keeps the percentile intervals that it was frozen with, which are too narrow with few items. "
        f"By today's rules: {finding.sentences[0].removesuffix('.')}"
    )


SURPRISAL = Kind(
    name="surprisal",
    shipped=Path(__file__).parent,
    materials=("items",),
    parse=Design.parse,
    align=_align,
    first=Stage("surprisal", measure.words, "descriptive"),
    choices={"bos": True, "leading_space": False, "ambiguous": None, "unambiguous": None, "critical_region": None},
    optional=("lines", *items.COLUMN_FLAGS, "window", "stride", "text"),
    read=lambda path: TextFile.read(path, MAX_LARGE_BYTES),
    recipients=_recipients,
    sentences=lambda design: {text.sentence.text: keys.of_openings(text.sentence.text) for text in design.items.texts},
    later=("patches",),
    takes_several_models=True,
    deviations=lambda design: design.items.notes,
    reading_today=_reading_today,
    is_protocol=False,
)


def with_layout(file: Path | None, choices: dict[str, Any]) -> dict[str, Any]:
    """The choices, with `lines` if the file is plain text. That depends on its name, which a run does not keep."""
    if not file or any(choices.get(name) for name in ("lines", *items.COLUMN_FLAGS)):
        return choices
    return choices | {"lines": items.is_plain_text(SURPRISAL.read(file)) or None}


def of_sentences(sentences: Sequence[str], choices: dict[str, Any]) -> Design:
    """The design for a notebook's list of sentences."""
    rule = Rule(choices.get("text", Rule.DEFAULT))
    texts = [
        items.of_cell(f"sentence {number}", Cell(each, is_quoted=True), rule) for number, each in enumerate(sentences)
    ]
    if empty := [text.name for text in texts if not text.sentence.words]:
        raise Refusal(f"{empty[0].capitalize()} is empty. Leave it out.")
    settings = TextFile.read(SURPRISAL.shipped / STUDY_FILE)
    return Design.of(settings, items.checked(Items(texts), "The list", rule), SURPRISAL.settled(choices))
