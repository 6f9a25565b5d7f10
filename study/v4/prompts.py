"""A family's prompts, as text and as aligned tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchstudy.analysis.v4.protocol import CANDIDATES, REVERSALS
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.reads import Candidate

from ..errors import Refusal
from ..inputs.chat import Frame
from ..inputs.settings import FIELD
from ..inputs.tokens import Encoded, Encoder, Misaligned
from ..measure.cells import Cells
from .design import Design, Family
from .schema import column_for

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Wording:
    """A clean prompt, with the characters that the gap removes and those at which each region ends."""

    text: str
    gap: slice
    region_ends: dict[str, int]
    candidates: dict[str, str]
    shared: int  # characters that every prompt starts with
    start: int  # of the item, after the demonstrations

    @property
    def gapped(self) -> str:
        return self.text[: self.gap.start] + self.text[self.gap.stop :]


def word(
    design: Design, family: Family, construction: str, question: str, reversal: int, chat: Frame | None = None
) -> Wording:
    """Write out one clean prompt: the demonstrations, and then the family's sentence and question.

    In a chat, the model's turn starts at the item's last line or, if that has the sentence, after the sentence.
    """
    study = design.study

    def fill(template: str) -> str:
        return FIELD.sub(lambda field: family[column_for(field[1], reversal)], template)

    question_text = fill(study.questions[question])
    before, after = (part.replace("{question}", question_text) for part in study.prompt.item.split("{sentence}"))
    shared = (chat.opening if chat else "") + design.demonstrations
    examples = shared + "\n\n" if design.demonstrations else shared
    if chat:
        asked, _, begun = after.rpartition("\n")
        after = asked.rstrip() + chat.handover + begun.lstrip()
    lead = examples + before
    template = study.constructions[construction].sentence

    def upto(stop: int) -> str:
        """Write the prompt as far as this character of the template, without the gap's brackets."""
        return lead + fill(template[:stop].replace("[", "").replace("]", ""))

    ends = {field[1]: field.end() for field in FIELD.finditer(template)} | {"end": len(template)}
    return Wording(
        text=upto(len(template)) + after,
        gap=slice(len(upto(template.index("["))), len(upto(template.index("]")))),
        region_ends={region: len(upto(stop)) for region, stop in ends.items()},
        candidates={slot: study.prompt.candidate.replace("{name}", fill(f"{{{slot}}}")) for slot in CANDIDATES},
        shared=len(shared),
        start=len(examples),
    )


@dataclass(frozen=True)
class Pair:
    """One prompt in both conditions."""

    prompts: dict[str, Prompt]
    gap: range  # the clean prompt's tokens that the gap removes
    sites: dict[str, int]  # each region's last token, as a position id: the same in both conditions

    def site(self, condition: str, region: str) -> Span:
        return self.prompts[condition].at_position(self.sites[region])


@dataclass(frozen=True)
class Item:
    """All that is scored for one family, construction, question and reversal."""

    texts: dict[str, str]  # by condition, without the demonstrations
    pair: Pair
    lexical: Pair  # with the lexical actor
    candidates: tuple[Candidate, ...]
    ancillary: dict[str, int]  # each text's token
    stem: int  # tokens that lie wholly within the demonstrations


def build(
    design: Design, families: Sequence[Family], checkpoint: Checkpoint, regions: Sequence[str] = ()
) -> list[Cells[Item]]:
    """Tokenize each family's items, with these regions or else the site's. Refuses with every problem at once."""
    study = design.study
    encoder = Encoder(checkpoint, chat=design.chat)
    chat = encoder.frame if design.chat else None
    layer = study.site.block(checkpoint.blocks)
    if layer >= checkpoint.blocks:
        name = checkpoint.source.location
        raise Refusal(f"site.layer is {layer}, but the blocks of {name} run from 0 to {checkpoint.blocks - 1}.")
    built = []
    problems = []
    for family in families:
        lexical_family = family | {field: family[column] for field, column in study.controls.lexical.items()}
        wordings = {
            cell: (word(design, family, *cell, chat), word(design, lexical_family, *cell, chat))
            for cell in itertools.product(study.constructions, study.questions, REVERSALS)
        }
        encoder.prepare(text for wording, lexical in wordings.values() for text in _texts(design, wording, lexical))
        items = []
        for (construction, question, reversal), (wording, lexical) in wordings.items():
            labels = {
                "family": family["event"],
                "construction": construction,
                "question": question,
                "reversal": reversal,
            }
            try:
                items.append((labels, _item(design, wording, lexical, encoder, regions or [study.site.region])))
            except Misaligned as problem:
                problems.append(f"family {family['event']}: {problem}")
        built.append(Cells(items))
    encoder.refuse(problems)
    return built


def _texts(design: Design, wording: Wording, lexical: Wording) -> list[str]:
    """List every text that `_item` encodes, so that they can be tokenized in one call."""
    study = design.study
    at_site = wording.text[: wording.region_ends[study.site.region]]
    ancillary = [at_site + text for text in ("", *study.ancillary.tokens)] if study.ancillary else []
    answered = [wording.text + text for text in wording.candidates.values()]
    return [wording.text, wording.gapped, lexical.text, lexical.gapped, *answered, *ancillary]


def _item(design: Design, wording: Wording, lexical: Wording, encoder: Encoder, regions: Sequence[str]) -> Item:
    """Tokenize a wording, its twin with the lexical actor, and their continuations. Raises Misaligned."""
    study = design.study
    clean = encoder.encode(wording.text)
    pair = _pair(wording, clean, encoder, regions)
    candidates = tuple(Candidate(name, encoder.continuation(clean, text)) for name, text in wording.candidates.items())
    if candidates[0].tokens == candidates[1].tokens:
        raise Misaligned("the two candidates have the same tokens")
    ancillary = {}
    if study.ancillary:
        at_site = encoder.encode(wording.text[: wording.region_ends[study.site.region]])
        for text in study.ancillary.tokens:
            token, *more = encoder.continuation(at_site, text)
            if more:
                raise Misaligned(f"the ancillary text {text!r} is not one token")
            ancillary[text] = token
    return Item(
        texts={"clean": wording.text[wording.start :], "gap": wording.gapped[wording.start :]},
        pair=pair,
        lexical=_pair(lexical, encoder.encode(lexical.text), encoder, regions),
        candidates=candidates,
        ancillary=ancillary,
        stem=sum(stop <= wording.shared for _, stop in clean.offsets),
    )


def _pair(wording: Wording, clean: Encoded, encoder: Encoder, regions: Sequence[str]) -> Pair:
    """Make the gap prompt by deleting tokens from the clean one. Raises Misaligned unless its text gives the same."""
    gap = clean.covering(wording.gap.start, wording.gap.stop)
    gapped = clean.prompt.without(gap)
    if gapped.tokens != encoder.encode(wording.gapped).prompt.tokens:
        raise Misaligned(f"removing {wording.text[wording.gap]!r} changes the tokens around it")
    sites = {region: clean.last_token(wording.region_ends[region]) for region in regions}
    return Pair({"clean": clean.prompt, "gap": gapped}, gap, sites)
