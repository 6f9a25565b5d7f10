"""A result's stamp in words, the same wherever it is shown."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import deviations

SHOWN = ("protocol", "model", "evidence", "deviations")  # beside every table and figure
ALL = "overall"  # what a subspace is fitted on, if not one construction. None beside others may have this name.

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


def subspace_in_words(settings: Mapping[str, Any]) -> str:
    """Describe a subspace by its `method`, `rank`, `fit_on` and any `seed`, as in "a DAS direction (seed 1)"."""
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
    return subspace_in_words({**attrs, "method": attrs["subspace"], "seed": attrs.get("das_seed")})
