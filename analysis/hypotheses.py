"""A study's hypotheses, and the verdict on each. docs/statistics.md states the rule and its error rates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from .cells import disagreements, labelled
from .phrases import listed
from .sections import Part, Table, frame

ALPHA = 0.05  # the chance of any wrong verdict in a study
SUPPORTED, CONTRADICTED, EQUIVALENT, INCONCLUSIVE = "supported", "contradicted", "equivalent to zero", "inconclusive"
# Each key of a hypothesis in a study file, with its variable in a result.
_STATED = {
    "statement": ("hypothesis_statement", "the hypothesis in words", "1"),
    "contrast": ("hypothesis_contrast", "the contrast that it is about", "1"),
    "estimate": ("hypothesis_estimate", "the estimate that it is about", "1"),
    "direction": ("predicted_direction", "the predicted sign", "1"),
    "smallest_effect": ("smallest_effect", "the smallest effect of interest, or NaN", "nats"),
}
_FOUND = {
    "hypothesis_families": ("families that have the contrast", "1"),
    "hypothesis_mean": ("contrast, mean over families", "nats"),
    "hypothesis_low": ("lower end of the corrected t interval", "nats"),
    "hypothesis_high": ("upper end of the corrected t interval", "nats"),
    "verdict": ("what that interval says of the hypothesis", "1"),
}
NAMES = ("hypothesis", *(name for name, *_ in _STATED.values()), *_FOUND)


def level(count: int) -> float:
    """Bonferroni's, for each of so many intervals."""
    return 1 - ALPHA / count


def t_interval(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the mean along the last axis, as one of `count` intervals."""
    from scipy import stats

    mean = values.mean(axis=-1)
    half = stats.t.ppf((1 + level(count)) / 2, values.shape[-1] - 1) * stats.sem(values, axis=-1)
    return mean - half, mean + half


def verdict(low: float, high: float, direction: str, smallest: float, rounding: float = 0) -> str:
    """An effect too small to be of interest, or within `rounding` of zero, supports nothing."""
    if -smallest < low and high < smallest:
        return EQUIVALENT
    if low > rounding or high < -rounding:
        return SUPPORTED if (low > 0) == (direction == "positive") else CONTRADICTED
    return INCONCLUSIVE


def stated(hypotheses: Mapping[str, Mapping[str, Any]]) -> xr.Dataset:
    """A study file's hypotheses as variables along `hypothesis`."""
    found = xr.Dataset()
    for key, (name, long_name, units) in _STATED.items():
        values = np.array([own[key] for own in hypotheses.values()], float if units == "nats" else object)
        found[name] = labelled(xr.DataArray(values, {"hypothesis": [*hypotheses]}), long_name, units)
    return found


def verdicts(dataset: xr.Dataset) -> xr.Dataset:
    """From a confirmation's `family_effect`, and the hypotheses that are stated in it."""
    rows = []
    for own in frame(dataset[[name for name, *_ in _STATED.values()]], "hypothesis").itertuples():
        values = dataset["family_effect"].sel(contrast=own.hypothesis_contrast, estimate=own.hypothesis_estimate).values
        values = values[~np.isnan(values)]  # of families that lack one of the contrast's constructions
        low, high = t_interval(values, dataset.sizes["hypothesis"]) if len(values) > 1 else (np.nan, np.nan)
        rule = own.predicted_direction, own.smallest_effect, dataset.attrs["tolerance_identity"]
        mean = values.mean() if len(values) else np.nan
        rows.append((len(values), mean, low, high, verdict(float(low), float(high), *rule)))
    coords = {"hypothesis": dataset["hypothesis"].values}
    columns = zip(_FOUND.items(), zip(*rows, strict=True), strict=True)
    return xr.Dataset({name: labelled(xr.DataArray([*own], coords), *about) for (name, about), own in columns})


def with_verdicts(dataset: xr.Dataset, hypotheses: Mapping[str, Mapping[str, Any]]) -> xr.Dataset:
    if not hypotheses:
        return dataset
    dataset = dataset.assign(stated(hypotheses))
    return dataset.assign(verdicts(dataset))


def problems(dataset: xr.Dataset, hypotheses: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Where a confirmation departs from the frozen hypotheses, or its verdicts from its scores."""
    if not hypotheses:
        return ["it has hypotheses that were not frozen"] * ("hypothesis" in dataset.dims)
    return disagreements(dataset, stated(hypotheses), "the frozen study") or disagreements(
        dataset, verdicts(dataset), "the value recomputed from the raw scores"
    )


def rule(count: int) -> str:
    """In words, for a preregistration and for a paper's methods."""
    corrected = f", which is Bonferroni's correction for {count} hypotheses" if count > 1 else ""
    return (
        f"Each hypothesis is judged by a two-sided {percent(count)} t interval over the confirmation families"
        f"{corrected}. It is equivalent to zero if the interval lies within ± its smallest effect of interest. "
        "Otherwise it is supported if the interval lies wholly on the predicted side of zero, beyond the identity "
        "patch's tolerance, contradicted if it so lies on the other side, and else inconclusive."
    )


def percent(count: int) -> str:
    return f"{100 * level(count):.4g}%"


def table(dataset: xr.Dataset) -> Iterator[Part]:
    if "hypothesis" not in dataset.dims:
        return
    names = ["verdict", "hypothesis_contrast", "hypothesis_estimate", "predicted_direction", "smallest_effect"]
    names += ["hypothesis_families", "hypothesis_mean", "hypothesis_low", "hypothesis_high"]
    rows = frame(dataset[names], "hypothesis").rename(columns={"predicted_direction": "predicted"})
    rows = rows.rename(columns=lambda name: name.removeprefix("hypothesis_"))
    caption = f"Hypotheses, with {percent(len(rows))} t intervals over families (nats)"
    yield Table("hypotheses", caption, rows.dropna(axis="columns", how="all"))


def sentences(dataset: xr.Dataset) -> list[str]:
    """One, if there are hypotheses."""
    if "hypothesis" not in dataset.dims:
        return []
    found = dataset["verdict"].to_series()
    if len(found) > 3:
        return [f"Of {len(found)} hypotheses: {listed([f'{n} {word}' for word, n in found.value_counts().items()])}."]
    if len(found) == 1:
        return [f"The verdict on the hypothesis “{found.index[0]}” is: {found.iloc[0]}."]
    return [f"The verdicts on the hypotheses are: {'; '.join(f'“{name}”, {word}' for name, word in found.items())}."]
