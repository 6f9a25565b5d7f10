"""Start the workers that `--workers` asks for, or join those that torchrun has started."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ...errors import Refusal
from ..models import Model
from ..options import Options
from . import worker
from .launch import Torchrun
from .team import Team, Work


class _Started:
    """Workers on this machine, which share its threads with this process."""

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self._team = Team()
        self._threads: int | None = None  # that this process had to itself
        self._folder = tempfile.TemporaryDirectory(prefix="patchstudy-workers-")
        self._store = str(Path(self._folder.name, "store"))
        # -P, or else a file in the user's folder could stand in for a library.
        command = [sys.executable, "-P", "-c", f"from {worker.__name__} import main; main()", self._store]
        self._children = {
            # In a session of its own, so that Ctrl-C reaches only this process.
            rank: subprocess.Popen([*command, str(rank)], stdin=subprocess.DEVNULL, start_new_session=True)
            for rank in range(1, processes)
        }

    @cached_property
    def team(self) -> Team:
        """The workers, once each has imported its libraries."""
        import torch

        from .link import Link

        store = worker.file_store(self._store)
        for rank, child in self._children.items():
            is_alive = partial(_is_running, child)
            self._team.add(rank, Link.meet(store, rank, is_first=True, is_local=True, is_alive=is_alive))
        self._threads = torch.get_num_threads()
        torch.set_num_threads(max(1, self._threads // self.processes))
        return self._team

    def close(self) -> None:
        for child in self._children.values():
            child.kill()  # they hold nothing that could be lost
            child.wait()
        self._team.close()
        self._folder.cleanup()
        if self._threads:
            import torch

            torch.set_num_threads(self._threads)


def _is_running(child: subprocess.Popen[bytes]) -> bool:
    return child.poll() is None


@dataclass
class _Kept:
    """The workers that the stages of one command share."""

    started: _Started | None = None
    torchrun: Torchrun | None = None
    joined: Team | None = None  # torchrun's
    loaded: Team | None = None  # whichever has been told to load a model, and not yet to free it
    freeing: Callable[[], object] = lambda: None  # waits until it has


_KEPT: ContextVar[_Kept] = ContextVar("workers")


@contextmanager
def keeping() -> Iterator[None]:
    """Within this block, a stage leaves its workers running for the next."""
    if _KEPT.get(None):
        yield
        return
    token = _KEPT.set(_Kept())
    try:
        yield
    finally:
        release()
        _KEPT.reset(token)


def release() -> None:
    """End any workers that this process started."""
    if (kept := _KEPT.get(None)) and kept.started:
        kept.started.close()
        kept.started, kept.loaded, kept.freeing = None, None, lambda: None


def unload() -> None:
    """Have the workers free their copies of a model."""
    if (kept := _KEPT.get(None)) and kept.loaded:
        kept.freeing = partial(kept.loaded.answers, kept.loaded.ask_each(None))
        kept.loaded = None


@contextmanager
def under(torchrun: Torchrun) -> Iterator[None]:
    """Within this block, every stage shares its work with torchrun's other processes. They end with it."""
    from .link import Link

    team, store = Team(), torchrun.store()
    token = _KEPT.set(_Kept(torchrun=torchrun, joined=team))
    try:
        for rank in range(1, torchrun.processes):
            team.add(rank, Link.meet(store, rank, is_first=True, is_local=False, is_alive=lambda: True))
        yield
    finally:
        _KEPT.reset(token)
        team.close()


def on_this_machine(options: Options) -> int:
    """How many processes are to load the model here."""
    torchrun = _KEPT.get(_Kept()).torchrun
    return torchrun.local_processes if torchrun else options.workers or 1


def are_several(options: Options) -> bool:
    return bool(_KEPT.get(_Kept()).torchrun) or (options.workers or 1) > 1


def are_yet_to_load(options: Options) -> bool:
    """Whether there are to be workers that have no model yet. Any that are freeing one are waited for."""
    kept = _KEPT.get(_Kept())
    kept.freeing()
    return are_several(options) and not kept.loaded


def require_possible(model: Model, options: Options) -> None:
    """Refuse options under which each process could not have the model on a device of its own."""
    torchrun = _KEPT.get(_Kept()).torchrun
    if torchrun and options.workers not in (None, torchrun.processes):
        raise Refusal(f"torchrun has started {torchrun.processes} processes. Leave out --workers.")
    if not are_several(options):
        return
    if options.remote:
        raise Refusal("A server does the work of --remote, so more processes here would not help. Use one, or --local.")
    if options.device_map:
        raise Refusal(
            "A device map spreads one model over the cards, and each of several processes needs a card to "
            "itself. Use one process, or else --device cuda."
        )
    if model.source.in_memory:
        raise Refusal(f"Other processes cannot load {model.name}. Save it in a folder, or leave out workers=.")
    import torch

    from patchstudy.traces import devices

    device = devices.choose_device(options.device)
    cards, processes = torch.cuda.device_count(), on_this_machine(options)
    if device not in ("cpu", "cuda", "cuda:0"):
        raise Refusal(
            "Several processes take a card each, from the first. Give --device cuda, and choose the cards "
            "with CUDA_VISIBLE_DEVICES."
        )
    if device != "cpu" and cards < processes:
        raise Refusal(
            f"{processes} processes need a GPU each, and this machine has {cards}. Use fewer, or --device cpu."
        )


def start(options: Options) -> None:
    """Within `keeping`, start any workers that are asked for. They import their libraries meanwhile."""
    kept, processes = _KEPT.get(), options.workers or 1
    if kept.started and kept.started.processes != processes:
        release()
    if processes > 1 and not (kept.started or kept.torchrun):
        kept.started = _Started(processes)


def begin_loading(model: Model, options: Options, precision: str) -> tuple[Team, list[Work]]:
    """Have each worker begin to load the model. Gives the team, and the work that ends when they have it."""
    start(options)
    kept = _KEPT.get()
    team = kept.joined or (kept.started.team if kept.started else Team())
    if team.size == 1:
        return team, []
    import torch

    from patchstudy.traces import devices

    on_gpu = devices.choose_device(options.device) != "cpu"
    threads = torch.get_num_threads() if kept.started else None  # torchrun sets its own
    kept.loaded = team
    return team, team.ask_each(worker.Load(model.source, precision, on_gpu, threads))
