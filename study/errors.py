"""How the product says no."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import Any

AGAIN = "Finished work is saved, and the same command continues."


class Refusal(Exception):
    """patchstudy will not go on. The message names the cause and the remedy."""

    def __init__(self, message: str, shown: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.shown = shown  # what a check had found by then


def refuse_any(heading: str, problems: Sequence[str], shown: Sequence[Any] = (), most: int = 40) -> None:
    """Refuse if there are any problems, and list them together, so that one round of edits is enough."""
    if problems:
        unique = list(dict.fromkeys(problems))
        lines = [heading, *(f"  - {problem}" for problem in unique[:most])]
        if len(unique) > most:
            lines.append(f"  ... and {len(unique) - most} more")
        raise Refusal("\n".join(lines), shown)


class TimeLimit(BaseException):
    """The study's time limit was reached.

    Like KeyboardInterrupt, this must pass through libraries that catch Exception.
    """


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
