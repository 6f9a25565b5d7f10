"""The one error that an engine raises."""

from __future__ import annotations


class EngineError(Exception):
    """A model could not be found, loaded or trusted. The message names the cause and the remedy."""

    def __init__(self, message: str, outcome: str = "model error") -> None:
        super().__init__(message)
        self.outcome = outcome  # for a run's history, which must hold no host or key
