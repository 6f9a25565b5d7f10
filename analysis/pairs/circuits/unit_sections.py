"""Units' scores, and a tested set of units, in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ... import stamps
from ...spec.circuit import WHOLE_PROMPT
from ...spec.units import FEATURES
from ...stats.intervals import Rule
from ...stored import circuit_of
from ...wording.parts import Methods, Notice, Part, Plot, Table, frame, methods_opening, numerical_checks
from ...wording.phrases import of_unknown_origin, region_in_words
from .. import words
from ..effects import OVERALL
from ..tasks import outcome_of
from . import shared
from .measures import RANDOM_CIRCUITS, size_to_show

_REPLACEMENTS = {"swap": "its value on the pair's other prompt", "mean": "its mean in other families", "zero": "0"}


def how_sets_run(of: str, region: str, replacement: str) -> str:
    where = "every token after any BOS" if region == WHOLE_PROMPT else region_in_words(region)
    rest = "each dictionary's error is kept" if of == FEATURES else "all else is computed"
    return (
        f"To run a set of {of}, each one outside it is replaced, at {where}, by {_REPLACEMENTS[replacement]}, and "
        f"{rest}. {shared.FAITHFULNESS}"
    )


def random_sets(of: str) -> str:
    among = ", from its own and those active on the development prompts" if of == FEATURES else ""
    return f"{RANDOM_CIRCUITS} seeded random sets, each with as many {of} as it has in each block{among}"


def _method(result: xr.Dataset) -> str:
    attrs = result.attrs
    how = how_sets_run(attrs["of"], attrs["region"], attrs["replacement"])
    return " ".join([how, *shared.what_m_is(outcome_of(result))])


def what_all_carry(result: xr.Dataset) -> str:
    """How much of the task lies in all the units of its kind, which is what faithfulness is a share of."""
    carried = result["carried"].sel(contrast=OVERALL) if "contrast" in result["carried"].dims else result["carried"]
    if not np.isfinite(carried):
        return ""
    half = "" if result.attrs["replacement"] == "swap" else " An ablation that leaves no preference removes 50%."
    return (
        f"All the {result.attrs['of']} together carry {carried.item():.0%} of the difference between the prompts.{half}"
    )


def picture(result: xr.Dataset) -> Plot:
    caption = f"The circuit's {size_to_show(result):,} {result.attrs['of']}, by block."
    return Plot("units_by_block", caption, result)


def _leading(found: xr.Dataset) -> Table:
    table = xr.Dataset({"estimated score": found["unit_score"].sel(unit=found["leading"]).drop_vars("unit")})
    for condition in found["condition"].values:
        table[f"in {condition}"] = found["activation"].sel(condition=condition, drop=True)
    table = table.assign({"excited by": found["exciting_tokens"], "promotes": found["promoted_tokens"]})
    caption = (
        f"The leading {found.attrs['of']}, with their mean activations. A score is an estimate, not a measured effect"
    )
    return Table("top-units", caption, frame(table, "leading").rename(columns={"leading": "unit"}))


def scored(found: xr.Dataset, full: bool) -> Iterator[Part]:
    """The result of `circuit`: the curve and the leading units and, in full, the pictures and the methods."""
    yield f"{words.size(found)}, run {words.directions(found.attrs)}."
    yield shared.curve_table(found, {})
    yield _leading(found) if "leading" in found.dims else shared.largest(found, shared.TOP, "top-units")
    if full:
        yield shared.curve(found)
        yield picture(found)
        yield shared.largest(found, shared.MOST_ROWS, "units", folded=True)
    yield numerical_checks(found)
    if full:
        yield Methods(
            "Methods: finding the circuit",
            f"On {words.size(found)} (development) we scored all the {found.attrs['of']} by "
            f"{shared.method(found.attrs)}: a unit's value less its replacement, times the gradient of the margin "
            f"there, summed over tokens and averaged over prompts. {_method(found)} "
            "The analysis is exploratory.",
            (methods_opening(found), words.SCORING),
        )
        yield Methods("Limits of a circuit", shared.limits(found))


def tested(result: xr.Dataset, full: bool) -> Iterator[Part]:
    """A tested set: its measures by contrast and, in full, its pictures, its units and the methods."""
    attrs, circuit = result.attrs, circuit_of(result)
    assert circuit
    yield (
        f"The circuit has {result.sizes['unit']:,} of the {attrs['unit_count']:,} {circuit.of}. "
        f"Its random sets are drawn from {attrs['unit_pool']:,}."
    )
    if attrs["split"] == "development" and circuit.is_found:
        yield Notice(shared.OVERSTATED)
    unknown = [] if circuit.is_found else [of_unknown_origin("this set")]
    yield from map(Notice, unknown)
    yield shared.ratios_table(result)
    if not full:
        return
    yield shared.ratios_plot(result)
    yield picture(result)
    yield shared.largest(result, shared.MOST_ROWS, "units", folded=True)
    method = [
        shared.what_was_run(result),
        *unknown,
        f"{_method(result)} {shared.NECESSITY} The control was {random_sets(circuit.of)}.",
        f"{Rule.of(attrs).in_words()} A ratio's is by the delta method. No pair was excluded.",
        f"The analysis is {stamps.evidence(attrs)}.",
    ]
    yield Methods(
        f"Methods: the {attrs['title'].lower()} of a circuit",
        " ".join(method),
        (methods_opening(result), words.SCORING),
    )
    yield Methods("Limits of a circuit", shared.limits(result))
