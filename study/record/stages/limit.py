"""A study's time limit."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from patchstudy.study.errors import TimeLimit, is_stopping

GRACE_SECONDS = 60  # work in hand at the time limit gets this long to finish and be saved


class Clock:
    """Counts an attempt's time against the limit."""

    def __init__(self, minutes: float) -> None:
        self.minutes = minutes
        self._deadline = time.monotonic() + 60 * minutes
        self._paused: float | None = None  # since when, if it is

    def set_waiting(self, is_waiting: bool) -> None:
        """Pause the clock, or start it again. Time in a server's queue does not count."""
        now = time.monotonic()
        if self._paused is not None:
            self._deadline += now - self._paused
        self._paused = now if is_waiting else None

    def stop_if_late(self, grace: float = 0) -> None:
        """Raise TimeLimit if the limit, and `grace` seconds more, have passed."""
        if (self._paused or time.monotonic()) >= self._deadline + grace:
            raise TimeLimit(f"The study's time limit of {self.minutes:g} minutes was reached.")


@contextmanager
def time_limit(minutes: float) -> Iterator[Clock]:
    """Start a clock, which the caller checks between batches.

    On the main thread, an alarm also stops a batch that overruns, and SIGTERM interrupts as Ctrl-C does.
    """
    clock = Clock(minutes)
    if threading.current_thread() is not threading.main_thread():
        yield clock
        return

    def alarm(*_: Any) -> None:
        if not is_stopping():
            clock.stop_if_late(GRACE_SECONDS)

    def terminate(*_: Any) -> None:
        if not is_stopping():
            raise KeyboardInterrupt

    handlers = {signal.SIGALRM: alarm, signal.SIGTERM: terminate}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes + GRACE_SECONDS, 5)  # and again, since waiting defers it
    try:
        yield clock
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)
