"""Fitted means, for ablation and steering: their checks and their words."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr

from .cells import beyond
from .wording.parts import Finding, Part, Table, frame, numerical_checks
from .wording.phrases import listed

DESCRIBED = ["means_result", "means_sha256"]  # the attributes that a result takes from its means
_MOST_ROWS = 50


def verify(fit: xr.Dataset) -> list[str]:
    """Name each problem of a fit: a mean that is missing, or a family both fitted and held out."""
    problems = beyond(fit["mean_state"].isel(unit=0) * 0, 0, "a mean is missing")
    return problems + beyond((fit["fitted"] & fit["held_out"]).astype(int), 0, "a fitted family is also held out")


def finding(fit: xr.Dataset) -> Finding:
    """Where the means were taken, and over how many families."""
    families = fit["fitted"].sum("family").to_series()
    over = " and ".join(f"{count} families ({fold})" for fold, count in families.items())
    return Finding(
        [f"At {listed(fit['site'].values.tolist())}, the means are over {over}.", "A fit alone tests nothing."]
    )


def sections(fit: xr.Dataset, full: bool) -> Iterator[Part]:
    """Each mean's pairs and length, and the checks."""
    table = fit[["pairs_fitted"]].rename(pairs_fitted="pairs")
    for name in ("mean_state", "mean_difference"):
        if name in fit:
            table[name.replace("_", " ")] = np.sqrt((fit[name].astype(float) ** 2).sum("unit"))
    if "state_sd" in fit:
        table["SD"] = fit["state_sd"]
    rows = frame(table, "site", "fold")
    if full or len(rows) <= _MOST_ROWS:
        yield Table("means", "Each mean's pairs, and its L2 norm", rows, folded=len(rows) > _MOST_ROWS)
    yield numerical_checks(fit)
