"""Hold a stored result to the frozen study. Its numbers are recomputed elsewhere, by `analysis.pairs.verify`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import xarray as xr

from patchstudy.analysis import stamps
from patchstudy.analysis.cells import disagreements
from patchstudy.analysis.pairs import outcomes, several
from patchstudy.analysis.pairs.families import units_of
from patchstudy.analysis.stats.intervals import Rule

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
        expected = datasets.shape_attrs(planned)
        if any(dataset.attrs.get(key) != expected.get(key) for key in ("only_direction", "only_condition")):
            problems.append("its prompts or its directions are not those that were frozen")
    if name == "confirmation":
        problems += _test_problems(design, dataset)
    if dataset.attrs["gate_fraction"] != design.study.gate.fraction:
        problems.append("the gate's fraction is not the frozen study's")
    return problems + disagreements(dataset.reset_coords(), frozen, "the frozen study")


def _scored_pairs(design: Design, name: str, dataset: xr.Dataset) -> list[Pair]:
    """The pairs that the result should hold. A map has only those that mark one of its regions."""
    pairs = design.side("confirmation" if name == "confirmation" else "development")
    if "region" not in dataset.dims:
        return pairs
    mapped = {region.partition(".")[0] for region in dataset["region"].values}
    if not mapped <= set(regions_of(design.table)):  # the whole prompt, or tokens, which every pair has at its end
        is_counted = all(region.startswith("-") for region in mapped) and "-1" not in mapped
        return [pair for pair in pairs if not is_counted or pair.number in dataset["pair"]]
    return [pair for pair in pairs if mapped.intersection(regions_of([pair]))]


def _estimation_problems(design: Design, dataset: xr.Dataset) -> Iterator[str]:
    if dataset.attrs["result"] in ("pair_patching", "pair_map") and outcomes.of(dataset) != design.outcome:
        yield "its outcome is not the one that was frozen"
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
        test, whose = design.tests[name], f"the test {name}'s" if name else "its"
        if any(result.attrs.get(key) != test.attrs.get(key) for key in ("to", "circuit", "circuit_file_sha256")):
            yield f"{whose} receivers, or its circuit, are not those that were frozen"
        if test.circuit:
            continue
        if result["site"].values.tolist() != [str(site) for site in test.sites]:
            yield f"{whose} sites are not those that were frozen"
        has_same_file = result.attrs.get("directions_sha256") == test.attrs.get("directions_sha256")
        if stamps.subspace(result.attrs) != stamps.subspace(test.attrs) or not has_same_file:
            yield f"{whose} subspace is not the one that was frozen"
        doses = tuple(result["dose"].values.tolist()) if "dose" in result.dims else ()
        has_same_edit = all(result.attrs.get(key) == test.attrs.get(key) for key in ("edit", "share_of", "span_mean"))
        if not has_same_edit or doses != test.doses:
            yield f"{whose} edit is not the one that was frozen"
