"""What `power` says: the families that a confirmation needs, and the chance of passing a gate."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import ResultError, Run
from patchstudy.analysis.results import result_type
from patchstudy.analysis.spec.hypothesis import SHARES
from patchstudy.analysis.spec.tests import Patch
from patchstudy.analysis.stats import hypotheses, power
from patchstudy.analysis.stats.intervals import Rule
from patchstudy.analysis.stored import tests_of
from patchstudy.analysis.wording.phrases import units_of

from ..errors import Refusal

# V4's gate, which stands in when there is no pilot run.
_V4_FAMILIES = 6
_V4_STRATA = 8
_V4_FRACTION = 0.75


def families_needed(
    run: Run | None,
    given: Any,
    contrast: str | None,
    estimate: str,
    effect: float | None,
    chance: float,
    count: int | None,
) -> Iterator[str]:
    """Say how many families detect the effect with this `chance`, from a pilot run or the family values `given`.

    The interval is corrected for `count` hypotheses or, by default, for as many as the pilot's study has.
    """
    values = _numbers(given)
    if bool(run) == bool(values):
        raise Refusal("Give one pilot: a run with patching results, or --values. For the gate alone, give --accuracy.")
    if run:
        pilots = _family_effects(run, contrast, estimate)
        pilots = (_of_hypotheses(run.patching) if (contrast, estimate) == (None, "cross") else {}) | pilots
    elif len(values) < 2:
        raise Refusal("--values needs at least two family values.")
    else:
        pilots = {"pilot": np.array(values)}

    studentised = not run or run.registration.kind == "pairs" or Rule.of(run.patching.attrs).is_studentised
    in_the_pilot = run.registration.hypothesis_count if run else 0
    count = count or in_the_pilot or 1
    percent = hypotheses.percent(count)
    interval = f"the {percent} interval of minimal pairs" if studentised else f"a {percent} t interval"
    yield f"Confirmation families for {chance:.0%} power with {interval} (your table needs twice as many):"
    units = " nats" if not run or units_of(run.patching) == "nats" else " in the outcome's units"
    for name, pilot in pilots.items():
        if len(pilot) < 2:
            yield f"  {name}: fewer than two of the pilot's families have this contrast"
            continue
        size = pilot.mean() if effect is None else effect
        spread = pilot.std(ddof=1)
        try:
            needed = power.families_needed(spread, size, chance, studentised, hypotheses.level(count))
            yield f"  {name}: {needed} for {size:.3g}{units}, at the pilot's SD of {spread:.3g}"
        except ResultError as error:
            if len(pilots) == 1:
                raise
            yield f"  {name}: {error}"
    if run and (others := [name for name, test in tests_of(run.patching).items() if not isinstance(test, Patch)]):
        yield f"That leaves out {', '.join(others)}. For a read or a circuit, use --values."
    if count == 1:
        yield "That is for one hypothesis. Several need more families: give their number with --hypotheses."
    else:
        whose = "the pilot's " if count == in_the_pilot else ""
        yield f"The interval is corrected for {whose}{count} hypotheses."
    if effect is None:
        yield "A small pilot's SD is uncertain, and its mean tends to overstate the effect: set --effect."
    else:
        yield "A small pilot's SD is uncertain."


def _numbers(given: Any) -> list[float]:
    """Read `--values`: a text such as "0.2, 0.4", or the numbers themselves."""
    if given is None:
        return []
    words = given.replace(",", " ").split() if isinstance(given, str) else given
    try:
        return [float(word) for word in words]
    except (TypeError, ValueError):
        raise Refusal('--values must be numbers with decimal points, as in "0.2, 0.4, 0.1".') from None


def _of_hypotheses(pilot: xr.Dataset) -> dict[str, np.ndarray]:
    """The family values on which a confirmation's own hypotheses were judged, each less any value that it must pass."""
    sample = result_type(pilot).sample
    return {
        f"the hypothesis “{name}”": sample(pilot, hypothesis).values - hypothesis.above
        for name, hypothesis in hypotheses.read(pilot).items()
        if hypothesis.estimate not in SHARES
    }


def _family_effects(run: Run, contrast: str | None, estimate: str) -> dict[str, np.ndarray]:
    """Give the effects in the families that have this contrast, or each contrast, under a label to print."""
    if "family_effect" not in run.patching:
        raise Refusal(
            "This run has no patch at a site, and only those are planned for. Give its families' values with --values."
        )
    effects = run.patching["family_effect"]
    if "direction_family_effect" in run.patching:  # whose mean may cancel
        by_direction = run.patching["direction_family_effect"]
        effects = xr.concat([effects.expand_dims(direction=["both"]), by_direction], "direction", coords="minimal")
    for dim, label in (("contrast", contrast), ("estimate", estimate)):
        if label and label not in effects[dim]:
            raise Refusal(f"There is no {dim} {label}. Choose from: {', '.join(effects[dim].values)}.")
    effects = effects.sel(estimate=estimate, contrast=[contrast] if contrast else slice(None))
    dims = [dim for dim in ("test", "dose", "direction", "contrast") if dim in effects.dims]
    by_label = {}
    for labels in itertools.product(*(effects[dim].values.tolist() for dim in dims)):
        cell = dict(zip(dims, labels, strict=True))
        if len(dims) > 1 and effects.sel({dim: cell[dim] for dim in dims[:-1]}).isnull().all():
            continue  # a dose, or an estimate, of another test
        values = effects.sel(cell).values
        name = ", ".join(f"dose {label:g}" if dim == "dose" else label for dim, label in cell.items())
        by_label[f"{name} ({estimate})"] = values[~np.isnan(values)]
    return by_label


def gate_chance(run: Run | None, accuracy: float, families: int | None) -> str:
    """Say how likely a model of this accuracy is to pass the run's gate, or V4's, resized to `families` if given."""
    opening = f"A model that gets each prompt right with probability {accuracy:g}, independently, passes a gate of"
    if run and run.registration.kind == "pairs":
        scores = run["development"]
        pilot_families = len(set(scores["family"].values))
        families = families or pilot_families
        prompts = [max(1, round(count * families / pilot_families)) for count in scores["prompts"].values]
        chance = power.chance_in_each(accuracy, prompts, scores.attrs["gate_fraction"])
        return f"{opening} {families} development families like this run's with probability {chance:.3g}."
    if run:
        scores = run["development"]
        families = families or scores.sizes["family"]
        strata = scores["answer_sign"].size
        fraction = scores["answer_sign"].attrs["gate_fraction"]
    else:
        families = families or _V4_FAMILIES
        strata = _V4_STRATA
        fraction = _V4_FRACTION
    chance = power.gate_chance(accuracy, families, strata, fraction)
    return f"{opening} {families} development families and {strata} strata with probability {chance:.3g}."
