"""The stages that follow a gate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from patchstudy.analysis import Run
from patchstudy.analysis.runs.history import Published
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.subspace import Flags
from patchstudy.study.measure.models import Model

from ..folder.opened import Opened
from ..folder.paths import quoted
from ..kind import D, Gated
from .driver import drive, fit


def _after_gate(run: Opened[D]) -> tuple[Gated[D], Model]:
    """What the run's kind adds for its gate, and the last model whose gate finished. Refuses a run with neither."""
    if not run.kind.gated:
        raise Refusal(f"{run.folder.path} holds a run of another kind ({run.kind.name}), which has no gate.")
    return run.kind.gated, run.last_gated


def _choose(run: Opened[D], gated: Gated[D], design: D, sites: Sequence[str], subspace: Flags) -> Opened[D]:
    """The run with this design, changed by any sites and subspace flags that the command was given."""
    if sites and not gated.at_sites:
        raise Refusal("This study's site stands in its study file. Leave out --site; to change it, amend the study.")
    design = gated.at_sites(design, sites) if sites and gated.at_sites else design
    return replace(run, design=gated.with_subspace(design, subspace))


def _as_written(run: Opened[D]) -> D:
    """The design as it was frozen, without the sites and the subspace that a confirmation has chosen since."""
    return run.kind.design(run.files, run.registration)


def confirm(run: Opened[D], sites: Sequence[str], subspace: Flags, fit_only: bool = False) -> Run:
    """Score the confirmation families on the model that passed the gate. With `fit_only`, only fit the subspace."""
    gated, model = _after_gate(run)
    here = quoted(run.folder.path)
    if not run.folder.events.of(Published, "development")[-1].passed:
        raise Refusal(
            f"No model has passed the gate in {here} ({model.name} failed), so the confirmation families stay unseen. "
            f"Run `patchstudy explore --run {here}` (make explore), or gate another model."
        )
    run = _choose(run, gated, run.design, sites, subspace)
    _require_as_registered(run, gated)
    stage = gated.confirmation(run.design)
    if fit_only and not stage.fit:
        raise Refusal("--fit-only is for a subspace. Add --subspace mean or --subspace das.")
    return fit(run, stage, model) if fit_only else drive(run, stage, model)


def _require_as_registered(run: Opened[D], gated: Gated[D]) -> None:
    """Refuse a site or a subspace other than the one that the preregistration names.

    A confirmation that has started is frozen already, and goes on as it began.
    """
    if not run.folder.preregistration or run.folder.chosen:
        return
    if planned := [each.planned for each in gated.unplanned(run.design) if each.planned]:
        amend = f'patchstudy amend {quoted(run.path)} my-study --reason "..."'
        raise Refusal(
            f"The preregistration names {', with '.join(planned)}, and `confirm` cannot override that. "
            f"Leave out --site and the subspace's flags or, to test something else, run: {amend}"
        )


def explore(run: Opened[D], sites: Sequence[str], subspace: Flags) -> Run:
    """Patch the development families at these sites, or else at the confirmation's or the study file's."""
    gated, model = _after_gate(run)
    run = _choose(run, gated, _as_written(run), sites or run.folder.chosen.get("sites", []), subspace)
    return drive(run, gated.exploration(run.design), model)


def map_sites(run: Opened[D], subspace: Flags, **flags: Any) -> Run:
    """Patch the development families at each site in turn.

    A study file's subspace is for its sites, so a map has one only if it is asked for.
    """
    gated, model = _after_gate(run)
    run = _choose(run, gated, _as_written(run), (), {"method": "none", **subspace})
    return drive(run, gated.map(run.design, **flags), model)
