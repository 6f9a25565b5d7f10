"""When two families are the same, and which of them count as one unit."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence

from patchstudy.analysis.runs.run import sha256
from patchstudy.study.inputs import format2
from patchstudy.study.inputs.split import divide
from patchstudy.study.inputs.text import opening_keys, words_of

from .rows import Pair


def prompts_key(pair: Pair) -> str:
    """Hash a pair's two prompts, so that their order, letter case and spacing make no difference."""
    return _digest(sorted(format2.prompt(prompt.text).casefold() for prompt in pair.prompts.values()))


def contrast_key(pair: Pair) -> str:
    """Hash a pair's family name, its answers and the words in which its prompts differ.

    A pair that has only been reworded keeps its key.
    """
    base, source = (_lower_case_words(prompt.text) for prompt in pair.prompts.values())
    if len(base) == len(source):  # by place, since the prompts may only order the same words differently
        places = [place for place in range(len(base)) if base[place] != source[place]]
        only_in_base = [base[place] for place in places]
        only_in_source = [source[place] for place in places]
    else:
        only_in_base = sorted((Counter(base) - Counter(source)).elements())
        only_in_source = sorted((Counter(source) - Counter(base)).elements())
    answers = [answer.strip().casefold() for answer in pair.answers.values()]
    return _digest([pair.family.casefold(), sorted(zip(answers, [only_in_base, only_in_source], strict=True))])


def _lower_case_words(text: str) -> list[str]:
    return [word[0] for word in words_of(text.casefold())]


def sentence_keys(pairs: Sequence[Pair]) -> dict[str, list[str]]:
    """Hash each prompt with each answer, by family, as the opening of a text that `surprisal` may have scored."""
    keys: dict[str, list[str]] = {}
    for pair in pairs:
        for prompt, answer in itertools.product(pair.prompts.values(), pair.answers.values()):
            keys.setdefault(pair.family, []).extend(opening_keys(prompt.text + answer)[-1:])
    return keys


def _digest(content: object) -> str:
    return sha256(json.dumps(content).encode())[:16]


def units_of(pairs: Sequence[Pair]) -> dict[str, str]:
    """Each family's unit. Families that share a pair are one, which has the name of the first of them in the table."""
    order = {family: index for index, family in enumerate(dict.fromkeys(pair.family for pair in pairs))}
    earlier = {family: family for family in order}  # leads, step by step, to the first of its unit

    def first_of(family: str) -> str:
        while earlier[family] != family:
            earlier[family] = earlier[earlier[family]]
            family = earlier[family]
        return family

    owners: dict[str, str] = {}  # the first family that has each pair of prompts
    for pair in pairs:
        if not pair.fault:
            owner = owners.setdefault(prompts_key(pair), pair.family)
            first, later = sorted((first_of(owner), first_of(pair.family)), key=order.__getitem__)
            earlier[later] = first
    return {family: first_of(family) for family in order}


def sides_of(units: Mapping[str, str], seed: str, fixed: Mapping[str, str]) -> dict[str, str]:
    """Give each family its unit's side of the split, unless `fixed` has a side for its name in lower case.

    A unit takes the side of its fixed families, and development if they disagree. The others are divided by the seed.
    """
    kept: dict[str, str] = {}
    for family, unit in units.items():
        if family.casefold() in fixed and kept.get(unit.casefold()) != "development":
            kept[unit.casefold()] = fixed[family.casefold()]
    sides = divide(set(units.values()), seed, kept)
    return {family: fixed.get(family.casefold(), sides[unit]) for family, unit in units.items()}
