"""A fitted subspace: its checks, its words, and what it adds to the results that are patched within it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr

from .cells import beyond
from .spec.files import Directions
from .spec.tests import Patch
from .stored import patch_of
from .wording.parts import Finding, Methods, Notice, Part, Plot, Table, frame, methods_opening, numerical_checks
from .wording.phrases import first_few, of_unknown_origin

ANSWERS = ["own", "arbitrary"]
FOLD = "the fold of the fit that scored it"
PROJECTION = "the unpatched state on the subspace's first axis, from the fitted prompts' mean"
# The attributes that a result takes from its fit.
DESCRIBED = ["subspace", "rank", "fit_on", "arbitrary_answers", "subspace_result", "subspace_sha256"]
DESCRIBED += ["das_seed", "das_steps", "das_batch", "das_learning_rate", "directions_file", "directions_sha256"]
_LIMITS = (
    "A subspace that moves an answer need not be one that the model uses: a patch can switch on a pathway that is "
    "otherwise idle (Makelov, Lange and Nanda 2024), and DAS searches for whatever works. Selectivity shows only that "
    "the real answers are easier to steer than two others. A null result does not show that the feature is absent: it "
    "may be spread over more directions, or not be linear. Intervals are over the scored families, with the fit held "
    "fixed, so they leave out its dependence on its own families and seed."
)
_MOST_ROWS = 2_000
_MOST_PANELS = 12


def method(patch: Patch) -> str:
    """Say how a patch's subspace was found and patched, for a paper's methods."""
    subspace = patch.subspace
    assert subspace
    opening = f"The patch is own + U Uᵀ (new − own), where new is what the edit would write, and U is {subspace}"
    if isinstance(subspace, Directions):
        return " ".join([f"{opening}, orthonormalised. That file's SHA256 is {subspace.sha256}.", *_caveats(patch)])
    if subspace.method == "mean":
        return f"{opening}: the unit vector along the mean difference between the two states of a pair."
    return (
        f"{opening} (Geiger et al. 2024). U is trained through the frozen model by cross-entropy on the donor's "
        f"answer, with Adam at {subspace.learning_rate:g} for {subspace.steps} steps of {subspace.batch}, 10% "
        f"warm-up and linear decay, seed {subspace.seed}."
    )


def _caveats(patch: Patch) -> Iterator[str]:
    """What a reader must know of any directions from a file. Steering within them could be taken to add them."""
    if not isinstance(patch.subspace, Directions):
        return
    yield of_unknown_origin(patch.subspace.name)
    if patch.steers_by_mean_difference:
        yield (
            f"Steering adds the dose times the pairs' mean difference, projected onto {patch.subspace}. "
            "It does not add the file's vector, whose sign and length play no part: --vector does."
        )


def verify(fit: xr.Dataset) -> list[str]:
    """Name each problem of a fit: a basis that is missing or not orthonormal, or a family both fitted and held out."""
    basis = fit["basis"].fillna(0).astype(float)
    products = xr.dot(basis, basis.rename(axis="other"), dim="unit")
    identity = products["axis"] == products["other"]
    has_basis = products.any(["axis", "other"])  # a basis of zeros has no direction to check
    problems = beyond((products - identity).where(has_basis, 0), 1e-4, "the basis is not orthonormal")
    nan_if_missing = fit["basis"].isel(fitted_on=0, unit=0) * 0
    problems += beyond(nan_if_missing, 0, "the basis is missing")
    problems += beyond((fit["fitted"] & fit["held_out"]).astype(int), 0, "a fitted family is also held out")
    return problems


def leaks(fit: xr.Dataset, scored: xr.Dataset) -> list[str]:
    """Name the families, if any, that were scored with a fit that was made on them."""
    fitted = fit["fitted"].to_series()
    used = zip(scored["fold"].values, scored["family"].values, strict=True)
    both = sorted({family for fold, family in used if fitted[fold, family]})
    return [f"a fit scored families that it was fitted on: {', '.join(both)}"] if both else []


def with_fit(scored: xr.Dataset, fit: xr.Dataset, prefix: str = "") -> xr.Dataset:
    """Add a fit's basis or means, loss and families to the result that it scored, for a caller with no run folder.

    `prefix` goes before all its names, if its sites are not the result's.
    """
    names = ["basis", "loss", "mean_state", "token_mean_state", "mean_difference", "state_sd", "fitted"]
    renamed = fit[[name for name in names if name in fit]].rename(fold="fit_fold", family="fit_family")
    if prefix:
        renamed = renamed.rename({name: f"{prefix}{name}" for name in {*renamed.variables, *renamed.dims}})
    return scored.assign(renamed.data_vars)


def finding(fit: xr.Dataset) -> Finding:
    """A fit's finding: where it was made, and on how many families."""
    sites = fit["site"].values.tolist()
    families = fit["fitted"].sum("family").to_series()
    where = " + ".join(sites) if fit.attrs["together"] else f"each of {len(sites)} sites"
    on = " and ".join(f"{count} families ({fold})" for fold, count in families.items())
    return Finding([f"At {where}, the fit used {on}.", "A fit alone tests nothing."], _curves(fit))


def _curves(fit: xr.Dataset) -> Plot | None:
    """The plot of DAS's loss, or None if nothing was trained."""
    if "loss" not in fit or fit["loss"].isnull().all():
        return None
    return Plot("training_curves", "DAS's loss on its own batches, as a running mean over a tenth of the steps.", fit)


def sections(fit: xr.Dataset, full: bool) -> Iterator[Part]:
    """A fit's sections: each fit's pairs and losses, the checks and, if `full`, the curves and the methods."""
    table = fit[["pairs_fitted"]].rename(pairs_fitted="pairs")
    caption = "Each fit's pairs"
    if "loss" in fit:
        tenth = max(1, fit.sizes["step"] // 10)
        loss = fit["loss"].sel(answers=ANSWERS[0], drop=True)
        table["first loss"] = loss[..., :tenth].mean("step")
        table["last loss"] = loss[..., -tenth:].mean("step")
        caption += ", and the mean loss in the first and last tenth of the steps (nats)"
    rows = frame(table, "site", "fitted_on", "fold").rename(columns={"fitted_on": "fitted on"})
    if fit.attrs["together"] or (full and len(rows) <= _MOST_ROWS):
        yield Table("fits", caption, rows, folded=not fit.attrs["together"])
    if full and (curves := _curves(fit)):
        yield curves
    yield numerical_checks(fit)
    if full:
        yield Methods(
            "Methods: the subspace", f"{method(patch_of(fit))} {finding(fit).sentences[0]}", [methods_opening(fit)]
        )


def fitted_on(scored: xr.Dataset) -> str:
    """The families that a result's fits were made on, in words."""
    folds = np.unique(scored["fold"])
    return f"the {folds[0]} families" if len(folds) == 1 else "the other half of the families"


def beside(scored: xr.Dataset, full: bool) -> Iterator[Part]:
    """The sections that are added to a result, if its pairs were turned or its patches confined to a subspace."""
    attrs, patch = scored.attrs, patch_of(scored)
    within = patch.subspace
    turned = scored["turned"].sum().item() if "turned" in scored else 0
    if turned and (within or patch.uses_mean_difference):
        yield f"{turned} of these pairs stand the other way round, so their source counts as a base."
    if not within:
        return
    fitted = f" Each family was scored with a fit on {fitted_on(scored)}." if patch.fitted_subspace else ""
    further = f" “arbitrary” has the answers {attrs['arbitrary_answers']}." if "arbitrary_answers" in attrs else ""
    if "placebo" in scored["estimate"]:
        further += " “placebo” is a random change as large as the subspace's."
    yield (
        f"“cross” patches only {within}.{fitted} “random” is a random subspace of that rank, and “whole” the whole "
        f"state.{further}"
    )
    yield from map(Notice, _caveats(patch))
    if "projection" in scored and not scored["projection"].any():
        yield Notice("The fitted prompts do not differ at this site, so there is no direction to patch.")
    if not full:
        return
    if "projection" in scored:
        shown, left_out = first_few(scored, "site", _MOST_PANELS)
        yield Plot("projections", f"Each prompt's unpatched state, along the subspace's first axis.{left_out}", shown)
    saved = "" if patch.fitted_subspace else f" {method(patch)}"
    if "subspace_result" in attrs:
        saved = (
            f" It is in {attrs['subspace_result']}.nc, whose SHA256, {attrs['subspace_sha256']}, was recorded before "
            "this scoring began."
        )
    yield Methods(
        f"Methods: the subspace of the {attrs['title'].lower()}",
        f"The patches were confined to {within}.{fitted}{saved}",
    )
    yield Methods("Limits of a subspace", _LIMITS)
