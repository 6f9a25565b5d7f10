"""Lay a command's flags over the test that a study file describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from patchstudy.analysis.spec import dictionaries, parsing
from patchstudy.analysis.spec.sites import in_order
from patchstudy.analysis.spec.subspace import METHODS, Subspace
from patchstudy.analysis.spec.tests import Circuit, Patch, Read, Test

from ..errors import Refusal

# The flags that were given, under their keys in a study file. A subspace's own keys stand among them.
# From Python, `test` is a whole one in their place.
Flags = Mapping[str, Any]

_OF_A_FIT = ("rank", "fit_on", "seed")
_OF_A_PATCH = (*Patch.model_fields, *_OF_A_FIT)
_OF_A_READ = (*Read.model_fields, "dictionary", "direction")
_OF_A_SEARCH = ("of", "region", "edit", "dictionary", "steps")


def has_a_test(flags: Flags) -> bool:
    """Whether any says what is done, and not only in which direction."""
    return not {*_OF_A_PATCH, *Circuit.model_fields, "read", "test"}.isdisjoint(flags)


def overridden(planned: Test, flags: Flags, searched: Sequence[Circuit] = ()) -> Test:
    """The test, as these flags change it. `searched` has each `circuit` that the run has finished."""
    if "test" in flags:
        if flags.keys() - {"test", "direction"}:
            raise Refusal(
                "A Patch, a Read or a Circuit says all of its test. Give edit=, subspace= and the like to it."
            )
        return flags["test"]
    if "circuit" in flags:
        return _circuit(planned, flags, searched)
    if isinstance(planned, Circuit) and flags.keys() <= {*Circuit.model_fields, "direction"}:
        return planned.replace(**{key: value for key, value in flags.items() if key != "direction"})
    if foreign := [key for key in flags if key in Circuit.model_fields.keys() - Patch.model_fields.keys()]:
        raise Refusal(f"--{foreign[0]} is for a circuit. Add --circuit, or leave it out.")
    is_a_read = "read" in flags or (isinstance(planned, Read) and flags.keys() <= {*_OF_A_READ})
    test = _read(planned, flags) if is_a_read else _patch(planned, flags)
    if "dictionary" in flags and not test.used_dictionaries:
        raise Refusal("--dictionary is for features. Add a site such as end@3.feature.12, or leave it out.")
    return test


def _patch(planned: Test, flags: Flags) -> Patch:
    patch = planned if isinstance(planned, Patch) else Patch()
    changes = {key: flags[key] for key in Patch.model_fields if key in flags}
    try:
        edit = changes["edit"] = parsing.edit(flags.get("edit", patch.edit))
    except ValueError as fault:
        raise Refusal(f"There is no edit {flags['edit']!r:.60}: {fault}.") from None
    if "dose" in flags and not edit.default_dose:
        raise Refusal("--dose is for steering or noise. Add --edit steer.")
    if edit != patch.edit:  # whose doses, vector and keys mean nothing to another
        changes = {"dose": (), "vector": None, "keys": ""} | changes
    if in_order(flags.get("sites", ())) == patch.named_sites:  # the same, if in another spelling
        changes["sites"] = patch.sites
    return patch.replace(**changes | {"subspace": _subspace(patch, flags)})


def _subspace(planned: Patch, flags: Flags) -> Any:
    """The key `subspace`. A fitted one keeps whatever settings the study file has and the flags leave alone."""
    settings = {key: flags[key] for key in _OF_A_FIT if key in flags}
    given = flags.get("subspace", planned.subspace)
    method = given.method if isinstance(given, Subspace) else str(given).strip().lower()
    if given is not None and method in METHODS and method != "none":
        kept = planned.fitted_subspace.model_dump() if planned.fitted_subspace else {}
        return kept | settings | {"method": method}
    if settings:
        flag = next(iter(settings)).replace("_", "-")
        raise Refusal(f"--{flag} is for a subspace that is fitted. Add --subspace mean or --subspace das.")
    return given


def _read(planned: Test, flags: Flags) -> Read:
    """The read. It keeps what the study file says of a read of the same quantity, and the flags leave alone."""
    if foreign := [key for key in flags if key not in _OF_A_READ]:
        raise Refusal(f"A read makes no edit, and so takes no --{foreign[0].replace('_', '-')}. Leave it out.")
    keys = {key: flags[key] for key in Read.model_fields if key in flags}
    is_as_planned = isinstance(planned, Read) and flags.get("read", planned.read) == planned.read
    read = planned.replace(**keys) if isinstance(planned, Read) and is_as_planned else Read(**keys)
    return read.with_dictionary(dictionaries.parsed(flags.get("dictionary")))


def _circuit(planned: Test, flags: Flags, searched: Sequence[Circuit]) -> Circuit:
    """The circuit. What the flags leave open is as in the study file's, or else as in the run's one search."""
    if flags.keys() & {*_OF_A_PATCH, "read"} - Circuit.model_fields.keys():
        raise Refusal("A circuit takes no --site, --subspace, --to or --given. Give those to another test.")
    keys = {key: flags[key] for key in Circuit.model_fields if key in flags}
    if "dictionary" in keys:
        keys["dictionary"] = dictionaries.parsed(keys["dictionary"])
    members = Circuit(keys["circuit"], **{key: keys[key] for key in keys.keys() & {"size"}})
    kind = keys.get("of") if members.is_found else members.of
    possible = [search for search in searched if kind in (None, search.of)]
    if isinstance(planned, Circuit):
        keys = {"outcome": planned.outcome} | keys
        possible = [planned] if kind in (None, planned.of) and not planned.file else possible
    for key in _OF_A_SEARCH:  # a flag chooses among the searches or, if none has its value, just replaces theirs
        possible = [each for each in possible if getattr(each, key) == keys.get(key)] or possible
    for key in _OF_A_SEARCH:
        if key in keys or not possible:
            continue
        # Steps belong to scores, and to one edit.
        if key == "steps" and not (members.is_found and keys["edit"] == possible[0].edit):
            continue
        if len(values := {getattr(each, key) for each in possible}) > 1:
            which = "several" if key == "dictionary" else " and ".join(sorted(map(str, values)))
            raise Refusal(
                f"This run has scores with --{key} {which}. Add --{key}, to say which the circuit is to have."
            )
        keys[key] = values.pop()
    circuit = Circuit(**keys)
    return circuit.with_dictionary(planned.dictionary) if isinstance(planned, Patch) else circuit


def search_of(planned: Iterable[Test], flags: Flags) -> Circuit:
    """What `circuit` scores: by default, what the study's first circuit of that kind is taken from."""
    tests = list(planned)
    sizes = [test for test in tests if isinstance(test, Circuit) and test.is_found]
    alike: list[Test] = [test for test in sizes if flags.get("of", test.of) == test.of]
    alike += [test for test in tests if isinstance(test, Patch) and test.dictionary]
    return _circuit(alike[0] if alike else Patch(), {"circuit": 1, **flags}, ())


def refuse_for_pairs_only(**given: object) -> None:
    """Refuse any of these flags that was given, in a kind of study that lacks them."""
    for name, value in given.items():
        if value:
            raise Refusal(f"--{name} is for a study of minimal pairs. Leave it out.")
