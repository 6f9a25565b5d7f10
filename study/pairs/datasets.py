"""What the results on minimal pairs say of their pairs, their sites and their study."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
from .prompts import Item, Tokens, disclosures
from .table.rows import Pair


def grid(items: list[Item], **axes: Iterable[Any]) -> Grid:
    return Grid(pair=[item.pair.number for item in items], **axes)


def site_tokens(items: list[Item], dim: str, regions: dict[str, str], scorer: Scorer) -> dict[str, xr.DataArray]:
    """Where each patch was made, along `dim`, whose labels are the keys of `regions`."""
    spelled = {token for item in items for own in item.tokens.values() for token in own.prompt.tokens}
    pieces = {token: scorer.checkpoint.tokenizer.decode([token]).replace("\0", "") for token in spelled}

    def table(value: Callable[[Tokens, int], Any], absent: Any, dtype: Any) -> xr.DataArray:
        rows = [
            [
                [value(own, own.sites[r]) if r in own.sites else absent for r in regions.values()]
                for own in item.tokens.values()
            ]
            for item in items
        ]
        coords = {"pair": [item.pair.number for item in items], "condition": CONDITIONS, dim: [*regions]}
        return xr.DataArray(np.array(rows, dtype), coords)

    return {
        "site_position": labelled(table(lambda _, at: at, -1, np.int32), "the site's position, or -1 if there is none"),
        "site_token": labelled(
            table(lambda own, at: pieces[own.prompt.tokens[at]], "", object), "the token at the site"
        ),
    }


def texts(pairs: Sequence[Pair]) -> xr.Dataset:
    """What every result says of its pairs."""
    prompt = np.array([[own.text for own in pair.prompts.values()] for pair in pairs], object)
    answer = np.array([[*pair.answers.values()] for pair in pairs], object)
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
    """The scores, with their pairs' texts and columns, and the study's settings."""
    study, given = design.study, texts([item.pair for item in items])
    for name in items[0].pair.others:
        given.coords[columns.PREFIX + name] = "pair", np.array([item.pair.others[name] for item in items], object)
    return (
        with_units(design, dataset.assign_coords(given.coords))
        .assign(given.data_vars)
        .assign_attrs(
            gate_fraction=study.gate.fraction,
            materials="shipped" if design.shipped else "the user's",
            **deviations.as_attrs([*deviations.of(dataset.attrs), *disclosures(items, model)]),
        )
    )


def with_units(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    """With what its intervals are over, where that is not simply the family, and how they are made."""
    families = dataset["family"].values.tolist()
    if (units := [design.units[family] for family in families]) != families:
        dataset = dataset.assign_coords(family_unit=("pair", units))
    return dataset.assign_attrs(design.interval_attrs)


def with_effects(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    dataset = with_units(design, dataset).assign(contrast_weight=design.weights())
    return dataset.assign(effects.contrasts(dataset))
