"""What edge attribution is asked."""

from __future__ import annotations

from dataclasses import dataclass

from .prompts import Prompt
from .reads import AnyOf, Candidate


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two prompts of one length, and the margin whose gradient is taken at some points between their embeddings."""

    first: Prompt
    second: Prompt
    margin: tuple[tuple[float, Candidate | AnyOf], ...]  # a sum of log-probabilities, each with its sign
    points: tuple[tuple[float, float], ...]  # how far each is from the first prompt to the second, and its weight

    @property
    def reads(self) -> tuple[Candidate | AnyOf, ...]:
        return tuple(read for _, read in self.margin)

    @property
    def is_odds(self) -> bool:
        """Whether the margin is one token's logit less another's, which needs no other row of the output head."""
        are_tokens = all(isinstance(read, Candidate) and len(read.tokens) == 1 for read in self.reads)
        return are_tokens and sum(sign for sign, _ in self.margin) == 0

    @property
    def start(self) -> int:
        """The first token in which the prompts differ. Nothing before it sends any difference."""
        return self.second.differing_from(self.first).at[0]
