"""What `patchstudy check` shows of a study of minimal pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.analysis.wording.phrases import SPACES, with_spaces_shown
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.split import SIDES
from patchstudy.study.inputs.tokens import pieces

from .. import prompts, stages
from ..circuits.running import graph_of
from ..design import Design, regions_of
from ..prompts import Item
from ..table.rows import ONE_ANSWER
from . import deviations

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_MOST_SHOWN = 12  # families of one side, and examples


def show(design: Design) -> Iterator[Part]:
    """What needs no model: the split, the constructions, the regions and the deviations."""
    yield Heading("Pairs")
    for side in ("train", *SIDES):
        pairs = design.side(side)
        if not pairs:
            continue
        families = list(dict.fromkeys(pair.family for pair in pairs))
        names = ", ".join(families[:_MOST_SHOWN])
        if len(families) > _MOST_SHOWN:
            names += ", …"
        yield f"{side}: {len(pairs)} pairs in {design.count(pairs)} families: {names}"
    yield f"Constructions: {', '.join(design.constructions)}. Regions: {', '.join(regions_of(design.pairs))}."
    for deviation in deviations.of(design):
        yield Notice(deviation.text)


def align(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    """Tokenize every pair, refusing those that cannot be used. Show each construction's first, and any warnings."""
    items = prompts.build(design, design.pairs, checkpoint)
    if design.rules.refuses_unconfirmable:
        stages.require_confirmable(replace(design, tests=design.planned))
    if not design.side("development"):
        raise Refusal("No family is on the development side, so there is nothing to gate. Add families.")
    yield f"| separates tokens, and {{name:token}} is a region's site. {SPACES}\n"
    first_by_construction: dict[str, Item] = {}
    for item in items:
        first_by_construction.setdefault(item.pair.construction, item)
    for item in list(first_by_construction.values())[:_MOST_SHOWN]:
        for condition in item.tokens:
            yield _as_tokens(item, condition, checkpoint)
        yield ""
    for disclosure in prompts.disclosures(items, checkpoint.source.location):
        yield Notice(f"{disclosure.text}.")
    nested = [item.pair.name for item in items if _one_answer_begins_the_other(item)]
    if nested:
        yield Notice(
            f"In {len(nested)} pairs one answer begins the other, and so always wins. The first is {nested[0]}."
        )
    if any(test.is_named for test in design.tests.values()) or design.is_about_behaviour:
        yield from _foreseen_refusal(design, checkpoint)
    yield from _graph(items, checkpoint)
    yield f"All {len(items)} pairs align."


def _graph(items: list[Item], checkpoint: Checkpoint) -> Iterator[Part]:
    """What finding a circuit in this model would need, if it has a graph."""
    from patchstudy.traces import memory

    if checkpoint.why_no_graph:
        return
    try:
        edges = graph_of(checkpoint).size
    except Refusal as refusal:
        yield str(refusal)
        return
    # A row holds at least three branches of one pair, however long that is.
    tokens = max(memory.row_tokens(checkpoint, True), 3 * max(len(item.tokens["base"].prompt.tokens) for item in items))
    needed = checkpoint.memory() + memory.graph_bytes(checkpoint, tokens, with_gradients=True)
    yield f"The graph has {edges:,} edges. The weights and `circuit`'s passes would need about {needed / 1e9:.1f} GB."


def _foreseen_refusal(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    """Make the checks that `confirm` would make, and give a notice if one refuses."""
    try:
        stage = stages.confirmation(design)
        for each in (stage, *stage.fits.values()):
            each.check(design, checkpoint)
    except Refusal as refusal:
        yield Notice(f"As the study stands, `confirm` would refuse: {refusal}")


def _as_tokens(item: Item, condition: str, checkpoint: Checkpoint) -> str:
    """One prompt and its own answer, as the model reads them, with each region's site marked."""

    def spelled(tokens: Sequence[int]) -> list[str]:
        return [with_spaces_shown(piece) for piece in pieces(checkpoint.tokenizer, tokens)]

    tokens = item.tokens[condition]
    prompt = spelled(tokens.prompt.tokens)
    for region in item.pair.regions:
        position = tokens.stops[region]
        prompt[position] = f"{{{region}:{prompt[position]}}}"
    members = tokens.members(condition if condition in item.pair.answers else ONE_ANSWER)
    # Spelled after the prompt's last token, since some tokenizers drop a text's opening space.
    answers = ["|".join(spelled(tokens.prompt.tokens[-1:] + member)[1:]) for member in members[:_MOST_SHOWN]]
    if len(members) > _MOST_SHOWN:
        answers.append(f"{len(members) - _MOST_SHOWN} more")
    return f"{'|'.join(prompt)}  →  {' or '.join(answers)}"


def _one_answer_begins_the_other(item: Item) -> bool:
    members = item.tokens["base"].every_member
    if len(members) != 2:  # in a set that is refused
        return False
    one, other = members
    return one[: len(other)] == other[: len(one)]
