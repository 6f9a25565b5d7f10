"""What the results on minimal pairs say of their pairs, their sites and their study."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import columns, deviations, stored
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import effects
from patchstudy.analysis.pairs.tasks import CONDITIONS
from patchstudy.analysis.spec.edits import Whole
from patchstudy.analysis.spec.outcomes import LOG_ODDS
from patchstudy.analysis.spec.tests import Patch, Read, Test

from ..measure.cells import Grid
from ..measure.scorer import Scorer
from .design import Design
from .prompts import Item, disclosures
from .table.rows import Pair

BASELINE = "baseline log probability of the answer"
_ANSWER = "the answer, as it was scored"


def grid(items: list[Item], **axes: Iterable[Any]) -> Grid:
    """An empty grid along these pairs, and then along `axes`."""
    return Grid(pair=[item.pair.number for item in items], **axes)


def baseline_grid(design: Design, items: list[Item]) -> Grid:
    return grid(items, condition=design.conditions, candidate=design.candidates)


def patch_grid(design: Design, test: Patch, items: list[Item], **axes: Iterable[Any]) -> Grid:
    """An empty grid along these pairs, the design's directions and any doses, and then along `axes`."""
    doses = {"dose": test.dose} if test.dose else {}
    return grid(items, direction=design.directions, **doses, **axes)


def site_tokens(items: list[Item], dim: str, regions: dict[str, str], scorer: Scorer) -> dict[str, xr.DataArray]:
    """`site_position` and `site_token`: where in each prompt each patch was made, and on which token.

    `regions` gives the region for each label along `dim`. Of several tokens, they are the last's position and all the
    text.
    """

    @cache
    def spelled(tokens: tuple[int, ...]) -> str:
        return scorer.checkpoint.tokenizer.decode(tokens).replace("\0", "")

    conditions = list(items[0].tokens)
    shape = len(items), len(conditions), len(regions)
    positions = np.full(shape, -1, np.int32)
    spellings = np.full(shape, "", object)
    for row, item in enumerate(items):
        for side, tokens in enumerate(item.tokens.values()):
            for column, region in enumerate(regions.values()):
                if item.has_region(region):
                    at = tokens.at(region)
                    positions[row, side, column] = at[-1]
                    spellings[row, side, column] = spelled(tokens.prompt.tokens[at[0] : at[-1] + 1])
    coords = {"pair": [item.pair.number for item in items], "condition": conditions, dim: list(regions)}
    return {
        "site_position": labelled(xr.DataArray(positions, coords), "the site's position, or -1 if there is none"),
        "site_token": labelled(xr.DataArray(spellings, coords), "the token at the site"),
    }


def texts(design: Design, pairs: Sequence[Pair]) -> xr.Dataset:
    """The pairs' prompts, answers, families and constructions, which every result holds.

    Bars separate a set's members. Answers that are token ids stand in `answer_idx`.
    """
    prompt = np.array([[pair.prompts[name].text for name in design.conditions] for pair in pairs], object)
    answer = np.array([[str(pair.answers[name]) for name in design.candidates] for pair in pairs], object)
    are_ids = any(each.ids for each in pairs[0].answers.values())
    name, long_name = ("answer_idx", "the answer's token ids") if are_ids else ("answer", _ANSWER)
    return xr.Dataset(
        {
            "prompt": (("pair", "condition"), prompt, {"long_name": "the prompt, without its marks", "units": "1"}),
            name: (("pair", "candidate"), answer, {"long_name": long_name, "units": "1"}),
        },
        {
            "pair": [pair.number for pair in pairs],
            "condition": design.conditions,
            "candidate": design.candidates,
            "family": ("pair", [pair.family for pair in pairs]),
            "construction": ("pair", [pair.construction for pair in pairs]),
        },
    )


def framed(design: Design, items: list[Item], dataset: xr.Dataset, scorer: Scorer) -> xr.Dataset:
    """Add to the scores their pairs' texts and other columns, the study's settings, and how it was tokenized."""
    table = texts(design, [item.pair for item in items])
    if "answer_idx" in table:
        decode = scorer.checkpoint.tokenizer.decode
        words = [
            ["|".join(map(decode, item.tokens["base"].members(name))) for name in design.candidates] for item in items
        ]
        table["answer"] = labelled(table["answer_idx"].copy(data=np.array(words, object)), _ANSWER)
    for name in items[0].pair.others:
        table.coords[columns.PREFIX + name] = "pair", np.array([item.pair.others[name] for item in items], object)
    disclosed = [*deviations.of(dataset.attrs), *disclosures(items, scorer.model.name)]
    dataset = with_units(design, dataset.assign_coords(table.coords)).assign(table.data_vars)
    return dataset.assign_attrs(
        gate_fraction=design.study.gate.fraction,
        materials="shipped" if design.shipped else "the user's",
        **deviations.as_attrs(disclosed),
        **shape_attrs(design),
    )


def shape_attrs(design: Design) -> dict[str, str]:
    """The attributes that say how a result differs from one with two prompts, two answers and both directions."""
    attrs = {}
    if len(design.directions) == 1:
        attrs["only_direction"] = design.directions[0]
    if design.conditions != CONDITIONS:
        attrs["only_condition"] = design.conditions[0]
    if (default := design.task.outcome(LOG_ODDS)) != LOG_ODDS:
        attrs["quantity"] = default.quantity
    if not design.bos:
        attrs["bos"] = "none"
    return attrs


def test_attrs(design: Design, test: Test) -> dict[str, Any]:
    """The attributes by which a result names its test, and says which rules of an ablation it keeps."""
    attrs = stored.as_attrs(test)
    if design.share_of(test) is not Whole.DONOR:
        attrs["share_of"] = str(design.share_of(test))
    patch = test.setting if isinstance(test, Read) else test
    if isinstance(patch, Patch) and design.takes_means_by_token(patch):
        attrs["span_mean"] = "by token"
    return attrs


def with_units(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    """Add how the intervals are made and, if some families count as one, each pair's `family_unit`."""
    families = dataset["family"].values.tolist()
    units = [design.units[family] for family in families]
    if units != families:
        dataset = dataset.assign_coords(family_unit=("pair", units))
    return dataset.assign_attrs(design.interval_rule.attrs)


def with_weights(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    return with_units(design, dataset).assign(contrast_weight=design.weights())


def with_effects(design: Design, dataset: xr.Dataset) -> xr.Dataset:
    """Add the design's contrasts, with their weights and intervals, to a result that has each patch's effect."""
    dataset = with_weights(design, dataset)
    return dataset.assign(effects.contrasts(dataset))
