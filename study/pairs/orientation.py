"""Which way round each pair stands.

Steering, and a mean direction, lead from the bases to the sources. Pairs that stand the other way round would cancel
the rest, so they are turned first.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence

from patchstudy.analysis.pairs.tasks import CONDITIONS

from ..errors import Refusal
from .design import Design
from .table.answers import Answer
from .table.rows import Pair
from .table.units import differing_words, first_linked

Contrast = tuple[str, Hashable, Hashable]  # where a pair's two sides differ, what the first has, and what the second


def turned(design: Design) -> set[int]:
    """The numbers of the pairs that stand the other way round, so that their source is like the others' base.

    A pair with a `base_type` is turned unless that is the first of the two types to appear in the table.
    Any other is turned if it has an earlier pair's answers, swapped.
    """
    if design.conditions != CONDITIONS:
        return set()
    first_types = _first_base_types(design)
    found = set()
    seen: set[tuple[object, ...]] = set()  # earlier pairs' answers, the right way round
    for pair in design.pairs:
        answers = tuple(map(_as_a_set, pair.answers.values()))
        swapped = answers[::-1]
        base_type = _base_type(pair)
        is_turned = base_type != first_types[pair.construction] if base_type else swapped != answers and swapped in seen
        if is_turned:
            found.add(pair.number)
        seen.add(swapped if is_turned else answers)
    return found


def doubt(design: Design) -> str:
    """Why the pairs may not all stand the same way round even when `turned`, or "" if nothing suggests that.

    Two pairs may differ in opposite ways, as author/authors and pilots/pilot do. Or the table is known to be
    counterbalanced, and nothing ties some of its pairs to the rest.
    """
    pairs = {pair.number: pair for pair in design.pairs if not pair.fault}
    if design.conditions != CONDITIONS:
        return ""
    scales = _scales(design)
    scale_of = {number: scales[pair.construction] if _base_type(pair) else None for number, pair in pairs.items()}
    are_turned = turned(design)
    contrasts = {number: _contrasts(pair, number in are_turned) for number, pair in pairs.items()}
    firsts: dict[Contrast, dict[str | None, Pair]] = {}  # the first pair that has each contrast, on each scale
    for number, pair in pairs.items():
        for where, one, other in contrasts[number]:
            for scale, opposite in firsts.get((where, other, one), {}).items():
                if scale is None or scale != scale_of[number]:
                    return f"the {where} of {opposite.name} and of {pair.name} differ in opposite ways"
            firsts.setdefault((where, one, other), {}).setdefault(scale_of[number], pair)
    links = {number: [*contrasts[number], *filter(None, [scale_of[number]])] for number in pairs}
    first, *unrelated = dict.fromkeys(first_linked(links).values()) or [0]
    if are_turned and unrelated:
        return (
            "some pairs have base and source exchanged, and nothing shows whether "
            f"{pairs[unrelated[0]].name} stands as {pairs[first].name} does"
        )
    return ""


def _scales(design: Design) -> dict[str, str]:
    """For each construction, the first of those whose base types can be compared with its own.

    All can if the table has just two types. Otherwise nothing says that one's `sg` is another's `singular`.
    """
    by_construction = {name: sorted(types - {""}) for name, types in _types_by_construction(design.pairs).items()}
    if len({*map(_base_type, design.pairs)} - {""}) <= 2:
        return dict.fromkeys(by_construction, design.pairs[0].construction)
    return first_linked(by_construction)


def _contrasts(pair: Pair, is_turned: bool) -> list[Contrast]:
    """The ways in which a pair's two sides differ. One that it has both ways round says nothing, and is left out."""
    found = list(_between("prompts", *(prompt.text for prompt in pair.prompts.values())))
    if len(pair.answers) == 2:
        one, other = pair.answers.values()
        found += [("answers", _as_a_set(one), _as_a_set(other)), *_between("answers", str(one), str(other))]
    found = [(where, one, other) for where, one, other in found if (where, other, one) not in found]
    return [(where, other, one) for where, one, other in found] if is_turned else found


def _between(where: str, base: str, source: str) -> Iterator[Contrast]:
    """How two texts differ, word by word and without any stem that two words share: key and keys give "" and "s"."""
    in_base, in_source = differing_words(base, source)
    if len(in_base) != len(in_source):
        in_base, in_source = [" ".join(in_base)], [" ".join(in_source)]
    for one, other in zip(in_base, in_source, strict=True):
        stem = len(os.path.commonprefix([one, other]))  # noqa: RUF071
        yield where, one[stem:], other[stem:]


def _as_a_set(answer: Answer) -> frozenset[object]:
    return frozenset(answer.members + answer.ids)


def _base_type(pair: Pair) -> str:
    return pair.others.get("base_type", "").casefold()


def _first_base_types(design: Design) -> dict[str, str]:
    """For each construction, the base type that is not turned. Refuses more than two in one, or gaps.

    It is the first in the table, of the table's two types or, if that has more, of the construction's own.
    """
    table_order = list(dict.fromkeys(_base_type(pair) for pair in design.pairs))
    by_construction = _types_by_construction(design.pairs)
    named = [name for name in table_order if name]
    if len(named) == 2 and design.rules.orients_pairs:
        return dict.fromkeys(by_construction, named[0])
    return {construction: min(types, key=table_order.index) for construction, types in by_construction.items()}


def _types_by_construction(pairs: Sequence[Pair]) -> dict[str, set[str]]:
    by_construction: dict[str, set[str]] = {}
    for pair in pairs:
        by_construction.setdefault(pair.construction, set()).add(_base_type(pair))
    for construction, types in by_construction.items():
        if len(types) > 2 or (len(types) > 1 and "" in types):
            raise Refusal(
                f"In {construction}, base_type is one of {', '.join(map(repr, sorted(types)[:5]))}. A direction leads "
                "from one type to another, so give each pair one of two."
            )
    return by_construction
