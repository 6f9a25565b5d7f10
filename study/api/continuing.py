"""The commands that patch a run after its gate. Each imports its work when called, to keep `--help` quick."""

from typing import TYPE_CHECKING, Any

from . import option

if TYPE_CHECKING:
    from patchstudy.analysis import Run


def confirm(
    run: option.GatedRun = None,
    *,
    site: option.Sites = None,
    circuit: option.Circuit = None,
    steps: option.Steps = None,
    edit: option.Edit = None,
    dose: option.Dose = None,
    direction: option.Direction = None,
    to: option.To = None,
    subspace: option.Subspace = None,
    rank: option.Rank = None,
    fit_on: option.FitOn = None,
    seed: option.Seed = None,
    fit_only: option.FitOnly = False,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    families: option.Families = None,
    demonstrations: option.Demonstrations = None,
    pairs: option.Pairs = None,
    **options: Any,
) -> "Run":
    """Patch the confirmation families, after a passed gate.

    The model, study and materials come from the gate's record. Any given here must be the same.

    Returns the run.
    """
    from ..record.stages import gated
    from . import arguments, lookup

    files = arguments.gated_files(families, demonstrations, pairs)
    opened = lookup.reopen(arguments.request(run, model, study, options, files))
    flags = arguments.test_flags(
        site,
        circuit,
        steps=steps,
        edit=edit,
        dose=dose,
        direction=direction,
        to=to,
        subspace=subspace,
        rank=rank,
        fit_on=fit_on,
        seed=seed,
    )
    return gated.confirm(opened, flags, fit_only)


def explore(
    run: option.GatedRun = None,
    *,
    site: option.Sites = None,
    circuit: option.Circuit = None,
    steps: option.Steps = None,
    edit: option.Edit = None,
    dose: option.Dose = None,
    direction: option.Direction = None,
    to: option.To = None,
    subspace: option.Subspace = None,
    rank: option.Rank = None,
    fit_on: option.FitOn = None,
    seed: option.Seed = None,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Patch the development families, whatever the gate said. Exploratory.

    Returns the run.
    """
    from ..record.stages import gated
    from . import arguments, lookup

    opened = lookup.reopen(arguments.request(run, model, study, options))
    flags = arguments.test_flags(
        site,
        circuit,
        steps=steps,
        edit=edit,
        dose=dose,
        direction=direction,
        to=to,
        subspace=subspace,
        rank=rank,
        fit_on=fit_on,
        seed=seed,
    )
    return gated.explore(opened, flags)


def map_sites(
    run: option.GatedRun = None,
    *,
    region: option.Regions = None,
    tokens: option.Tokens = False,
    window: option.Blocks = 1,
    screen: option.Screen = None,
    component: option.Component = "residual",
    controls: option.Controls = False,
    edit: option.Edit = None,
    dose: option.Dose = None,
    direction: option.Direction = None,
    to: option.To = None,
    subspace: option.Subspace = None,
    rank: option.Rank = None,
    fit_on: option.FitOn = None,
    seed: option.Seed = None,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Patch the development families at every block and region. Exploratory.

    Returns the run. The map is `run.map`.
    """
    from patchstudy.analysis.spec.sites import Sweep
    from patchstudy.analysis.spec.values import several

    from ..record.stages import gated
    from . import arguments, lookup

    opened = lookup.reopen(arguments.request(run, model, study, options))
    flags = arguments.test_flags(
        edit=edit, dose=dose, direction=direction, to=to, subspace=subspace, rank=rank, fit_on=fit_on, seed=seed
    )
    asked = Sweep(several(region), component, controls, tokens, window, screen)
    return gated.map_sites(opened, flags, asked)


def find_circuit(
    run: option.GatedRun = None,
    *,
    steps: option.Steps = None,
    direction: option.Direction = None,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Score every edge on the development families, and measure the circuits of the largest. Exploratory.

    Returns the run. The scores and the faithfulness curve are `run.circuit`.
    """
    from ..record.stages import gated
    from . import arguments, lookup

    opened = lookup.reopen(arguments.request(run, model, study, options))
    return gated.find_circuit(opened, arguments.test_flags(direction=direction), steps)
