"""Several tests as one result along `test`, and each as a result of its own again.

Tests differ in their sites, doses and controls. What one lacks is NaN, or empty text, or a position of −1. One that
does not steer stands at the dose 1. The attribute `test_layout` has, as JSON, each test's variables and labels.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from .. import deviations, means, subspaces
from ..cells import ResultError
from ..spec.outcomes import Outcome
from ..spec.tests import Circuit, Patch, Read, Test
from ..stored import LAYOUT, SPEC, circuit_of, layout_of, patch_of, read_of, test_of
from . import directions, effects
from .effects import CONTROLS, KINDS, NO_CONTROL, kinds_of
from .reads import measures as read_measures
from .tasks import outcome_of

_SHARED = ("prompt", "answer", "answer_idx", "contrast_weight", "families", "fold", "turned")  # alike in every test
_RAGGED = ("site", "dose", "estimate", "fitted_on", "edge", "unit")  # dimensions whose labels differ between tests
_OF_ONE_TEST = (  # attributes
    *(SPEC, "sites", "edit", "share_of", "span_mean", "to", "control", NO_CONTROL, "read", "keys", "given", "outcome"),
    *("edit_sha256", "outcome_sha256", "vector", "vector_sha256", "given_means_result", "given_means_sha256"),
    *("circuit", "circuit_result", "circuit_sha256", "circuit_file_sha256"),
    *("of", "region", "replacement", "unit_count", "unit_pool", "dictionary", "dictionary_sha256"),
    *subspaces.DESCRIBED,
    *means.DESCRIBED,
)
_BLANKS = {"f": np.nan, "i": -1}  # by kind of dtype. Any other is text.
_BY_TEST = {"long_name": "as each test has it: see run.tests", "units": "each test's own units"}
_RESULTS: dict[type, str] = {Patch: "pair_patching", Circuit: "pair_circuit", Read: "pair_read"}
WHOLE_DOSE = 1.0


def joined(by_test: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Results by their tests' names, as one. A lone result whose name is empty is given back as it is."""
    if "" in by_test:
        return by_test[""]
    results = [result.assign_coords(kind=KINDS) if "kind" in result.dims else result for result in by_test.values()]
    labels: dict[str, list[Any]] = {}
    for result in results:
        for dim, own in _ragged_labels(result).items():
            labels[dim] = list(dict.fromkeys([*labels.get(dim, ()), *own]))
    if "dose" in labels:
        labels["dose"] = sorted({dose for result in results for dose in doses_of(result) or [WHOLE_DOSE]})

    variables = {}
    for name in dict.fromkeys(name for result in results for name in result.data_vars):
        arrays = [result[name] if name in result.data_vars else None for result in results]
        variables[name] = (
            next(each for each in arrays if each is not None) if name in _SHARED else _stacked(arrays, labels)
        )
    coords = {
        "test": list(by_test),
        "edit": ("test", [_edit_label(test_of(result)) for result in results]),
        "test_sites": ("test", [result.attrs.get("sites", "") for result in results]),
    }
    return xr.Dataset(variables, attrs=_joint_attrs(by_test, variables)).assign_coords(coords)


def _edit_label(test: Test) -> str:
    return str(test.edit) if isinstance(test, Patch) else type(test).__name__.lower()


def result_name(tests: Iterable[Test]) -> str:
    """The `result` attribute of a result that has these tests."""
    types = set(map(type, tests))
    return next(name for kind, name in _RESULTS.items() if kind in types)


def _ragged_labels(data: xr.Dataset | xr.DataArray) -> dict[str, list[Any]]:
    """Its labels along those of its dimensions in which tests differ."""
    return {dim: data[dim].values.tolist() for dim in _RAGGED if dim in data.dims}


def _stacked(arrays: list[xr.DataArray | None], labels: dict[str, list[Any]]) -> xr.DataArray:
    """One variable of each test, or None where it has none, along `test` and on all the tests' labels."""
    widest = max((each for each in arrays if each is not None), key=lambda each: each.ndim)
    blank = _BLANKS.get(widest.dtype.kind, "")
    wanted = {dim: labels[dim] for dim in _ragged_labels(widest)}
    described = widest.attrs
    for key in ("long_name", "units"):
        if len({each.attrs.get(key) for each in arrays if each is not None}) > 1:
            described = described | {key: _BY_TEST[key]}
    filled = []
    for each in arrays:
        each = xr.full_like(widest, blank) if each is None else each
        if "dose" in wanted and not doses_of(each):
            each = each.expand_dims(dose=[WHOLE_DOSE]).transpose(*widest.dims)
        filled.append(each.reindex(wanted, fill_value=blank))
    stacked = xr.concat(filled, "test", coords="minimal", compat="override", join="exact")
    return stacked.drop_encoding().assign_attrs(described)


def _joint_attrs(by_test: Mapping[str, xr.Dataset], stacked: Mapping[Any, xr.DataArray]) -> dict[Any, Any]:
    layout: dict[str, dict[str, Any]] = {
        name: {
            "attrs": {key: value for key, value in result.attrs.items() if key in _OF_ONE_TEST},
            "labels": _ragged_labels(result),
            "variables": list(result.data_vars),
        }
        for name, result in by_test.items()
    }
    for name, result in by_test.items():
        # Tests with different outcomes give one variable different units.
        if own := {key: each.attrs for key, each in result.data_vars.items() if each.attrs != stacked[key].attrs}:
            layout[name]["described"] = own
    every = [result.attrs for result in by_test.values()]
    sites = []
    for name, result in by_test.items():
        test = test_of(result)
        sites.append(f"{test.where}{test.how} ({name})" if not isinstance(test, Circuit) else f"{test} ({name})")
    return {
        **{key: value for attrs in every for key, value in attrs.items() if key not in _OF_ONE_TEST},
        "result": result_name(map(test_of, by_test.values())),
        **deviations.as_attrs(deviation for attrs in every for deviation in deviations.of(attrs)),
        "sites": "; ".join(sites),
        LAYOUT: json.dumps(layout, default=np.generic.item, ensure_ascii=False),
    }


def split(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """The inverse of `joined`. Any hypotheses are left out, since they may be about two tests."""
    layout = layout_of(dataset)
    if not layout:
        return {"": dataset}
    if "test" not in dataset.coords:
        raise ResultError("This result has lost the labels of its tests. Select a test without drop=True.")
    shared = {key: value for key, value in dataset.attrs.items() if key not in (LAYOUT, "sites")}
    by_test = {}
    for name in np.atleast_1d(dataset["test"].values).tolist():
        own = layout[name]
        result = dataset.sel(test=name) if dataset["test"].ndim else dataset
        result = result[[each for each in own["variables"] if each in result]].drop_vars(["test", "edit", "test_sites"])
        if doses_of(result) and "dose" not in own["labels"]:
            result = result.sel(dose=WHOLE_DOSE, drop=True)
        # A user's selection may have kept only some of a test's labels.
        kept = _ragged_labels(result)
        result = result.sel({dim: [each for each in own["labels"][dim] if each in result.indexes[dim]] for dim in kept})
        result.attrs = shared | own["attrs"]
        described = own.get("described", {})
        result = result.assign({key: result[key].assign_attrs(described[key]) for key in described if key in result})
        if not isinstance(test_of(result), Patch):
            by_test[name] = result.assign_attrs(result=result_name([test_of(result)]))
        else:
            by_test[name] = result.assign_coords(kind=kinds_of(patch_of(result))) if "kind" in result.dims else result
    return by_test


def patches(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """Those of a result's tests that patch sites."""
    return {name: result for name, result in split(dataset).items() if isinstance(test_of(result), Patch)}


def reads(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """Those of a result's tests that make a read."""
    return {name: result for name, result in split(dataset).items() if read_of(result)}


def circuits(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """Those of a result's tests that run a circuit."""
    return {name: result for name, result in split(dataset).items() if circuit_of(result)}


def each_test(dataset: xr.Dataset, function: Callable[[xr.Dataset], xr.Dataset]) -> xr.Dataset:
    """Apply a function to each test's result, and join them again."""
    return joined({name: function(result) for name, result in split(dataset).items()})


def contrasts(dataset: xr.Dataset) -> xr.Dataset:
    """`effects.contrasts`, for a result of one test or of several."""
    by_test = patches(dataset)
    if not by_test and "" in reads(dataset):
        return read_measures.contrasts(dataset)
    if not by_test:
        raise ResultError("This result has no patch, and so no effects: a circuit has faithfulness, and a read a mean.")
    found = {name: effects.contrasts(result) for name, result in by_test.items()}
    if "" in by_test or not dataset["test"].ndim:
        return next(iter(found.values()))
    together = joined({name: each.assign_attrs(by_test[name].attrs) for name, each in found.items()})
    return together.drop_attrs(deep=False)


def by_outcome(dataset: xr.Dataset) -> list[xr.Dataset]:
    """A result's patches, as one result for each outcome that they have. One with just one is given back."""
    groups: dict[Outcome, dict[str, xr.Dataset]] = {}
    for name, result in patches(dataset).items():
        groups.setdefault(patch_of(result).outcome, {})[name] = result
    return [joined(each) for each in groups.values()] if len(groups) > 1 else [dataset]


def outcome_variables(dataset: xr.Dataset) -> list[str]:
    """The names that its outcomes give to the effects of its patches, and of any subspace's further ones."""
    outcomes = dict.fromkeys(outcome_of(result) for result in patches(dataset).values())
    return [name for each in outcomes for name in (each.name, *map(each.variable, (*CONTROLS, "transfer")))]


def effects_of_patches(dataset: xr.Dataset) -> xr.DataArray:
    """Each patch's effect, in its own test's outcome. If those differ, the coordinate `outcome` says which that is."""
    names = {test: outcome_of(result).name for test, result in patches(dataset).items()}
    first, *others = (dataset[name] for name in dict.fromkeys(names.values()))
    if not others:
        return first
    outcomes = [names.get(test, "") for test in dataset["test"].values]
    return functools.reduce(xr.DataArray.fillna, others, first).assign_coords(outcome=("test", outcomes))


def doses_of(data: xr.Dataset | xr.DataArray) -> list[float]:
    """The doses along which it lies. A user's selection may have left fewer than its test has, or none."""
    return data["dose"].values.tolist() if "dose" in data.dims else []


def dims_of(result: xr.Dataset, *dims: str) -> list[str]:
    """These dimensions, after `dose` if the result has that."""
    return ["dose", *dims] if doses_of(result) else list(dims)


def at_each_dose(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """One test's result at each of its doses, under words such as " at the dose 2". With no doses those are empty."""
    return {f" at the dose {dose:g}": result.sel(dose=dose, drop=True) for dose in doses_of(result)} or {"": result}


def as_shown(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """As `at_each_dose`, and in each direction apart if those may cancel."""
    return {
        at_dose + where: shown
        for at_dose, each in at_each_dose(result).items()
        for where, shown in directions.each(each).items()
    }


def at_largest_dose(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """Those of `as_shown` that are at the last dose."""
    at_dose, each = at_each_dose(result).popitem()
    return {at_dose + where: shown for where, shown in directions.each(each).items()}
