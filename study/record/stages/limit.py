"""A study's time limit."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from patchstudy.study.errors import TimeLimit

GRACE_SECONDS = 60  # work in hand at the time limit gets this long to finish and be saved


class Clock:
    def __init__(self, minutes: float) -> None:
        self.minutes, self._deadline = minutes, time.monotonic() + 60 * minutes
        self._paused: float | None = None

    def set_waiting(self, is_waiting: bool) -> None:
        """Time in a server's queue does not count."""
        now = time.monotonic()
        self._deadline += 0 if self._paused is None else now - self._paused
        self._paused = now if is_waiting else None

    def stop_if_late(self, grace: float = 0) -> None:
        if (self._paused or time.monotonic()) >= self._deadline + grace:
            raise TimeLimit(f"The study's time limit of {self.minutes:g} minutes was reached.")


@contextmanager
def time_limit(minutes: float) -> Iterator[Clock]:
    """The caller checks the clock between batches. On the main thread, an alarm also stops a batch that overruns."""
    clock = Clock(minutes)
    if threading.current_thread() is not threading.main_thread():
        yield clock
        return

    def alarm(*_: Any) -> None:
        clock.stop_if_late(GRACE_SECONDS)

    handlers = {signal.SIGALRM: alarm, signal.SIGTERM: signal.default_int_handler}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes + GRACE_SECONDS, 5)  # and again, since waiting defers it
    try:
        yield clock
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)
