"""A result's stamp in words, the same wherever it is shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import deviations

SHOWN = ("protocol", "model", "evidence", "deviations")  # beside every table and figure
ALL = "overall"  # what a subspace is fitted on, if not one construction. None beside others may have this name.
FITS = ("subspace", "means")  # the stages, and the types of result, that are fitted for another stage
EDITS = {"swap": "a swap", "zero": "zero ablation", "mean": "mean ablation", "steer": "steering"}
ABLATIONS = ("zero", "mean")
OF_MARGIN, BY_TOKEN = "margin", "by token"  # an ablation's `share_of` and `span_mean`, which older runs lack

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


def site_or_circuit(attrs: Attributes) -> str:
    """A result's sites with any receivers, as in "end@9.9 to logits", or else its circuit."""
    return attrs.get("circuit") or site(attrs) + (f" to {attrs['to']}" if attrs.get("to") else "")


def subspace_in_words(settings: Mapping[str, Any]) -> str:
    """Describe a subspace by its `method`, `rank`, `fit_on` and any `seed`, as in "a DAS direction (seed 1)"."""
    if settings["method"] == "file":
        count = "direction" if settings["rank"] == 1 else f"{settings['rank']} directions"
        return f"the {count} in {settings['file']}"
    fitted_on = "" if settings["fit_on"] in ("", ALL) else f" fitted on “{settings['fit_on']}”"
    if settings["method"] == "mean":
        return f"the mean-difference direction{fitted_on}"
    shape = "direction" if settings["rank"] == 1 else f"subspace of rank {settings['rank']}"
    seed = f" (seed {settings['seed']})" if settings.get("seed") else ""
    return f"a DAS {shape}{fitted_on}{seed}"


def subspace(attrs: Mapping[Any, Any]) -> str:
    """In words, the subspace of a result with these attributes, if it has one."""
    if not attrs.get("subspace"):
        return ""
    named = {"method": attrs["subspace"], "seed": attrs.get("das_seed"), "file": attrs.get("directions_file")}
    return subspace_in_words({**attrs, **named})


def edit_in_words(edit: str, doses: Sequence[float] = ()) -> str:
    """Name an edit, as in "steering at the doses 1, 2"."""
    at = f" at the dose{'s' if len(doses) > 1 else ''} {', '.join(f'{dose:g}' for dose in doses)}" if doses else ""
    return EDITS[edit] + at


def by_edit(attrs: Attributes) -> str:
    """What follows a result's sites if it is no plain swap, as in ", by zero ablation, to logits"."""
    edit = f", by {EDITS[attrs['edit']]}" if attrs.get("edit") in EDITS else ""
    return edit + (f", to {attrs['to']}" if attrs.get("to") else "")


def how(attrs: Attributes) -> str:
    """What follows a result's sites: any edit other than a swap, any receivers, and any subspace or circuit."""
    within = subspace(attrs) or attrs.get("circuit")
    return by_edit(attrs) + (f", with {within}" if within else "")


def circuit_in_words(settings: Mapping[str, Any]) -> str:
    """Describe a circuit by its `file`, or by its `size` and `steps`."""
    if "file" in settings:
        return f"the circuit in {settings['file']}"
    method = "EAP" if settings["steps"] == 1 else f"EAP-IG in {settings['steps']} steps"
    return f"the {settings['size']:,} edges of largest score by {method}"


def request_in_words(request: Mapping[str, Any]) -> str:
    """What a stage was asked to patch, as in "at subject@2, with the whole state"."""
    direction = f", {request['direction']}" if "direction" in request else ""
    if "tests" in request:
        return f"with the tests {', '.join(request['tests'])}{direction}"
    if "circuit" in request:
        return f"with {circuit_in_words(request['circuit'])}{direction}"
    if not request["sites"]:
        return "with no patch"
    edit = f", by {edit_in_words(request['edit'], request.get('dose', ()))}" if "edit" in request else ""
    within = subspace_in_words(request["subspace"]) if "subspace" in request else "the whole state"
    to = f", to {' + '.join(request['to'])}" if "to" in request else ""
    return f"at {', '.join(request['sites'])}{edit}{to}, with {within}{direction}"
