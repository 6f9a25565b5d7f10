"""Collect the scores of the passes that a test's patches are measured against."""

from __future__ import annotations

import xarray as xr

from patchstudy.analysis.pairs import directions, values
from patchstudy.analysis.pairs.tasks import FACT
from patchstudy.traces.job.scores import Score

from ...measure.cells import Cells
from ..datasets import BASELINE, baseline_grid, grid
from ..prompts import Item
from . import readings
from .queries import Patches, by_answer, margins


class Baselines:
    """Takes each job's scores as it ends. With `only_odds` they may lack the answers' log probabilities."""

    def __init__(self, patches: Patches, items: list[Item], only_odds: bool) -> None:
        design = patches.design
        self.patches = patches
        self.only_odds = only_odds
        self.has_raw_margins = only_odds or design.task is FACT  # which cannot be computed from what else is stored
        self.logp, self.unedited_logp = baseline_grid(design, items), baseline_grid(design, items)
        self.margin = grid(items, condition=design.conditions)
        self.value, self.reference = (grid(items, direction=design.directions) for _ in range(2))

    def fill(self, scores: Cells[Score]) -> None:
        patches = self.patches
        baselines = unedited = scores.having("condition")
        if patches.has_unedited_queries:
            unedited = Cells(
                (labels | {"condition": labels["unedited"]}, each) for labels, each in scores.having("unedited")
            )
        if self.has_raw_margins:
            self.margin.fill(margins(unedited))
        if not self.only_odds:
            self.logp.fill(by_answer(baselines))
            self.unedited_logp.fill(by_answer(unedited))
        if not patches.stores_values:
            return
        for recipient in patches.design.recipients:
            direction = directions.to(recipient)
            for values_grid, cells, condition in (
                (self.value, baselines.where("condition", recipient), recipient),
                (self.reference, scores.where("reference", recipient), patches.reference_condition(recipient)),
            ):
                values_grid.fill(
                    Cells(
                        (
                            labels | {"direction": direction},
                            readings.value(patches.outcome, score, direction, condition),
                        )
                        for labels, score in cells
                    )
                )

    def variables(self) -> dict[str, xr.DataArray]:
        """Those of the result that hold these scores."""
        patches, units = self.patches, self.patches.outcome.units
        found = {}
        if self.has_raw_margins:
            found["margin"] = self.margin.array(patches.design.task.margin, "nats")
        if not self.only_odds:
            given = ", with the given edits in force" if patches.test.given else ""
            found["baseline_logp"] = self.logp.array(BASELINE + given, "nats")
            if patches.test.given:
                found["unedited_logp"] = self.unedited_logp.array("log probability of the answer, with no edit", "nats")
        if patches.stores_values:
            found["baseline_value"] = self.value.array(values.BASELINE_VALUE, units)
        if patches.has_reference_queries:
            found["reference_value"] = self.reference.array(values.REFERENCE_VALUE, units)
        return found
