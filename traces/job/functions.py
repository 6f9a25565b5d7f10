"""A function that comes from outside, as a value that a job can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Function:
    """Two are equal if their keys are. Saved work is known by the key, so it must change with what `call` computes."""

    key: str
    call: Callable[..., Any] = field(repr=False, compare=False)
