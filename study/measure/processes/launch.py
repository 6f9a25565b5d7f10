"""How this process was launched. Needs no torch."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Torchrun:
    """This process's place among those that torchrun started."""

    rank: int
    processes: int
    local_rank: int  # on its own node
    local_processes: int

    @classmethod
    def found(cls) -> Torchrun | None:
        """None unless torchrun started this process, and others with it."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    def store(self) -> Any:
        """Where the processes find each other. After torchrun restarts them, they must not find the old ones."""
        from torch import distributed

        store, _, _ = next(distributed.rendezvous("env://"))
        return distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
