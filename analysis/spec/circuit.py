"""A test of whether a set of edges, heads, neurons or features does the task."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from ..errors import Refusal
from . import dictionaries, units
from .dictionaries import DictionaryFile
from .edits import MEAN, SWAP, ZERO, Edit
from .files import CircuitFile, File, read_named
from .outcomes import LOG_ODDS, OUTCOMES, Outcome
from .sites import REGION
from .units import EDGES, FEATURES
from .values import IN_ANY_CASE, Value, plain

STEPS, MAX_STEPS = 5, 100  # of EAP-IG
OF_CIRCUITS = {name: OUTCOMES[name] for name in ("log_odds", "probability", "kl")}  # those that can be its margin
WHOLE_PROMPT = "prompt.all"
_REPLACEMENTS = {str(edit): edit for edit in (SWAP, MEAN, ZERO)}
_MOST_NAMED = 4  # units, in a sentence


class Circuit(Value):
    """Whether a set does the task, such as `Circuit(324)`, `Circuit(368, of="neurons")` or `Circuit(["9.9", "9.6"])`.

    circuit     so many of largest score on the development families, a list of units, or a file in MIB's JSON
    of          "edges", "heads", "neurons" or "features"
    region      for units: the tokens at which they count
    edit        for units: what replaces those outside the set. It is "swap", "mean" or "zero".
    dictionary  for features: one or several folders that SAELens saved, or its RELEASE:ID
    steps       of EAP-IG, for the scores. With 1 it is EAP.
    size        for a file: take so many edges of largest absolute score, in place of those that it marks
    outcome     its margin: "log_odds", "probability", or "kl" for −KL(the full model ‖ this pass)
    """

    circuit: int | CircuitFile | tuple[str, ...]
    of: Annotated[Literal["edges", "heads", "neurons", "features"], IN_ANY_CASE] = Field(None, validate_default=True)
    region: str = WHOLE_PROMPT
    edit: Edit = SWAP
    dictionary: Annotated[tuple[DictionaryFile, ...], pydantic.PlainValidator(dictionaries.parsed)] = ()
    steps: int = Field(None, ge=1, le=MAX_STEPS, validate_default=True)
    size: int | None = Field(default=None, ge=1)
    outcome: Outcome = LOG_ODDS

    def __init__(self, /, circuit: Any, **keys: Any) -> None:
        super().__init__(circuit=circuit, **keys)
        if self.file and self.file.data:
            self.file.require_edges(self.size)

    @pydantic.field_validator("circuit", mode="plain")
    @classmethod
    def _size_units_or_file(cls, given: Any) -> int | CircuitFile | tuple[str, ...]:
        given = plain(given)
        if isinstance(given, str) and units.are_names(given):
            given = [given]
        if isinstance(given, str | os.PathLike):
            return CircuitFile.of(*read_named(given))
        if isinstance(given, CircuitFile) or (type(given) is int and given > 0):
            return given
        if not (given and isinstance(given, list | tuple | set)):
            raise ValueError("give a number of edges, at least 1, a list of units, or a file in MIB's JSON")
        if not all(isinstance(each, str) for each in given):
            raise ValueError('give each unit as a text, such as "10.10", which as a number would be 10.1')
        return units.tidied(given)

    @pydantic.field_validator("of", mode="before")
    @classmethod
    def _by_default_its_units(cls, given: Any, info: pydantic.ValidationInfo) -> Any:
        named = info.data.get("circuit")
        return given or (units.kind_of(named[0]) if isinstance(named, tuple) else EDGES)

    @pydantic.field_validator("steps", mode="before")
    @classmethod
    def _by_default_its_edits(cls, given: Any, info: pydantic.ValidationInfo) -> Any:
        if given is None:
            return STEPS if info.data.get("edit", SWAP) == SWAP else 1
        return given

    @pydantic.field_validator("region")
    @classmethod
    def _as_in_a_site(cls, text: str) -> str:
        if not re.fullmatch(REGION, text := text.strip().lower()):
            raise ValueError("give a region, as in subject or subject.all")
        return text

    @pydantic.field_validator("edit", "outcome", mode="plain")
    @classmethod
    def _by_name(cls, name: Any, info: pydantic.ValidationInfo) -> Any:
        what, choices = ("edit", _REPLACEMENTS) if info.field_name == "edit" else ("margin", OF_CIRCUITS)
        if chosen := choices.get(str(name).strip().lower()):
            return chosen
        raise ValueError(f"a circuit's {what} is one of {', '.join(choices)}")

    def problems(self) -> Iterator[str]:
        if self.outcome.is_a_distance and self.is_found and self.of != EDGES:
            yield "units cannot be scored by kl: find them by log_odds, and give their names to a circuit by kl"
        elif self.outcome.is_a_distance and self.is_found and self.steps == 1:
            yield "kl has no gradient on the prompt itself, so it needs more than one step"
        if "steps" in self.set_keys and not self.is_found:
            yield "steps is for a circuit that is given by its size"
        elif self.edit != SWAP and self.steps > 1:
            yield f"steps: with {self.edit.noun} there is no other prompt to step toward, so scores take one step"
        if self.size and not self.file:
            yield "size is for a file in MIB's JSON: give any other size as the circuit itself"
        if self.of == EDGES and (self.edit != SWAP or self.region != WHOLE_PROMPT):
            yield "a circuit of edges takes no edit and no region: give of as heads, neurons or features"
        if self.file and self.of != EDGES:
            yield f"a file in MIB's JSON has edges, and no {self.of}"
        if wrong := [unit for unit in self.units if units.kind_of(unit) != self.of]:
            yield f"a circuit has units of one kind, and {wrong[0]} is none of the {self.of}"
        if self.dictionary and self.of != FEATURES:
            yield "dictionary is for a circuit of features: give of as features"

    @property
    def file(self) -> CircuitFile | None:
        return self.circuit if isinstance(self.circuit, CircuitFile) else None

    @property
    def units(self) -> tuple[str, ...]:
        """Those that it names."""
        return self.circuit if isinstance(self.circuit, tuple) else ()

    @property
    def is_found(self) -> bool:
        """Whether it is a size, and so is chosen by scores on the development families."""
        return isinstance(self.circuit, int)

    @property
    def is_named(self) -> bool:
        return True

    @property
    def files(self) -> list[File]:
        return [self.file] if self.file else [*self.dictionary]

    @property
    def used_dictionaries(self) -> list[DictionaryFile]:
        """Those that it uses. Refuses a circuit of features that has none."""
        if self.of == FEATURES and not self.dictionary:
            raise Refusal("A circuit of features needs their dictionary. Add --dictionary FOLDER, or that key.")
        return [*self.dictionary]

    def with_dictionary(self, files: tuple[DictionaryFile, ...]) -> Circuit:
        """With a study's dictionaries, if it needs some and has none."""
        return self.replace(dictionary=files) if self.of == FEATURES and not self.dictionary else self

    def frozen(self) -> Circuit:
        return self

    def as_written(self) -> dict[str, Any]:
        keys = {key: value for key, value in self.set_keys.items() if value not in (None, SWAP, ())}
        plainly = {
            "circuit": self.file.name if self.file else list(self.units) or self.circuit,
            "edit": str(self.edit),
            "outcome": str(self.outcome),
            "dictionary": [file.name for file in self.dictionary],
        }
        return {key: plainly.get(key, value) for key, value in keys.items()}

    @property
    def request(self) -> dict[str, Any]:
        which: dict[str, Any] = {"size": self.circuit, "steps": self.steps}
        if self.file:
            which = {"file": self.file.name, "sha256": self.file.sha256} | ({"size": self.size} if self.size else {})
        elif self.units:
            which = {"units": list(self.units)}
        return {"sites": [], "circuit": which} | self.setting_request

    @property
    def setting_request(self) -> dict[str, Any]:
        """How its sets are run and measured, as a request names that. The defaults are left out."""
        keys: dict[str, Any] = {} if self.outcome == LOG_ODDS else {"outcome": str(self.outcome)}
        if self.of != EDGES:
            keys |= {"of": self.of, "region": self.region, "edit": str(self.edit)}
        return keys | ({"dictionary": [file.request for file in self.dictionary]} if self.dictionary else {})

    @property
    def setting_attrs(self) -> dict[str, Any]:
        """The same, as a result names it. Only a patch has the attribute `edit`."""
        keys = {"replacement" if key == "edit" else key: value for key, value in self.setting_request.items()}
        return keys | dictionaries.as_attrs(self.dictionary)

    @property
    def attrs(self) -> dict[str, Any]:
        of_a_file = {"circuit_file_sha256": self.file.sha256} if self.file else {}
        return {"circuit": str(self)} | self.setting_attrs | of_a_file

    @property
    def how(self) -> str:
        return f", with {self}"

    def __str__(self) -> str:
        clauses = {
            "of {}": " and ".join(file.name for file in self.dictionary),
            "at {}": "" if self.region == WHOLE_PROMPT else self.region,
            "with {} of the rest": "" if self.edit == SWAP else self.edit.noun,
            "by {}": "" if self.outcome == LOG_ODDS else self.outcome,
        }
        further = ", ".join(clause.format(what) for clause, what in clauses.items() if what)
        return self._members() + (f" ({further})" if further else "")

    def _members(self) -> str:
        if self.file:
            return f"the {f'{self.size:,} edges of largest score' if self.size else 'circuit'} in {self.file.name}"
        if len(self.units) > _MOST_NAMED:
            digest = hashlib.sha256(" ".join(self.units).encode()).hexdigest()  # which tells it from any other set
            return f"the {len(self.units):,} named {self.of} {self.units[0]} to {self.units[-1]} [{digest:.8}]"
        if self.units:
            return f"the {self.of} {' + '.join(self.units)}"
        method = "EAP" if self.steps == 1 else f"EAP-IG in {self.steps} steps"
        return f"the {self.circuit:,} {self.of} of largest score by {method}"
