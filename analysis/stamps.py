"""A result's stamp in words, the same wherever it is shown."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import xarray as xr

from . import deviations
from .spec.tests import Circuit, Patch, from_request
from .stored import test_of

SHOWN = ("protocol", "model", "evidence", "deviations")  # beside every table and figure
FITS = ("subspace", "means")  # the stages, and the types of result, that are fitted for another stage

Attributes = Mapping[Any, Any]


def is_rehearsal(attrs: Attributes) -> bool:
    return deviations.REHEARSAL in deviations.of(attrs)


def evidence(attrs: Attributes) -> str:
    """What kind of evidence a result is, such as "exploratory", and whether it is of a rehearsal."""
    rehearsal = " (a rehearsal)" if is_rehearsal(attrs) else ""
    return f"{attrs['evidence']}{rehearsal}"


def site(attrs: Attributes) -> str:
    """The site or sites that a result patched, as in "subject@2". It is empty unless they were frozen."""
    return f"{attrs['region']}@{attrs['layer']}" if "layer" in attrs else attrs.get("sites", "")


def site_or_circuit(result: xr.Dataset) -> str:
    """A result's sites with any receivers and given edits, as in "end@9.9 to logits", or else its circuit."""
    test = test_of(result)
    if isinstance(test, Circuit):
        return str(test)
    path = f" to {test.path}" if isinstance(test, Patch) and test.to else ""
    return site(result.attrs) + path + (f", given {result.attrs['given']}" if result.attrs.get("given") else "")


def request_in_words(request: Mapping[str, Any]) -> str:
    """What a stage was asked to patch, as in "with a swap at subject@2"."""
    direction = f", {request['direction']}" if "direction" in request else ""
    if "tests" in request:
        return f"with the tests {', '.join(request['tests'])}{direction}"
    test = from_request(request)
    return f"with {test}{direction}" if test.is_named else "with no patch"
