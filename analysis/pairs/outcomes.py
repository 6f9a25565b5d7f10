"""The outcomes that a study of minimal pairs can measure.

An outcome gives one number, its value, for each pass of the model over a prompt. A patch's effect is the value with
the patch, less the value without it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr


@dataclass(frozen=True)
class Task:
    """What a model must do unpatched, which the gate tests."""

    candidates: tuple[str, ...]  # the names of the answers
    margin: str  # what is positive where it does that
    unit: str  # what has a margin
    succeed: str  # what those do if their margin is positive
    succeeded: str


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


@dataclass(frozen=True)
class Outcome:
    name: str  # of the variable that holds each patch's effect
    long_name: str  # of that variable
    units: str
    quantity: str  # the value's name in a sentence, as in "changed the log odds of the donor's answer"
    formula: str  # the value, as a methods section defines it
    columns: tuple[str, ...]  # a table that has all these columns asks for this outcome

    # value(logp, donor, recipient) rises toward the donor. `donor` and `recipient` are "base" and "source", either
    # way round, and `logp` has each one's answer's log probability. Those may be floats or DataArrays.
    value: Callable[[Mapping[Any, Any], str, str], Any]

    # True if adding one constant to both log probabilities leaves the value as it is. A map can then skip the softmax.
    needs_only_odds: bool = False

    # The value above which the model prefers the donor's answer. Without one, the interchange accuracy is NaN.
    tipping_point: float | None = None

    task: Task = TWO_ANSWERS

    def variable(self, prefix: str) -> str:
        """The name of the variable that holds the effects of other patches, such as `whole_log_odds`."""
        return f"{prefix}_{self.name}"


def _log_odds(logp: Mapping[Any, Any], donor: str, recipient: str) -> Any:
    return logp[donor] - logp[recipient]


def _logp_toward_donor(logp: Mapping[Any, Any], donor: str, recipient: str) -> Any:
    return logp["answer"] if donor == "source" else -logp["answer"]


# The first row is the default.
OUTCOMES = [
    Outcome(
        name="log_odds",
        long_name="change in the log odds of the donor's answer",
        units="nats",
        quantity="log odds",
        formula="log p(donor's answer) − log p(recipient's answer)",
        columns=("base_answer", "source_answer"),
        value=_log_odds,
        needs_only_odds=True,
        tipping_point=0.0,
    ),
    Outcome(
        name="logp_change",
        long_name="change in the log probability of the answer, reversed for base_to_source",
        units="nats",
        quantity="log probability",
        formula="log p(answer), reversed where the base is the donor",
        columns=("answer",),
        value=_logp_toward_donor,
        task=ONE_ANSWER,
    ),
]


def for_table(columns: Collection[str], candidates: Sequence[str]) -> Outcome:
    """The outcome that a table with these columns and answers asks for. Of several, it names the most columns."""
    fitting = [outcome for outcome in _having(candidates) if set(outcome.columns) <= set(columns)]
    return max(fitting, key=lambda outcome: len(outcome.columns))


def _having(candidates: Collection[str]) -> list[Outcome]:
    return [outcome for outcome in OUTCOMES if set(outcome.task.candidates) == set(candidates)]


def of(result: xr.Dataset) -> Outcome:
    """The outcome whose variable a result holds or, if it holds none, the first that has its answers."""
    for outcome in OUTCOMES:
        if outcome.name in result.data_vars:
            return outcome
    candidates = result["candidate"].values.tolist() if "candidate" in result.dims else ()
    return [*_having(candidates), OUTCOMES[0]][0]
