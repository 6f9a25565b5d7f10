"""A connection between the first process and one worker, over torch.distributed.

It uses gloo even between GPUs. Jobs and scores are small and lie in main memory, and NCCL would hang on a dead peer.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

SILENCE = timedelta(seconds=40)  # after which the other process counts as dead, as when its node has failed
_JOINING_SECONDS = 600  # that a process on another node may take to import its libraries, from a cluster's slow disks
_BEAT_SECONDS = 2
_BEAT, _GOODBYE = 0, -1  # sent in place of a message's length


class Link:
    """Sends and receives messages on threads of its own, so that it stays alive while either process computes."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._peer = 1 - group.rank()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    @classmethod
    def meet(cls, store: Any, rank: int, is_first: bool, is_local: bool, is_alive: Callable[[], bool]) -> Link | None:
        """Connect the first process with the worker of this rank. Gives None if the other one never comes.

        Each worker has a group to itself, since gloo closes all of a group's connections when one falls silent.
        """
        store = distributed.PrefixStore(f"patchstudy/{rank}", store)
        ours, theirs = ("first", "worker") if is_first else ("worker", "first")
        store.set(ours, "here")
        deadline = math.inf if is_local else time.monotonic() + _JOINING_SECONDS
        # The store's own wait could not be interrupted.
        while not store.check([theirs]) and is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        if not (store.check([theirs]) and is_alive()):
            return None
        gloo, place = distributed.ProcessGroupGloo, int(not is_first)
        if not is_local:
            return cls(gloo(store, place, 2, SILENCE))
        options = gloo._Options()  # noqa: SLF001
        options._devices = [gloo.create_device(hostname="127.0.0.1")]  # noqa: SLF001
        options._timeout = SILENCE  # noqa: SLF001
        return cls(gloo(store, place, 2, options))

    def listen(self, on_message: Callable[[bytes], None], on_end: Callable[[bool], None]) -> None:
        """Start the threads. `on_end` is told whether the other process said goodbye."""
        self._threads = [
            threading.Thread(target=self._send_all, daemon=True),
            threading.Thread(target=self._receive_all, args=(on_message, on_end), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """Say goodbye, and wait for the other process to go. A thread that is still in gloo would abort this one."""
        self._outbox.put(None)
        for thread in self._threads:
            thread.join()

    def _send_all(self) -> None:
        with suppress(RuntimeError):  # a lost connection, which the other thread reports
            while (message := self._next_message()) is not None:
                self._send(torch.tensor([len(message)]))
                if message:
                    self._send(torch.frombuffer(bytearray(message), dtype=torch.uint8))
            self._send(torch.tensor([_GOODBYE]))

    def _next_message(self) -> bytes | None:
        """What there is to send, or else an empty message, as a sign of life."""
        try:
            return self._outbox.get(timeout=_BEAT_SECONDS)
        except queue.Empty:
            return b""

    def _send(self, tensor: torch.Tensor) -> None:
        self._group.send([tensor], self._peer, 0).wait(SILENCE)

    def _receive_all(self, on_message: Callable[[bytes], None], on_end: Callable[[bool], None]) -> None:
        length = _BEAT
        try:
            with suppress(RuntimeError):
                while (length := self._receive(1, torch.int64).item()) != _GOODBYE:
                    if length != _BEAT:
                        on_message(self._receive(length, torch.uint8).numpy().tobytes())
        finally:
            on_end(length == _GOODBYE)

    def _receive(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(count, dtype=dtype)
        self._group.recv([tensor], self._peer, 0).wait(SILENCE)
        return tensor
