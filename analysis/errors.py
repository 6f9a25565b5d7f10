"""How the product says no."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Refusal(Exception):
    """patchstudy will not go on. The message names the cause and the remedy."""

    def __init__(self, message: str, shown: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.shown = shown  # what a check had found by then


def refuse_any(heading: str, problems: Sequence[str], shown: Sequence[Any] = (), most: int = 40) -> None:
    """Refuse if there are any problems, and list them together, so that one round of edits is enough."""
    if problems:
        raise Refusal(with_problems(heading, problems, most), shown)


def with_problems(heading: str, problems: Sequence[str], most: int = 40) -> str:
    """A message that lists each problem once."""
    unique = list(dict.fromkeys(problems))
    lines = [heading, *(f"  - {problem}" for problem in unique[:most])]
    if len(unique) > most:
        lines.append(f"  ... and {len(unique) - most} more")
    return "\n".join(lines)
