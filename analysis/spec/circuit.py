"""A test of whether a set of edges does the task."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import pydantic
from pydantic import Field

from .files import CircuitFile, File, read_named
from .outcomes import LOG_ODDS, OUTCOMES, Outcome
from .values import Value, plain

STEPS, MAX_STEPS = 5, 100  # of EAP-IG
OF_CIRCUITS = {name: OUTCOMES[name] for name in ("log_odds", "probability", "kl")}  # those that can be its margin


class Circuit(Value):
    """Whether a set of edges does the task, such as `Circuit(324)` or `Circuit("circuit.json")`.

    circuit  so many edges of largest score on the development families, or a file in MIB's JSON
    steps    of EAP-IG, for those scores. With 1 it is EAP.
    outcome  its margin: "log_odds", "probability", or "kl" for −KL(the full model ‖ this pass)
    """

    circuit: int | CircuitFile
    steps: int = Field(default=STEPS, ge=1, le=MAX_STEPS)
    outcome: Outcome = LOG_ODDS

    def __init__(self, /, circuit: Any, **keys: Any) -> None:
        super().__init__(circuit=circuit, **keys)

    @pydantic.field_validator("circuit", mode="plain")
    @classmethod
    def _size_or_file(cls, given: Any) -> int | CircuitFile:
        given = plain(given)
        if isinstance(given, str | os.PathLike):
            return CircuitFile.of(*read_named(given))
        if isinstance(given, CircuitFile) or (type(given) is int and given > 0):
            return given
        raise ValueError("give a number of edges, at least 1, or a file in MIB's JSON")

    @pydantic.field_validator("outcome", mode="plain")
    @classmethod
    def _by_name(cls, name: Any) -> Outcome:
        if outcome := OF_CIRCUITS.get(str(name).strip().lower()):
            return outcome
        raise ValueError(f"a circuit's margin is one of {', '.join(OF_CIRCUITS)}")

    def problems(self) -> Iterator[str]:
        if self.outcome.is_a_distance and self.steps == 1:
            yield "kl has no gradient on the prompt itself, so it needs more than one step"
        if "steps" in self.set_keys and self.file:
            yield "steps is for a circuit that is given by its size"

    @property
    def file(self) -> CircuitFile | None:
        return self.circuit if isinstance(self.circuit, CircuitFile) else None

    @property
    def is_named(self) -> bool:
        return True

    @property
    def files(self) -> list[File]:
        return [self.file] if self.file else []

    def frozen(self) -> Circuit:
        return self

    def as_written(self) -> dict[str, Any]:
        keys = self.set_keys | {"circuit": self.file.name if self.file else self.circuit}
        return {key: str(value) if key == "outcome" else value for key, value in keys.items()}

    @property
    def request(self) -> dict[str, Any]:
        if self.file:
            return {"sites": [], "circuit": {"file": self.file.name, "sha256": self.file.sha256}} | self.margin_request
        return {"sites": [], "circuit": {"size": self.circuit, "steps": self.steps}} | self.margin_request

    @property
    def margin_request(self) -> dict[str, str]:
        """Its outcome, as a request and a result name that, unless it is the default."""
        return {} if self.outcome == LOG_ODDS else {"outcome": str(self.outcome)}

    @property
    def attrs(self) -> dict[str, Any]:
        return (
            {"circuit": str(self)}
            | self.margin_request
            | ({"circuit_file_sha256": self.file.sha256} if self.file else {})
        )

    @property
    def how(self) -> str:
        return f", with {self}"

    def __str__(self) -> str:
        margin = f" (by {self.outcome})" if self.margin_request else ""
        if self.file:
            return f"the circuit in {self.file.name}{margin}"
        method = "EAP" if self.steps == 1 else f"EAP-IG in {self.steps} steps"
        return f"the {self.circuit:,} edges of largest score by {method}{margin}"
