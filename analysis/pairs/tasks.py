"""What a table asks of a model, and so what a test's outcome means there."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import xarray as xr

from ..spec.outcomes import LOG_ODDS, Outcome
from ..spec.tests import Read
from ..stored import test_of

CONDITIONS = ["base", "source"]
ROLES = {"source_to_base": ("source", "base"), "base_to_source": ("base", "source")}  # the donor, and the recipient
DIRECTIONS = list(ROLES)


@dataclass(frozen=True)
class Task:
    """What a model must do unpatched, which the gate tests."""

    candidates: tuple[str, ...]  # the names of the answers
    margin: str  # what is positive where it does that
    unit: str  # what has a margin
    succeed: str  # what those do if their margin is positive
    succeeded: str

    def outcome(self, named: Outcome) -> Outcome:
        """What a test's outcome stands for in this task."""
        return named.with_one_answer if len(self.candidates) == 1 else named


TWO_ANSWERS = Task(
    ("base", "source"),
    "log odds of the prompt's own answer, unpatched",
    "prompts",
    "prefer their own answer",
    "preferred their own answer",
)
ONE_ANSWER = Task(
    ("answer",),
    "log probability of the answer after the source, less that after the base",
    "pairs",
    "have the answer likelier after the source",
    "had the answer likelier after the source",
)
FACT = Task(
    ("answer",),
    "log odds of the answer's first token against the likeliest other, unpatched",
    "prompts",
    "have their answer's first token as the likeliest",
    "had their answer's first token as the likeliest",
)


def for_table(conditions: Collection[str], candidates: Collection[str]) -> Task:
    """The task of a table that has prompts in these conditions, and these answers."""
    if "answer" not in candidates:
        return TWO_ANSWERS
    return ONE_ANSWER if "source" in conditions else FACT


def task_of(result: xr.Dataset) -> Task:
    candidates = result["candidate"].values.ravel().tolist() if "candidate" in result.coords else []
    return for_table(conditions_of(result.attrs), ["answer"] if "logp_change" in result else candidates)


def outcome_of(result: xr.Dataset) -> Outcome:
    """The outcome of a result's one test."""
    test = test_of(result)
    return task_of(result).outcome(LOG_ODDS if isinstance(test, Read) else test.outcome)


def conditions_of(attrs: Mapping[Any, Any]) -> list[str]:
    """The conditions that a result has prompts for."""
    return [attrs["only_condition"]] if "only_condition" in attrs else CONDITIONS


def directions_of(attrs: Mapping[Any, Any]) -> list[str]:
    """The directions in which a result patches."""
    return [attrs["only_direction"]] if "only_direction" in attrs else DIRECTIONS
