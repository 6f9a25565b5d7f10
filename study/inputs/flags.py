"""Lay a command's flags over the test that a study file describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from patchstudy.analysis.spec import parsing
from patchstudy.analysis.spec.circuit import STEPS
from patchstudy.analysis.spec.sites import in_order
from patchstudy.analysis.spec.subspace import METHODS, Subspace
from patchstudy.analysis.spec.tests import Circuit, Patch, Read, Test

from ..errors import Refusal

# The flags that were given, under their keys in a study file. A subspace's own keys stand among them.
# From Python, `test` is a whole one in their place.
Flags = Mapping[str, Any]

_OF_A_FIT = ("rank", "fit_on", "seed")
_OF_A_PATCH = (*Patch.model_fields, *_OF_A_FIT)


def has_a_test(flags: Flags) -> bool:
    """Whether any says what is done, and not only in which direction."""
    return not {*_OF_A_PATCH, "read", "circuit", "test"}.isdisjoint(flags)


def overridden(planned: Test, flags: Flags, searched: Sequence[int] = ()) -> Test:
    """The test, as these flags change it. `searched` has the steps of each `circuit` that the run has finished."""
    if "test" in flags:
        if flags.keys() - {"test", "direction"}:
            raise Refusal(
                "A Patch, a Read or a Circuit says all of its test. Give edit=, subspace= and the like to it."
            )
        return flags["test"]
    if "circuit" in flags:
        return _circuit(planned, flags, searched)
    if "read" in flags or (isinstance(planned, Read) and flags.keys() <= {*Read.model_fields, "direction"}):
        return _read(planned, flags)
    if isinstance(planned, Circuit) and flags.keys() <= {"outcome", "direction"}:
        return planned.replace(outcome=flags["outcome"])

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
    if foreign := [key for key in flags if key not in (*Read.model_fields, "direction")]:
        raise Refusal(f"A read makes no edit, and so takes no --{foreign[0].replace('_', '-')}. Leave it out.")
    keys = {key: flags[key] for key in Read.model_fields if key in flags}
    is_as_planned = isinstance(planned, Read) and flags.get("read", planned.read) == planned.read
    return planned.replace(**keys) if isinstance(planned, Read) and is_as_planned else Read(**keys)


def _circuit(planned: Test, flags: Flags, searched: Sequence[int]) -> Circuit:
    """The circuit. Its steps are the flag's, or else the study file's, or else those of the run's one search."""
    if flags.keys() & {*_OF_A_PATCH, "read"} - Circuit.model_fields.keys():
        raise Refusal("A circuit takes no --site, --edit, --subspace, --to or --given. Give those to another test.")
    circuit = Circuit(**{key: flags[key] for key in Circuit.model_fields if key in flags})
    if isinstance(planned, Circuit) and "outcome" not in flags:
        circuit = circuit.replace(outcome=planned.outcome)
    if circuit.file or "steps" in flags:
        return circuit
    if isinstance(planned, Circuit) and not planned.file:
        return circuit.replace(steps=planned.steps)
    if len(searched) > 1:
        raise Refusal(
            f"This run has edges' scores in {' and in '.join(map(str, searched))} steps. "
            "Add --steps, to say which the circuit is taken from."
        )
    return circuit.replace(steps=searched[0] if searched else STEPS)


def refuse_for_pairs_only(**given: object) -> None:
    """Refuse any of these flags that was given, in a kind of study that lacks them."""
    for name, value in given.items():
        if value:
            raise Refusal(f"--{name} is for a study of minimal pairs. Leave it out.")
