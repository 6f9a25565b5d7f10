"""The one error that an engine raises, and how others' errors are known."""

from __future__ import annotations

# As torch, CUDA, cuBLAS, cuDNN and the C library say it, in any letter case.
OUT_OF_MEMORY = r"out of memory|can(no|')t allocate memory|_ALLOC(ATION)?_FAILED"
TIMED_OUT = "job timed out"  # an outcome


class EngineError(Exception):
    """A model could not be found, loaded or trusted. The message names the cause and the remedy."""

    def __init__(self, message: str, outcome: str = "model error") -> None:
        super().__init__(message)
        self.outcome = outcome  # for a run's history, which must hold no host or key
