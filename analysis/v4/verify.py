"""Recompute a V4 result from its raw scores, and name what does not hold."""

from __future__ import annotations

import xarray as xr

from ..cells import beyond, complete, disagreements
from ..patches import norm_problems, recipient
from .contrasts import contrasts
from .gate import gate


def development(dataset: xr.Dataset) -> list[str]:
    """List what does not hold in a gate's result: its sums over tokens, and the gate itself."""
    return _sums(dataset) + disagreements(dataset, gate(dataset["baseline_logp"]), "the gate on the raw scores")


def patching(dataset: xr.Dataset) -> list[str]:
    """List what does not hold in a patching result: its sums, its contrasts, its identity patches and its norms."""
    problems = _sums(dataset) + disagreements(dataset, contrasts(dataset), "the value recomputed from the raw scores")
    tolerance = dataset.attrs["tolerance_identity"]
    for name in ("logp", "ancillary"):
        if f"patched_{name}" in dataset and "identity" in dataset["kind"]:
            error = dataset[f"patched_{name}"].sel(kind="identity") - recipient(dataset[f"baseline_{name}"])
            problems += beyond(error, tolerance, f"the identity patch moves patched_{name} by more than {tolerance:g}")
    return problems + norm_problems(dataset["patch_norm"], dataset)


def _sums(dataset: xr.Dataset) -> list[str]:
    """List the stored scores that are not the sum over their tokens, or the mean over their random directions."""
    sums = xr.Dataset()
    for stage in ("baseline", "patched"):
        if f"{stage}_logp" in dataset:
            complete(dataset[f"{stage}_logp"])
            tokens = dataset[f"{stage}_token_logp"].where(dataset["candidate_token"] >= 0, 0)
            sums[f"{stage}_logp"] = complete(tokens).sum("token")
    problems = disagreements(dataset, sums, "the sum over its tokens")
    if "random_logp" in dataset:
        error = dataset["random_logp"].mean("draw") - dataset["patched_logp"].sel(kind="random")
        problems += beyond(error, 1e-9, "patched_logp is not the mean of random_logp")
    return problems
