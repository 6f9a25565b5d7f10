"""Which families are for development, and which are held back for confirmation."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

SIDES = ("development", "confirmation")


def divide(families: Iterable[str], seed: str, kept: Mapping[str, str]) -> dict[str, str]:
    """Each family's side. They sort by the hex SHA256 of the seed and their name, and the first half is development.

    `kept` maps families' names, in lower case, to the sides that they had in earlier versions of the study. They stay
    there, and the other families fill development up to half.
    """
    ordered = sorted(families, key=lambda name: hashlib.sha256((seed + name).encode()).hexdigest())
    sides = {name: kept[name.casefold()] for name in ordered if name.casefold() in kept}
    places_left = len(ordered) // 2 - [*sides.values()].count("development")
    new = [name for name in ordered if name not in sides]
    return sides | {name: "development" if index < places_left else "confirmation" for index, name in enumerate(new)}
