"""A study's hypotheses, and the verdict on each. docs/statistics.md states the rule and its error rates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..cells import NOISE, disagreements, is_noisy, labelled
from ..spec.hypothesis import BASELINE, SHARES, Hypothesis
from ..wording.estimates import SHARE, Estimate
from ..wording.parts import Part, Plot, Table, frame
from ..wording.phrases import amount, listed, units_of_test, weights_in_words
from .intervals import WIDER_END, Rule, studentised_interval, t_interval

ALPHA = 0.05  # the chance of any wrong verdict in a study
SUPPORTED, CONTRADICTED, EQUIVALENT, INCONCLUSIVE = "supported", "contradicted", "equivalent to zero", "inconclusive"
NOT_TESTED = "not tested"
# Each key of a hypothesis in a study file, with the name and the long name of its variable in a result.
_STATED = {
    "statement": ("hypothesis_statement", "the hypothesis in words"),
    "contrast": ("hypothesis_contrast", "the contrast that it is about"),
    "estimate": ("hypothesis_estimate", "the estimate that it is about"),
    "direction": ("predicted_direction", "the predicted sign"),
    "smallest_effect": ("smallest_effect", "the smallest effect of interest, or NaN"),
}
# The further keys of minimal pairs, each also with its value if it is not given. A result has them all, or none.
_FURTHER = {
    "test": ("hypothesis_test", "the test that it is about", ""),
    "minus": ("hypothesis_minus", "the test that is subtracted, within families", ""),
    "dose": ("hypothesis_dose", "the dose that it is about, or NaN", np.nan),
    "condition": ("hypothesis_condition", "the prompts that it is about, as recipients or as baselines", ""),
    "above": ("hypothesis_above", "the value that it is tested against", 0.0),
}
# The variables that `verdicts` gives, each with its long name and its units.
_FOUND = {
    "hypothesis_families": ("families that have the contrast", "1"),
    "hypothesis_mean": ("contrast, mean over families", "nats"),
    "hypothesis_low": ("lower end of the corrected interval", "nats"),
    "hypothesis_high": ("upper end of the corrected interval", "nats"),
    "verdict": ("what that interval says of the hypothesis", "1"),
}
_REASON = "verdict_reason"  # a further one, if any verdict has a reason


@dataclass(frozen=True)
class Sample:
    """What a hypothesis is judged on."""

    values: np.ndarray  # one for each family that has its contrast
    rounding: float = 1  # how far rounding can move a value, as a multiple of how far it moves one pair's effect
    has_interval: bool = True  # a ratio has none if its divisor may be zero
    is_tested: bool = True  # one about a patch is not, if a circuit was confirmed in that patch's place
    control: Sample | None = None  # which must not earn the same verdict
    control_reason: str = ""  # why the verdict is inconclusive if it does
    why_not_equivalent: str = ""  # if a small mean would not show a small effect


Sampler = Callable[[xr.Dataset, Hypothesis], Sample]


def family_effects(dataset: xr.Dataset, hypothesis: Hypothesis) -> Sample:
    """The sample for a hypothesis about one of a result's estimates."""
    values = dataset["family_effect"].sel(contrast=hypothesis.contrast, estimate=hypothesis.estimate).values
    return Sample(values[~np.isnan(values)])  # a family that lacks one of its constructions has NaN


def level(count: int) -> float:
    """The confidence level of each of `count` intervals, after Bonferroni's correction."""
    return 1 - ALPHA / count


def interval(values: np.ndarray, count: int, attrs: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The corrected interval of the mean along the last axis, for one of `count` hypotheses.

    `attrs` are the result's, and say which kind of interval it uses. Some older runs have a t interval.
    """
    rule = Rule.of(attrs)
    if not rule.is_studentised:
        return t_interval(values, level(count))
    return studentised_interval(values, level(count), rule.seed, rule.replicates)


def verdict(low: float, high: float, direction: str, smallest: float, rounding: float = 0) -> str:
    """Judge a hypothesis by its interval, its predicted `direction` and its `smallest` effect of interest.

    An effect too small to be of interest, or within `rounding` of zero, supports nothing. `smallest` is NaN if none
    was stated, and an interval of NaN is inconclusive.
    """
    if -smallest < low and high < smallest:
        return EQUIVALENT
    if low > rounding or high < -rounding:
        return SUPPORTED if (low > 0) == (direction == "positive") else CONTRADICTED
    return INCONCLUSIVE


def stated(hypotheses: Mapping[str, Hypothesis]) -> xr.Dataset:
    """A study's hypotheses as variables along `hypothesis`."""
    found = xr.Dataset()
    for key, (name, long_name) in _STATED.items():
        dtype = float if key == "smallest_effect" else object
        values = np.array([getattr(hypothesis, key) for hypothesis in hypotheses.values()], dtype)
        found[name] = labelled(xr.DataArray(values, {"hypothesis": [*hypotheses]}), long_name)
    if any(_FURTHER.keys() & hypothesis.set_keys for hypothesis in hypotheses.values()):
        for key, (name, long_name, blank) in _FURTHER.items():
            given = [hypothesis.set_keys.get(key, blank) for hypothesis in hypotheses.values()]
            values = np.array(given, object if blank == "" else float)
            found[name] = labelled(xr.DataArray(values, {"hypothesis": [*hypotheses]}), long_name)
    return found


def variables(dataset: xr.Dataset) -> dict[Any, xr.DataArray]:
    """Those of a result's variables that are about its hypotheses. Only a confirmation has any."""
    return {name: values for name, values in dataset.data_vars.items() if "hypothesis" in values.dims}


def read(dataset: xr.Dataset) -> dict[str, Hypothesis]:
    """The inverse of `stated`."""
    stored = variables(dataset)
    keys_by_title: dict[str, dict[str, Any]] = {}
    for key, (name, *_) in (_STATED | _FURTHER).items():
        for title, value in stored[name].to_series().dropna().items() if name in stored else ():
            keys_by_title.setdefault(title, {}).update({} if value == "" else {key: value})
    return {title: Hypothesis(**keys) for title, keys in keys_by_title.items()}


def verdicts(dataset: xr.Dataset, sampler: Sampler = family_effects) -> xr.Dataset:
    """Compute the mean, interval and verdict of each hypothesis that a confirmation states."""
    rows = [_tested(dataset, each, sampler(dataset, each)) for each in read(dataset).values()]
    coords = {"hypothesis": dataset["hypothesis"].values}
    judged = {}
    for name, (long_name, units) in _FOUND.items():
        units = _units(dataset) if units == "nats" else units
        judged[name] = labelled(xr.DataArray([row[name] for row in rows], coords), long_name, units)
    if any(row["reason"] for row in rows):
        reasons = xr.DataArray(np.array([row["reason"] for row in rows], object), coords)
        judged[_REASON] = labelled(reasons, "why the verdict is inconclusive, if its interval is not why")
    return xr.Dataset(judged)


def _units(dataset: xr.Dataset) -> str:
    estimates = dataset["hypothesis_estimate"]
    every = {units_of_test(dataset, each.test) for each in read(dataset).values() if each.estimate != BASELINE}
    units = " or ".join(sorted(every)) or "nats"
    if units != "nats" and (estimates == BASELINE).any():
        units += ", or nats for a baseline"
    return f"{units}, but a share has no units" if estimates.isin(SHARES).any() else units


def _tested(dataset: xr.Dataset, hypothesis: Hypothesis, sample: Sample) -> dict[str, Any]:
    """Test one hypothesis on its sample. Returns a value for each variable in `_FOUND`, and any `reason`."""
    values = sample.values
    low = high = np.nan
    if len(values) > 1 and sample.has_interval:
        low, high = map(float, interval(values, dataset.sizes["hypothesis"], dataset.attrs))
    rounding = sample.rounding * dataset.attrs["tolerance_identity"]
    if is_noisy(dataset):
        allowance = sample.rounding * _noise_in(dataset, hypothesis.contrast)
        low, high, rounding = low - allowance, high + allowance, 0
    above = hypothesis.above
    found = verdict(low - above, high - above, hypothesis.direction, hypothesis.smallest_effect or np.nan, rounding)
    if not sample.is_tested:
        found = NOT_TESTED
    # That an estimate is small is no less of a finding for its control's being small.
    is_found_small = not hypothesis.minus and (high < above or (found == EQUIVALENT and not above))
    reason = ""
    if found == EQUIVALENT and sample.why_not_equivalent:
        found, reason = INCONCLUSIVE, sample.why_not_equivalent
    found = found.replace("zero", f"{above:g}") if above else found
    is_in_doubt = found != INCONCLUSIVE and not is_found_small
    if sample.control and is_in_doubt and _tested(dataset, hypothesis, sample.control)["verdict"] == found:
        found, reason = INCONCLUSIVE, sample.control_reason
    return {
        "hypothesis_families": len(values),
        "hypothesis_mean": values.mean() if len(values) else np.nan,
        "hypothesis_low": low,
        "hypothesis_high": high,
        "verdict": found,
        "reason": reason,
    }


def _noise_in(dataset: xr.Dataset, contrast: str) -> float:
    """How far rounding may move a contrast: one pair's noise, times the sizes of its weights.

    It is not taken to shrink with the number of pairs, since similar prompts may round alike.
    """
    weights = dataset["contrast_weight"].sel(contrast=contrast).values
    size = 1 if np.isnan(weights).all() else np.abs(weights).sum()  # `overall` is a mean, and has no weights
    return float(size * dataset.attrs[NOISE])


def with_verdicts(
    dataset: xr.Dataset, hypotheses: Mapping[str, Hypothesis], sampler: Sampler = family_effects
) -> xr.Dataset:
    """Add a study file's hypotheses, if it has any, and their verdicts to a confirmation."""
    if not hypotheses:
        return dataset
    dataset = dataset.assign(stated(hypotheses))
    dataset["smallest_effect"].attrs["units"] = _units(dataset).partition(",")[0]
    return dataset.assign(verdicts(dataset, sampler))


def problems(dataset: xr.Dataset, hypotheses: Mapping[str, Hypothesis], sampler: Sampler = family_effects) -> list[str]:
    """Name where a confirmation departs from the frozen hypotheses or, if nowhere, its verdicts from its scores."""
    if not hypotheses:
        return ["it has hypotheses that were not frozen"] if variables(dataset) else []
    if changed := disagreements(dataset, stated(hypotheses), "the frozen study"):
        return changed
    return disagreements(dataset, verdicts(dataset, sampler), "the value recomputed from the raw scores")


def changed(stored: xr.Dataset, again: xr.Dataset) -> Iterator[str]:
    """Say which of a confirmation's verdicts differ in another analysis of it, and what they are there."""
    for name in read(stored):
        new = again.sel(hypothesis=name)
        if new["verdict"].item() != stored["verdict"].sel(hypothesis=name).item():
            estimate = amount(new, "hypothesis")
            yield f"the verdict on “{name}” is {new['verdict'].item()}: {estimate}"


def rule(hypotheses: Mapping[str, Hypothesis], studentised: bool, noisy: bool = False) -> str:
    """State how these hypotheses are judged, for a preregistration and a paper. A `noisy` study is below float32."""
    count = len(hypotheses)
    further = ""
    if any(each.minus for each in hypotheses.values()):
        further += " A difference between two tests is taken within each family."
    if any(each.estimate in SHARES for each in hypotheses.values()):
        further += " A share is a ratio of means, whose interval is by the delta method."
    if any(each.above for each in hypotheses.values()):
        further += " Where a hypothesis names a value, that takes the place of zero."
    corrected = f", which is Bonferroni's correction for {count} hypotheses" if count > 1 else ""
    ends = f" Each of its ends is {WIDER_END}." if studentised else ""
    beyond = ", beyond the identity patch's tolerance"
    if noisy:
        ends += (
            " Both ends are then moved outward by rounding's noise, which is measured on development pairs, "
            "times the sum of the sizes of the contrast's weights."
        )
        beyond = ""
    return (
        f"Each hypothesis is judged by a two-sided {percent(count)} {'' if studentised else 't '}interval over the "
        f"confirmation families{corrected}.{ends} A hypothesis is equivalent to zero if the interval lies within ± its "
        "smallest effect of interest. Otherwise it is supported if the interval lies wholly on the predicted side of "
        f"zero{beyond}, contradicted if it so lies on the other side, and else inconclusive.{further}"
    )


def percent(count: int) -> str:
    """The level of each of `count` intervals as a percentage, such as "97.5%"."""
    return f"{100 * level(count):.4g}%"


def as_frame(confirmation: xr.Dataset) -> pd.DataFrame:
    """A row for each hypothesis, under its name. It has a `reason` if more than its interval decided any verdict."""
    stored = variables(confirmation)
    columns = {name: f"hypothesis_{name}" for name in ("statement", "mean", "low", "high")} | {"verdict": "verdict"}
    if _REASON in stored:
        columns["reason"] = _REASON
    rows = pd.DataFrame({column: stored[name].to_series() if stored else [] for column, name in columns.items()})
    return rows.rename_axis("hypothesis")


def table(dataset: xr.Dataset) -> Iterator[Part]:
    """Tabulate the hypotheses with their verdicts and intervals, if there are any."""
    if not variables(dataset):
        return
    names = ["verdict", "hypothesis_contrast", "hypothesis_estimate", "predicted_direction", "smallest_effect"]
    names += ["hypothesis_families", "hypothesis_mean", "hypothesis_low", "hypothesis_high"]
    rows = frame(dataset[names], "hypothesis").rename(columns={"predicted_direction": "predicted"})
    rows = rows.rename(columns=lambda name: name.removeprefix("hypothesis_"))
    stated = read(dataset).values()
    rows["predicted"] = [hypothesis.predicted for hypothesis in stated]
    rows["statement"] = [hypothesis.statement or None for hypothesis in stated]
    rows.insert(4, "of", [_about(hypothesis) or None for hypothesis in stated])
    rows.insert(3, "weights", [weights_in_words(dataset, contrast) or None for contrast in rows["contrast"]])
    kind = "intervals" if Rule.of(dataset.attrs).is_studentised else "t intervals"
    caption = f"Hypotheses, with {percent(len(rows))} {kind} over families ({_units(dataset)})"
    if is_noisy(dataset):
        caption += ", widened by rounding's noise"
    yield Table("hypotheses", caption, rows.dropna(axis="columns", how="all"))


def _about(hypothesis: Hypothesis) -> str:
    """Any tests, dose and prompt that a hypothesis names, as in "early − late, dose 2"."""
    tests = " − ".join(filter(None, [hypothesis.test, hypothesis.minus]))
    dose = "" if hypothesis.dose is None else f"dose {hypothesis.dose:g}"
    return ", ".join(filter(None, [tests, dose, hypothesis.set_keys.get("condition")]))


def estimates(dataset: xr.Dataset, measure: Callable[[Hypothesis], str]) -> list[Estimate]:
    """Each hypothesis as a row of a first screen. `measure` says what one is about."""
    rows = []
    for name, hypothesis in read(dataset).items():
        cell = dataset[["hypothesis_mean", "hypothesis_low", "hypothesis_high", "verdict"]].sel(hypothesis=name)
        units = "nats" if hypothesis.estimate == BASELINE else units_of_test(dataset, hypothesis.test)
        judged = {"hypothesis": hypothesis, "verdict": cell["verdict"].item()}
        units = SHARE if hypothesis.estimate in SHARES else units
        rows.append(Estimate.of(cell, "hypothesis", name, measure(hypothesis), units=units, **judged))
    return rows


def caption(dataset: xr.Dataset, families: int, rows: Sequence[Estimate]) -> str:
    """The caption of a first screen's table: over what its rows are taken, and what their intervals are."""
    sample = f"{families} {'held-out ' if dataset.attrs['split'] == 'confirmation' else ''}item families"
    if not rows or not all(row.hypothesis for row in rows):  # then none was tested
        return f"Over {sample}, with 95% intervals"
    corrected = f" (corrected for {len(rows)} hypotheses)" if len(rows) > 1 else ""
    return f"Over {sample}, with {percent(len(rows))} intervals{corrected}"


def plot(dataset: xr.Dataset, rows: Sequence[Estimate]) -> Plot:
    """The figure of a first screen's rows."""
    text = "Estimates and intervals."
    if stated := [row.hypothesis for row in rows if row.hypothesis]:
        text += " Grey: the predicted side."
        text += " Yellow: too small to matter." if any(each.smallest_effect for each in stated) else ""
    return Plot("summary", text, dataset, estimates=rows)


def reasons(dataset: xr.Dataset) -> list[str]:
    """Why any verdict is inconclusive where its interval would not make it so."""
    stored = dataset[_REASON].to_series().items() if _REASON in dataset.data_vars else ()
    return [f"“{name}” is inconclusive because {reason}." for name, reason in stored if reason]


def sentences(dataset: xr.Dataset) -> list[str]:
    """Give the verdicts, and any reasons for them. Empty without hypotheses."""
    return [_in_a_sentence(dataset), *reasons(dataset)] if variables(dataset) else []


def _in_a_sentence(dataset: xr.Dataset) -> str:
    """The verdicts or, if there are many, how many there are of each."""
    found = dataset["verdict"].to_series()
    if len(found) > 3:
        counts = []
        for word, count in found.value_counts().items():
            named = f" (“{found[found == word].index[0]}”)" if count == 1 else ""
            counts.append(f"{count} {word}{named}")
        return f"Of {len(found)} hypotheses: {listed(counts)}."
    if len(found) == 1:
        return f"The verdict on the hypothesis “{found.index[0]}” is: {found.iloc[0]}."
    named = "; ".join(f"“{name}”, {word}" for name, word in found.items())
    return f"The verdicts on the hypotheses are: {named}."
