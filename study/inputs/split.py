"""Which families are for development, and which are held back for confirmation."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

SIDES = ("development", "confirmation")


def divide(families: Iterable[str], seed: str, kept: Mapping[str, str]) -> dict[str, str]:
    """Each family's side. They sort by the hex SHA256 of the seed and their name, and the first half is development.

    `kept` has the sides that an amended study's ancestors gave, by name in lower case. Only the other
    families are divided, so that the halves come out as even as they can.
    """
    ordered = sorted(families, key=lambda name: hashlib.sha256((seed + name).encode()).hexdigest())
    sides = {name: kept[name.casefold()] for name in ordered if name.casefold() in kept}
    room = len(ordered) // 2 - [*sides.values()].count("development")
    new = [name for name in ordered if name not in sides]
    return sides | {name: "development" if index < room else "confirmation" for index, name in enumerate(new)}
