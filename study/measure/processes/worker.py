"""A worker: a process that loads the model, and computes what the first process sends it. It writes no file.

`--workers` starts each with `main`. Under torchrun, the command itself calls `serve`.
"""

from __future__ import annotations

import gc
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle

from patchstudy.traces.models.source import Source

from ...errors import AGAIN
from ..models import Model, importing

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Load:
    """Tells a worker which model to score with. None in its place tells it to free the one that it has."""

    source: Source
    precision: str
    on_gpu: bool
    threads: int | None


class _Worker:
    def __init__(self, local_rank: int) -> None:
        self.local_rank = local_rank
        self.loaded: Load | None = None
        self.engine: Engine | None = None

    def answer(self, message: bytes) -> bytes:
        """Carry out a `Load`, or a function of the engine. Gives its result, or else its error."""
        try:
            request = pickle.loads(message)
            if request is None or isinstance(request, Load):
                self._load(request)
                return pickle.dumps((None, None))
            return pickle.dumps((request(self.engine), None))
        except Exception as error:
            return _pickled_error(error)

    def _load(self, asked: Load | None) -> None:
        import torch

        from patchstudy.traces import devices
        from patchstudy.traces.backends.local import Local
        from patchstudy.traces.engine import Engine
        from patchstudy.traces.models import weights
        from patchstudy.traces.plans import dictionaries

        dictionaries.coder.cache_clear()  # of earlier stages
        if asked == self.loaded:
            return
        if self.engine:
            self.engine.backend.close()
            self.engine = self.loaded = None
        if asked is None:
            return
        if asked.threads:
            torch.set_num_threads(asked.threads)
        device = devices.choose_device(f"cuda:{self.local_rank}" if asked.on_gpu else "cpu")
        if asked.on_gpu:
            torch.cuda.set_device(device)  # or else each worker would also take memory on the first card
        checkpoint = Model(asked.source.location, asked.source).checkpoint()
        weights.download(asked.source, lambda _: None)
        self.engine = Engine(checkpoint, Local.load(checkpoint, device, None, asked.precision))
        self.loaded = asked


def _pickled_error(error: Exception) -> bytes:
    """An error as an answer. One of a library's own may not survive the journey, and then goes as its text."""
    try:
        answer = cloudpickle.dumps((None, error))
        pickle.loads(answer)
    except Exception:
        return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))
    return answer


def serve(open_store: Callable[[], Any], rank: int, local_rank: int, is_local: bool) -> NoReturn:
    """Answer the first process until it ends, and then exit at once."""
    parent = os.getppid()
    for number in (signal.SIGINT, signal.SIGTERM):
        # Slurm signals every process. The first must be the one to stop, or it would report this one as lost.
        signal.signal(number, lambda *_: threading.Timer(_GRACE_SECONDS, os._exit, [130]).start())
    with importing():
        from .link import Link

    def end(said_goodbye: bool) -> NoReturn:
        if not said_goodbye and rank == 1:  # one message, however many workers there are
            print(f"patchstudy: The first process was lost, so the others stop. {AGAIN}", file=sys.stderr, flush=True)
        os._exit(0 if said_goodbye else 1)

    link = Link.meet(open_store(), rank, is_first=False, is_local=is_local, is_alive=lambda: os.getppid() == parent)
    if not link:
        end(said_goodbye=False)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    link.listen(inbox.put, end)
    worker = _Worker(local_rank)
    while True:
        link.send(worker.answer(inbox.get()))


def file_store(path: str) -> Any:
    """Where the processes of `--workers` find each other, with no port open to the network."""
    from torch import distributed

    return distributed.FileStore(path, -1)


def main() -> NoReturn:
    path, rank = sys.argv[1:]
    gc.set_threshold(20_000, 10, 200)  # as the command does
    serve(lambda: file_store(path), int(rank), int(rank), is_local=True)
