"""What an engine answers."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from .sites import Site


@dataclass(frozen=True, slots=True)
class Summary:
    """The answer to a `Distribution`. It is compared with an unpatched pass of the same shape."""

    top_tokens: list[int]  # the likeliest two
    top_logp: list[float]
    kl: float  # KL(unpatched ‖ patched)
    logit_change: float  # the largest absolute change in any logit


@dataclass(frozen=True, slots=True)
class Score:
    """The answer to one query, under the names of its reads. Log-probabilities are in nats.

    Each field has a row in `crosscheck.COMPARISONS`, which says how the two engines are held to agree on it.
    """

    candidates: dict[str, list[float]] = field(default_factory=dict)
    members: dict[str, list[float]] = field(default_factory=dict)  # of each set, whose total is among the candidates
    probes: dict[str, float] = field(default_factory=dict)  # and odds
    leads: dict[str, list[float]] = field(default_factory=dict)  # of a candidate, or of each member of a set
    likeliest: tuple[int, float, float] | None = None  # the token, its log-probability and its lead
    divergence: float | None = None
    measured: float | None = None
    readings: list[list[list[float]]] = field(
        default_factory=list
    )  # each Attention, Pattern, Lens and Direct, in order
    lens_tokens: list[tuple[int, float, float]] = field(
        default_factory=list
    )  # as `likeliest`, at each Lens's last token
    summary: Summary | None = None
    states: dict[Site, np.ndarray] = field(default_factory=dict)  # each (token, unit)
    survey: list[list[float]] = field(default_factory=list)  # (index, SURVEYED)
    norms: list[float] = field(
        default_factory=list
    )  # ‖new state − recipient's state‖ for each edit of a state, in float32
    prefix_error: float = 0.0  # literal engine: the largest prompt-logit difference between candidates

    @property
    def totals(self) -> dict[str, float]:
        """Each candidate's log-probability: the sum over its tokens."""
        return {name: sum(tokens) for name, tokens in self.candidates.items()}
