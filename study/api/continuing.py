"""The commands that patch a run after its gate. Each imports its work when called, to keep `--help` quick."""

from typing import TYPE_CHECKING, Any

from . import option

if TYPE_CHECKING:
    from patchstudy.analysis import Run


@option.takes(option.PATCH, option.CIRCUIT, option.MATERIALS)
def confirm(
    run: option.GatedRun = None,
    *,
    site: option.Sites = None,
    circuit: option.Circuit = None,
    steps: option.Steps = None,
    fit_only: option.FitOnly = False,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Patch the confirmation families, after a passed gate.

    The model, study and materials come from the gate's record. Any given here must be the same.

    Returns the run.
    """
    from ..record.stages import gated
    from . import arguments, lookup

    flags = arguments.test_flags(options, site, circuit, steps)
    return gated.confirm(lookup.reopen(arguments.gated_request(run, model, study, options)), flags, fit_only)


@option.takes(option.PATCH, option.CIRCUIT)
def explore(
    run: option.GatedRun = None,
    *,
    site: option.Sites = None,
    circuit: option.Circuit = None,
    steps: option.Steps = None,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Patch the development families, whatever the gate said. Exploratory.

    Returns the run.
    """
    from ..record.stages import gated
    from . import arguments, lookup

    flags = arguments.test_flags(options, site, circuit, steps)
    return gated.explore(lookup.reopen(arguments.request(run, model, study, options)), flags)


@option.takes(option.PATCH)
def map_sites(
    run: option.GatedRun = None,
    *,
    region: option.Regions = None,
    tokens: option.Tokens = False,
    window: option.Blocks = None,
    screen: option.Screen = None,
    component: option.Component = "residual",
    controls: option.Controls = False,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Patch the development families at every block and region. Exploratory.

    Returns the run. The map is `run.map`.
    """
    from patchstudy.analysis.spec.sites import BLOCK_PATTERNS, Sweep
    from patchstudy.analysis.spec.values import several

    from ..record.stages import gated
    from . import arguments, lookup

    flags = arguments.test_flags(options)
    opened = lookup.reopen(arguments.request(run, model, study, options))
    swept = BLOCK_PATTERNS if component == "pattern" and window else component
    asked = Sweep(several(region), swept, controls, tokens, window or 1, screen)
    return gated.map_sites(opened, flags, asked)


def find_circuit(
    run: option.GatedRun = None,
    *,
    of: option.Of = None,
    region: option.UnitRegion = None,
    edit: option.Replacement = None,
    dictionary: option.Dictionary = None,
    steps: option.Steps = None,
    outcome: option.Margin = None,
    direction: option.Direction = None,
    model: option.Ladder = None,
    study: option.StudyFile = None,
    **options: Any,
) -> "Run":
    """Score every edge or unit on the development families, and measure circuits of the largest. Exploratory.

    Returns the run. The scores and the faithfulness curve are `run.circuit`.
    """
    from ..record.stages import gated
    from . import arguments, lookup

    opened = lookup.reopen(arguments.request(run, model, study, options))
    search = {"of": of, "region": region, "edit": edit, "dictionary": dictionary, "steps": steps, "outcome": outcome}
    search = {key: value for key, value in search.items() if value}
    return gated.find_circuit(opened, arguments.test_flags({"direction": direction}), search)
