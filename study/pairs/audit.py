"""Hold a stored result to the frozen study. Its numbers are recomputed elsewhere, by `analysis.pairs.verify`."""

from __future__ import annotations

from collections.abc import Iterator

import xarray as xr

from patchstudy.analysis import stamps
from patchstudy.analysis.cells import disagreements
from patchstudy.analysis.pairs import outcomes
from patchstudy.analysis.pairs.families import units_of

from ..measure.fitting import attributes
from . import datasets
from .design import Design, regions_of
from .table.rows import Pair


def against_design(design: Design, name: str, dataset: xr.Dataset) -> list[str]:
    """Each way in which the result called `name` differs from what the design says."""
    if name.startswith("subspace"):
        return []
    problems: list[str] = []
    frozen = datasets.texts(_scored_pairs(design, name, dataset)).reset_coords()
    if name != "development":
        frozen["contrast_weight"] = design.weights()
        problems += _estimation_problems(design, dataset)
    if name == "confirmation":
        problems += _site_problems(design, dataset)
    if dataset.attrs["gate_fraction"] != design.study.gate.fraction:
        problems.append("the gate's fraction is not the frozen study's")
    return problems + disagreements(dataset.reset_coords(), frozen, "the frozen study")


def _scored_pairs(design: Design, name: str, dataset: xr.Dataset) -> list[Pair]:
    """The pairs that the result should hold. A map has only those that mark one of its regions."""
    pairs = design.side("confirmation" if name == "confirmation" else "development")
    if "region" not in dataset.dims:
        return pairs
    mapped = set(dataset["region"].values)
    return [pair for pair in pairs if mapped.intersection(regions_of([pair]))]


def _estimation_problems(design: Design, dataset: xr.Dataset) -> Iterator[str]:
    if outcomes.of(dataset) != design.outcome:
        yield "its outcome is not the one that was frozen"
    if units_of(dataset).tolist() != [design.units[family] for family in dataset["family"].values]:
        yield "its families do not count as they do in the frozen study"
    if dataset.attrs.get("interval") != design.interval_attrs.get("interval"):
        yield "its intervals are not of the kind that was frozen"


def _site_problems(design: Design, dataset: xr.Dataset) -> Iterator[str]:
    if dataset["site"].values.tolist() != [str(site) for site in design.sites]:
        yield "its sites are not those that were frozen"
    if stamps.subspace(dataset.attrs) != stamps.subspace(attributes(design.subspace)):
        yield "its subspace is not the one that was frozen"
