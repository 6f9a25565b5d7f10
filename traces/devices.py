"""This machine's devices, and the memory that this process may use on each."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from .errors import EngineError

CGROUPS, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of malloc.h


def choose_device(requested: str | None) -> str:
    """The device to run on: the one requested, or else a GPU if there is one.

    A request for Apple's MPS gives the CPU. MPS has no float64, which the scores' sums and the test of rounding need.
    """
    name = requested or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    count = torch.cuda.device_count()
    if name == "cpu" or kind == "mps":
        return "cpu"
    if kind == "cuda" and (index or "0").isdigit() and int(index or 0) < count:
        return name
    choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
    raise EngineError(f"There is no device {name!r} to run on. Choose from: {choices}.")


def input_device(module: Any) -> torch.device:
    """Where a model's inputs go. Weights offloaded to disk say "meta", which would discard them."""
    device = module.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def free_memory(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.mem_get_info(device)[0])
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    It would give each large tensor's pages back to the system, and faulting them in again takes a tenth of a pass.
    """
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that an older glibc accepts
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**27)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**29)


def release_memory() -> None:
    torch.cuda.empty_cache()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    """The bytes left under each memory limit on this process. psutil sees only the host's, even in Docker or Slurm."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1, or else 2. Cached files do not count, since they give way.
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in (Path(path), *Path(path).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            with suppress(OSError, ValueError, KeyError):  # no such group in this container, or no limit
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(stat[used])


def budget(limits: dict[Any, str] | None) -> dict[Any, Any]:
    """What a device map may use. accelerate ignores any device that is not listed, which keeps MPS out."""
    cards = range(torch.cuda.device_count())
    if unknown := [str(device) for device in limits or () if device != "cpu" and device not in cards]:
        raise EngineError(f"--max-memory names GPU {unknown[0]}, and this machine has {len(cards)}. They count from 0.")
    free: dict[Any, Any] = {card: free_memory(f"cuda:{card}") for card in cards} | {"cpu": free_memory("cpu")}
    return {device: int(0.9 * room) for device, room in free.items()} | (limits or {})
