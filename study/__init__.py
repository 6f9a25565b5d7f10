"""Start and continue studies from Python.

The names in `__all__` are the public API: a function for each command, and the values that a study is built of.
"""

from typing import TYPE_CHECKING, Any

from .errors import Refusal

if TYPE_CHECKING:
    from patchstudy.analysis.spec.hypothesis import Hypothesis
    from patchstudy.analysis.spec.tests import Circuit, Patch, Read

    from .api.continuing import confirm, explore, find_circuit, map_sites
    from .api.editing import amend, init
    from .api.notebooks import load_model, patch, word_surprisal
    from .api.results import audit, compare, export, power, report
    from .api.starting import check, dev_gate, panel, register, run_address, run_surprisal
    from .pairs.study import Study

__all__ = [
    "Circuit",
    "Hypothesis",
    "Patch",
    "Read",
    "Refusal",
    "Study",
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
    """Load a public name on first use, so that importing this package waits for no library."""
    if name in __all__:
        from patchstudy.analysis.spec import hypothesis, tests

        from .api import calls, continuing, editing, notebooks, results, starting
        from .pairs.study import Study

        for value in (Study, tests.Patch, tests.Read, tests.Circuit, hypothesis.Hypothesis):
            if value.__name__ == name:
                return value
        for module in (starting, continuing, editing, results, notebooks):
            if hasattr(module, name):
                return calls.public(getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
