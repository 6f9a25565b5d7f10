"""From each transplant and each reading to rates, gaps and accuracies, with intervals over entities."""

from __future__ import annotations

import numpy as np
import xarray as xr
from pydantic import BaseModel

from ..cells import ROUNDING_MARGIN, beyond, complete, disagreements, labelled
from ..stats.intervals import resamples
from .verdicts import endpoint_band, transport, verdicts

PROMPT = ["entity", "relation", "wording"]
ARMS = ["T1", "T2", "T3", "T4"]
SPLICES = ["entity_tokens", "whole_matrix"]
COMPONENTS = ["relation", "entity", "binding"]
TRANSFORMS = ["identity", "norm_only", "procrustes", "mean_shift", "noise_target", "shuffled_pair"]
REPLICATES = 2_000
# Each gap's weights on the median KL of T1 to T4.
_GAPS = {"G": [-1, 0.5, 0.5, 0], "T2_minus_T1": [-1, 1, 0, 0], "T3_minus_T1": [-1, 0, 1, 0]}


class Contents(BaseModel):
    """What only some results have."""

    has_splice: bool  # the entity splice was run
    bootstrap_seed: int = 0
    rounding: float = 0  # of float32, if it was measured

    @classmethod
    def of(cls, dataset: xr.Dataset) -> Contents:
        return cls(has_splice="splice_recipient" in dataset.dims, **dataset.attrs)


def classes(kept: xr.DataArray) -> np.ndarray:
    """Number each prompt's class, as component × prompt, with −1 for a prompt that was dropped."""
    mask = kept.transpose(*PROMPT).values
    entity, relation, _ = np.indices(mask.shape)
    return np.where(mask, [relation, entity, entity * mask.shape[1] + relation], -1).reshape(len(COMPONENTS), -1)


def summarise(dataset: xr.Dataset) -> xr.Dataset:
    """Everything in address.nc that follows from its raw variables."""
    rule = {key.removeprefix("verdict_"): value for key, value in dataset.attrs.items() if key.startswith("verdict_")}
    found = xr.Dataset({**_causal(dataset), **accuracies(dataset)})
    if Contents.of(dataset).has_splice:
        names = [name for name in map(str, dataset.variables) if name.startswith("splice_") and name != "splice_floor"]
        spliced = dataset[names].rename({name: name.removeprefix("splice_") for name in names})
        rates = _rates(spliced)
        found = found.assign({f"splice_{name}": rate.rename(arm="splice_arm") for name, rate in rates.items()})
    found["endpoint_band"] = endpoint_band(found["donor_answer_rate"], rule["endpoint"])
    found["transport"] = transport(found["retention"], found["donor_answer_rate"])
    return found.assign(verdicts(found.assign(reader_threshold=dataset["reader_threshold"]), rule))


def _draws(entities: np.ndarray, dataset: xr.Dataset) -> np.ndarray:
    """How often each row is drawn when entities are resampled. The first replicate is the sample itself."""
    names, index = np.unique(entities, return_inverse=True)
    counts = resamples(len(names), Contents.of(dataset).bootstrap_seed, REPLICATES)
    return np.vstack([np.ones(len(names)), counts])[:, index]


def _estimate(
    name: str, replicates: np.ndarray, like: xr.DataArray, long_name: str, units: str = "1"
) -> dict[str, xr.DataArray]:
    """Give an estimate and the ends of its 95% interval, labelled as `like` is. Replicate 0 is the sample itself."""
    low, high = np.quantile(replicates[1:], [0.025, 0.975], axis=0)
    return {
        name: labelled(like.copy(data=replicates[0]), long_name, units),
        f"{name}_low": labelled(like.copy(data=low), f"{long_name}: 95% lower end", units),
        f"{name}_high": labelled(like.copy(data=high), f"{long_name}: 95% upper end", units),
    }


def _rates(dataset: xr.Dataset) -> dict[str, xr.DataArray]:
    """Estimate retention and the donor-answer rate, by arm and layer."""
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
    """Summarise the transplants: the rates, the gaps between arms' median KL, and the medians."""
    kl = complete(dataset["kl"], arm=ARMS).sel(arm=ARMS).transpose("recipient", "arm", "layer")
    draws = _draws(dataset["recipient_entity"].values, dataset).astype(int)
    values = kl.values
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
    """Estimate the readers' balanced accuracy, pooled over folds, and say which readers pass the same-layer gate.

    Transfer is withheld for those that fail it.
    """
    labels = classes(dataset["kept"])
    prompts_per_entity = labels.shape[1] // dataset.sizes["entity"]
    draws = _draws(np.repeat(dataset["entity"].values, prompts_per_entity), dataset)
    means, like = _balanced(dataset["reader_correct"], labels, draws)
    same = _estimate("reader_accuracy", means, like, "same-layer balanced accuracy")
    means, like = _balanced(dataset["transfer_correct"], labels, draws)
    across = _estimate("transfer_accuracy", means, like, "cross-layer balanced accuracy")
    best = same["reader_accuracy"].fillna(0).max("layer")
    counts = labelled(best >= dataset["reader_threshold"] - 1e-9, "the reader passes the same-layer gate at some layer")
    across = {name: accuracy.where(counts) for name, accuracy in across.items()}
    return {**same, **across, "reader_counts": counts}


def _balanced(correct: xr.DataArray, labels: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, xr.DataArray]:
    """Average `correct` over the prompts of each replicate, weighing each by one over the size of its class.

    Gives the replicates, and an array that has the labels of one of them.
    """
    correct = correct.sel(component=COMPONENTS).transpose("component", *PROMPT, ...)
    like = correct.isel(dict.fromkeys(PROMPT, 0), drop=True).astype(float)
    means = np.full((len(draws), *like.shape), np.nan)
    for component, by_prompt in enumerate(correct.values.reshape(*labels.shape, -1)):
        is_read = ~np.isnan(by_prompt[:, 0])
        if not is_read.any():
            continue
        read_classes = labels[component, is_read]
        weights = draws[:, is_read] / np.bincount(read_classes)[read_classes]
        totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        means[:, component] = (weights @ by_prompt[is_read] / totals).reshape(len(draws), *like.shape[1:])
    return means, like


def verify(dataset: xr.Dataset) -> list[str]:
    """Recompute a result from its raw scores, and name what does not hold."""
    problems = disagreements(dataset, summarise(dataset), "the value recomputed from the raw scores")
    problems += beyond(dataset["splice_floor"], 0, "the splice floor is not exactly 0")
    problems += beyond(dataset["logit_change"] == 0, 0, "another prompt's state left the logits unchanged")
    shared = (dataset["donor_token"] == dataset["target_token"]) != (dataset["arm"] == "T1")
    problems += beyond(shared, 0, "a donor's answer is not as its arm requires")
    contents = Contents.of(dataset)
    if contents.has_splice:
        error = dataset["splice_donor_logp"].sel(splice_arm="whole_matrix") - dataset["splice_donor_own_logp"]
        limit = max(dataset.attrs["tolerance_engines"], ROUNDING_MARGIN * contents.rounding)
        problems += beyond(error, limit, "the whole-matrix splice misses the donor")
    return problems
