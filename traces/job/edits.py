"""An intervention, as a value: where it is made (`Site`), what it does (`Change`), and within which subspace.

Throughout, t is the recipient's state at the site, just before the edit.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .functions import Function
from .graph import Edges, Receiver
from .prompts import Prompt, Span
from .sites import Site, Window

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Formula:
    """Something that the kernel computes at each token of a site, from t and from this value's fields.

    Its arithmetic is the static method `compute`, which is given t, and then each field by name:

        a Span             as its unpatched states, in the part of the model that is being edited
        a RandomDirection  as the vector that it draws
        a RandomTokens     as the vector that it draws for each token
        a Vector           as its values
        a Basis            as its columns
        a Formula          as its result
        a Function         as that function
        a number           as a float

    Tensors are (token, unit), and hold the tokens of many edits at once. So `compute` must treat each row by itself,
    and change no argument. It travels to servers as source, and so may name no class of ours.
    """

    compute: ClassVar[Callable[..., Tensor]]
    mixes_tokens: ClassVar[bool] = False  # if so, `compute` is given one edit's tokens at a time, and all of them

    @property
    def operands(self) -> dict[str, Operand]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def sources(self) -> tuple[Span, ...]:
        """Every span whose unpatched states it needs."""
        spans: list[Span] = []
        for operand in self.operands.values():
            if isinstance(operand, Span):
                spans.append(operand)
            elif isinstance(operand, Formula):
                spans.extend(operand.sources)
        return tuple(spans)

    @property
    def is_by_token(self) -> bool:
        """Whether it gives each token the same, whichever others it is computed with."""
        inner = (each for each in self.operands.values() if isinstance(each, Formula))
        return not self.mixes_tokens and all(each.is_by_token for each in inner)

    def with_operands(self, convert: Callable[[Operand], Operand]) -> Self:
        """A copy with each operand converted, and each of those of any formula in it."""
        converted: dict[str, Any] = {}
        for name, each in self.operands.items():
            converted[name] = each.with_operands(convert) if isinstance(each, Formula) else convert(each)
        return replace(self, **converted)


@dataclass(frozen=True, slots=True)
class RandomDirection:
    """A seeded standard normal vector, the same at each token of the site."""

    seed: int

    def draw(self, width: int) -> np.ndarray:
        return np.random.default_rng(self.seed).normal(size=width).astype(np.float32)


@dataclass(frozen=True, slots=True)
class RandomTokens:
    """A seeded standard normal vector for each token, by its index in the prompt."""

    seed: int

    def draw(self, at: tuple[int, ...], width: int) -> np.ndarray:
        return np.stack([_normal(self.seed, index, width) for index in at])


@lru_cache(maxsize=1024)  # a map draws the same for each of its patches
def _normal(seed: int, index: int, width: int) -> np.ndarray:
    return np.random.default_rng([seed, index]).normal(size=width).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Vector:
    """Fixed float32 values: one row for all the site's tokens, or a row for each. Equal if their contents are."""

    values: np.ndarray = field(repr=False, compare=False)
    digest: str

    @classmethod
    def of(cls, values: np.ndarray) -> Vector:
        values = np.array(values, np.float32)
        return cls(values, hashlib.sha256(values.tobytes()).hexdigest())


@dataclass(frozen=True, slots=True)
class Basis:
    """A fixed subspace: orthonormal float32 columns, as (unit, axis). Two are equal if their contents are."""

    columns: np.ndarray = field(repr=False, compare=False)
    digest: str

    @classmethod
    def of(cls, columns: np.ndarray) -> Basis:
        columns = np.array(columns, np.float32, order="C")
        return cls(columns, hashlib.sha256(columns.tobytes()).hexdigest())


@dataclass(frozen=True, slots=True)
class Toward(Formula):
    """The direction from t to another prompt's unpatched state."""

    other: Span

    @staticmethod
    def compute(recipient: Tensor, other: Tensor) -> Tensor:
        return other - recipient


Operand = (
    Span | RandomDirection | RandomTokens | Vector | Basis | Formula | Function | float | None
)  # a pattern's changes also have others


@dataclass(frozen=True, slots=True)
class Change(Formula):
    """What an edit does: a formula for the new state. The defaults here suit any change that has no donor."""

    is_control: ClassVar[bool] = False  # the cross-check prefers a patch that is not one

    def is_identity(self, recipient: Span) -> bool:
        """Whether it writes back the very state that is there. The identity check holds such a patch to no effect."""
        return False

    def can_move(self, recipient: Prompt) -> bool:
        """Whether it is meant to move the recipient's scores. The cross-check looks for a patch that does."""
        return True


@dataclass(frozen=True, slots=True)
class Swap(Change):
    """The new state is the donor's unpatched state."""

    donor: Span

    @staticmethod
    def compute(recipient: Tensor, donor: Tensor) -> Tensor:
        return donor

    def is_identity(self, recipient: Span) -> bool:
        return self.donor == recipient

    def can_move(self, recipient: Prompt) -> bool:
        return self.donor.prompt != recipient


@dataclass(frozen=True, slots=True)
class Zero(Change):
    """The new state is 0. Within a subspace, that removes the state's part in it."""

    @staticmethod
    def compute(recipient: Tensor) -> Tensor:
        return recipient.new_zeros(recipient.shape)


@dataclass(frozen=True, slots=True)
class Replace(Change):
    """The new state is a fixed one, such as a mean."""

    state: Vector

    @staticmethod
    def compute(recipient: Tensor, state: Tensor) -> Tensor:
        return state


@dataclass(frozen=True, slots=True)
class Steer(Change):
    """The new state is t + dose·direction. With a random direction for each token, that is noise."""

    direction: Vector | RandomTokens
    dose: float

    @staticmethod
    def compute(recipient: Tensor, direction: Tensor, dose: float) -> Tensor:
        return recipient + dose * direction

    def is_identity(self, recipient: Span) -> bool:
        return self.dose == 0

    def can_move(self, recipient: Prompt) -> bool:
        return self.dose != 0


@dataclass(frozen=True, slots=True)
class Apply(Change):
    """The new state is what a function makes of t, and of any donor's states, which may have more tokens or fewer."""

    mixes_tokens = True
    function: Function
    donor: Span | None

    @staticmethod
    def compute(recipient: Tensor, function: Callable[..., Tensor], donor: Tensor | None) -> Tensor:
        return function(recipient, donor)


@dataclass(frozen=True, slots=True)
class Confined(Change):
    """The part of another change that lies in a subspace, as `Edit.within` makes it, for a control to be matched to."""

    change: Change
    basis: Basis

    @staticmethod
    def compute(recipient: Tensor, change: Tensor, basis: Tensor) -> Tensor:
        return recipient + (change - recipient) @ basis @ basis.T

    def can_move(self, recipient: Prompt) -> bool:
        return self.change.can_move(recipient)


@dataclass(frozen=True, slots=True)
class Partway(Change):
    """A share of another change: t + share·(new − t). A small one tests a gradient."""

    change: Change
    share: float

    @staticmethod
    def compute(recipient: Tensor, change: Tensor, share: float) -> Tensor:
        return recipient + share * (change - recipient)


@dataclass(frozen=True, slots=True)
class Masked(Change):
    """Another change, made only in the units where `mask` is 1."""

    change: Change
    mask: Vector

    @staticmethod
    def compute(recipient: Tensor, change: Tensor, mask: Tensor) -> Tensor:
        return change.where(mask > 0, recipient)

    def can_move(self, recipient: Prompt) -> bool:
        return bool(self.mask.values.any()) and self.change.can_move(recipient)


@dataclass(frozen=True, slots=True)
class Excess(Change):
    """The new state is t + (own − replacement). Its estimate is a unit's score."""

    own: Span
    replacement: Change

    @staticmethod
    def compute(recipient: Tensor, own: Tensor, replacement: Tensor) -> Tensor:
        return recipient + (own - replacement)


@dataclass(frozen=True, slots=True)
class Jitter(Change):
    """Each unit is moved by about as much as bfloat16 rounds it: t·(1 + d/512). All later rounding then falls anew."""

    direction: RandomDirection

    @staticmethod
    def compute(recipient: Tensor, direction: Tensor) -> Tensor:
        return recipient * (1 + 2**-9 * direction)


@dataclass(frozen=True, slots=True)
class NormMatched(Change):
    """A control for any other change: a step as long as that one's, in another direction d.

    At each token the new state is t + n·d/‖d‖, where n = ‖what `change` would write − t‖.
    """

    is_control = True
    change: Change
    direction: Toward | RandomDirection

    @staticmethod
    def compute(recipient: Tensor, change: Tensor, direction: Tensor) -> Tensor:
        size = (change - recipient).norm(dim=-1, keepdim=True)
        return recipient + size * direction / direction.norm(dim=-1, keepdim=True)

    def can_move(self, recipient: Prompt) -> bool:
        return self.change.can_move(recipient)


@dataclass(frozen=True, slots=True)
class Knockout(Change):
    """At a pattern: the scores for the tokens at these indices are −∞ before the softmax."""

    keys: tuple[int, ...]

    def is_identity(self, recipient: Span) -> bool:
        return not self.keys

    def can_move(self, recipient: Prompt) -> bool:
        return bool(self.keys)


@dataclass(frozen=True, slots=True)
class Shuffled(Change):
    """A control for the swap of a pattern: the donor's weights, in a seeded order among the tokens that can be seen.

    `lead` counts the opening tokens that keep theirs, such as a BOS.
    """

    is_control = True
    donor: Span
    seed: int
    lead: int
    window: Window

    def order(self, index: int) -> list[int]:
        """For each of the weights of the token at this index, the token that gets it."""
        first = min(max(self.lead, self.window.first_seen(index)), index + 1)
        return [
            *range(first),
            *(first + np.random.default_rng([self.seed, index]).permutation(index + 1 - first)).tolist(),
        ]


@dataclass(frozen=True, slots=True)
class Rewire(Change):
    """Run a circuit. An edge of weight 1 carries its sender's value on the donor, and one of weight 0 its value here.

    It is no formula at one site. Its site is the embeddings of every token from the first that the donor differs in.
    """

    donor: Span
    outside: Edges


@dataclass(frozen=True, slots=True)
class BasisInTraining:
    """A subspace that DAS is training. The kernel is given its current columns at each step, under this number."""

    number: int


@dataclass(frozen=True, slots=True)
class Edit:
    """Make a change at a site.

    `within` a basis U, only the part of the change that lies in its subspace is made: t + U Uᵀ (new − t).
    With receivers `to`, the change in what a head or an MLP sends reaches only those, and is not made at the site.
    An `onward` edit is also made at every token after its site's last, such as those of an answer.
    """

    site: Site
    change: Change
    within: Basis | BasisInTraining | None = None
    to: tuple[Receiver, ...] = ()
    onward: bool = False
    sources: tuple[Span, ...] = field(init=False, repr=False, compare=False)  # the change's, found once

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", self.change.sources)
        if any(len(span.at) != len(self.site.at) for span in self.sources) and self.change.is_by_token:
            raise ValueError("a site and its donor must cover the same number of tokens")

    def parts(self) -> list[Edit]:
        """The edit at each of its site's tokens by itself, unless its change mixes them."""
        if len(self.site.at) == 1 or not self.change.is_by_token:
            return [self]

        def part(row: int, index: int) -> Edit:
            def at_one_token(operand: Operand) -> Operand:
                if isinstance(operand, Span):
                    return Span(operand.prompt, (operand.at[row],))
                if isinstance(operand, Vector) and operand.values.ndim == 2:
                    return Vector.of(operand.values[row])
                return operand

            return self._at(index, at_one_token)

        return [part(row, index) for row, index in enumerate(self.site.at)]

    def later(self, prompt: Prompt) -> list[Edit]:
        """If it is `onward`, the edit at each of a prompt's tokens after its site. Any donor is given the same ones."""
        if not self.onward:
            return []
        following = prompt.tokens[self.site.at[-1] + 1 :]

        def part(count: int) -> Edit:
            def at_one_token(operand: Operand) -> Operand:
                if isinstance(operand, Span):
                    return Span(operand.prompt.followed_by(following), (operand.prompt.last + count,))
                return operand

            return self._at(self.site.at[-1] + count, at_one_token)

        return [part(count) for count in range(1, len(following) + 1)]

    def _at(self, index: int, convert: Callable[[Operand], Operand]) -> Edit:
        return Edit(replace(self.site, at=(index,)), self.change.with_operands(convert), self.within, self.to)
