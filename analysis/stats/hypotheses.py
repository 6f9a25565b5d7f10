"""A study's hypotheses, and the verdict on each. docs/statistics.md states the rule and its error rates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ..cells import disagreements, labelled
from ..wording.parts import Part, Table, frame
from ..wording.phrases import listed, weights_in_words
from .intervals import STUDENTISED, WIDER_END, studentised_interval, t_interval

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
    "hypothesis_low": ("lower end of the corrected interval", "nats"),
    "hypothesis_high": ("upper end of the corrected interval", "nats"),
    "verdict": ("what that interval says of the hypothesis", "1"),
}


def level(count: int) -> float:
    """Bonferroni's, for each of so many intervals."""
    return 1 - ALPHA / count


def interval(values: np.ndarray, count: int, attrs: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Of the mean along the last axis, as one of `count` intervals, in a result with these attributes."""
    if not is_studentised(attrs):
        return t_interval(values, level(count))
    return studentised_interval(values, level(count), int(attrs["bootstrap_seed"]), int(attrs["bootstrap_replicates"]))


def is_studentised(attrs: Mapping[Any, Any]) -> bool:
    """As for minimal pairs. V4's verdicts, and those of format 2, use a t interval."""
    return attrs.get("interval") == STUDENTISED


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
        low = high = np.nan
        if len(values) > 1:
            low, high = map(float, interval(values, dataset.sizes["hypothesis"], dataset.attrs))
        rule = own.predicted_direction, own.smallest_effect, dataset.attrs["tolerance_identity"]
        mean = values.mean() if len(values) else np.nan
        rows.append((len(values), mean, low, high, verdict(low, high, *rule)))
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


def rule(count: int, studentised: bool) -> str:
    """In words, for a preregistration and for a paper's methods."""
    corrected = f", which is Bonferroni's correction for {count} hypotheses" if count > 1 else ""
    ends = f" Each of its ends is {WIDER_END}." if studentised else ""
    return (
        f"Each hypothesis is judged by a two-sided {percent(count)} {'' if studentised else 't '}interval over the "
        f"confirmation families{corrected}.{ends} A hypothesis is equivalent to zero if the interval lies within ± its "
        "smallest effect of interest. Otherwise it is supported if the interval lies wholly on the predicted side of "
        "zero, beyond the identity patch's tolerance, contradicted if it so lies on the other side, and else "
        "inconclusive."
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
    if "stratum" in dataset.dims:  # V4's weights are too many for a cell, and have a table of their own
        rows.insert(3, "weights", [weights_in_words(dataset, contrast) or None for contrast in rows["contrast"]])
    kind = "intervals" if is_studentised(dataset.attrs) else "t intervals"
    caption = f"Hypotheses, with {percent(len(rows))} {kind} over families (nats)"
    yield Table("hypotheses", caption, rows.dropna(axis="columns", how="all"))


def drawn(dataset: xr.Dataset, most: int) -> list[str]:
    """A main figure's contrasts: the first `most` or, if that would leave some out, the first and each tested one."""
    contrasts = dataset["contrast"].values.tolist()
    if "hypothesis" not in dataset.dims or len(contrasts) <= most:
        return contrasts[:most]
    return [name for name in contrasts if name == contrasts[0] or name in dataset["hypothesis_contrast"].values]


def caption(dataset: xr.Dataset) -> str:
    """What a forest plot's caption adds, if there are hypotheses."""
    if "hypothesis" not in dataset.dims:
        return ""
    return (
        f" Each hypothesis has the {percent(dataset.sizes['hypothesis'])} interval that its verdict used, "
        "with any range of effects too small to be of interest shaded."
    )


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
