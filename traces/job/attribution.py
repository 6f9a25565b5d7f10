"""What edge attribution is asked."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .prompts import Prompt
from .reads import AnyOf, Candidate, Divergence, Read
from .scores import Score


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two prompts of one length, and the margin whose gradient is taken at some points between their embeddings."""

    first: Prompt
    second: Prompt
    margin: tuple[tuple[float, Candidate | AnyOf], ...]  # a sum of log-probabilities, each with its sign
    points: tuple[tuple[float, float], ...]  # how far each is from the first prompt to the second, and its weight
    of_probabilities: bool = False  # the margin sums those, in place of their logs
    reference: Prompt | None = None  # one of the two prompts. The margin is then −KL(that one's pass ‖ this pass).

    @property
    def reads(self) -> tuple[Read, ...]:
        return (Divergence(self.reference),) if self.reference else tuple(read for _, read in self.margin)

    def margin_in(self, score: Score) -> float:
        """The margin, from a pass's answer to `reads`."""
        if score.divergence is not None:
            return -score.divergence
        terms = [(sign, score.totals[read.name]) for sign, read in self.margin]
        return sum(sign * (math.exp(logp) if self.of_probabilities else logp) for sign, logp in terms)

    @property
    def is_odds(self) -> bool:
        """Whether the margin is one token's logit less another's, which needs no other row of the output head."""
        are_tokens = all(isinstance(read, Candidate) and len(read.tokens) == 1 for read in self.reads)
        return (
            are_tokens and not (self.of_probabilities or self.reference) and sum(sign for sign, _ in self.margin) == 0
        )

    @property
    def start(self) -> int:
        """The first token in which the prompts differ. Nothing before it sends any difference."""
        return self.second.differing_from(self.first).at[0]
