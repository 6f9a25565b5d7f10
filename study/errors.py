"""The ways in which a command stops early."""

from __future__ import annotations

import errno

from patchstudy.analysis.errors import Refusal, refuse_any

__all__ = ["AGAIN", "Refusal", "TimeLimit", "is_disk_full", "refuse_any"]

AGAIN = "Finished work is saved, and the same command continues."


class TimeLimit(BaseException):
    """The study's time limit was reached.

    Like KeyboardInterrupt, this must pass through libraries that catch Exception.
    """


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
