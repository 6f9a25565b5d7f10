"""The study file of minimal pairs. The shipped study.toml explains each key."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from patchstudy.analysis.pairs.gate import GATE_FRACTION
from patchstudy.analysis.pairs.hypotheses import ESTIMATES
from patchstudy.analysis.spec import dictionaries, parsing
from patchstudy.analysis.spec.code import NAMED, Code
from patchstudy.analysis.spec.files import ARRAYS, CircuitFile, Directions, File, VectorFile
from patchstudy.analysis.spec.hypothesis import BASELINE, Hypothesis
from patchstudy.analysis.spec.subspace import METHODS
from patchstudy.analysis.spec.tests import KEYS, Patch, Read, Test, from_table
from patchstudy.analysis.spec.values import FROZEN, IN_ANY_CASE, FrozenDict, Section, several

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.settings import Confirmable, flattened, read_toml
from .table.rows import MAX_CONSTRUCTIONS

MAX_TESTS = 20
_IN_ANOTHER_FOLDER = re.compile(r"[/\\:\0]")
_TEST_NAME = re.compile(r"\w[\w-]{0,39}")
_FILES = {  # the keys that can name a file, each with its endings, and what else it can be
    "subspace": (ARRAYS, "write mean or das, or put a .npy or .safetensors file"),
    "circuit": ((".json",), "give a number or a list of units, or put a .json file"),
    "dictionary": (("",), "put its folder, or a link to that,"),
    "vector": (ARRAYS, "put a .npy or .safetensors file"),
    "edit": ((".py",), "put the file"),
    "outcome": ((".py",), "put the file"),
}

_Weights = Annotated[dict[str, float], FROZEN]


class Gate(Section):
    fraction: float = Field(default=GATE_FRACTION, gt=0, le=1)


class Seeds(Section):
    split: str = "pairs:"
    random: str = "pairs"
    bootstrap: int = Field(default=0, ge=0, lt=2**31)
    replicates: int = Field(default=10_000, ge=1_000, le=100_000)


class Plan(Confirmable):
    """All of a study but its pairs."""

    optional = (
        "direction",
        "text",
        "bos",
    )  # recorded only if they are given, so that earlier studies keep their hashes

    name: str = Field(default="Minimal pairs", min_length=1, max_length=100)
    time_limit_minutes: float = Field(default=1440, gt=0, le=10_000)
    precision: Annotated[Literal["float32", "bfloat16"] | None, IN_ANY_CASE] = None
    text: Annotated[Literal["exact", "words"] | None, IN_ANY_CASE] = None
    bos: bool | None = None
    direction: Annotated[Literal["source_to_base", "base_to_source", "both"] | None, IN_ANY_CASE] = None
    # A test's keys may also stand among these others. They make the test whose name is empty.
    tests: Annotated[dict[str, Annotated[Test, pydantic.PlainValidator(from_table)]], FROZEN] = Field(
        default=FrozenDict(), exclude=True
    )
    gate: Gate = Gate()
    contrasts: Annotated[dict[str, _Weights], Field(max_length=MAX_CONSTRUCTIONS), FROZEN] = FrozenDict()
    seeds: Seeds = Seeds()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_its_own_test(cls, keys: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in keys.items() if key in KEYS}
        others = {key: value for key, value in keys.items() if key not in own}
        named = keys.get("tests", {})
        if own.keys() == {"dictionary"} and named and isinstance(named, dict):  # which all its tests share
            shared = dictionaries.parsed(own["dictionary"])
            return others | {"tests": _sharing(named, shared)}
        if not own or not isinstance(named, dict):
            return others
        earlier = named.get("")  # which `replace` passes on
        if isinstance(earlier, Test) and own.keys() <= type(earlier).model_fields.keys():
            own = earlier.set_keys | ({"read": earlier.read} if isinstance(earlier, Read) else {}) | own
        return others | {"tests": named | {"": own}}

    @pydantic.field_validator("tests")
    @classmethod
    def _frozen_and_not_blank(cls, by_name: dict[str, Test]) -> dict[str, Test]:
        kept = {name: test for name, test in by_name.items() if name or test != Patch()}
        return FrozenDict({name: test.frozen() for name, test in kept.items()})

    @classmethod
    def of(cls, file: TextFile, files: Mapping[str, TextFile]) -> Self:
        """Read a study file. `files` has any files that it names."""
        keys = read_toml(file)
        for key, holder, slot in list(_naming_files(file, keys)):
            name = _file_name(holder[slot])
            if name not in files:
                raise Refusal(f"The study names {name}, which was not frozen with it.")
            holder[slot] = _read(key, holder[slot], name, files[name])
        return cls.from_keys(keys, file)

    @property
    def planned(self) -> dict[str, Test]:
        """Its tests. If it has none, that is one whose sites are left to `confirm`."""
        return self.tests or {"": Patch()}

    @property
    def files(self) -> list[File]:
        """Those that its tests name."""
        return [file for test in self.tests.values() for file in test.files]

    def as_written(self) -> dict[str, Any]:
        named = {name: test.as_written() for name, test in self.tests.items()}
        # `sites` tells a study of pairs from the other kinds.
        return super().as_written() | named.pop("", {"sites": []}) | ({"tests": named} if named else {})

    def flat(self) -> dict[str, Any]:
        """Its keys as they were spelt, for a run's record and the study's hash."""
        named = {name: _recorded(test) for name, test in self.tests.items()}
        own = {key: value for key, value in named.pop("", {"sites": []}).items() if value is not None}
        return super().flat() | flattened(own | {"tests": named})

    def resolved(self) -> dict[str, Any]:
        """As `flat`, with each list in one spelling, to tell whether a user's file has changed in meaning."""
        settings = self.flat()
        for name, test in self.tests.items():
            if isinstance(test, Patch):
                lists = {
                    "given": [patch.request for patch in test.given],
                    "sites": [*map(str, test.named_sites)],
                    "to": [*test.to],
                    "dose": [*test.dose],
                }
                prefix = f"tests.{name}." if name else ""
                settings |= {prefix + key: each for key, each in lists.items() if prefix + key in settings}
        return settings

    def problems(self) -> Iterator[str]:
        """What is wrong with the contrasts, the tests and the hypotheses, whatever the table holds."""
        for name, weights in self.contrasts.items():
            if not any(weights.values()):
                yield f"contrasts.{name} has only zero weights: delete it"
        if len(self.tests) > MAX_TESTS:
            yield f"tests: a study has at most {MAX_TESTS}"
        if "" in self.tests and len(self.tests) > 1:
            yield "it has tests, and also sites, an edit, a subspace or a circuit at its top: move those into a test"
        for name, test in self.tests.items():
            if name and not _TEST_NAME.fullmatch(name):
                yield f"tests.{name:.60}: name a test with up to 40 letters, digits, _ and -"
            if name and not test.is_named:
                yield f"tests.{name} has no sites, and no circuit"
        if any(
            one.name == other.name and one.sha256 != other.sha256
            for one, other in itertools.combinations(self.files, 2)
        ):
            yield "two of its tests' files have the same name, and a study keeps them in one folder: rename one"
        for name, hypothesis in self.hypotheses.items():
            if hypothesis.estimate not in ESTIMATES:
                yield f"hypotheses.{name}.estimate = {hypothesis.estimate!r:.80}: choose from {', '.join(ESTIMATES)}"
            elif hypothesis.estimate != BASELINE:
                yield from (f"hypotheses.{name}{problem}" for problem in self._reference_problems(hypothesis))

    def _reference_problems(self, hypothesis: Hypothesis) -> Iterator[str]:
        """What is wrong with the tests that a hypothesis names. Each is said after the hypothesis's own name."""
        names = [name for name in self.tests if name]
        known = f"choose from {', '.join(names)}" if names else "the study has no [tests]"
        for key, name in (("test", hypothesis.test), ("minus", hypothesis.minus)):
            if name and name not in names:
                yield f".{key} = {name!r:.60}: {known}"
        if len(names) > 1 and not hypothesis.test:
            yield f" needs a test: {known}"
        if hypothesis.minus and hypothesis.minus == (hypothesis.test or next(iter(self.planned))):
            yield " takes a test from itself: give minus another"


def _sharing(named: dict[str, Any], files: tuple[dictionaries.DictionaryFile, ...]) -> dict[str, Any]:
    """The tests, each with the study's dictionaries if it needs some and has none. Refuses if none then has them."""
    try:
        tests = {name: from_table(test) for name, test in named.items()}
    except ValueError:  # which is then reported under its test's name
        return named
    tests = {name: test.with_dictionary(files) for name, test in tests.items()}
    if files and not any(file in test.files for file in files for test in tests.values()):
        raise Refusal("No test would use the study's dictionary: each has its own, or no features. Give it to a test.")
    return tests


def named_files(file: TextFile) -> list[str]:
    """The files of directions, vectors, functions and circuits, and the dictionaries, that a study file names."""
    return [_file_name(holder[slot]) for _, holder, slot in _naming_files(file, read_toml(file))]


def _file_name(text: str) -> str:
    return (parts["file"] if (parts := NAMED.fullmatch(text)) else text).strip()


def _read(key: str, text: str, name: str, file: TextFile) -> File:
    """What the file that a key names holds."""
    if parts := NAMED.fullmatch(text):
        code = Code.of(name, file.data, parts["function"])
        code.require_no_neighbours(file.path.parent)
        return code
    if key == "dictionary":
        return dictionaries.DictionaryFile.of(name, file.data)
    if key == "circuit":
        return CircuitFile.of(name, file.data, file.rules)
    return VectorFile.of(name, file.data) if key == "vector" else Directions.of(name, file.data)


def _naming_files(file: TextFile, keys: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each key of a study file that names another file, with the table or list that holds the name, and its slot there.

    Refuses a file in another folder.
    """
    named = keys["tests"].values() if isinstance(keys.get("tests"), dict) else ()
    tests = [keys, *(each for each in named if isinstance(each, dict))]
    for table in (*tests, *(each for test in tests for each in _given_tables(test))):
        slots: list[tuple[str, Any, Any]] = [
            (key, table, key) for key in _FILES if key in table and key != "dictionary"
        ]
        if "dictionary" in table:
            table["dictionary"] = list(map(str, several(table["dictionary"])))
            slots += [("dictionary", table["dictionary"], index) for index in range(len(table["dictionary"]))]
        for key, holder, slot in slots:
            text, (endings, remedy) = holder[slot], _FILES[key]
            if not isinstance(text, str) or (key == "subspace" and text.strip().lower() in METHODS):
                continue
            if key in ("edit", "outcome") and not NAMED.fullmatch(text):
                continue
            if not _file_name(text).lower().endswith(endings) or _IN_ANOTHER_FOLDER.search(_file_name(text)):
                raise Refusal(f"{file.path}: {key} = {text!r:.80}: {remedy} beside this one, and give its name alone.")
            yield key, holder, slot


def _given_tables(test: dict[str, Any]) -> list[dict[str, Any]]:
    """A test's given edits. Any that is written as a text is made a table, since it may name a file."""
    if "given" not in test:
        return []
    test["given"] = [
        parsing.given(each) if isinstance(each, str) and ":" in each else each for each in several(test["given"])
    ]
    return [each for each in test["given"] if isinstance(each, dict)]


def _recorded(test: Test) -> dict[str, Any]:
    """A test's keys as a run's record has them. The study's hash is taken of these, so their form is fixed."""
    keys: dict[str, Any] = {"sites": [], "subspace": None} | test.as_written()
    if "dose" in keys:
        keys["dose"] = [float(dose) for dose in keys["dose"]]
    if isinstance(test, Patch) and test.fitted_subspace:
        keys["subspace"] = test.fitted_subspace.model_dump()
    elif keys["subspace"]:
        keys |= {"subspace": None, "directions_file": keys["subspace"]}
    return keys
