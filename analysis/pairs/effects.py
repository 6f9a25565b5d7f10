"""The effect of each patch on minimal pairs, from the stored scores, and the contrasts of those effects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import ResultError, complete, labelled
from ..spec.edits import Whole
from ..spec.outcomes import Outcome
from ..spec.tests import Patch
from ..stats.intervals import Rule
from ..stored import patch_of, share_of
from . import directions, families, values
from .tasks import DIRECTIONS, directions_of, outcome_of, task_of

KINDS = ["cross", "identity", "random"]
CONTROLS = {  # a subspace's further patches, with their variables' long names
    "whole": "{outcome}, with the whole state patched",
    "arbitrary": "{outcome} of two arbitrary answers, with the subspace that is fitted for them",
    "placebo": "{outcome}, with a random change as large as the subspace's",
}
OVERALL = "overall"
NO_CONTROL = "no_control"  # the attribute that says why a test's `random` kind is NaN, if it is

# Each measure's variables: its mean, its interval's lower end and its upper end.
EFFECT = ("effect_mean", "effect_low", "effect_high")
SHARE = ("share_recovered", "share_recovered_low", "share_recovered_high")
ACCURACY = ("interchange_accuracy", "interchange_accuracy_low", "interchange_accuracy_high")
_SHARE_NAME = "share of what the donor's whole prompt does or, where share_of is margin, of the unpatched margin"
_SHARE_OF_GIVEN = "share of what the given edits changed"
_COUNT = "families that have the contrast"
_SITES_AT_ONCE = 500  # of a map, which bounds the memory of their resamples


def kinds_of(patch: Patch) -> list[str]:
    """The labels of `kind` at named sites. Any edit but a swap gives its name to the first."""
    return [patch.edit.kind, *KINDS[1:]]


def kinds_scored(result: xr.Dataset) -> list[str]:
    """`kinds_of` its test, without a control that could not be made."""
    return kinds_of(patch_of(result))[: 2 if NO_CONTROL in result.attrs else None]


def from_scores(patching: xr.Dataset) -> xr.Dataset:
    """`margin`, and the outcome's variable with each patch's effect, from the baselines' and the patches' scores."""
    outcome, ways = outcome_of(patching), directions_of(patching.attrs)
    margins, patched_logp = values.margin(patching), patching["patched_logp"]
    scored = patched_logp.isel(kind=slice(2)) if NO_CONTROL in patching.attrs else patched_logp
    complete(scored, direction=ways, kind=kinds_scored(patching), pair=None, candidate=task_of(patching).candidates)
    if outcome.is_of_logp:
        patched = values.of_logp(outcome, {name: patched_logp.sel(direction=name, drop=True) for name in ways})
        change = patched - values.of_prompts(patching, patching["baseline_logp"])
    else:
        change = patching["patched_value"] - values.baseline(patching)
    change = change.transpose(..., "pair", "direction", "dose", "kind", missing_dims="ignore")
    return xr.Dataset({"margin": margins, outcome.name: labelled(change, outcome.long_name, outcome.units)})


def contrasts(dataset: xr.Dataset) -> xr.Dataset:
    """The effect, the share recovered and the interchange accuracy, by estimate and contrast, with their intervals.

    A family's value is the mean over its pairs and directions. A family that lacks one of a contrast's constructions
    has none, and `families` counts those that have. Only a result at frozen sites keeps them, as `family_effect`.
    Where the directions may cancel, each also has its own, under names that begin with `direction_`.
    """
    outcome = outcome_of(dataset)
    if not {outcome.name, "margin", "contrast_weight"} <= set(dataset):
        raise ResultError(
            f"This Dataset lacks {outcome.name}, margin or contrast_weight: pass a result with all three."
        )
    if "region" in dataset.dims:
        found = _contrasts_by_region(dataset, outcome)
    else:
        found = _contrasts(dataset, outcome, keep_families="layer" not in dataset.dims)
    if NO_CONTROL in dataset.attrs:
        found = found.reindex(estimate=[*found["estimate"].values, "random", "cross_minus_random"])
    if outcome.variable("transfer") in dataset:
        found = found.assign(_transfer(dataset, outcome))
    if directions.may_cancel(dataset):
        found = found.assign(
            directions.joined({name: contrasts(directions.only(dataset, name)) for name in DIRECTIONS})
        )
    return found


def _contrasts_by_region(patch_map: xr.Dataset, outcome: Outcome) -> xr.Dataset:
    """A map's contrasts. Each region's are over the pairs that mark it, and are NaN at a site that was not patched."""
    cells = patch_map[outcome.name].isel(pair=0, direction=0, drop=True).reset_coords(drop=True)
    sites = cells.isel(dose=0, drop=True, missing_dims="ignore")
    is_patched = (
        patch_map["measured"].transpose(*sites.dims).values if "measured" in patch_map else np.full(sites.shape, True)
    )
    if not is_patched.any():
        raise ResultError("None of these sites was patched, so they have no contrasts. Select some that were measured.")
    indices = dict(zip(sites.dims, np.nonzero(is_patched), strict=True))  # of each patched site, along each dimension

    # Regions that the same pairs mark are computed together, since a map of tokens may have hundreds.
    is_marked = (patch_map["site_position"] >= 0).all("condition").transpose("region", "pair").values
    groups, group_of_region = np.unique(is_marked, axis=0, return_inverse=True)
    parts, counts = [], []
    for number, pairs in enumerate(groups):
        of_pairs = patch_map.isel(pair=pairs)
        counts.append(_family_counts(of_pairs))
        in_group = np.flatnonzero(group_of_region[indices["region"]] == number)
        for start in range(0, len(in_group), _SITES_AT_ONCE):
            some = in_group[start : start + _SITES_AT_ONCE]
            at_sites = of_pairs.isel({dim: xr.DataArray(at[some], dims="cell") for dim, at in indices.items()})
            found = _contrasts(at_sites, outcome, keep_families=False).drop_vars("families")
            parts.append(found.assign_coords(cell=np.flatnonzero(is_patched)[some]))

    cell_of_site = sites.copy(data=np.arange(sites.size).reshape(sites.shape))
    found = xr.concat(parts, "cell").reindex(cell=range(sites.size)).sel(cell=cell_of_site).drop_vars("cell")
    found["families"] = labelled(xr.DataArray(np.array(counts)[group_of_region], dims=("region", "contrast")), _COUNT)
    return found.transpose("region", *(dim for dim in cells.dims if dim != "region"), "estimate", "contrast")


def _weights(dataset: xr.Dataset) -> list[pd.Series]:
    """Each contrast's weights, by construction."""
    rows = dataset["contrast_weight"].transpose("contrast", "stratum").values
    return [pd.Series(weights, dataset["stratum"].values) for weights in rows]


def _family_counts(dataset: xr.Dataset) -> list[int]:
    """How many families have each contrast."""
    pairs = pd.DataFrame(0.0, families.pair_index(dataset), [0])
    return [len(families.by_family(pairs, weights)) for weights in _weights(dataset)]


def _contrasts(dataset: xr.Dataset, outcome: Outcome, keep_families: bool) -> xr.Dataset:
    """Every contrast's measures, over all the pairs of `dataset`. `keep_families` adds `family_effect`."""
    by_pair = pair_values(dataset)
    cells = by_pair["effect"].isel(pair=0, drop=True)
    index = families.pair_index(dataset)
    tables = {name: pd.DataFrame(each.values.reshape(len(index), -1), index) for name, each in by_pair.items()}
    family_names = np.unique(families.units_of(dataset)).tolist()
    rule = Rule.of(dataset.attrs)

    parts = []
    for weights in _weights(dataset):
        by_family = {name: families.by_family(table, weights) for name, table in tables.items()}
        variables = _measures(by_family, weights.to_numpy(), cells, outcome, rule)
        if keep_families:
            variables["family_effect"] = _family_effect(by_family["effect"].reindex(family_names), cells, outcome)
        parts.append(xr.Dataset(variables, cells.coords))
    found = xr.concat(parts, dataset["contrast"].reset_coords(drop=True), data_vars="all")

    if share_of(dataset) is Whole.GIVEN:
        for name in SHARE:
            found[name].attrs["long_name"] = found[name].attrs["long_name"].replace(_SHARE_NAME, _SHARE_OF_GIVEN)
    # Arbitrary answers have no right one, and the donor's whole prompt does not favour either.
    has_real_answers = ~found["estimate"].isin(["arbitrary", "selectivity"])
    for name in (*SHARE, *ACCURACY):
        found[name] = found[name].where(has_real_answers)
    return found.transpose(..., "estimate", "contrast", "family_name", missing_dims="ignore")


def pair_values(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """What the measures are made of, for each pair, as a mean over its directions.

    `effect` is each estimate's effect. A share is `gain`, or else that effect, over `whole`. `accuracy` is how often
    the patched model prefers the donor's answer, if the outcome can tell.
    """
    change = _changes_by_kind(dataset, outcome_of(dataset))
    whole = values.whole_effect(dataset, share_of(dataset))
    by_pair = {"effect": _estimates(change), "whole": whole.mean("direction")}
    if (signs := values.orientation(dataset, share_of(dataset))) is not None:
        by_pair |= {"gain": _estimates(change * signs), "whole": (whole * signs).mean("direction")}
    if values.can_prefer_the_donor(dataset):
        by_pair["accuracy"] = _estimates((change > -values.baseline(dataset)).astype(float))
    return by_pair


def _changes_by_kind(dataset: xr.Dataset, outcome: Outcome) -> xr.DataArray:
    """The effects of the cross patch and of all its controls, gathered from their variables along `kind`."""
    change = dataset[outcome.name].reset_coords(drop=True)
    if "kind" not in change.dims:  # a map keeps its other kinds in a variable of their own
        change = change.expand_dims(kind=["cross"])
        if outcome.variable("control") in dataset:
            change = xr.concat([change, dataset[outcome.variable("control")].reset_coords(drop=True)], "kind")
    else:  # the estimate is `cross`, whatever the edit
        edit = patch_of(dataset).edit.kind
        change = change.assign_coords(kind=["cross" if kind == edit else kind for kind in change["kind"].values])
    for name in CONTROLS:
        if outcome.variable(name) in dataset:
            control = dataset[outcome.variable(name)].reset_coords(drop=True)
            change = xr.concat([change, control.expand_dims(kind=[name])], "kind")
    if NO_CONTROL in dataset.attrs:
        change = change.drop_sel(kind="random", errors="ignore")
    return complete(change, direction=directions_of(dataset.attrs))


def _estimates(by_kind: xr.DataArray) -> xr.DataArray:
    """Average over directions, and give each kind of patch, then each difference between two, along `estimate`."""
    estimates = by_kind.mean("direction").to_dataset("kind")
    if "cross" in estimates and "random" in estimates:
        estimates["cross_minus_random"] = estimates["cross"] - estimates["random"]
    if "arbitrary" in estimates:
        estimates["selectivity"] = estimates["cross"] - estimates["arbitrary"]
    return estimates.to_dataarray("estimate").transpose("pair", ..., "estimate")


def _measures(
    by_family: dict[str, pd.DataFrame], weights: np.ndarray, cells: xr.DataArray, outcome: Outcome, rule: Rule
) -> dict[str, Any]:
    """One contrast's variables: its number of families, and each measure's mean and interval.

    `by_family` has a table for each of `pair_values`, with a row for each family and a column for each of `cells`.
    """
    effects = by_family["effect"].to_numpy().T
    share = accuracy = families.no_summary(cells.size)
    if not (weights < 0).any():  # a difference between constructions is no share of anything
        gains = by_family["gain"].to_numpy().T if "gain" in by_family else effects
        share = families.share_recovered(gains, by_family["whole"][0].to_numpy(), rule)
        if "accuracy" in by_family:
            total_weight = np.nansum(weights) or 1  # an accuracy is a mean, whatever the weights sum to
            accuracies = by_family["accuracy"].to_numpy().T / total_weight
            is_difference = ~np.isin(cells["estimate"].values, [*KINDS, *CONTROLS])
            accuracy = families.interchange_accuracy(
                accuracies, np.broadcast_to(is_difference, cells.shape).ravel(), rule
            )
    effect = families.mean_effect(effects, rule)
    return {
        "families": labelled(xr.DataArray(len(by_family["effect"])), _COUNT),
        **with_ends(EFFECT, effect, cells.sizes, f"{outcome.name}, mean over families", outcome.units),
        **with_ends(SHARE, share, cells.sizes, _SHARE_NAME, "1"),
        **with_ends(ACCURACY, accuracy, cells.sizes, "how often the patched model prefers the donor's answer", "1"),
    }


def with_ends(
    names: tuple[str, str, str], summary: np.ndarray, sizes: Mapping[Any, int], long_name: str, units: str
) -> dict[str, xr.Variable]:
    """A summary's mean, lower end and upper end, as three labelled variables with these `sizes`."""
    long_names = long_name, f"lower 95% bound: {long_name}", f"upper 95% bound: {long_name}"
    return {
        name: xr.Variable(tuple(sizes), row.reshape(*sizes.values()), {"long_name": described, "units": units})
        for name, row, described in zip(names, summary, long_names, strict=True)
    }


def _family_effect(by_family: pd.DataFrame, cells: xr.DataArray, outcome: Outcome) -> xr.DataArray:
    """A table with a row for each family and a column for each of `cells`, as a labelled array."""
    by_cell = by_family.to_numpy().T.reshape(*cells.shape, -1)
    coords = {**cells.coords, "family_name": by_family.index.tolist()}
    array = xr.DataArray(by_cell, coords, [*cells.dims, "family_name"])
    return labelled(array, "contrast within one family", outcome.units)


def _transfer(dataset: xr.Dataset, outcome: Outcome) -> xr.Dataset:
    """The mean effect in each construction, with its interval, by what the subspace was fitted on."""
    change = complete(dataset[outcome.variable("transfer")], direction=directions_of(dataset.attrs))
    change = change.mean("direction").transpose("pair", ...)
    by_pair = pd.DataFrame(change.values.reshape(change.sizes["pair"], -1), families.pair_index(dataset))
    cells = {dim: change[dim].values for dim in change.dims[1:]}  # any dose, and `fitted_on`
    coords: dict[Any, Any] = {"end": ["mean", "low", "high"], **cells, "stratum": dataset["stratum"].values}
    found = xr.DataArray(np.nan, coords, list(coords))
    for construction in coords["stratum"]:
        effects = families.by_family(by_pair, pd.Series({construction: 1.0})).to_numpy().T
        summary = families.mean_effect(effects, Rule.of(dataset.attrs))
        found.loc[{"stratum": construction}] = summary.reshape(found.shape[:-1])
    long_name = "of the effect in a construction, by what the subspace was fitted on"
    ends = found.to_dataset("end").items()
    return xr.Dataset({f"transfer_{end}": labelled(each, f"{end} {long_name}", outcome.units) for end, each in ends})
