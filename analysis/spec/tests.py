"""A test: a patch at some sites, a read, or a circuit.

Each has three outward forms: its table in a study file (`as_written`), its JSON in a run's history and in its result
(`request`), and the plain attributes that a user reads off that result (`attrs`). A new field must join all three.

A study's hash follows its file as it was spelt. So `as_written` keeps the user's spelling, which equality ignores.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..formats import TODAY, Rules
from . import dictionaries
from .circuit import Circuit
from .code import Code
from .dictionaries import DictionaryFile
from .files import CircuitFile, Directions, VectorFile
from .patch import Patch
from .read import Read

__all__ = ["KEYS", "Circuit", "Patch", "Read", "Test", "from_request", "from_table"]

Test = Patch | Read | Circuit
KEYS = (*Patch.model_fields, *Read.model_fields, *Circuit.model_fields)  # of a test's table


def from_table(keys: Any) -> Test:
    """The test that a table of keys describes."""
    if isinstance(keys, Test):
        return keys
    if not isinstance(keys, dict):
        raise ValueError("give a Patch, a Read or a Circuit or, in a study file, a table of its keys")
    if "read" in keys and "dictionary" in keys:
        others = {key: value for key, value in keys.items() if key != "dictionary"}
        return from_table(others).with_dictionary(dictionaries.parsed(keys["dictionary"]))
    if "read" in keys:
        if foreign := keys.keys() & set(KEYS) - Read.model_fields.keys():
            raise ValueError(f"a read makes no edit, and so takes no {min(foreign)}: give that to another test")
        return Read(**keys)
    if "circuit" not in keys:
        return Patch(**keys)
    of_a_patch = {key: keys[key] for key in keys.keys() & Patch.model_fields.keys() - Circuit.model_fields.keys()}
    if Patch(**of_a_patch) != Patch():  # a blank key, such as `sites = []`, may stand beside it
        raise ValueError("a circuit takes no sites, subspace, receivers or given: give those to another test")
    return Circuit(**{key: value for key, value in keys.items() if key not in of_a_patch})


def from_request(
    request: Mapping[str, Any], attachment: Callable[[str], bytes] | None = None, rules: Rules = TODAY
) -> Test:
    """The inverse of `request`. `attachment` gives a file by its hash. Without it, a file is only named."""

    def file(named: Mapping[str, Any]) -> tuple[str, str, bytes]:
        return named["sha256"], named["file"], attachment(named["sha256"]) if attachment else b""

    if "dictionary" in request:
        cards = request["dictionary"]
        request = {
            **request,
            "dictionary": [
                DictionaryFile(*file(card), card["layer"], card["component"], card["size"]) for card in cards
            ],
        }
    if circuit := request.get("circuit"):
        setting = {key: request[key] for key in request.keys() & {"outcome", "of", "region", "edit", "dictionary"}}
        if "file" not in circuit:
            steps = {key: circuit[key] for key in circuit.keys() & {"steps"}}
            return Circuit(circuit.get("units") or circuit["size"], **steps, **setting)
        sha256, name, data = file(circuit)
        edges = CircuitFile.of(name, data, rules) if attachment else CircuitFile(sha256, name, data)
        return Circuit(edges, **{key: circuit[key] for key in circuit.keys() & {"size"}}, **setting)
    keys = {key: value for key, value in request.items() if key in Patch.model_fields}
    if "file" in (within := request.get("subspace", {})):
        keys["subspace"] = Directions(*file(within), within["rank"])
    if "vector" in keys:
        keys["vector"] = VectorFile(*file(keys["vector"]))
    for key in ("edit", "outcome"):
        if isinstance(keys.get(key), Mapping):
            keys[key] = Code(*file(keys[key]), keys[key]["function"])
    if "given" in keys:
        keys["given"] = [from_request(each, attachment, rules) for each in keys["given"]]
    return Read(read=request["read"], **keys) if "read" in request else Patch(**keys)
