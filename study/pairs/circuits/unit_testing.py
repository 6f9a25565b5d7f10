"""Test one set of heads, neurons or features: run it, its complement and its random sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs.circuits.graph import largest
from patchstudy.analysis.pairs.circuits.measures import PARTS, RANDOM_CIRCUITS
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.analysis.spec.units import FEATURES
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.controls import random_seed
from patchstudy.study.measure.fits.fitted import Fits
from patchstudy.study.measure.scorer import Scorer

from .. import fitting
from ..checks import idle
from ..datasets import test_attrs
from ..design import Design
from ..dictionaries import captured
from ..table.rows import Pair
from .running import as_margins, margins
from .units import Replacer, Units, items_of

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_REMEDY = "No family was scored with it."


def check(design: Design, test: Circuit, pairs: Sequence[Pair], checkpoint: Checkpoint) -> None:
    """Refuse pairs that cannot run the set, and a set whose faithfulness is known beforehand."""
    units, items = Units.of(test, checkpoint), items_of(design, test, pairs, checkpoint)
    has_the_end = any(each.at(test.region)[-1] == each.prompt.last for item in items for each in item.tokens.values())
    live = np.repeat([has_the_end or checkpoint.reaches_later_tokens(place) for place in units.places], units.counts)
    count = test.circuit if isinstance(test.circuit, int) else (units.chosen(test.units) & live).sum()
    if not (count and live.any()):
        raise Refusal(f"No later block carries these {test.of} from {test.region} to the last token. {_REMEDY}")
    if count >= live.sum():
        raise Refusal(
            f"From {test.region}, {live.sum():,} {test.of} can reach the answer, so a circuit of them all cannot fail. "
            "Give fewer."
        )
    if test.edit == edits.SWAP and all(idle.is_shared(item, test.region) for item in items):
        raise Refusal(f"The prompts do not differ until after {test.region}, so a swap there is idle. {_REMEDY}")


def require_scores(test: Circuit, found: xr.Dataset) -> None:
    """Refuse a size that would take units whose scores are 0, and so in an arbitrary order."""
    assert isinstance(test.circuit, int)
    if (scored := np.count_nonzero(found["unit_score"].values)) <= test.circuit:
        raise Refusal(
            f"Only {scored:,} {test.of} have a score other than 0, and {test.circuit:,} would take them all. "
            f"{_REMEDY} Give fewer."
        )


def measure(design: Design, name: str, test: Circuit, scorer: Scorer, pairs: Sequence[Pair], fits: Fits) -> xr.Dataset:
    """Each pair's margins with all the units, none, the test's set, its complement and its random sets."""
    replacer = Replacer(design, name, test, scorer.checkpoint, fits)
    units, found = replacer.units, fits.get(fitting.key("circuit", name))
    if isinstance(test.circuit, int):
        assert found is not None
        scores = found["unit_score"].sel(unit=units.names).values
        inside = largest(abs(scores), test.circuit)
    else:
        inside, scores = units.chosen(test.units), np.full(units.size, np.nan)
    pool = inside | (_active(design, test, units, scorer) if test.of == FEATURES else True)
    seeds = (random_seed(design.study.seeds.random, "circuit", number) for number in range(RANDOM_CIRCUITS))
    parts = {"full": inside | True, "empty": inside & False, "circuit": inside, "complement": ~inside}
    sets = [*(parts[part] for part in PARTS), *(units.random_set(inside, pool, seed) for seed in seeds)]

    items = items_of(design, test, pairs, scorer.checkpoint)
    title = f"Sets of {name}, in groups" if name else "Sets, in groups"
    dataset, measured = margins(design, scorer, items, map(replacer.set_of, sets), title, test, only_odds=False)
    of_parts, of_random = np.split(measured, [len(PARTS)], axis=-1)
    coords = {"part": PARTS, "random": range(RANDOM_CIRCUITS), "unit": np.array(units.names, object)[inside]}
    named = {} if found is None else {key: found.attrs[key] for key in ("circuit_result", "circuit_sha256")}
    return (
        replacer.disclosed(dataset, items)
        .assign_coords(coords)
        .assign(
            circuit_margin=as_margins(of_parts, ("part",), test.outcome),
            random_margin=as_margins(of_random, ("random",), test.outcome),
            unit_score=labelled(xr.DataArray(scores[inside], dims="unit"), "the score that it came with, or NaN"),
        )
        .assign_attrs(test_attrs(design, test) | named, unit_count=units.size, unit_pool=int(pool.sum()))
    )


def _active(design: Design, test: Circuit, units: Units, scorer: Scorer) -> np.ndarray:
    """The features that are active at the region of any development prompt."""
    items = items_of(design, test, design.side("development") or design.pairs, scorer.checkpoint)
    active = np.zeros(units.size, bool)
    for place, ours in zip(units.places, units.by_place(active), strict=True):
        for _, _, activations in captured(scorer.engine, items, place, test.region):
            ours |= activations.any(axis=0)
    return active
