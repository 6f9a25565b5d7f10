"""What an engine is asked, and what it answers. Both engines run the same description."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

COMPONENTS = ("head", "attention", "mlp", "residual")
# The log-probability of the prompt's next token (0 after its last), of any token that starts a word, of any other
# token, and of the end of the text; and the entropy of the next token.
SURVEYED = ("next", "word_start", "other", "end", "entropy")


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
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "_hash", hash((self.tokens, self.positions))
        )  # a map hashes each prompt thousands of times

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def of(cls, tokens: tuple[int, ...]) -> Prompt:
        return cls(tokens, tuple(range(len(tokens))))

    @property
    def last(self) -> int:
        return len(self.tokens) - 1

    @property
    def has_gap(self) -> bool:
        return self.positions[-1] != self.last

    def followed_by(self, tokens: tuple[int, ...]) -> Prompt:
        start = self.positions[-1] + 1
        return Prompt(self.tokens + tokens, self.positions + tuple(range(start, start + len(tokens))))

    def without(self, gap: range) -> Prompt:
        """Drop the tokens at these indices; the rest keep their position ids."""
        return Prompt(
            self.tokens[: gap.start] + self.tokens[gap.stop :], self.positions[: gap.start] + self.positions[gap.stop :]
        )

    def at_position(self, position: int) -> Span:
        return Span(self, (self.positions.index(position),))


@dataclass(frozen=True, slots=True)
class Span:
    """Some tokens of a prompt, by ascending index."""

    prompt: Prompt
    at: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Site:
    """One component of zero-based block `layer`, at some ascending indices of a query's prompt.

    `residual` is the block's output, and `attention` and `mlp` are those modules' outputs. A `head` is its
    slice of the input to the attention's output projection.
    """

    layer: int
    at: tuple[int, ...]
    component: str = "residual"
    head: int = 0

    @property
    def point(self) -> tuple[int, int]:
        """Points sort in the order in which a forward reaches them."""
        return self.layer, COMPONENTS.index(self.component)


@dataclass(frozen=True, slots=True)
class Basis:
    """Orthonormal float32 columns, as (unit, axis). It is known by its content."""

    columns: np.ndarray = field(repr=False, compare=False)
    digest: str

    @classmethod
    def of(cls, columns: np.ndarray) -> Basis:
        columns = np.array(columns, np.float32, order="C")
        return cls(columns, hashlib.sha256(columns.tobytes()).hexdigest())


@dataclass(frozen=True, slots=True)
class Edit:
    """Replace the state at a site by the donor's unpatched state in that part of the model.

    With `toward` it is a control, t + n·d/‖d‖: t is the recipient's own state and n = ‖donor − t‖.
    A span gives d = its state − t. An integer seeds a standard normal d.

    With a `basis` U, only the part of that change within its subspace is made: t + U Uᵀ (new − t).
    An integer numbers a basis that is being trained.
    """

    site: Site
    donor: Span
    toward: Span | int | None = None
    basis: Basis | int | None = None

    def __post_init__(self) -> None:
        if any(len(span.at) != len(self.site.at) for span in self.sources):
            raise ValueError("a site and its donor must cover the same number of tokens")

    @property
    def sources(self) -> tuple[Span, ...]:
        return (self.donor, self.toward) if isinstance(self.toward, Span) else (self.donor,)


@dataclass(frozen=True, slots=True)
class Candidate:
    """Read the log-probability of each token of a continuation."""

    name: str
    tokens: tuple[int, ...]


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
class Distribution:
    """Read a summary of the whole next-token distribution after the prompt."""


@dataclass(frozen=True, slots=True)
class Capture:
    """Read the unpatched state at a site."""

    site: Site


@dataclass(frozen=True, slots=True)
class Survey:
    """Read `SURVEYED` after each index of the prompt, from `start` on."""

    start: int


Read = Candidate | Probe | Odds | Distribution | Capture | Survey


@dataclass(frozen=True, slots=True)
class Query:
    """One prompt, what to read from it, and the edits that are made together on the way."""

    prompt: Prompt
    reads: tuple[Read, ...] = ()
    edits: tuple[Edit, ...] = ()

    def __post_init__(self) -> None:
        if len(self.edits) > 1:
            places = [(each.site.point, each.site.head, index) for each in self.edits for index in each.site.at]
            if len(set(places)) < len(places):
                raise ValueError("a query's edits must not overlap")

    @property
    def candidates(self) -> list[Candidate]:
        return [read for read in self.reads if isinstance(read, Candidate)]

    @property
    def sites(self) -> list[Site]:
        return [each.site for each in (*self.edits, *self.reads) if isinstance(each, Edit | Capture)]

    @property
    def is_identity(self) -> bool:
        unchanged = (edit.toward is None and edit.donor == Span(self.prompt, edit.site.at) for edit in self.edits)
        return bool(self.edits) and all(unchanged)

    @property
    def unpatched(self) -> Query:
        return replace(self, edits=())


@dataclass(frozen=True, slots=True)
class Job:
    """Queries that are scored, and saved, together."""

    queries: tuple[Query, ...]
    stem: int = 0  # leading tokens that all prompts share and nothing reads: a tree computes them once
    abreast: int = 1  # how many patches of one prompt a tree makes side by side in one forward


@dataclass(frozen=True, slots=True)
class Example:
    """An interchange to train on: a span of each prompt for each of a fit's places, and the answer to teach."""

    recipient: tuple[Span, ...]
    donor: tuple[Span, ...]
    answer: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Fit:
    """Subspaces that are trained together, one at each place in the model, on a batch for each step."""

    places: tuple[Site, ...]
    starts: tuple[Basis, ...]
    batches: tuple[tuple[Example, ...], ...]


@dataclass(frozen=True, slots=True)
class Summary:
    """The answer to a `Distribution`. It is compared with an unpatched pass of the same shape."""

    top_tokens: list[int]  # the likeliest two
    top_logp: list[float]
    kl: float  # KL(unpatched ‖ patched)
    logit_change: float  # the largest absolute change in any logit


@dataclass(frozen=True, slots=True)
class Score:
    """The answer to one query, under the names of its reads. Log-probabilities are in nats."""

    candidates: dict[str, list[float]] = field(default_factory=dict)
    probes: dict[str, float] = field(default_factory=dict)  # and odds
    summary: Summary | None = None
    states: dict[Site, np.ndarray] = field(default_factory=dict)  # each (token, unit)
    survey: list[list[float]] = field(default_factory=list)  # (index, SURVEYED)
    norms: list[float] = field(default_factory=list)  # ‖new state − own state‖ for each edit, after the write
    prefix_error: float = 0.0  # literal engine: the largest prompt-logit difference between candidates

    @property
    def totals(self) -> dict[str, float]:
        return {name: sum(tokens) for name, tokens in self.candidates.items()}
