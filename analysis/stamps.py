"""A result's stamp in words, the same wherever it is shown."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SHOWN = ("protocol", "model", "evidence", "deviations")  # beside every table and figure
DRY_RUN = "Another model: the rehearsal. This is a dry run, and no evidence about language models"
ANOTHER_STUDY = "Another study, not"
_DIFFERENCES = (ANOTHER_STUDY, "Not the built-in study")  # each goes on with a colon and a list of changes
_AGAINST = ("Confirmation families", "Reduced precision")
_LONGEST = 160
ALL = "overall"  # what a subspace is fitted on, if not one construction. None beside others may have this name.

Attributes = Mapping[Any, Any]


def deviations(attrs: Attributes) -> list[str]:
    return [line for line in str(attrs.get("deviations", "none")).split("\n") if line not in ("none", "")]


def is_rehearsal(attrs: Attributes) -> bool:
    return DRY_RUN in deviations(attrs)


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


def is_against(line: str) -> bool:
    """Whether it makes a confirmation exploratory."""
    return line.startswith(_AGAINST)


def is_warning(line: str) -> bool:
    """Whether it changes how the numbers are to be read."""
    return line.startswith("Warning") or is_against(line) or "; the study file names " in line


def brief(line: str) -> str:
    """Without a long list of changes or of families, which the record and the methods give in full."""
    if len(line) > _LONGEST and line.startswith(_DIFFERENCES):
        return line.partition(": ")[0]
    return (
        line.rpartition(": ")[0]
        if line.startswith(("The run ", "`study.patch`")) and " scored these families " in line
        else line
    )


def in_full(lines: list[str]) -> list[str]:
    """With a line for each change from a built-in study."""
    found = []
    for line in lines:
        opening, _, changes = line.partition(": ")
        found += [f"{opening}: {each}" for each in changes.split("; ")] if line.startswith(_DIFFERENCES) else [line]
    return found
