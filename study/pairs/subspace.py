"""What a subspace of minimal pairs is fitted on: its folds, its pairs turned alike, and two arbitrary answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.pairs.effects import CONDITIONS

from ..errors import Refusal
from ..measure.controls import random_seed
from ..measure.fitting import Fitting, Groups, Oriented
from ..measure.folds import Fold, apart, crossed
from . import prompts
from .design import Design
from .prompts import Item
from .queries import labels_of
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_COMMON = 10_000  # tokens. A vocabulary starts with its frequent ones.
_CAUSALGYMS = ("dog", "give")


def scored(design: Design, split: str) -> list[Pair]:
    """`all` is every pair, but for the training pairs if a subspace is fitted on them."""
    if split != "all":
        return design.side(split)
    return [pair for pair in design.pairs if not (design.subspace and design.sides[pair.family] == "train")]


def folds(design: Design, split: str) -> list[Fold]:
    if not (pairs := scored(design, split)):
        raise Refusal("Every pair is for training, so there is none to score. Add pairs of another split.")
    if train := design.side("train"):
        return [apart("train", design.families(train), design.families(scored(design, "all")))]
    if split == "confirmation":
        return [apart("development", design.families(design.side("development")), design.families(pairs))]
    strata: dict[str, set[str]] = {}
    for pair in pairs:
        strata.setdefault(pair.family, set()).update([pair.construction, *pair.regions])
    return crossed(design.families(pairs), strata)


def fitting(
    design: Design, checkpoint: Checkpoint, folds: Sequence[Fold], groups: Groups
) -> tuple[Fitting, list[Oriented]]:
    assert design.subspace
    pairs = [pair for pair in design.pairs if any(pair.family in fold.fitted for fold in folds)]
    at_sites = len(groups) == 1
    items = prompts.build(design, pairs, checkpoint, groups[0] if at_sites else ())
    transfers = design.constructions if at_sites else ()
    planned = Fitting(design.subspace, folds, groups, transfers, _arbitrary(design, checkpoint))
    return planned, oriented(items, turned(design))


def turned(design: Design) -> set[int]:
    """The pairs that stand the other way round: by `base_type`, or else by having an earlier pair's answers swapped."""
    types = [*dict.fromkeys(pair.others.get("base_type", "").casefold() for pair in design.pairs)]
    used: dict[str, set[str]] = {}
    for pair in design.pairs:
        used.setdefault(pair.construction, set()).add(pair.others.get("base_type", "").casefold())
    if many := [name for name, own in used.items() if len(own) > 2 or (len(own) > 1 and "" in own)]:
        raise Refusal(
            f"In {many[0]}, base_type is one of {', '.join(map(repr, sorted(used[many[0]])[:5]))}. A direction leads "
            "from one type to another, so give each pair one of two."
        )
    found, answers = set(), set()
    for pair in design.pairs:
        own = tuple(pair.answers.values())
        if given := pair.others.get("base_type", "").casefold():
            is_turned = given != min(used[pair.construction], key=types.index)
        else:
            is_turned = own[::-1] in answers
        answers.add(own[::-1] if is_turned else own)
        found |= {pair.number} if is_turned else set()
    return found


def oriented(items: Sequence[Item], turned: set[int]) -> list[Oriented]:
    found = []
    for item in items:
        first, second = CONDITIONS[::-1] if item.pair.number in turned else CONDITIONS
        both, answers = (item.tokens[first], item.tokens[second]), item.tokens[first].candidates
        spans = {region: tuple(own.span(region) for own in both) for region in both[0].sites}
        tokens = tuple(each.tokens for each in sorted(answers, key=lambda each: each.name != first))
        found.append(Oriented(labels_of(item.pair), item.pair.construction, (first, second), spans, tokens))
    return found


def _arbitrary(design: Design, checkpoint: Checkpoint) -> tuple[int, ...]:
    """Two tokens that, as far as the vocabulary allows, are words that the table never uses: CausalGym's, or seeded."""
    answers = {text.strip().casefold() for pair in design.pairs for text in pair.answers.values()}
    words = {word for pair in design.pairs for own in pair.prompts.values() for word in own.text.casefold().split()}
    tokenizer = checkpoint.tokenizer
    tokens = sorted({*range(min(_COMMON, checkpoint.vocabulary, len(tokenizer)))} - {*tokenizer.all_special_ids})
    pieces = dict(zip(tokens, tokenizer.convert_ids_to_tokens(tokens), strict=True))

    def rank(token: int) -> tuple[bool, bool, bool, bool, int]:
        word, is_word = pieces[token].lstrip("Ġ▁ ").casefold(), re.fullmatch("[Ġ▁ ][a-z]{3,}", pieces[token])
        seeded = random_seed(design.study.seeds.random, word)
        return word in answers, word in words, not is_word, word not in _CAUSALGYMS, seeded

    return tuple(sorted(tokens, key=rank)[:2])
