"""Start and continue studies from Python: a function for each command. The names in `__all__` are the public API."""

from typing import TYPE_CHECKING, Any

from .errors import Refusal

if TYPE_CHECKING:
    from .api.continuing import confirm, explore, find_circuit, map_sites
    from .api.editing import amend, init
    from .api.notebooks import load_model, patch, word_surprisal
    from .api.results import audit, compare, export, power, report
    from .api.starting import check, dev_gate, panel, register, run_address, run_surprisal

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
    "find_circuit",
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
    """Load a public function on first use, so that importing this package waits for no library."""
    if name in __all__:
        from .api import calls, continuing, editing, notebooks, results, starting

        for module in (starting, continuing, editing, results, notebooks):
            if hasattr(module, name):
                return calls.public(getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
