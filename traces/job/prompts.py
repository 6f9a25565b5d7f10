"""Prompts as tokens, and places in them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .edits import Edit


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids with their position ids, which may jump.

    Its `given` edits are made in every pass over it, before any others at their sites. So its "unpatched" states and
    scores, to a baseline or to a donor, are those with these edits in force.
    """

    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    given: tuple[Edit, ...] = ()
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Hashed once, since a map looks each prompt up thousands of times.
        object.__setattr__(self, "_hash", hash((self.tokens, self.positions, self.given)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Prompt], tuple[object, ...]]:
        """Have another process hash it afresh, since each hashes text in its own way."""
        return Prompt, (self.tokens, self.positions, self.given)

    @classmethod
    def of(cls, tokens: tuple[int, ...]) -> Prompt:
        return cls(tokens, tuple(range(len(tokens))))

    @property
    def last(self) -> int:
        """The index of its last token."""
        return len(self.tokens) - 1

    @property
    def has_gap(self) -> bool:
        return self.positions[-1] != self.last

    def followed_by(self, tokens: tuple[int, ...]) -> Prompt:
        """This prompt with more tokens, whose position ids count on from its last."""
        start = self.positions[-1] + 1
        return Prompt(self.tokens + tokens, self.positions + tuple(range(start, start + len(tokens))), self.given)

    def under(self, edits: tuple[Edit, ...]) -> Prompt:
        """This prompt, with these as its given edits."""
        return replace(self, given=edits)

    @property
    def given_in_parts(self) -> list[Edit]:
        """Its given edits at all of its tokens, in parts that a forward can make apart from each other."""
        return [part for edit in self.given for part in (*edit.parts(), *edit.later(self))]

    def without(self, gap: range) -> Prompt:
        """Drop the tokens at these indices; the rest keep their position ids."""
        return Prompt(
            self.tokens[: gap.start] + self.tokens[gap.stop :], self.positions[: gap.start] + self.positions[gap.stop :]
        )

    def differing_from(self, other: Prompt) -> Span:
        """Its tokens from the first in which it differs from another prompt of its length."""
        pairs = zip(self.tokens, other.tokens, strict=True)
        start = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
        return Span(self, tuple(range(start, len(self.tokens))))

    def at_position(self, position: int) -> Span:
        """The one token that has this position id."""
        return Span(self, (self.positions.index(position),))


@dataclass(frozen=True, slots=True)
class Span:
    """Some tokens of a prompt, by ascending index."""

    prompt: Prompt
    at: tuple[int, ...]
