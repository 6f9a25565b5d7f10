"""What the results on minimal pairs say of their pairs, their sites and their study."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import columns, deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import effects
from patchstudy.analysis.pairs.effects import CONDITIONS

from ..measure.cells import Grid
from ..measure.scorer import Scorer
from .design import Design
from .prompts import Item, disclosures
from .table.rows import Pair


def grid(items: list[Item], **axes: Iterable[Any]) -> Grid:
    """An empty grid along these pairs, and then along `axes`."""
    return Grid(pair=[item.pair.number for item in items], **axes)


def site_tokens(items: list[Item], dim: str, regions: dict[str, str], scorer: Scorer) -> dict[str, xr.DataArray]:
    """`site_position` and `site_token`: where in each prompt each patch was made, and on which token.

    `regions` gives the region for each label along `dim`.
    """

    @cache
    def spelled(token: int) -> str:
        return scorer.checkpoint.tokenizer.decode([token]).replace("\0", "")

    shape = len(items), len(CONDITIONS), len(regions)
    positions = np.full(shape, -1, np.int32)
    spellings = np.full(shape, "", object)
    for row, item in enumerate(items):
        for side, tokens in enumerate(item.tokens.values()):
            for column, region in enumerate(regions.values()):
                if region in tokens.sites:
                    position = tokens.sites[region]
                    positions[row, side, column] = position
                    spellings[row, side, column] = spelled(tokens.prompt.tokens[position])
    coords = {"pair": [item.pair.number for item in items], "condition": CONDITIONS, dim: list(regions)}
    return {
        "site_position": labelled(xr.DataArray(positions, coords), "the site's position, or -1 if there is none"),
        "site_token": labelled(xr.DataArray(spellings, coords), "the token at the site"),
    }


def texts(pairs: Sequence[Pair]) -> xr.Dataset:
    """The pairs' prompts, answers, families and constructions, which every result holds."""
    prompt = np.array([[pair.prompts[name].text for name in CONDITIONS] for pair in pairs], object)
    answer = np.array([[pair.answers[name] for name in CONDITIONS] for pair in pairs], object)
    return xr.Dataset(
        {
            "prompt": (("pair", "condition"), prompt, {"long_name": "the prompt, without its marks", "units": "1"}),
            "answer": (("pair", "candidate"), answer, {"long_name": "the answer, as it was scored", "units": "1"}),
        },
        {
            "pair": [pair.number for pair in pairs],
            "condition": CONDITIONS,
            "candidate": CONDITIONS,
            "family": ("pair", [pair.family for pair in pairs]),
            "construction": ("pair", [pair.construction for pair in pairs]),
        },
    )


def framed(design: Design, items: list[Item], dataset: xr.Dataset, model: str) -> xr.Dataset:
    """Add to the scores their pairs' texts and other columns, the study's settings, and how it was tokenized."""
    table = texts([item.pair for item in items])
    for name in items[0].pair.others:
        table.coords[columns.PREFIX + name] = "pair", np.array([item.pair.others[name] for item in items], object)
    disclosed = [*deviations.of(dataset.attrs), *disclosures(items, model)]
    dataset = with_units(design, dataset.assign_coords(table.coords)).assign(table.data_vars)
    return dataset.assign_attrs(
        gate_fraction=design.study.gate.fraction,
        materials="shipped" if design.shipped else "the user's",
        **deviations.as_attrs(disclosed),
    )


def with_units(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    """Add how the intervals are made and, if some families count as one, each pair's `family_unit`."""
    families = dataset["family"].values.tolist()
    units = [design.units[family] for family in families]
    if units != families:
        dataset = dataset.assign_coords(family_unit=("pair", units))
    return dataset.assign_attrs(design.interval_attrs)


def with_effects(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    """Add the design's contrasts, with their weights and intervals, to a result that has each patch's effect."""
    dataset = with_units(design, dataset).assign(contrast_weight=design.weights())
    return dataset.assign(effects.contrasts(dataset))
