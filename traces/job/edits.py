"""What is done at a site."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np

from .prompts import Span
from .sites import Site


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
