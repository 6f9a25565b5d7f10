"""The first process's hold on its workers: work that waits, who has which, and what to do when one is lost."""

from __future__ import annotations

import _thread
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import cloudpickle

from ...errors import ProcessLost, is_stopping

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

    from .link import Link

_LOST = signal.SIGUSR2  # only simulated, to interrupt the main thread


@dataclass(eq=False)
class Work:
    """Something for a process to compute and, once it has, the result."""

    request: Any  # a function of an engine, or a `Load`
    is_done: bool = False
    result: Any = None
    error: Exception | None = None

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self.result


class Team:
    """This process and its workers, if it has any. Work goes to whichever process is free first."""

    def __init__(self) -> None:
        self._links: dict[int, Link] = {}  # by rank
        self._waiting: deque[Work] = deque()
        self._given: dict[int, deque[Work]] = {}
        self._changed = threading.Condition()
        self._lost: int | None = None  # the rank of a worker that has died
        self._is_watching = False

    @property
    def size(self) -> int:
        return 1 + len(self._links)

    def add(self, rank: int, link: Link | None) -> None:
        """Take on a worker. With no link, it never came."""
        if not link:
            raise ProcessLost(f"Process {rank} did not start.")
        self._links[rank], self._given[rank] = link, deque()
        link.listen(partial(self._on_answer, rank), partial(self._on_end, rank))

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def ask_each(self, request: Any) -> list[Work]:
        """Give every worker the same request, in the order of their ranks."""
        asked = [Work(request) for _ in self._links]
        with self._changed:
            for rank, work in zip(self._links, asked, strict=True):
                self._give(rank, work)
        return asked

    def answers(self, asked: list[Work]) -> list[Any]:
        self.wait_until(lambda: all(work.is_done for work in asked))
        return [work.outcome() for work in asked]

    def offer(self, work: Work) -> None:
        """Let any process compute this."""
        with self._changed:
            self._waiting.append(work)
            self._hand_out()

    def withdraw(self) -> None:
        """Drop the work that no process has begun."""
        with self._changed:
            self._waiting.clear()

    def help(self, engine: Engine) -> bool:
        """Compute the oldest work that no worker has begun. Says whether there was any."""
        with self._changed:
            self._require_all()
            if not self._waiting:
                return False
            work = self._waiting.popleft()
        work.result = work.request(engine)
        work.is_done = True
        return True

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._lost is not None or is_over())
            self._require_all()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Within this block, the loss of a worker interrupts the main thread, even in the middle of a long job."""
        if not self._links or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(_LOST, self._interrupt)
        self._is_watching = True
        try:
            self._require_all()
            yield
        finally:
            self._is_watching = False
            signal.signal(_LOST, previous)

    def _interrupt(self, *_: object) -> None:
        if not is_stopping():
            self._require_all()

    def _require_all(self) -> None:
        if self._lost is not None:
            raise ProcessLost(
                f"Process {self._lost} of {self.size}, counting from 0, was lost, as when it is killed for memory. "
                "The others have stopped."
            )

    def _hand_out(self) -> None:
        for rank, given in self._given.items():
            if self._waiting and not given:
                self._give(rank, self._waiting.popleft())

    def _give(self, rank: int, work: Work) -> None:
        try:
            message = cloudpickle.dumps(work.request)  # which, unlike pickle, can send a user's function
        except Exception as error:  # as when that holds an open file
            work.error, work.is_done = error, True
            return
        self._given[rank].append(work)
        self._links[rank].send(message)

    def _on_answer(self, rank: int, message: bytes) -> None:
        result, error = pickle.loads(message)
        with self._changed:
            work = self._given[rank].popleft()
            work.result, work.error, work.is_done = result, error, True
            self._hand_out()
            self._changed.notify_all()

    def _on_end(self, rank: int, _said_goodbye: bool) -> None:
        with self._changed:
            if self._lost is None:
                self._lost = rank
                if self._is_watching:
                    _thread.interrupt_main(_LOST)
            self._changed.notify_all()
