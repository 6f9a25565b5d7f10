"""Datasets in; Datasets, figures and reports out. Loads no torch.

The names in `__all__`, and those of `patchstudy.analysis.figures`, are the public API.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cells import ResultError as ResultError
    from .runs.run import Run as Run
    from .surprisal.words import word_table as word_table

# HDF5 could neither read nor write where a file system has no locks. It needs none, since a result is replaced whole.
os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")

_MODULES = {
    "ResultError": "cells",
    "Run": "runs.run",
    "accuracy": "v4.contrasts",
    "bootstrap": "stats.intervals",
    "combine": "runs.reshape",
    "contrasts": "results",
    "diagnose": "v4.gate",
    "effects": "v4.contrasts",
    "flips": "v4.contrasts",
    "gate": "v4.gate",
    "interval": "stats.intervals",
    "open_run": "runs.run",
    "supplementary": "stats.intervals",
    "tidy": "runs.reshape",
    "word_table": "surprisal.words",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Load a public name on first use, since `patchstudy --help` imports this package and must not wait for xarray."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
