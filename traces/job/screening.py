"""What screening is asked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .queries import Query


@dataclass(frozen=True, slots=True)
class Screen:
    """A query whose edits are each to be estimated by themselves, and the value that they would change.

    `value` is given the query's candidates, sets and odds by name, as floats or as tensors.
    """

    query: Query
    value: Callable[[Mapping[str, Any]], Any] = field(repr=False)  # saved work is known by its repr
