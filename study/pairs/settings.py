"""The study file of minimal pairs. The shipped study.toml explains each key."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from patchstudy.analysis.pairs.gate import GATE_FRACTION
from patchstudy.analysis.pairs.hypotheses import BASELINE

from ..errors import Refusal
from ..inputs import settings
from ..inputs.settings import IN_ANY_CASE, MAX_HYPOTHESES, Confirmable, Section
from ..inputs.subspace import ARRAYS, METHODS, Subspace
from ..measure.sites import in_order, receivers
from .table.rows import MAX_CONSTRUCTIONS

MAX_TESTS = 20
STEPS, MAX_STEPS = 5, 100  # of EAP-IG
_IN_ANOTHER_FOLDER = re.compile(r"[/\\:\0]")
_TEST_NAME = re.compile(r"\w[\w-]{0,39}")
_AS_A_LIST = pydantic.BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Gate(Section):
    fraction: float = Field(default=GATE_FRACTION, gt=0, le=1)


class Seeds(Section):
    split: str = "pairs:"
    random: str = "pairs"
    bootstrap: int = Field(default=0, ge=0, lt=2**31)
    replicates: int = Field(default=10_000, ge=1_000, le=100_000)


class Patch(Section):
    """The keys that describe an intervention, at the top of a study file or in one of its tests."""

    optional: ClassVar[tuple[str, ...]] = ("edit", "dose", "directions_file", "to", "circuit", "steps")

    sites: Annotated[list[str], _AS_A_LIST] = Field(default_factory=list)
    edit: Annotated[Literal["swap", "zero", "mean", "steer"], IN_ANY_CASE] = "swap"
    dose: Annotated[list[float], _AS_A_LIST] = Field(default_factory=list)
    subspace: Subspace | None = None
    directions_file: str = ""  # what `subspace` names, if that is a file
    to: Annotated[list[str], _AS_A_LIST] = Field(default_factory=list)
    circuit: int | str | None = None  # a size, or a file's name
    steps: int = Field(default=STEPS, ge=1, le=MAX_STEPS)

    @property
    def files(self) -> list[str]:
        """The names of the files beside the study file that these keys name."""
        return [name for name in (self.directions_file, self.circuit) if name and isinstance(name, str)]

    @property
    def describes_a_patch(self) -> bool:
        return bool(self.sites or self.edit != "swap" or self.subspace or self.directions_file or self.to)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _subspace_as_its_flag_is(cls, keys: Any) -> Any:
        """Take `subspace = "mean"` or `subspace = "probe.npy"` as well as a table."""
        if not isinstance(keys, dict) or not isinstance(keys.get("subspace"), str):
            return keys
        given = keys["subspace"].strip()
        if given.lower() in METHODS:
            return keys | {"subspace": None if given.lower() == "none" else {"method": given}}
        return keys | {"subspace": None, "directions_file": given}

    def patch_problems(self, prefix: str) -> Iterator[str]:
        """What is wrong with these keys, each of which is named after `prefix`."""
        try:
            in_order(self.sites)
        except Refusal as refusal:
            yield f"{prefix}sites: {refusal}"
        file = self.directions_file
        if file and (not file.lower().endswith(ARRAYS) or _IN_ANOTHER_FOLDER.search(file)):
            yield (
                f"{prefix}subspace = {file!r:.80}: write mean or das, or put a .npy or .safetensors file beside the "
                "study file and give its name alone"
            )
        try:
            receivers(self.to)
        except Refusal as refusal:
            yield f"{prefix}to: {refusal}"
        yield from (f"{prefix}{problem}" for problem in self._circuit_problems())
        if self.dose and self.edit != "steer":
            yield f'{prefix}dose is for edit = "steer"'

    def _circuit_problems(self) -> Iterator[str]:
        if isinstance(self.circuit, str) and (
            not self.circuit.lower().endswith(".json") or _IN_ANOTHER_FOLDER.search(self.circuit)
        ):
            yield (
                f"circuit = {self.circuit!r:.80}: give a number of edges, or the name alone of a .json file beside "
                "this one"
            )
        if isinstance(self.circuit, int) and self.circuit < 1:
            yield "circuit needs at least 1 edge"
        if self.circuit is not None and self.describes_a_patch:
            yield "circuit takes no sites, edit, subspace or receivers: give those to another test"
        if "steps" in self.model_fields_set and not isinstance(self.circuit, int):
            yield "steps is for a circuit that is given by its size"


class Hypothesis(settings.Hypothesis):
    optional = ("test", "minus", "dose", "condition", "above")

    test: str = ""
    minus: str = ""  # another test, paired within families
    dose: float | None = None
    condition: Annotated[Literal["base", "source", "both"], IN_ANY_CASE] = "both"
    above: float = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _above_is_positive(cls, keys: Any) -> Any:
        return {"direction": "positive"} | keys if isinstance(keys, dict) and "above" in keys else keys


class Study(Patch, Confirmable):
    optional = (*Patch.optional, "direction", "tests")

    name: str = Field(default="Minimal pairs", min_length=1, max_length=100)
    time_limit_minutes: float = Field(default=1440, gt=0, le=10_000)
    precision: Annotated[Literal["float32", "bfloat16"] | None, IN_ANY_CASE] = None
    direction: Annotated[Literal["source_to_base", "base_to_source", "both"] | None, IN_ANY_CASE] = None
    tests: dict[str, Patch] = Field(default_factory=dict, max_length=MAX_TESTS)
    hypotheses: dict[str, Hypothesis] = Field(default_factory=dict, max_length=MAX_HYPOTHESES)  # type: ignore[assignment]
    gate: Gate = Gate()
    contrasts: dict[str, dict[str, float]] = Field(default_factory=dict, max_length=MAX_CONSTRUCTIONS)
    seeds: Seeds = Seeds()

    @property
    def patches(self) -> dict[str, Patch]:
        """Its tests by name or, if it has none, its own keys under an empty name."""
        return self.tests or {"": self}

    def resolved(self) -> dict[str, Any]:
        settings = self.flat()
        for name, keys in self.patches.items():
            prefix = f"tests.{name}." if name else ""
            settings[f"{prefix}sites"] = [str(site) for site in in_order(keys.sites)]
            if keys.to:
                settings[f"{prefix}to"] = list(receivers(keys.to))
            if keys.dose:
                settings[f"{prefix}dose"] = sorted(set(keys.dose))
        return settings

    def problems(self) -> list[str]:
        """What is wrong with the contrasts, the tests and the hypotheses, whatever the table holds."""
        problems = [
            f"contrasts.{name} has only zero weights: delete it"
            for name, weights in self.contrasts.items()
            if not any(weights.values())
        ]
        problems += self.patch_problems("")
        problems += self._test_problems()
        for name, hypothesis in self.hypotheses.items():
            problems += [f"hypotheses.{name}{problem}" for problem in self._reference_problems(hypothesis)]
        return problems

    def _test_problems(self) -> Iterator[str]:
        if self.tests and (self.describes_a_patch or self.circuit):
            yield "it has tests, and also sites, an edit, a subspace or a circuit at its top: move those into a test"
        for name, test in self.tests.items():
            if not _TEST_NAME.fullmatch(name):
                yield f"tests.{name:.60}: name a test with up to 40 letters, digits, _ and -"
            if not (test.sites or test.circuit):
                yield f"tests.{name} has no sites, and no circuit"
            yield from test.patch_problems(f"tests.{name}.")

    def _reference_problems(self, hypothesis: Hypothesis) -> Iterator[str]:
        """What is wrong with the tests that a hypothesis names. Each is said after the hypothesis's own name."""
        if hypothesis.estimate == BASELINE:
            if hypothesis.test or hypothesis.minus or hypothesis.dose is not None:
                yield " is about the unpatched prompts, so it takes no test, minus or dose"
            return
        if hypothesis.condition != "both":
            yield f'.condition is for estimate = "{BASELINE}"'
        known = f"choose from {', '.join(self.tests)}" if self.tests else "the study has no [tests]"
        for key, name in (("test", hypothesis.test), ("minus", hypothesis.minus)):
            if name and name not in self.tests:
                yield f".{key} = {name!r:.60}: {known}"
        if len(self.tests) > 1 and not hypothesis.test:
            yield f" needs a test: {known}"
        if hypothesis.minus and hypothesis.minus == (hypothesis.test or next(iter(self.patches))):
            yield " takes a test from itself: give minus another"
