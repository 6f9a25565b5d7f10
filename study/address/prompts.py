"""Every entity × relation × wording as tokens, and the seeded choice of recipients and donors."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchstudy.traces.job.prompts import Prompt, Span

from ..errors import Refusal
from ..inputs.settings import FIELD
from ..inputs.tokens import Encoder, Misaligned
from ..measure.cells import Cells
from .design import Design

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Fact:
    """One binding in one wording."""

    entity: str
    relation: str
    wording: str
    text: str
    answer: str
    prompt: Prompt
    answer_tokens: tuple[int, ...]
    entity_at: tuple[int, ...]  # only for the entity splice

    @property
    def token(self) -> int:
        return self.answer_tokens[0]

    @property
    def last(self) -> Span:
        return Span(self.prompt, (self.prompt.last,))


def build(design: Design, checkpoint: Checkpoint) -> Cells[Fact]:
    """By entity, relation and wording. Refuses with every problem at once."""
    encoder, relations, example = Encoder(checkpoint), design.study.relations, None
    if design.continent:
        third = design.study.continent
        if not (third and set(third.example) >= {"entity", "continent", *relations}):
            raise Refusal("--continent needs a [continent] table in the study file, whose example has every relation.")
        if not all(row.get("continent") for row in design.facts):
            raise Refusal("--continent needs a continent column in the facts, filled in for every entity.")
        if third.example["entity"] in (row["entity"] for row in design.facts):
            raise Refusal("continent.example would give away one of the facts. Choose another entity for it.")
        relations, example = relations | {"continent": third.phrase}, third.example
    facts, problems = [], []
    for row, (relation, phrase), wording in itertools.product(design.facts, relations.items(), design.wordings):
        lead = f"{_fill(wording, example['entity'], phrase)} {example[relation]}.\n" if example else ""
        text = lead + _fill(wording, row["entity"], phrase)
        start = len(lead + _fill(wording.partition("{entity}")[0], "", phrase))
        try:
            encoded = encoder.encode(text)
            answer = encoder.continuation(encoded, f" {row[relation]}")
            at = tuple(encoded.covering(start, start + len(row["entity"]))) if design.entity_splice else ()
            facts.append(Fact(row["entity"], relation, wording, text, row[relation], encoded.prompt, answer, at))
        except Misaligned as problem:
            problems.append(f"entity {row['entity']}: {problem}")
    if len({fact.prompt for fact in facts}) < len(facts):
        problems.append("two prompts have the same tokens")
    encoder.refuse(problems)
    return Cells(({"entity": f.entity, "relation": f.relation, "wording": f.wording}, f) for f in facts)


def _fill(wording: str, entity: str, phrase: str) -> str:
    return FIELD.sub(lambda field: entity if field[1] == "entity" else phrase, wording)


def choose_donors(kept: Sequence[Fact], recipients: int, seed: int) -> dict[Fact, list[Fact]]:
    """Up to so many recipients, spread evenly over the bindings, each with its T1 to T4 donors.

    The four share one wording, which is not the recipient's. Only T1's has the recipient's answer.
    """
    rng = random.Random(seed)
    by_wording: dict[str, list[Fact]] = {}
    for fact in kept:
        by_wording.setdefault(fact.wording, []).append(fact)
    by_binding: dict[tuple[str, str], list[tuple[Fact, list[Fact]]]] = {}
    for fact in rng.sample(kept, len(kept)):
        others = [wording for wording in by_wording if wording != fact.wording]
        for wording in rng.sample(others, len(others)):
            arms: list[list[Fact]] = [[], [], [], []]
            for donor in by_wording[wording]:
                arm = (donor.entity != fact.entity) + 2 * (donor.relation != fact.relation)
                if arm == 0 or donor.token != fact.token:
                    arms[arm].append(donor)
            if all(arms):
                by_binding.setdefault((fact.entity, fact.relation), []).append((fact, [*map(rng.choice, arms)]))
                break
    turns = [pair for turn in itertools.zip_longest(*by_binding.values()) for pair in turn if pair]
    return dict(sorted(turns[:recipients], key=lambda pair: (pair[0].wording, pair[0].text)))


def choose_twins(kept: Sequence[Fact], recipients: Sequence[Fact], seed: int) -> dict[Fact, Fact]:
    """For the entity splice: a donor that differs only in an entity of as many tokens, and in its answer."""
    rng, twins = random.Random(seed), {}

    def frame(fact: Fact) -> tuple[object, ...]:
        return fact.entity_at, fact.prompt.without(range(fact.entity_at[0], fact.entity_at[-1] + 1)).tokens

    for fact in recipients:
        if pool := [donor for donor in kept if donor.token != fact.token and frame(donor) == frame(fact)]:
            twins[fact] = rng.choice(pool)
    return twins
