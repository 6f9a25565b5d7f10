"""What a query reads from a model."""

from __future__ import annotations

from dataclasses import dataclass

from .functions import Function
from .prompts import Prompt
from .sites import Site

# The log-probability of the prompt's next token (0 after its last), of any token that starts a word, of any other
# token, and of the end of the text; and the entropy of the next token.
SURVEYED = ("next", "word_start", "other", "end", "entropy")


@dataclass(frozen=True, slots=True)
class Candidate:
    """Read the log-probability of each token of a continuation."""

    name: str
    tokens: tuple[int, ...]

    @property
    def members(self) -> tuple[tuple[int, ...], ...]:
        """As a set has them."""
        return (self.tokens,)


@dataclass(frozen=True, slots=True)
class AnyOf:
    """Read the log-probability that any of several continuations follows. None may begin another.

    It is scored as a candidate of one token.
    """

    name: str
    members: tuple[tuple[int, ...], ...]

    @property
    def longer(self) -> list[Candidate]:
        """The members that the model must be fed. One of a single token is read straight after the prompt."""
        return [Candidate(self.name, tokens) for tokens in self.members if len(tokens) > 1]


@dataclass(frozen=True, slots=True)
class Probe:
    """Read the log-probability of one token after an index of the prompt."""

    name: str
    index: int
    token: int


@dataclass(frozen=True, slots=True)
class Odds:
    """Read log p(token) − log p(rival) after the prompt. The normaliser cancels, so two rows of the head suffice."""

    name: str
    token: int
    rival: int


@dataclass(frozen=True, slots=True)
class Leads:
    """Read whether greedy decoding would give each of the query's candidates, and each member of its sets.

    A token's lead is its log-probability less that of the likeliest other token. An answer's is the least of its
    tokens', and so is positive only if each of them is the likeliest.
    """

    first_only: bool = False  # only an answer's first token counts


@dataclass(frozen=True, slots=True)
class Likeliest:
    """Read the likeliest token after the prompt."""


@dataclass(frozen=True, slots=True)
class Divergence:
    """Read KL(the reference's unpatched pass ‖ this pass), over the token after each one's prompt."""

    reference: Prompt


@dataclass(frozen=True, slots=True)
class Measure:
    """Read the float that a function gives for the next token's log-probabilities, as a tensor of (vocabulary,)."""

    function: Function


@dataclass(frozen=True, slots=True)
class Distribution:
    """Read a summary of the whole next-token distribution after the prompt."""


@dataclass(frozen=True, slots=True)
class Capture:
    """Read the unpatched state at a site."""

    site: Site


@dataclass(frozen=True, slots=True)
class Attention:
    """Read the weight that a pattern gives to the tokens at these indices, as (token of the site, head).

    This and the next three are of an unpatched pass, and their answers are among `Score.readings`.
    """

    site: Site
    keys: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Pattern:
    """Read one head's weights, as (token of the site, each token up to that one)."""

    site: Site


@dataclass(frozen=True, slots=True)
class Lens:
    """Read a token's logit less its rival's, if a block's output went through the final norm and the head.

    It is (token of the site, 1). With no rival, that is the likeliest other token.
    """

    site: Site
    token: int
    rival: int | None


@dataclass(frozen=True, slots=True)
class Direct:
    """Read what senders add to a token's logit less its rival's after the prompt, under the pass's own final scale.

    It is (sender, head), after a first row for the biases of the final norm and the head.
    """

    senders: tuple[Site, ...]
    token: int
    rival: int
    final: Site  # the last block's output


@dataclass(frozen=True, slots=True)
class Survey:
    """Read `SURVEYED` after each index of the prompt, from `start` on."""

    start: int


OfLogits = Candidate | AnyOf | Probe | Odds | Leads | Likeliest | Divergence | Measure | Distribution | Survey
Read = OfLogits | Capture | Attention | Pattern | Lens | Direct
