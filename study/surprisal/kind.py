"""Surprisal as the record sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from patchstudy.analysis.sections import Part

from ..errors import Refusal
from ..record.kind import Kind, Stage
from . import measure, prompts
from .design import Design

if TYPE_CHECKING:
    from patchstudy.traces.checkpoint import Checkpoint


def patches(layers: Sequence[int], every_layer: bool, before: Sequence[int]) -> list[Stage[Design]]:
    """The stage that these flags ask for, if any."""
    if (layers and every_layer) or (before and not (layers or every_layer)):
        raise Refusal("Give either --patch BLOCK or --map; --words-before chooses their sites.")
    if not (layers or every_layer):
        return []
    layers, before = sorted(set(layers)), sorted(set(before or ([1, 2] if every_layer else [1])))

    def check(design: Design, checkpoint: Checkpoint) -> None:
        if max(layers, default=0) >= checkpoint.blocks:
            name = checkpoint.source.location
            raise Refusal(f"--patch {max(layers)}: the blocks of {name} run from 0 to {checkpoint.blocks - 1}.")
        if not design.pairs:
            raise Refusal("Patches need pairs. Add --ambiguous, --unambiguous and --critical-region.")
        prompts.align(design, checkpoint, before)

    request = {"layers": layers or "all", "words_before": before}
    return [Stage("patches", partial(measure.patches, layers=layers, before=before), "exploratory", (), request, check)]


def _align(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    yield f"All {len(prompts.build(design, checkpoint))} sentences align."


SURPRISAL = Kind(
    name="surprisal",
    shipped=Path(__file__).parent,
    materials=("items",),
    parse=Design.parse,
    align=_align,
    first=Stage("surprisal", measure.words, "descriptive"),
    choices={"bos": True, "leading_space": False, "ambiguous": None, "unambiguous": None, "critical_region": None},
    later=("patches",),
    is_protocol=False,
)
