"""The stages that follow a gate."""

from __future__ import annotations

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


def confirm(run: Opened[D]) -> Run:
    (gated, model), here = _after_gate(run), quoted(run.folder.path)
    if not run.folder.events.of(Published, "development")[-1].passed:
        raise Refusal(
            f"No model has passed the gate in {here} ({model.name} failed), so the confirmation families stay unseen. "
            f"Run `patchstudy explore --run {here}` (make explore), or gate another model."
        )
    return drive(run, gated.confirmation, model)


def explore(run: Opened[D]) -> Run:
    gated, model = _after_gate(run)
    return drive(run, gated.exploration, model)


def map_sites(run: Opened[D], **flags: Any) -> Run:
    gated, model = _after_gate(run)
    return drive(run, gated.map(run.design, **flags), model)
