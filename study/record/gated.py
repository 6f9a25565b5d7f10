"""The stages that follow a gate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from patchstudy.analysis import Run
from patchstudy.analysis.history import Published

from ..errors import Refusal
from ..measure.models import Model
from .driver import drive
from .kind import D, Gated
from .paths import quoted
from .start import Opened


def _after_gate(run: Opened[D]) -> tuple[Gated[D], Model]:
    """With the last model whose gate finished."""
    if not run.kind.gated:
        raise Refusal(f"{run.folder.path} holds a run of another kind ({run.kind.name}), which has no gate.")
    return run.kind.gated, run.last_gated


def _at_sites(run: Opened[D], gated: Gated[D], sites: Sequence[str]) -> Opened[D]:
    if not sites:
        return run
    if not gated.at_sites:
        raise Refusal("This study's site stands in its study file. Leave out --site; to change it, amend the study.")
    return replace(run, design=gated.at_sites(run.design, sites))


def confirm(run: Opened[D], sites: Sequence[str]) -> Run:
    (gated, model), here = _after_gate(run), quoted(run.folder.path)
    if not run.folder.events.of(Published, "development")[-1].passed:
        raise Refusal(
            f"No model has passed the gate in {here} ({model.name} failed), so the confirmation families stay unseen. "
            f"Run `patchstudy explore --run {here}` (make explore), or gate another model."
        )
    run = _at_sites(run, gated, sites)
    return drive(run, gated.confirmation(run.design), model)


def explore(run: Opened[D], sites: Sequence[str]) -> Run:
    gated, model = _after_gate(run)
    run = _at_sites(run, gated, sites)
    return drive(run, gated.exploration(run.design), model)


def map_sites(run: Opened[D], **flags: Any) -> Run:
    gated, model = _after_gate(run)
    return drive(run, gated.map(run.design, **flags), model)
