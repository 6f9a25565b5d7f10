"""Score every head, neuron or feature on the development families, and run the sets of the largest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import directions
from patchstudy.analysis.pairs.tasks import ROLES
from patchstudy.analysis.spec import units as unit_names
from patchstudy.analysis.spec.circuit import WHOLE_PROMPT
from patchstudy.analysis.spec.outcomes import Outcome
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.study.errors import Refusal
from patchstudy.study.measure.cells import Cells
from patchstudy.study.measure.fits.fitted import NO_FITS, Fits
from patchstudy.study.measure.scorer import Scorer
from patchstudy.traces.job.edits import Edit, Excess, Partway, Swap
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.screening import Screen
from patchstudy.traces.job.sites import Site

from ..design import Design
from ..dictionaries import captured
from ..passes import readings
from ..passes.queries import labels_of
from ..prompts import Item
from . import finding
from .units import Replacer, Units, is_aligned, items_of, matched

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_LEADING, _TOKENS = 15, 5  # so many units are described, each by so many tokens


def check(design: Design, checkpoint: Checkpoint, search: Circuit) -> None:
    Units.of(search, checkpoint)
    if search.steps > 1 and not checkpoint.embedding_width:
        raise Refusal(
            f"Each block of {checkpoint.source.location} also looks up the token, so its input cannot be moved part of "
            "the way to another prompt. Add --steps 1."
        )
    items_of(design, search, design.side("development"), checkpoint)
    finding.require_two_families(design)


def measure(design: Design, scorer: Scorer, search: Circuit, fits: Fits = NO_FITS) -> xr.Dataset:
    """Each unit's score, each pair's margins in the sets of each size, and what the leading units respond to."""
    finding.require_float32(scorer.engine.numerics.dtype)
    replacer = Replacer(design, "", search, scorer.checkpoint, fits)
    units = replacer.units
    items = items_of(design, search, design.side("development"), scorer.checkpoint)
    halves = finding.halves_of(design, items)
    groups = list(finding.in_groups(halves))
    screens = (
        Cells((labels_of(item.pair), each) for item in some for each in _screens(design, replacer, item))
        for _, some in groups
    )
    sums = np.zeros((len(halves), units.size))
    for (half, _), scores in zip(groups, scorer.score_units(screens, len(groups), units.places), strict=True):
        sums[half] += units.summed(scores)
    found = finding.with_curve(design, scorer, search, halves, items, sums, units.names, replacer.set_of)
    found = replacer.disclosed(found, items)
    if search.of == unit_names.HEADS:
        return found
    return found.assign(_leading(found["unit_score"], search.region, units, items, scorer))


def _screens(design: Design, replacer: Replacer, item: Item) -> Iterator[Screen]:
    """A pair's part in the scores. If its prompts match, the base serves both: see `finding.points_of`."""
    search = replacer.test
    outcome = design.task.outcome(search.outcome)
    by_recipient = {recipient: finding.points_of(["base"], search.steps) for recipient in design.recipients}
    if search.steps > 1 and is_aligned(item, search.region):
        by_recipient = {"base": finding.points_of(design.recipients, search.steps)}
    for recipient, points in by_recipient.items():
        prompt = item.tokens[recipient].prompt
        reads = readings.of_answers(item, recipient, outcome.needs_only_odds)
        excesses = tuple(
            Edit(edit.site, Excess(Span(prompt, edit.site.at), edit.change))
            for edit in replacer.of_all(item, recipient)
        )
        for point, weight in points:
            moved: tuple[Edit, ...] = ()
            if point:
                at, donor = matched(item, recipient, WHOLE_PROMPT)
                moved = (Edit(Site(0, at, "embedding"), Partway(Swap(donor), point)),)
            yield Screen(Query(prompt, reads, moved + excesses), partial(_margin, outcome, recipient, weight))


def _margin(outcome: Outcome, recipient: str, weight: float, reads: Mapping[str, Any]) -> Any:
    # A value rises toward the donor, and a margin toward the recipient.
    return -weight * outcome.value(readings.by_answer(reads, recipient), *ROLES[directions.to(recipient)])


def _leading(
    scores: xr.DataArray, region: str, units: Units, items: list[Item], scorer: Scorer
) -> dict[str, xr.DataArray]:
    """For the units of largest score: their activations, the tokens that excite them, and those that they promote."""
    from patchstudy.traces.gradients.units import promoted

    order = np.argsort(-abs(scores.values), kind="stable")[:_LEADING]
    names = [name for name, score in zip(scores["unit"].values[order], scores.values[order], strict=True) if score]
    coords = {"leading": np.array(names, object), "condition": list(items[0].tokens)}
    activation = xr.DataArray(np.zeros((len(names), len(items[0].tokens))), coords)
    exciting, promoting = (dict.fromkeys(names, "") for _ in range(2))

    def spelled(tokens: list[int]) -> str:
        return " ".join(repr(scorer.checkpoint.tokenizer.decode([token])) for token in tokens)

    for place in units.places:
        ours = {name: index for name in names for block, index in [unit_names.parse(name)] if block == place}
        if not ours:
            continue
        highest: dict[int, np.ndarray] = {}  # by token
        site = replace(place, units=tuple(ours.values()))
        for condition, tokens, states in captured(scorer.engine, items, site, region):
            activation.loc[list(ours), condition] += states.mean(axis=0) / len(items)
            for index, row in zip(tokens.at(region), states, strict=True):
                token = tokens.prompt.tokens[index]
                highest[token] = np.maximum(highest.get(token, row), row)
        for column, (name, index) in enumerate(ours.items()):
            excited = sorted((-row[column], token) for token, row in highest.items() if row[column] > 0)
            exciting[name] = spelled([token for _, token in excited[:_TOKENS]])
            promoting[name] = spelled(promoted(scorer.engine, replace(place, units=(index,)), _TOKENS))

    def texts(by_name: dict[str, str], long_name: str) -> xr.DataArray:
        return labelled(xr.DataArray(np.array([*by_name.values()], object), {"leading": coords["leading"]}), long_name)

    return {
        "activation": labelled(activation, "mean activation over the region's tokens and the pairs"),
        "exciting_tokens": texts(exciting, "the development tokens at which it was most active"),
        "promoted_tokens": texts(promoting, "the tokens whose logits its output raises most, by the logit lens"),
    }
