"""Heads, neurons and features as the members of a circuit: `9.9`, `3.neuron.12` and `3.feature.12`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from patchstudy.traces.job.sites import Site

EDGES, HEADS, NEURONS, FEATURES = "edges", "heads", "neurons", "features"
PART = r"neuron|(?:(?:mlp|attention)\.)?feature"
_UNIT = re.compile(rf"(?P<layer>[0-9]{{1,4}})\.(?:(?P<part>{PART})\.)?(?P<index>[0-9]{{1,8}})")
_BETWEEN = re.compile(r"[\s,+]+")


def are_names(text: str) -> bool:
    """Whether a text begins with a unit's name, and so is no file's."""
    return bool(_UNIT.fullmatch(_BETWEEN.split(text.strip().lower())[0]))


def parse(name: str) -> tuple[Site, int]:
    """The place that has all of a unit's kind in its block, and the unit's index there."""
    parts = _UNIT.fullmatch(name)
    if not parts:
        raise ValueError(f"{name!r:.40} is no unit: write 9.9, 3.neuron.12 or 3.feature.12")
    return Site(int(parts["layer"]), (), parts["part"] or "heads"), int(parts["index"])


def name(place: Site, index: int) -> str:
    return f"{place.layer}.{index}" if place.component == "heads" else f"{place.layer}.{place.component}.{index}"


def kind_of(unit: str) -> str:
    return {"heads": HEADS, "neuron": NEURONS}.get(parse(unit)[0].component, FEATURES)


def tidied(texts: Iterable[str]) -> tuple[str, ...]:
    """These units, each once, in one spelling and in forward order. A bare number is of the block before it."""
    units: list[tuple[Site, int]] = []
    for word in _BETWEEN.split(" ".join(texts).strip(" \n\t,").lower()):
        goes_on = word.isdecimal() and units and units[-1][0].component != "heads"
        units.append((units[-1][0], int(word)) if goes_on else parse(word))
    return tuple(name(*unit) for unit in sorted(set(units), key=lambda unit: (unit[0].point, unit[1])))
