"""What a result says of its own test. This is the one reader of those attributes, in every format.

A result of minimal pairs holds its test as JSON. An older one, a V4's and a fit's have only plain attributes.
"""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any

import xarray as xr

from .spec.edits import EDITS, Whole
from .spec.outcomes import OUTCOMES
from .spec.sites import Sweep
from .spec.subspace import ALL, RECIPE
from .spec.tests import Circuit, Patch, Read, Test, from_request

SPEC = "test_spec"  # the attribute that holds a result's test
LAYOUT = "test_layout"  # and the one that holds each of several tests' attributes, variables and labels
_BLANK = Patch()
_SIZE_IN_WORDS = re.compile(r"the (?P<size>[\d,]+) edges .*?(?:in (?P<steps>\d+) steps)?")


def as_attrs(test: Test) -> dict[str, Any]:
    """The attributes by which a result names its test."""
    return test.attrs | {SPEC: json.dumps(test.request, ensure_ascii=False)}


def layout_of(result: xr.Dataset) -> dict[str, Any]:
    """For each named test of a result, its own `attrs`, `variables` and `labels`. Empty if its test has no name."""
    return json.loads(result.attrs.get(LAYOUT) or "{}")


def tests_of(result: xr.Dataset) -> dict[str, Test]:
    """A result's tests, by name. A lone test may have the empty name."""
    if layout := layout_of(result):
        kept = result["test"].values.ravel().tolist() if "test" in result.coords else layout  # by a user's selection
        return {
            name: _read(own["attrs"], own["labels"].get("dose", [])) for name, own in layout.items() if name in kept
        }
    doses = result["dose"].values.ravel().tolist() if "dose" in result.coords else []
    return {"": _read(result.attrs, doses)}


def test_of(result: xr.Dataset) -> Test:
    """The test of a result that has one, with no name, as each part of `several.split` has.

    Any other result, such as a gate or one of named tests, gets `Patch()`, which adds nothing to a heading or a label.
    Do not take that for a swap: split a result of named tests first.
    """
    return tests_of(result).get("", _BLANK)


def patch_of(result: xr.Dataset) -> Patch:
    """As `test_of`, where a read or a circuit says nothing either."""
    test = test_of(result)
    return test if isinstance(test, Patch) else _BLANK


def circuit_of(result: xr.Dataset) -> Circuit | None:
    """The circuit that a result tested, if that is its one test."""
    test = test_of(result)
    return test if isinstance(test, Circuit) else None


def read_of(result: xr.Dataset) -> Read | None:
    """The read that a result made, if that is its one test."""
    test = test_of(result)
    return test if isinstance(test, Read) else None


def sweep_of(patch_map: xr.Dataset) -> Sweep:
    """What a map swept. Its regions and its controls are among its labels, and are left out."""
    said: dict[Any, Any] = {"patched": "residual", "tokens": False, "window": 1, "screen": None} | patch_map.attrs
    return Sweep(component=said["patched"], tokens=bool(said["tokens"]), window=said["window"], screen=said["screen"])


def share_of(result: xr.Dataset) -> Whole:
    """What a result's share is of."""
    return Whole(result.attrs.get("share_of") or Whole.DONOR)


def is_share_of_margin(result: xr.Dataset) -> bool:
    """Whether a result's share is of the unpatched margin, as an ablation's is, except in older runs."""
    return share_of(result) is Whole.MARGIN


def has_means_by_token(result: xr.Dataset) -> bool:
    """Whether a result took a span's mean token by token, as a mean ablation does, except in older runs."""
    return "span_mean" in result.attrs


def _read(attrs: dict[Any, Any], doses: list[float]) -> Test:
    # Where runs are combined, an attribute that one lacks is empty text.
    said = {key: value for key, value in attrs.items() if not isinstance(value, str) or value}
    return _from_json(said[SPEC] if SPEC in said else json.dumps(_request(said, doses)))


@lru_cache(maxsize=256)
def _from_json(request: str) -> Test:
    return from_request(json.loads(request))


def _request(said: dict[str, Any], doses: list[float]) -> dict[str, Any]:
    """A test's request, from its plain attributes."""
    if "circuit_file_sha256" in said:
        name = said["circuit"].removeprefix("the circuit in ")
        return {"circuit": {"file": name, "sha256": said["circuit_file_sha256"]}}
    if parts := _SIZE_IN_WORDS.fullmatch(said.get("circuit", "")):
        return {"circuit": {"size": int(parts["size"].replace(",", "")), "steps": int(parts["steps"] or 1)}}
    # Runs of several tests that were combined may have no layout in common, only their list of "sites (name)".
    lists = [key for key in ("sites", "to") if key in said and not said[key].endswith(")")]
    request: dict[str, Any] = {key: said[key].split(" + ") for key in lists}
    # Runs that were combined may share an edit, and not its function or its keys.
    if (
        said.get("edit") in EDITS
        and not EDITS[said["edit"]].needs_keys
        and not any("pattern" in each for each in request.get("sites", ()))
    ):
        request |= {"edit": said["edit"], "dose": doses if said["edit"] == "steer" else []}
    if said.get("outcome") in OUTCOMES:
        request["outcome"] = said["outcome"]
    if "subspace" in said and "rank" in said:
        request["subspace"] = {"method": said["subspace"], "rank": int(said["rank"])} | _subspace(said)
    return request


def _subspace(said: dict[str, Any]) -> dict[str, Any]:
    """The keys of a subspace's request, other than its method and its rank. Combined runs may not share them all."""
    if said["subspace"] == "file":
        return {"file": said.get("directions_file", "a file"), "sha256": said.get("directions_sha256", "")}
    keys = {"fit_on": said["fit_on"]} if said.get("fit_on", ALL) != ALL else {}
    for key in RECIPE:
        if said["subspace"] == "das" and f"das_{key}" in said:
            keys[key] = (float if key == "learning_rate" else int)(said[f"das_{key}"])
    return keys
