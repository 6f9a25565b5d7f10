"""Several tests as one result along `test`, and each as a result of its own again.

Tests differ in their sites, doses and controls. What one lacks is NaN, or empty text, or a position of −1. One that
does not steer stands at the dose 1. The attribute `test_layout` has, as JSON, each test's variables and labels.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from .. import deviations, means, stamps, subspaces
from ..cells import ResultError
from . import effects
from .effects import KINDS, kinds_of

_LAYOUT = "test_layout"
_SHARED = ("prompt", "answer", "answer_idx", "contrast_weight", "families", "fold", "turned")  # alike in every test
_RAGGED = ("site", "dose", "estimate", "fitted_on", "edge")  # dimensions whose labels differ between tests
# The attributes that are one test's own.
_OF_ONE_TEST: tuple[str, ...] = (
    "sites",
    "edit",
    "share_of",
    "span_mean",
    "to",
    "circuit",
    "circuit_result",
    "circuit_sha256",
    "circuit_file_sha256",
)
_OF_ONE_TEST += (*subspaces.DESCRIBED, *means.DESCRIBED)
_BLANKS = {"f": np.nan, "i": -1}  # by kind of dtype. Any other is text.
WHOLE_DOSE = 1.0


def joined(by_test: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Results by their tests' names, as one. A lone result whose name is empty is given back as it is."""
    if "" in by_test:
        return by_test[""]
    results = [result.assign_coords(kind=KINDS) if "kind" in result.dims else result for result in by_test.values()]
    labels: dict[str, list[Any]] = {}
    for dim in _RAGGED:
        if having := [result[dim].values.tolist() for result in results if dim in result.dims]:
            labels[dim] = list(dict.fromkeys(label for each in having for label in each))
    if "dose" in labels:
        is_whole = {WHOLE_DOSE for result in results if "dose" not in result.dims}
        labels["dose"] = sorted({*labels["dose"], *is_whole})

    variables = {}
    for name in dict.fromkeys(name for result in results for name in result.data_vars):
        arrays = [result[name] if name in result.data_vars else None for result in results]
        variables[name] = (
            next(each for each in arrays if each is not None) if name in _SHARED else _stacked(arrays, labels)
        )
    coords = {
        "test": list(by_test),
        "edit": (
            "test",
            ["circuit" if is_a_circuit(result) else result.attrs.get("edit", "swap") for result in results],
        ),
        "test_sites": ("test", [result.attrs.get("sites", "") for result in results]),
    }
    return xr.Dataset(variables, attrs=_joint_attrs(by_test)).assign_coords(coords)


def _stacked(arrays: list[xr.DataArray | None], labels: dict[str, list[Any]]) -> xr.DataArray:
    """One variable of each test, or None where it has none, along `test` and on all the tests' labels."""
    widest = max((each for each in arrays if each is not None), key=lambda each: each.ndim)
    blank = _BLANKS.get(widest.dtype.kind, "")
    wanted = {dim: labels[dim] for dim in labels if dim in widest.dims}
    filled = []
    for each in arrays:
        each = xr.full_like(widest, blank) if each is None else each
        if "dose" in widest.dims and "dose" not in each.dims:
            each = each.expand_dims(dose=[WHOLE_DOSE]).transpose(*widest.dims)
        filled.append(each.reindex(wanted, fill_value=blank))
    return xr.concat(filled, "test", coords="minimal", compat="override", join="exact").drop_encoding()


def _joint_attrs(by_test: Mapping[str, xr.Dataset]) -> dict[Any, Any]:
    layout = {
        name: {
            "attrs": {key: result.attrs[key] for key in _OF_ONE_TEST if key in result.attrs},
            "labels": {dim: result[dim].values.tolist() for dim in _RAGGED if dim in result.dims},
            "variables": list(result.data_vars),
        }
        for name, result in by_test.items()
    }
    every = [result.attrs for result in by_test.values()]
    what = [attrs.get("circuit") or attrs["sites"] + stamps.how(attrs) for attrs in every]
    sites = [f"{words} ({name})" for name, words in zip(by_test, what, strict=True)]
    return {
        **{key: value for attrs in every for key, value in attrs.items() if key not in _OF_ONE_TEST},
        "result": "pair_circuit" if all(map(is_a_circuit, by_test.values())) else "pair_patching",
        **deviations.as_attrs(deviation for attrs in every for deviation in deviations.of(attrs)),
        "sites": "; ".join(sites),
        _LAYOUT: json.dumps(layout, default=np.generic.item, ensure_ascii=False),
    }


def split(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """The inverse of `joined`. Any hypotheses are left out, since they may be about two tests."""
    if _LAYOUT not in dataset.attrs:
        return {"": dataset}
    if "test" not in dataset.coords:
        raise ResultError("This result has lost the labels of its tests. Select a test without drop=True.")
    layout = json.loads(dataset.attrs[_LAYOUT])
    shared = {key: value for key, value in dataset.attrs.items() if key not in (_LAYOUT, "sites")}
    by_test = {}
    for name in np.atleast_1d(dataset["test"].values).tolist():
        own = layout[name]
        result = dataset.sel(test=name) if "test" in dataset.dims else dataset
        result = result[[each for each in own["variables"] if each in result]].drop_vars(["test", "edit", "test_sites"])
        if "dose" in result.dims and "dose" not in own["labels"]:
            result = result.sel(dose=WHOLE_DOSE, drop=True)
        result = result.sel(
            {dim: _among(result, dim, labels) for dim, labels in own["labels"].items() if dim in result.dims}
        )
        result.attrs = shared | own["attrs"]
        by_test[name] = result.assign_coords(kind=kinds_of(result.attrs)) if "kind" in result.dims else result
    return by_test


def is_a_circuit(result: xr.Dataset) -> bool:
    return "circuit" in result.attrs


def patches(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """Those of a result's tests that patch sites."""
    return {name: result for name, result in split(dataset).items() if not is_a_circuit(result)}


def circuits(dataset: xr.Dataset) -> dict[str, xr.Dataset]:
    """Those of a result's tests that run a circuit."""
    return {name: result for name, result in split(dataset).items() if is_a_circuit(result)}


def _among(result: xr.Dataset, dim: str, labels: list[Any]) -> list[Any]:
    """Those of a test's labels that a selection from its result has kept."""
    return [label for label in labels if label in result.indexes[dim]]


def each_test(dataset: xr.Dataset, function: Callable[[xr.Dataset], xr.Dataset]) -> xr.Dataset:
    """Apply a function to each test's result, and join them again."""
    return joined({name: function(result) for name, result in split(dataset).items()})


def contrasts(dataset: xr.Dataset) -> xr.Dataset:
    """`effects.contrasts`, for a result of one test or of several."""
    by_test = patches(dataset)
    if not by_test:
        raise ResultError("This result is of a circuit, so it has faithfulness and necessity, and no effects.")
    found = {name: effects.contrasts(result) for name, result in by_test.items()}
    if "test" not in dataset.dims:
        return next(iter(found.values()))
    together = joined({name: each.assign_attrs(by_test[name].attrs) for name, each in found.items()})
    return together.drop_attrs(deep=False)


def at_each_dose(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """One test's result at each of its doses, under words such as " at the dose 2". With no doses those are empty."""
    if "dose" not in result.dims:
        return {"": result}
    return {f" at the dose {dose:g}": result.sel(dose=dose, drop=True) for dose in result["dose"].values}
