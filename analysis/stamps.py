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
    return f"{attrs['evidence']}{' (a rehearsal)' * is_rehearsal(attrs)}"


def site(attrs: Attributes) -> str:
    """Of a result at frozen sites, and otherwise nothing."""
    return f"{attrs['region']}@{attrs['layer']}" if "layer" in attrs else attrs.get("sites", "")


def subspace_in_words(settings: Mapping[str, Any]) -> str:
    on = f" fitted on “{settings['fit_on']}”" * (settings["fit_on"] not in ("", ALL))
    if settings["method"] == "mean":
        return f"the mean-difference direction{on}"
    shape = "direction" if settings["rank"] == 1 else f"subspace of rank {settings['rank']}"
    return f"a DAS {shape}{on}{f' (seed {seed})' if (seed := settings.get('seed')) else ''}"


def subspace(attrs: Mapping[Any, Any]) -> str:
    """In words, the subspace of a result with these attributes, if it has one."""
    if not attrs.get("subspace"):
        return ""
    return subspace_in_words({**attrs, "method": attrs["subspace"], "seed": attrs.get("das_seed")})
