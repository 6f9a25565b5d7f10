"""One attempt at a stage, as the history tells it: how it started, and how it ended."""

from __future__ import annotations

import functools
import os
import platform
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

from patchstudy.analysis.runs.history import Ended, Started
from patchstudy.study.errors import ProcessLost, Refusal, TimeLimit, is_disk_full
from patchstudy.study.measure.options import Options
from patchstudy.traces.errors import EngineError

from .run_folder import RunFolder

LIBRARIES = ("patchstudy", "nnsight", "torch", "transformers", "numpy", "xarray", "scipy", "scikit-learn")
version = functools.cache(metadata.version)  # each look-up searches the whole environment


@contextmanager
def attempt(
    folder: RunFolder, stage: str, model: str, request: dict[str, Any] | None, options: Options
) -> Iterator[dict[str, Any]]:
    """Record that an attempt starts and, whatever happens, how it ends.

    The caller adds the hardware that it used to the dict that this gives.
    """
    machine = {"system": platform.system(), "processor": platform.machine(), "cores": os.cpu_count()}
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    folder.append(
        Started(stage=stage, model=model, request=request, options=options.settings, versions=versions, machine=machine)
    )
    started = time.monotonic()
    outcome = "finished"
    hardware: dict[str, Any] = {}
    try:
        yield hardware
    except BaseException as error:
        outcome = _outcome(error)
        raise
    finally:
        seconds = round(time.monotonic() - started, 2)
        with suppress(OSError):  # on a full disk, the next attempt records that this one did not end
            folder.append(Ended(stage=stage, outcome=outcome, seconds=seconds, peak_bytes=_peak_bytes(), **hardware))


def _peak_bytes() -> int:
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in kilobytes


def _outcome(error: BaseException) -> str:
    """Name an error for the history. Other libraries' messages are left out, since they may hold a host or a key."""
    if isinstance(error, EngineError):
        return error.outcome
    if isinstance(error, Refusal):
        return "refused: " + str(error).split(". ")[0]
    if is_disk_full(error):
        return "disk full"
    names = {
        KeyboardInterrupt: "interrupted",
        TimeLimit: "time limit",
        ProcessLost: "process lost",
        MemoryError: "out of memory",
    }
    return names.get(type(error), f"error: {type(error).__name__}")
