"""How the product says no."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_LISTED = 40


class Refusal(Exception):
    """The message names the cause and the remedy, and is all that the user sees."""


def refuse_any(heading: str, problems: Sequence[str]) -> None:
    """Report every problem at once, so that one round of edits is enough."""
    if problems:
        unique = list(dict.fromkeys(problems))
        lines = [heading, *(f"  - {problem}" for problem in unique[:_MOST_LISTED])]
        if len(unique) > _MOST_LISTED:
            lines.append(f"  ... and {len(unique) - _MOST_LISTED} more")
        raise Refusal("\n".join(lines))


class TimeLimit(BaseException):
    """Like KeyboardInterrupt, this must pass through libraries that catch Exception."""
