"""What DAS is asked to train."""

from __future__ import annotations

from dataclasses import dataclass

from .edits import Basis
from .prompts import Span
from .sites import Site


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
