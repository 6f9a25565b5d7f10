"""Share out a stage's tasks, and give back their results in order."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ...errors import STOPS
from .team import Team, Work

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

T = TypeVar("T")
_AHEAD = 3  # tasks for each worker: the one that it has, and two more for while this process is busy with its own


@dataclass(frozen=True)
class Task(Generic[T]):
    """A piece of a stage that is computed, checked and saved as a whole."""

    compute: Callable[[Engine], Any]  # on any process, so it holds nothing but what it needs
    accept: Callable[[Any], T]  # on the first process: checks what was computed, and saves it
    saved: Any = None  # what an earlier attempt computed, if any did


def in_order(tasks: Iterable[Task[T]], team: Team, engine: Engine, may_stop: Callable[[], None]) -> Iterator[T]:
    """What each task's `accept` gives. Only a few tasks are held at once, so a large stage need not hold them all.

    `may_stop` is called before this process computes or waits.
    """
    tasks = iter(tasks)
    begun: deque[Work] = deque()
    to_accept: dict[Work, Task[T]] = {}
    accepted: dict[Work, T] = {}
    has_accepted = False

    def ready() -> list[Work]:
        # The first task comes first, so that the cross-check is of the same one whatever the processes' speeds.
        return [work for work in to_accept if work.is_done] if has_accepted or begun[0].is_done else []

    def accept(work: Work) -> None:
        accepted[work] = to_accept.pop(work).accept(work.outcome())

    try:
        while True:
            for task in itertools.islice(tasks, 1 + _AHEAD * (team.size - 1) - len(begun)):
                work = Work(task.compute, is_done=task.saved is not None, result=task.saved)
                begun.append(work)
                to_accept[work] = task
                if not work.is_done:
                    team.offer(work)
            if not begun:
                return
            for work in ready():
                accept(work)
                has_accepted = True
            if begun[0] in accepted:
                yield accepted.pop(begun.popleft())
                continue
            may_stop()
            if not team.help(engine):
                team.wait_until(lambda: bool(ready()))
    except STOPS:
        team.withdraw()
        for work in [work for work in to_accept if work.is_done and not work.error]:  # only unfinished work is lost
            accept(work)
        raise
    finally:
        team.withdraw()
