"""Every entity × relation × wording as tokens, and the seeded choice of recipients and donors."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchstudy.traces.job.prompts import Prompt, Span

from ..errors import Refusal
from ..inputs.settings import FIELD
from ..inputs.tokens import Encoder, Misaligned
from ..measure.cells import Cells
from .design import Continent, Design

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Worded:
    """One binding in one wording, as text."""

    entity: str
    relation: str
    wording: str
    text: str
    answer: str
    entity_start: int  # the character


@dataclass(frozen=True)
class Fact(Worded):
    """The same, with its tokens."""

    prompt: Prompt
    answer_tokens: tuple[int, ...]
    entity_at: tuple[int, ...]  # only for the entity splice

    @property
    def token(self) -> int:
        """The answer's first token."""
        return self.answer_tokens[0]

    @property
    def last(self) -> Span:
        """The prompt's last position, which is the site."""
        return Span(self.prompt, (self.prompt.last,))


def worded(design: Design) -> Iterator[Worded]:
    """Write out a prompt for each entity, relation and wording."""
    relations = design.study.relations
    example = None  # a solved fact to put before every prompt
    if design.continent:
        continent = _continent(design)
        relations = relations | {"continent": continent.phrase}
        example = continent.example
    for row, (relation, phrase), wording in itertools.product(design.facts, relations.items(), design.wordings):
        lead = f"{_fill(wording, example['entity'], phrase)} {example[relation]}.\n" if example else ""
        text = lead + _fill(wording, row["entity"], phrase)
        entity_start = len(lead + _fill(wording.partition("{entity}")[0], "", phrase))
        yield Worded(row["entity"], relation, wording, text, row[relation], entity_start)


def build(design: Design, checkpoint: Checkpoint) -> Cells[Fact]:
    """Tokenize each of the `worded` prompts. Refuses with every problem at once."""
    encoder = Encoder(checkpoint)
    facts = []
    problems = []
    for each in worded(design):
        try:
            encoded = encoder.encode(each.text)
            answer = encoder.continuation(encoded, f" {each.answer}")
            start = each.entity_start
            entity_at = encoded.covering(start, start + len(each.entity)) if design.entity_splice else ()
            facts.append(Fact(**vars(each), prompt=encoded.prompt, answer_tokens=answer, entity_at=tuple(entity_at)))
        except Misaligned as problem:
            problems.append(f"entity {each.entity}: {problem}")
    if len({fact.prompt for fact in facts}) < len(facts):
        problems.append("two prompts have the same tokens")
    encoder.refuse(problems)
    return Cells(({"entity": fact.entity, "relation": fact.relation, "wording": fact.wording}, fact) for fact in facts)


def _continent(design: Design) -> Continent:
    """Give the study's third relation. Refuses if the study file or the facts do not provide for it."""
    continent = design.study.continent
    if not (continent and set(continent.example) >= {"entity", "continent", *design.study.relations}):
        raise Refusal("--continent needs a [continent] table in the study file, whose example has every relation.")
    if not all(row.get("continent") for row in design.facts):
        raise Refusal("--continent needs a continent column in the facts, filled in for every entity.")
    if continent.example["entity"] in (row["entity"] for row in design.facts):
        raise Refusal("continent.example would give away one of the facts. Choose another entity for it.")
    return continent


def _fill(wording: str, entity: str, phrase: str) -> str:
    return FIELD.sub(lambda field: entity if field[1] == "entity" else phrase, wording)


def choose_donors(kept: Sequence[Fact], recipients: int, seed: int) -> dict[Fact, list[Fact]]:
    """Choose up to so many recipients, spread evenly over the bindings, each with its T1 to T4 donors.

    The four share one wording, which is not the recipient's. Only T1's has the recipient's answer.
    """
    rng = random.Random(seed)
    by_wording: dict[str, list[Fact]] = {}
    for fact in kept:
        by_wording.setdefault(fact.wording, []).append(fact)
    donors: dict[Fact, list[Fact]] = {}
    by_binding: dict[tuple[str, str], list[Fact]] = {}  # the facts that have donors
    for fact in rng.sample(kept, len(kept)):
        others = [wording for wording in by_wording if wording != fact.wording]
        for wording in rng.sample(others, len(others)):
            arms = _by_arm(fact, by_wording[wording])
            if all(arms):
                donors[fact] = [rng.choice(arm) for arm in arms]
                by_binding.setdefault((fact.entity, fact.relation), []).append(fact)
                break
    # Every binding gives one recipient before any gives a second.
    in_turn = [fact for turn in itertools.zip_longest(*by_binding.values()) for fact in turn if fact]
    chosen = sorted(in_turn[:recipients], key=lambda fact: (fact.wording, fact.text))
    return {fact: donors[fact] for fact in chosen}


def _by_arm(recipient: Fact, donors: Sequence[Fact]) -> list[list[Fact]]:
    """Sort donors into T1 to T4. One of another binding that has the recipient's answer is left out."""
    same_binding, other_entity, other_relation, unrelated = [], [], [], []
    for donor in donors:
        same_entity = donor.entity == recipient.entity
        same_relation = donor.relation == recipient.relation
        if same_entity and same_relation:
            same_binding.append(donor)
        elif donor.token == recipient.token:
            continue
        elif same_relation:
            other_entity.append(donor)
        elif same_entity:
            other_relation.append(donor)
        else:
            unrelated.append(donor)
    return [same_binding, other_entity, other_relation, unrelated]


def choose_twins(kept: Sequence[Fact], recipients: Sequence[Fact], seed: int) -> dict[Fact, Fact]:
    """Choose each recipient's donor for the entity splice, if it has one.

    That donor differs only in its answer, and in an entity of as many tokens.
    """
    rng = random.Random(seed)
    twins = {}
    for recipient in recipients:
        frame = _round_the_entity(recipient)
        pool = [donor for donor in kept if donor.token != recipient.token and _round_the_entity(donor) == frame]
        if pool:
            twins[recipient] = rng.choice(pool)
    return twins


def _round_the_entity(fact: Fact) -> tuple[object, ...]:
    """Give the entity's positions, and all the prompt's other tokens."""
    return fact.entity_at, fact.prompt.without(range(fact.entity_at[0], fact.entity_at[-1] + 1)).tokens
