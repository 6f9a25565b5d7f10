"""From each transplant and each reading to rates, gaps and accuracies, with intervals over entities."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ..cells import ROUNDING_MARGIN, beyond, complete, disagreements, labelled
from ..stats.intervals import resamples
from .verdicts import endpoint_band, transport, verdicts

PROMPT = ["entity", "relation", "wording"]
ARMS = ["T1", "T2", "T3", "T4"]
SPLICES = ["entity_tokens", "whole_matrix"]
COMPONENTS = ["relation", "entity", "binding"]
TRANSFORMS = ["identity", "norm_only", "procrustes", "mean_shift", "noise_target", "shuffled_pair"]
REPLICATES = 2_000
_GAPS = {"G": [-1, 0.5, 0.5, 0], "T2_minus_T1": [-1, 1, 0, 0], "T3_minus_T1": [-1, 0, 1, 0]}


def classes(kept: xr.DataArray) -> np.ndarray:
    """Each prompt's class number for each component, or −1 if it was dropped."""
    mask = kept.transpose(*PROMPT).values
    entity, relation, _ = np.indices(mask.shape)
    return np.where(mask, [relation, entity, entity * mask.shape[1] + relation], -1).reshape(len(COMPONENTS), -1)


def summarise(dataset: xr.Dataset) -> xr.Dataset:
    """Everything in address.nc that follows from its raw variables."""
    rule = {key.removeprefix("verdict_"): v for key, v in dataset.attrs.items() if key.startswith("verdict_")}
    found = xr.Dataset({**_causal(dataset), **accuracies(dataset)})
    if "splice_kl" in dataset:
        names = [name for name in map(str, dataset.variables) if name.startswith("splice_") and name != "splice_floor"]
        spliced = dataset[names].rename({name: name.removeprefix("splice_") for name in names})
        found = found.assign({f"splice_{k}": v.rename(arm="splice_arm") for k, v in _rates(spliced).items()})
    found["endpoint_band"] = endpoint_band(found["donor_answer_rate"], rule["endpoint"])
    found["transport"] = transport(found["retention"], found["donor_answer_rate"])
    return found.assign(verdicts(found.assign(reader_threshold=dataset["reader_threshold"]), rule))


def _draws(entities: np.ndarray, dataset: xr.Dataset) -> np.ndarray:
    """How often each row is drawn when entities are resampled. The first replicate is the sample itself."""
    names, index = np.unique(entities, return_inverse=True)
    counts = resamples(len(names), int(dataset.attrs.get("bootstrap_seed", 0)), REPLICATES)
    return np.vstack([np.ones(len(names)), counts])[:, index]


def _estimate(
    name: str, replicates: np.ndarray, like: xr.DataArray, long_name: str, units: str = "1"
) -> dict[str, xr.DataArray]:
    low, high = np.quantile(replicates[1:], [0.025, 0.975], axis=0)
    ends = {"": (replicates[0], ""), "_low": (low, ": 95% lower end"), "_high": (high, ": 95% upper end")}
    return {name + end: labelled(like.copy(data=data), long_name + words, units) for end, (data, words) in ends.items()}


def _rates(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    draws = _draws(dataset["recipient_entity"].values, dataset)
    found: dict[str, xr.DataArray] = {}
    top = complete(dataset["top_token"]).transpose("recipient", "arm", "layer")
    for name, token, long_name in (
        ("retention", "target_token", "share of transplants that keep the recipient's answer"),
        ("donor_answer_rate", "donor_token", "share of transplants that give the donor's answer"),
    ):
        means = np.tensordot(draws, (top == dataset[token]).values, 1) / draws.sum(axis=1)[:, None, None]
        found |= _estimate(name, means, top.isel(recipient=0, drop=True), long_name)
    return found


def _causal(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    kl = complete(dataset["kl"], arm=ARMS).sel(arm=ARMS).transpose("recipient", "arm", "layer")
    draws, values = _draws(dataset["recipient_entity"].values, dataset).astype(int), kl.values
    medians = np.array([np.median(np.repeat(values, counts, axis=0), axis=0) for counts in draws])
    like = xr.DataArray(np.nan, {"measure": list(_GAPS), "layer": kl["layer"].values}, ["measure", "layer"])
    gaps = _estimate("gap", np.array(list(_GAPS.values())) @ medians, like, "difference of median KL", "nats")
    margin = complete(dataset["target_margin"]).median("recipient")
    return {
        **_rates(dataset),
        **gaps,
        "median_kl": labelled(kl.median("recipient"), "median KL(unpatched ‖ patched)", "nats"),
        "median_margin": labelled(margin, "median target margin", "nats"),
    }


def accuracies(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """Balanced accuracy, pooled over folds. Transfer is withheld where the same-layer gate fails."""
    label = classes(dataset["kept"])
    draws = _draws(np.repeat(dataset["entity"].values, label.shape[1] // dataset.sizes["entity"]), dataset)
    found: dict[str, xr.DataArray] = {}
    for name, long_name in (("reader", "same-layer balanced accuracy"), ("transfer", "cross-layer balanced accuracy")):
        correct = dataset[f"{name}_correct"].sel(component=COMPONENTS).transpose("component", *PROMPT, ...)
        like = correct.isel(dict.fromkeys(PROMPT, 0), drop=True).astype(float)
        means = np.full((len(draws), *like.shape), np.nan)
        for index, own in enumerate(correct.values.reshape(*label.shape, -1)):
            if (read := ~np.isnan(own[:, 0])).any():
                weights = draws[:, read] / np.bincount(label[index, read])[label[index, read]]
                totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
                means[:, index] = (weights @ own[read] / totals).reshape(len(draws), *like.shape[1:])
        found |= _estimate(f"{name}_accuracy", means, like, long_name)
    best = found["reader_accuracy"].fillna(0).max("layer")
    counts = labelled(best >= dataset["reader_threshold"] - 1e-9, "the reader passes the same-layer gate at some layer")
    return {k: v.where(counts) if k.startswith("transfer") else v for k, v in found.items()} | {"reader_counts": counts}


def verify(dataset: xr.Dataset) -> list[str]:
    problems = disagreements(dataset, summarise(dataset), "the value recomputed from the raw scores")
    problems += beyond(dataset["splice_floor"], 0, "the splice floor is not exactly 0")
    problems += beyond(dataset["logit_change"] == 0, 0, "another prompt's state left the logits unchanged")
    shared = (dataset["donor_token"] == dataset["target_token"]) != (dataset["arm"] == "T1")
    problems += beyond(shared, 0, "a donor's answer is not as its arm requires")
    if "splice_kl" in dataset:
        error = dataset["splice_donor_logp"].sel(splice_arm="whole_matrix") - dataset["splice_donor_own_logp"]
        limit = max(dataset.attrs["tolerance_engines"], ROUNDING_MARGIN * dataset.attrs.get("rounding", 0))
        problems += beyond(error, limit, "the whole-matrix splice misses the donor")
    return problems
