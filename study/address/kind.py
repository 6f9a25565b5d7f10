"""ADDRESS-BUILD-1 as the record sees it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from patchstudy.analysis.deviations import Deviation, note
from patchstudy.analysis.wording.parts import Part

from ..inputs import keys
from ..inputs.tokens import Encoder
from ..record.kind import Kind, Stage
from . import measure, prompts
from .design import Design

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def _align(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    """Tokenize every prompt, and show one in each wording for `check`."""
    facts = prompts.build(design, checkpoint).values
    encoder = Encoder(checkpoint)
    yield "| separates tokens, and <<site>> is replaced at each block's input\n"
    for fact in facts[: len(design.wordings)]:
        *before, last = encoder.pieces(fact.prompt.tokens)
        yield f"{'|'.join(before)}|<<{last}>>  →  {'|'.join(encoder.pieces(fact.answer_tokens))!r}"
    long = dict.fromkeys(fact.answer for fact in facts if len(fact.answer_tokens) > 1)
    if long:
        yield f"These answers are not one token, so their prompts will be dropped: {', '.join(long)}."
    yield f"All {len(facts)} prompts align."


def _deviations(design: Design) -> list[Deviation]:
    return [note("A third relation, continent, and one example before every prompt")] if design.continent else []


def _prompts(design: Design) -> dict[str, list[str]]:
    """Every prompt, with its keys. Any of them may be patched."""
    return {each.text: keys.of_prompt(each.text) for each in prompts.worded(design)}


ADDRESS = Kind(
    name="address",
    shipped=Path(__file__).parent,
    materials=("facts.csv", "wordings.txt"),
    parse=Design.parse,
    align=_align,
    first=Stage("address", measure.address, "exploratory"),
    choices={"continent": False, "entity_splice": False},
    prompts=_prompts,
    recipients=lambda design, *_: _prompts(design),
    marker="relations",
    deviations=_deviations,
    laptop="  make address MODEL=HuggingFaceTB/SmolLM2-360M  (patchstudy address --model ...)",
)
