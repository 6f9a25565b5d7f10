"""Start and continue studies from Python: a function for each command. The names in `__all__` are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Refusal

if TYPE_CHECKING:
    from .api.commands import (
        amend,
        audit,
        check,
        compare,
        confirm,
        dev_gate,
        explore,
        export,
        init,
        load_model,
        map_sites,
        panel,
        patch,
        power,
        register,
        report,
        run_address,
        run_surprisal,
        word_surprisal,
    )

__all__ = [
    "Refusal",
    "amend",
    "audit",
    "check",
    "compare",
    "confirm",
    "dev_gate",
    "explore",
    "export",
    "init",
    "load_model",
    "map_sites",
    "panel",
    "patch",
    "power",
    "register",
    "report",
    "run_address",
    "run_surprisal",
    "word_surprisal",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `patchstudy --help` waits for no library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".api.commands", __name__), name)


def __dir__() -> list[str]:
    return __all__
