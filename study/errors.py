"""The ways in which a command stops early."""

from __future__ import annotations

import errno
import sys

from patchstudy.analysis.errors import Refusal, refuse_any

__all__ = ["AGAIN", "STOPS", "ProcessLost", "Refusal", "TimeLimit", "is_disk_full", "is_stopping", "refuse_any"]

AGAIN = "Finished work is saved, and the same command continues."


class TimeLimit(BaseException):
    """The study's time limit was reached.

    Like KeyboardInterrupt, this must pass through libraries that catch Exception.
    """


class ProcessLost(BaseException):
    """One of a stage's other processes has died. This, too, may arise in the middle of any library's work."""


STOPS = (KeyboardInterrupt, TimeLimit, ProcessLost)  # what ends a stage through no fault in its scores


def is_stopping() -> bool:
    """Whether the code that a signal has interrupted is already winding up, which a second stop would cut short."""
    error = sys.exception()
    while error and not isinstance(error, (*STOPS, SystemExit)):
        error = error.__context__
    return error is not None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
