"""When two families are the same, and which of them count as one unit."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from patchstudy.study.inputs import keys
from patchstudy.study.inputs.split import divide
from patchstudy.study.inputs.text import words_of

from .rows import Pair

T = TypeVar("T")


def prompts_key(pair: Pair) -> str:
    """Hash a pair's two prompts, so that their order, letter case and spacing make no difference."""
    return keys.of_prompts(*(prompt.text for prompt in pair.prompts.values()))


def prompt_key(pair: Pair, condition: str) -> str:
    """Hash one of a pair's prompts. An ablation of it gives the same score whatever the other is."""
    return keys.of_prompts(pair.prompts[condition].text)


def contrast_key(pair: Pair) -> str:
    """Hash a pair's family name, its answers and the words in which its prompts differ.

    A pair that has only been reworded keeps its key.
    """
    words = differing_words(pair.prompts["base"].text, pair.prompts["source"].text if "source" in pair.prompts else "")
    answers = [str(answer).strip().casefold() for answer in pair.answers.values()]
    return keys.digest([pair.family.casefold(), sorted(zip(itertools.cycle(answers), words))])


def differing_words(base: str, source: str) -> tuple[list[str], list[str]]:
    """The words that only the base has, and those that only the source has, in lower case."""
    one, other = _lower_case_words(base), _lower_case_words(source)
    if len(one) == len(other):  # by place, since the prompts may only order the same words differently
        places = [place for place in range(len(one)) if one[place] != other[place]]
        return [one[place] for place in places], [other[place] for place in places]
    return sorted((Counter(one) - Counter(other)).elements()), sorted((Counter(other) - Counter(one)).elements())


def _lower_case_words(text: str) -> list[str]:
    return [word[0] for word in words_of(text.casefold())]


def sentence_keys(pairs: Sequence[Pair]) -> dict[str, list[str]]:
    """Hash each prompt with each answer, by family, as the opening of a text that `surprisal` may have scored.

    An answer that is a token id may be any word, so there the prompt stands alone.
    """
    found: dict[str, list[str]] = {}
    for pair in pairs:
        members = [member for answer in pair.answers.values() for member in answer.members]
        for prompt, answer in itertools.product(pair.prompts.values(), members or [""]):
            found.setdefault(pair.family, []).extend(keys.as_an_opening(prompt.text + answer))
    return found


def units_of(pairs: Sequence[Pair], only_recipient: str | None) -> dict[str, str]:
    """Each family's unit, which has the name of the first of its families in the table.

    Families that share a pair are one. If only one condition is patched, so are those that share its prompt.
    """
    links: dict[str, list[Hashable]] = {pair.family: [] for pair in pairs}
    for pair in pairs:
        if not pair.fault:
            links[pair.family].append(prompt_key(pair, only_recipient) if only_recipient else prompts_key(pair))
    return first_linked(links)


def first_linked(links: Mapping[T, Sequence[Hashable]]) -> dict[T, T]:
    """For each member, the first of those to which shared keys link it, directly or through others."""
    order = {member: index for index, member in enumerate(links)}
    earlier = {member: member for member in order}  # leads, step by step, to the first of its group

    def first_of(member: T) -> T:
        while earlier[member] != member:
            earlier[member] = earlier[earlier[member]]
            member = earlier[member]
        return member

    owners: dict[Hashable, T] = {}  # the first member that has each key
    for member, its_keys in links.items():
        for key in its_keys:
            owner = owners.setdefault(key, member)
            first, later = sorted((first_of(owner), first_of(member)), key=order.__getitem__)
            earlier[later] = first
    return {member: first_of(member) for member in order}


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
