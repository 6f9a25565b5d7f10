"""A study's time limit."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import TimeLimit

GRACE_SECONDS = 60  # work in hand at the time limit gets this long to finish and be saved


@contextmanager
def time_limit(minutes: float) -> Iterator[Callable[[], None]]:
    """Gives a function to call between batches. On the main thread, an alarm also stops a batch that overruns."""
    deadline = time.monotonic() + 60 * minutes

    def stop_if_late(*_: Any) -> None:
        if time.monotonic() >= deadline:
            raise TimeLimit(f"The study's time limit of {minutes:g} minutes was reached.")

    if threading.current_thread() is not threading.main_thread():
        yield stop_if_late
        return
    handlers = {signal.SIGALRM: stop_if_late, signal.SIGTERM: signal.default_int_handler}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes + GRACE_SECONDS)
    try:
        yield stop_if_late
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)
