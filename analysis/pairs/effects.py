"""The gate and the effects of a study of minimal pairs."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import ResultError, complete, labelled, required
from ..patches import recipient
from .intervals import Rule

CONDITIONS = ["base", "source"]
DIRECTIONS = ["source_to_base", "base_to_source"]
KINDS = ["cross", "identity", "random"]
CONTROLS = {  # of a subspace, beside the kinds
    "whole": "log_odds, with the whole state patched",
    "arbitrary": "log_odds of two arbitrary answers, with the subspace that is fitted for them",
}
OVERALL = "overall"
GATE_FRACTION = 0.75
MARGIN = "log odds of the prompt's own answer, unpatched"
LOG_ODDS = "change in the log odds of the donor's answer"
# Each measure's variables for its mean and its interval, its long name and its units.
_MEASURES = [
    (("effect_mean", "effect_low", "effect_high"), "log_odds, mean over families", "nats"),
    (
        ("share_recovered", "share_recovered_low", "share_recovered_high"),
        "mean log_odds over what the donor's whole prompt gives",
        "1",
    ),
    (
        ("interchange_accuracy", "interchange_accuracy_low", "interchange_accuracy_high"),
        "how often the patched model prefers the donor's answer",
        "1",
    ),
]


def _base_minus_source(logp: xr.DataArray) -> xr.DataArray:
    complete(logp, pair=None, candidate=CONDITIONS)
    return logp.sel(candidate="base", drop=True) - logp.sel(candidate="source", drop=True)


def margin(baseline_logp: xr.DataArray) -> xr.DataArray:
    odds = _base_minus_source(complete(baseline_logp, condition=CONDITIONS))
    return labelled(odds * xr.DataArray([1, -1], {"condition": CONDITIONS}), MARGIN, "nats")


def gate(development: xr.Dataset) -> xr.Dataset:
    """Whether enough prompts prefer their own answer, in each construction. Ties fail."""
    margins = margin(development["baseline_logp"])
    strata = pd.unique(development["construction"].values).tolist()
    member = xr.DataArray(strata, {"stratum": strata}) == development["construction"].reset_coords(drop=True)
    correct = ((margins > 0).sum("condition") * member).sum("pair")
    prompts = 2 * member.sum("pair")
    needed = prompts.copy(data=[required(count, development.attrs["gate_fraction"]) for count in prompts.values])
    return xr.Dataset(
        {
            "prompts": labelled(prompts, "development prompts of the construction"),
            "prompts_correct": labelled(correct, "prompts that prefer their own answer"),
            "prompts_required": labelled(needed, "prompts that the construction needs"),
            "stratum_passed": labelled(correct >= needed, "the construction has enough prompts right"),
            "passed": labelled((correct >= needed).all("stratum"), "every construction passed"),
            "margin": margins,
        }
    )


def from_scores(patching: xr.Dataset) -> xr.Dataset:
    """`margin` and `log_odds`."""
    margins = margin(patching["baseline_logp"])
    odds = _base_minus_source(complete(patching["patched_logp"], direction=DIRECTIONS, kind=KINDS))
    of_donor = odds * xr.DataArray([-1, 1], {"direction": DIRECTIONS})
    change = (of_donor + recipient(margins, DIRECTIONS)).transpose(..., "pair", "direction", "kind")
    return xr.Dataset({"margin": margins, "log_odds": labelled(change, LOG_ODDS, "nats")})


def contrasts(dataset: xr.Dataset) -> xr.Dataset:
    """The effect, the share recovered and the interchange accuracy, by estimate and contrast, with their intervals.

    A family's value is the mean over its pairs and directions. A family that lacks one of a contrast's constructions
    has none, and `families` counts those that have. Only a result at frozen sites keeps them, as `family_effect`.
    """
    if not {"log_odds", "margin", "contrast_weight"} <= set(dataset):
        raise ResultError("This Dataset lacks log_odds, margin or contrast_weight: pass a result with all three.")
    if "region" not in dataset.dims:
        found = _contrasts(dataset, keep_families="layer" not in dataset.dims)
        return found.assign(_transfer(dataset)) if "transfer_log_odds" in dataset else found
    regions = [dataset.sel(region=name, drop=True) for name in dataset["region"].values]
    marked = [own.isel(pair=(own["site_position"] >= 0).all("condition").values) for own in regions]
    found = xr.concat([_contrasts(own, keep_families=False) for own in marked], dataset["region"], data_vars="all")
    return found.transpose("region", ..., "estimate", "contrast")


def units_of(dataset: xr.Dataset) -> np.ndarray:
    """Each pair's unit of the intervals: its family or, where families share a pair, the first of those."""
    return dataset["family_unit" if "family_unit" in dataset.coords else "family"].values


def _contrasts(dataset: xr.Dataset, keep_families: bool) -> xr.Dataset:
    change = dataset["log_odds"].reset_coords(drop=True)
    if "kind" not in change.dims:
        controls = [dataset["control_log_odds"].reset_coords(drop=True)] if "control_log_odds" in dataset else []
        change = xr.concat([change.expand_dims(kind=["cross"]), *controls], "kind")
    for name in (name for name in CONTROLS if f"{name}_log_odds" in dataset):
        change = xr.concat(
            [change, dataset[f"{name}_log_odds"].reset_coords(drop=True).expand_dims(kind=[name])], "kind"
        )
    complete(change, direction=DIRECTIONS)
    margins = complete(dataset["margin"].reset_coords(drop=True), condition=CONDITIONS)
    effect, hits = _estimates(change), _estimates((change > recipient(margins, DIRECTIONS)).astype(float))
    columns = [each.values.reshape(dataset.sizes["pair"], -1) for each in (effect, hits, margins.sum("condition"))]
    by_pair = pd.DataFrame(np.hstack(columns), [units_of(dataset), dataset["construction"].values])
    template, names, parts = effect.isel(pair=0, drop=True), np.unique(units_of(dataset)).tolist(), []
    is_share = template["estimate"].isin([*KINDS, *CONTROLS]).broadcast_like(template).values.ravel()
    for weights in dataset["contrast_weight"].transpose("contrast", "stratum"):
        values = _by_family(by_pair, weights.to_series())
        found = _intervals(values.to_numpy().T, weights.values, is_share, Rule.of(dataset.attrs))
        part = xr.Dataset({"families": labelled(xr.DataArray(len(values)), "families that have the contrast")})
        for (variables, long_name, units), ends in zip(_MEASURES, found, strict=True):
            for variable, end, prefix in zip(
                variables, ends, ("", "lower 95% bound: ", "upper 95% bound: "), strict=True
            ):
                part[variable] = labelled(template.copy(data=end.reshape(template.shape)), prefix + long_name, units)
        if keep_families:
            own = values.reindex(names).to_numpy().T[: template.size].reshape(*template.shape, -1)
            coords = {**template.coords, "family_name": names}
            own = xr.DataArray(own, coords, [*template.dims, "family_name"])
            part["family_effect"] = labelled(own, "contrast within one family", "nats")
        parts.append(part)
    combined = xr.concat(parts, dataset["contrast"].reset_coords(drop=True), data_vars="all")
    for variables, _, _ in _MEASURES[1:]:  # arbitrary answers have no whole prompt's effect, and no right one
        for name in variables:
            combined[name] = combined[name].where(~combined["estimate"].isin(["arbitrary", "selectivity"]))
    return combined.transpose(..., "estimate", "contrast", "family_name", missing_dims="ignore")


def _transfer(dataset: xr.Dataset) -> xr.Dataset:
    change = complete(dataset["transfer_log_odds"], direction=DIRECTIONS).mean("direction").transpose("pair", ...)
    by_pair = pd.DataFrame(change.values, [units_of(dataset), dataset["construction"].values])
    coords: dict[str, Any] = {
        "end": ["mean", "low", "high"],
        **{dim: dataset[dim].values for dim in ("fitted_on", "stratum")},
    }
    found = xr.DataArray(np.nan, coords, [*coords])
    for name in coords["stratum"]:
        values = _by_family(by_pair, pd.Series({name: 1.0})).to_numpy().T
        if values.shape[1]:
            found.loc["mean", :, name] = values.mean(axis=1)
        if values.shape[1] > 1:
            found.loc["low":, :, name] = np.array(Rule.of(dataset.attrs).of_mean(values))
    long_name = "of the effect in a construction, by what the subspace was fitted on"
    ends = found.to_dataset("end").items()
    return xr.Dataset({f"transfer_{end}": labelled(own, f"{end} {long_name}", "nats") for end, own in ends})


def _estimates(by_kind: xr.DataArray) -> xr.DataArray:
    estimates = by_kind.mean("direction").to_dataset("kind")
    if "cross" in estimates and "random" in estimates:
        estimates["cross_minus_random"] = estimates["cross"] - estimates["random"]
    if "arbitrary" in estimates:
        estimates["selectivity"] = estimates["cross"] - estimates["arbitrary"]
    return estimates.to_dataarray("estimate").transpose("pair", ..., "estimate")


def _by_family(by_pair: pd.DataFrame, weights: pd.Series) -> pd.DataFrame:
    """A row for each family that has the contrast, in alphabetical order."""
    if weights.isna().all():
        return by_pair.groupby(level=0).mean()
    construction = by_pair.index.get_level_values(1)
    terms = [by_pair[construction == name].groupby(level=0).mean() * own for name, own in weights.items() if own]
    return sum(terms[1:], terms[0]).dropna().sort_index()


def _intervals(values: np.ndarray, weights: np.ndarray, is_share: np.ndarray, rule: Rule) -> np.ndarray:
    """(measure, end, cell), from rows of effects, as many of accuracies, and one of what the whole prompts give.

    `is_share` tells the cells of one kind of patch from those that are a difference between two.
    """
    cells, families = len(values) // 2, values.shape[1]
    effects, hits, wholes = values[:cells], values[cells:-1], values[-1]
    found = np.full((len(_MEASURES), 3, cells), np.nan)
    if families:
        found[0, 0] = effects.mean(axis=1)
    if families > 1:
        found[0, 1:] = rule.of_mean(effects)
    if not families or (weights < 0).any():  # a difference is no share of anything
        return found
    hits = hits / (np.nansum(weights) or 1)  # a share is a mean, whatever the weights sum to
    found[1, 0], found[2, 0] = found[0, 0] / (wholes.mean() if wholes.mean() > 0 else np.nan), hits.mean(axis=1)
    if families > 1:
        found[1, 1:] = rule.of_ratio(effects, wholes)
        for chosen, interval in ((is_share, rule.of_share), (~is_share, rule.of_mean)):
            if chosen.any():
                found[2, 1:][:, chosen] = interval(hits[chosen])
    return found
