"""What a test's subspace and means are fitted on: its folds, its pairs, and two arbitrary answers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.tests import Circuit, Patch
from patchstudy.traces.job.prompts import Span

from ..errors import Refusal
from ..measure.controls import random_seed
from ..measure.fits.fitting import Fitting, Groups
from ..measure.fits.folds import Fold, apart, two_folds
from ..measure.fits.means import Averaging
from ..measure.fits.states import Oriented
from . import orientation, prompts
from .design import Design
from .passes.queries import labels_of
from .prompts import Item
from .table.rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_COMMON = 10_000  # tokens. A vocabulary starts with its frequent ones.
_CAUSALGYM_ANSWERS = ("dog", "give")  # the arbitrary answers of its control task


def key(fit: str, test: str) -> str:
    """What a stage calls one test's fit: its "subspace", "means", "given_means" or "circuit"."""
    return f"{fit}_of_{test}" if test else fit


def scored(design: Design, split: str) -> list[Pair]:
    """The pairs that a stage scores: one side of the split, or `all` but any that it is fitted on."""
    if split != "all":
        return design.side(split)
    fits = any(patch.needs_a_fit for patch in design.patches.values())
    fits |= any(isinstance(test, Circuit) and test.edit.needs_means for test in design.tests.values())
    return [pair for pair in design.pairs if not (fits and design.sides[pair.family] == "train")]


def folds(design: Design, split: str) -> list[Fold]:
    """Which families a subspace or a mean is fitted on, and which it then scores. No family is in both.

    It is fitted on the training families, if there are any. Otherwise a confirmation's is fitted on the development
    families, and any other stage scores each half of its families with the other half's fit.
    """
    pairs = scored(design, split)
    if not pairs:
        raise Refusal("Every pair is for training, so there is none to score. Add pairs of another split.")
    if train := design.side("train"):
        return [apart("train", design.families(train), design.families(scored(design, "all")))]
    if split == "confirmation":
        return [apart("development", design.families(design.side("development")), design.families(pairs))]
    strata: dict[str, set[str]] = {}
    for pair in pairs:
        strata.setdefault(pair.family, set()).update([pair.construction, *pair.regions])
    return two_folds(design.families(pairs), strata)


def subspace(
    design: Design, test: Patch, checkpoint: Checkpoint, folds: Sequence[Fold], groups: Groups
) -> tuple[Fitting, list[Oriented]]:
    """The subspace to fit, and the pairs to fit it on. Each of `groups` is some sites that are patched together."""
    assert test.fitted_subspace
    transfers = design.constructions if test.sites else ()  # a map has no sites of its own
    arbitrary = arbitrary_answers(design, checkpoint)
    planned = Fitting(test.fitted_subspace, folds, groups, transfers, arbitrary, design.recipients)
    edit = edits.SWAP if test.fitted_subspace.method == "das" else test.edit  # DAS swaps, whatever the test's edit is
    return planned, _fitting_pairs(design, test, checkpoint, folds, groups, edit)


def means(
    design: Design, test: Patch, checkpoint: Checkpoint, averaging: Averaging
) -> tuple[Averaging, list[Oriented]]:
    """As `subspace`, for some means of a test or of its given edits."""
    return averaging, _fitting_pairs(design, test, checkpoint, averaging.folds, [averaging.sites], edits.MEAN)


def _fitting_pairs(
    design: Design, test: Patch, checkpoint: Checkpoint, folds: Sequence[Fold], groups: Groups, edit: edits.Edit
) -> list[Oriented]:
    """The pairs of the families that any fold is fitted on."""
    pairs = [pair for pair in design.pairs if any(pair.family in fold.fitted for fold in folds)]
    regions = list(dict.fromkeys(site.region for group in groups for site in group))
    items = prompts.build(design, pairs, checkpoint, test)
    prompts.require_regions(items, regions, edit, checkpoint)
    return pairs_to_fit(items, orientation.turned(design), regions)


def pairs_to_fit(items: Sequence[Item], turned: set[int], regions: Sequence[str]) -> list[Oriented]:
    """The pairs as a fit takes them: base then source, or source then base for those in `turned`."""
    found = []
    for item in items:
        conditions = tuple(item.tokens)[:: -1 if item.pair.number in turned else 1]
        spans: dict[str, tuple[Span, ...]] = {
            region: tuple(item.tokens[condition].span(region) for condition in conditions)
            for region in filter(item.has_region, regions)
        }
        answers = tuple(item.tokens[conditions[0]].answer(name) for name in conditions if name in item.pair.answers)
        found.append(Oriented(labels_of(item.pair), item.pair.construction, conditions, spans, answers))
    return found


def arbitrary_answers(design: Design, checkpoint: Checkpoint) -> tuple[int, ...]:
    """Two common tokens for the control task. As far as the vocabulary allows, they are words that the table lacks."""
    answer_words: set[str] = set()
    prompt_words: set[str] = set()
    for pair in design.pairs:
        for answer in pair.answers.values():
            decoded = [checkpoint.tokenizer.decode([token]) for token in answer.ids]
            answer_words.update(member.strip().casefold() for member in [*answer.members, *decoded])
        for prompt in pair.prompts.values():
            prompt_words.update(prompt.text.casefold().split())
    tokenizer = checkpoint.tokenizer
    common = range(min(_COMMON, checkpoint.vocabulary, len(tokenizer)))
    tokens = sorted(set(common) - set(tokenizer.all_special_ids))
    pieces = dict(zip(tokens, tokenizer.convert_ids_to_tokens(tokens), strict=True))

    def drawbacks(token: int) -> tuple[bool, bool, bool, bool, int]:
        """A token's faults, the worst first, and a seeded number to break ties. Ġ and ▁ stand for a space."""
        word = pieces[token].lstrip("Ġ▁ ").casefold()
        is_a_word = re.fullmatch("[Ġ▁ ][a-z]{3,}", pieces[token])
        seeded = random_seed(design.study.seeds.random, word)
        return word in answer_words, word in prompt_words, not is_a_word, word not in _CAUSALGYM_ANSWERS, seeded

    return tuple(sorted(tokens, key=drawbacks)[:2])
