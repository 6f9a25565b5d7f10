"""What an engine is asked, and what it answers. Both engines run the same description."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np


class EngineError(Exception):
    """A model could not be found, loaded or trusted. The message names the cause and the remedy."""

    def __init__(self, message: str, outcome: str = "model error") -> None:
        super().__init__(message)
        self.outcome = outcome  # for a run's history, which must hold no host or key


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids with their position ids, which may jump."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...]

    @classmethod
    def of(cls, tokens: tuple[int, ...]) -> Prompt:
        return cls(tokens, tuple(range(len(tokens))))

    @property
    def has_gap(self) -> bool:
        return self.positions[-1] != len(self.positions) - 1

    def followed_by(self, tokens: tuple[int, ...]) -> Prompt:
        start = self.positions[-1] + 1
        return Prompt(self.tokens + tokens, self.positions + tuple(range(start, start + len(tokens))))

    def without(self, gap: range) -> Prompt:
        """Drop the tokens at these indices; the rest keep their position ids."""
        return Prompt(
            self.tokens[: gap.start] + self.tokens[gap.stop :], self.positions[: gap.start] + self.positions[gap.stop :]
        )


@dataclass(frozen=True, slots=True)
class Span:
    """Some tokens of a prompt, by ascending index."""

    prompt: Prompt
    at: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Patch:
    """Replace the output of zero-based block `layer`, at the recipient's indices `at`, by the donor's.

    With `toward` it is a control, t + n·d/‖d‖: t is the recipient's own state and n = ‖donor − t‖.
    A span gives d = its state − t. An integer seeds a standard normal d.
    """

    layer: int
    at: tuple[int, ...]
    donor: Span
    toward: Span | int | None = None

    @property
    def sources(self) -> tuple[Span, ...]:
        return (self.donor, self.toward) if isinstance(self.toward, Span) else (self.donor,)


@dataclass(frozen=True, slots=True)
class Query:
    """One prompt, perhaps patched, and what to read from it."""

    prompt: Prompt
    candidates: tuple[tuple[int, ...], ...] = ()  # continuations, scored token by token
    probes: tuple[tuple[int, int], ...] = ()  # (index, token): log p of that token after that index
    patch: Patch | None = None
    distribution: bool = False  # summarise the whole next-token distribution after the prompt
    capture: tuple[int, ...] = ()  # blocks whose unpatched output at the last token is returned

    def __post_init__(self) -> None:
        if self.patch and any(len(span.at) != len(self.patch.at) for span in self.patch.sources):
            raise ValueError("a patch and its donor must cover the same number of tokens")

    @property
    def is_identity(self) -> bool:
        patch = self.patch
        return patch is not None and patch.toward is None and patch.donor == Span(self.prompt, patch.at)

    @property
    def unpatched(self) -> Query:
        return replace(self, patch=None)


@dataclass(frozen=True, slots=True)
class Job:
    """Queries that are scored, and saved, together."""

    queries: tuple[Query, ...]
    stem: int = 0  # leading tokens that all prompts share and nothing reads: a tree computes them once


@dataclass(frozen=True, slots=True)
class Score:
    """The answer to one query. Log-probabilities are in nats."""

    candidates: list[list[float]]
    probes: list[float]
    norm: float = 0.0  # ‖patched state − own state‖, measured after the write
    prefix_error: float = 0.0  # literal engine: largest prompt-logit difference between candidates
    # With Query.distribution:
    top_tokens: list[int] | None = None  # the likeliest two
    top_logp: list[float] | None = None
    kl: float = 0.0  # KL(unpatched ‖ patched), against a pass of the same shape
    logit_change: float = 0.0  # largest absolute change in any logit, likewise
    # With Query.capture:
    states: np.ndarray | None = None

    @property
    def totals(self) -> list[float]:
        return [sum(tokens) for tokens in self.candidates]
