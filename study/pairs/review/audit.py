"""Hold a stored result to the frozen study. Its numbers are recomputed elsewhere, by `analysis.pairs.verify`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import xarray as xr

from patchstudy.analysis import stamps
from patchstudy.analysis.cells import disagreements
from patchstudy.analysis.pairs import several
from patchstudy.analysis.pairs.families import units_of
from patchstudy.analysis.pairs.tasks import (
    conditions_of,
    directions_of,
    task_of,
)
from patchstudy.analysis.spec.tests import Circuit, Patch, Test
from patchstudy.analysis.stats.intervals import Rule
from patchstudy.analysis.stored import SPEC, patch_of, test_of

from .. import datasets
from ..design import Design, regions_of
from ..table.rows import Pair


def against_design(design: Design, name: str, dataset: xr.Dataset) -> list[str]:
    """Each way in which the result called `name` differs from what the design says."""
    if name.startswith(stamps.FITS):
        return []
    problems: list[str] = []
    frozen = datasets.texts(design, _scored_pairs(design, name, dataset)).reset_coords()
    if name != "development":
        frozen["contrast_weight"] = design.weights()
        problems += _estimation_problems(design, dataset)
    if name in ("development", "confirmation"):
        planned = design if name == "confirmation" else replace(design, directions=design.gated_directions)
        if (directions_of(dataset.attrs), conditions_of(dataset.attrs)) != (planned.directions, planned.conditions):
            problems.append("its prompts or its directions are not those that were frozen")
    if name == "confirmation":
        problems += _test_problems(design, dataset)
    if dataset.attrs["gate_fraction"] != design.study.gate.fraction:
        problems.append("the gate's fraction is not the frozen study's")
    return problems + disagreements(dataset.reset_coords(), frozen, "the frozen study")


def _scored_pairs(design: Design, name: str, dataset: xr.Dataset) -> list[Pair]:
    """The pairs that the result should hold. A map has only those that mark one of its regions."""
    pairs = design.side("confirmation" if name == "confirmation" else "development")
    if dataset.attrs["result"] not in ("pair_map", "read_map"):
        return pairs
    mapped = {region.partition(".")[0] for region in dataset["region"].values}
    if not mapped <= set(regions_of(design.table)):  # the whole prompt, or tokens, which every pair has at its end
        is_counted = all(region.startswith("-") for region in mapped) and "-1" not in mapped
        return [pair for pair in pairs if not is_counted or pair.number in dataset["pair"]]
    return [pair for pair in pairs if mapped.intersection(regions_of([pair]))]


def _estimation_problems(design: Design, dataset: xr.Dataset) -> Iterator[str]:
    if task_of(dataset) is not design.task or ("bos" in dataset.attrs) == design.bos:
        yield "its answers, or its BOS, are not as they were frozen"
    if units_of(dataset).tolist() != [design.units[family] for family in dataset["family"].values]:
        yield "its families do not count as they do in the frozen study"
    if Rule.of(dataset.attrs) != design.interval_rule:
        yield "its intervals are not of the kind that was frozen"


def _test_problems(design: Design, dataset: xr.Dataset) -> Iterator[str]:
    by_test = several.split(dataset) if dataset.attrs["result"] != "pair_baseline" else {}
    if list(by_test) != [name for name, test in design.tests.items() if test.is_named]:
        yield "its tests are not those that were frozen"
        return
    for name, result in by_test.items():
        whose = f"the test {name}'s" if name else "its"
        for what in _differences(design, design.tests[name], result):
            yield f"{whose} {what} is not what was frozen"


def _differences(design: Design, test: Test, result: xr.Dataset) -> Iterator[str]:
    """Name each attribute, label and stored key in which one test's result is not that of this test."""
    expected = datasets.test_attrs(design, test)
    stored = test_of(result)
    for key in {*expected, *stored.attrs, "share_of", "span_mean"} - {SPEC}:  # which older results lack
        if result.attrs.get(key) != expected.get(key):
            yield f"attribute {key}"
    if stored.attrs != test.attrs or (SPEC in result.attrs and stored.request != test.request):
        yield "stored test"
    if not isinstance(test, Circuit) and result["site"].values.tolist() != [str(site) for site in test.named_sites]:
        yield "list of sites"
    if isinstance(test, Patch) and not several.doses_of(result) == list(patch_of(result).dose) == list(test.dose):
        yield "list of doses"
