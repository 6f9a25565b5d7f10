"""V4's estimands: E, C and D, the contrasts, flips and accuracy."""

from __future__ import annotations

import numpy as np
import xarray as xr

from ..cells import ResultError, complete, labelled
from ..patches import CONDITIONS, DIRECTIONS, recipient
from ..stats.intervals import Rule
from .protocol import CANDIDATES, KINDS, REVERSALS, Marks, attributes, log_odds, sign_or_weights

_ITEM = {"family": None, "construction": None, "question": None, "reversal": REVERSALS}


def _signed(patched: xr.DataArray, baseline: xr.DataArray) -> xr.DataArray:
    """Give each patch's change from its recipient's baseline, with the sign of gap-to-clean reversed."""
    complete(baseline, condition=CONDITIONS, **_ITEM)
    complete(patched, direction=DIRECTIONS, **_ITEM)
    return (patched - recipient(baseline)) * xr.DataArray([1, -1], {"direction": DIRECTIONS})


def toward_clean(patched: xr.DataArray, baseline: xr.DataArray) -> xr.DataArray:
    """The patch-induced change, with gap-to-clean reversed, averaged over directions and reversals."""
    return _signed(patched, baseline).mean(["direction", "reversal"])


def each_patch(dataset: xr.Dataset) -> xr.DataArray:
    """E before it is averaged over directions and reversals."""
    return _signed(_log_odds(dataset, "patched_logp"), _log_odds(dataset, "baseline_logp"))


def _log_odds(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """Give the first-versus-second log odds in one variable of log probabilities."""
    if name not in dataset:
        raise ResultError(f"This Dataset has no {name}: pass the result of `confirm`, `explore` or `map`.")
    return log_odds(complete(dataset[name], candidate=CANDIDATES)).rename(name)


def _effect(dataset: xr.Dataset, name: str = "patched_logp") -> xr.DataArray:
    """Compute E: the effect on the log odds, toward the clean prompt, of the patches in this variable."""
    return toward_clean(_log_odds(dataset, name), _log_odds(dataset, "baseline_logp"))


def _weights(dataset: xr.Dataset, name: str, over: list[str]) -> xr.DataArray:
    """Give the study's weights of this name. Raises ResultError if a selection has left some of them out."""
    weights = complete(sign_or_weights(dataset, name))
    if not np.allclose(abs(weights).sum(over), 1):
        raise ResultError(f"Cells are missing: {name} no longer sums to one over {' and '.join(over)}.")
    return weights


def effects(dataset: xr.Dataset) -> xr.Dataset:
    """`E` for each family, construction, question and kind, and the study's components (`C` and `D`)."""
    effect = _effect(dataset)
    parts = xr.dot(effect, _weights(dataset, "component_weight", ["question"]), dim="question")
    result = {name: labelled(part, f"component {name}", "nats") for name, part in parts.to_dataset("component").items()}
    return xr.Dataset({**result, "E": labelled(effect, "effect on first-versus-second log odds", "nats")})


def contrasts(dataset: xr.Dataset) -> xr.Dataset:
    """`family_effect`, `effect_mean`, `effect_low` and `effect_high`, by estimate and contrast."""
    over = ["construction", "question"]
    by_kind = xr.dot(_effect(dataset), _weights(dataset, "contrast_weight", over), dim=over)
    complete(by_kind, kind=None if Marks.of(dataset).result == "map" else KINDS)  # a map may omit controls
    estimates = by_kind.to_dataset("kind")
    for control in ("lexical", "random"):
        if control in estimates:
            estimates[f"cross_minus_{control}"] = estimates["cross"] - estimates[control]
    if "whole_logp" in dataset:
        estimates["whole"] = xr.dot(
            _effect(dataset, "whole_logp"), _weights(dataset, "contrast_weight", over), dim=over
        )
    values = estimates.to_dataarray("estimate").transpose(..., "estimate", "contrast", "family")
    interval = resample(values, dataset)
    return xr.Dataset(
        {
            "family_effect": labelled(values, "contrast within one family", "nats"),
            "effect_mean": labelled(interval["mean"], "contrast, mean over families", "nats"),
            "effect_low": labelled(interval["low"], "lower end of the 95% interval", "nats"),
            "effect_high": labelled(interval["high"], "upper end of the 95% interval", "nats"),
        }
    )


def resample(values: xr.DataArray, dataset: xr.Dataset) -> xr.Dataset:
    """The mean over families and its interval, by the rule of the dataset's study."""
    return Rule.of(attributes(dataset)).over(values, "family")


def ancillary(dataset: xr.Dataset) -> xr.Dataset:
    """The patch's effect on the ancillary contrast, by kind and construction."""
    return resample(toward_clean(dataset["patched_ancillary"], dataset["baseline_ancillary"]).mean("question"), dataset)


def flips(dataset: xr.Dataset) -> xr.DataArray:
    """How many patches changed the preferred answer, by kind and direction; for several random directions, the mean."""
    before = recipient(_log_odds(dataset, "baseline_logp"))

    def count(name: str) -> xr.DataArray:
        return (np.sign(_log_odds(dataset, name)) != np.sign(before)).sum(list(_ITEM))

    counts = count("patched_logp")
    if "random_logp" in dataset:
        counts = counts.where(counts["kind"] != "random", count("random_logp").mean("draw"))
    return labelled(counts.rename("flips"), "preferred-answer flips")


def accuracy(dataset: xr.Dataset) -> xr.DataArray:
    """The share of unpatched prompts answered rightly, over families and reversals. Ties are wrong."""
    margin = _log_odds(dataset, "baseline_logp") * sign_or_weights(dataset, "answer_sign")
    return labelled((margin > 0).mean(["family", "reversal"]).rename("accuracy"), "baseline accuracy")
