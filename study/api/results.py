"""The commands that read runs, and need no model. Each imports its work when called, to keep `--help` quick."""

from pathlib import Path
from typing import TYPE_CHECKING

from . import option

if TYPE_CHECKING:
    from .calls import Findings


def report(run: option.AnyRun = option.LATEST, *, out: option.ReportPlace = None) -> Path:
    """Write a run's report.html.

    Returns the page's path.
    """
    from ..kinds import kind_of
    from ..record.folder import older
    from . import arguments, lookup, outputs

    folder = lookup.folder(run)
    kind = kind_of(folder)
    out = folder.path if out is None else arguments.path(out)
    return outputs.report(folder, out, folder.problems(kind), older.for_a_report(kind, folder))


def audit(run: option.AnyRun = option.LATEST) -> "Findings":
    """Recompute a run from its raw scores, and check its hashes and order.

    Returns the text, to print. Raises Refusal if anything is amiss.
    """
    from ..kinds import kind_of
    from ..record.stages import audit as auditing
    from . import calls, lookup

    folder = lookup.folder(run)
    return calls.Findings(auditing.audit(kind_of(folder), folder))


def export(
    run: option.AnyRun = option.LATEST,
    *,
    out: option.ExportFolder = None,
    figures: option.FigureFormat = "pdf",
    column_width: option.ColumnWidth = option.ONE_COLUMN,
    text_width: option.TextWidth = option.TWO_COLUMNS,
    bits: option.Bits = False,
) -> list[Path]:
    """Write results.md and methods.md, tables as CSV, LaTeX and Markdown, and figures.

    Returns their paths.
    """
    from ..kinds import kind_of
    from ..record.folder import older
    from . import arguments, lookup, outputs

    folder = lookup.folder(run)
    out = arguments.path(out) if out else folder.path / "export"
    kind = kind_of(folder)
    damage = folder.problems(kind)
    outdated = older.for_a_report(kind, folder)
    return outputs.export(folder, out, figures, (column_width, text_width), damage, outdated, bits)


def compare(runs: option.RunsToCompare, *, out: option.ComparisonFolder = option.COMPARISON) -> Path:
    """Set runs of one study side by side, across models or checkpoints.

    Returns the path of report.html, which is in `out` with combined.nc and the figures.
    """
    from ..kinds import kind_of
    from ..record.stages import panel as panels
    from . import arguments, lookup, outputs

    by_path = {}  # so that a run that is named twice counts once
    for run in runs:
        folder = lookup.folder(run)
        by_path[folder.path.resolve()] = folder
    folders = list(by_path.values())
    panels.require_comparable(folders, kind_of)
    return outputs.compare(folders, outputs.for_comparison(arguments.path(out)))


def power(
    run: option.PilotRun = None,
    *,
    values: option.PilotValues = None,
    effect: option.Effect = None,
    contrast: option.Contrast = None,
    estimate: option.Estimate = "cross",
    power: option.Power = 0.8,
    hypotheses: option.Hypotheses = None,
    accuracy: option.Accuracy = None,
    families: option.GateFamilies = None,
) -> "Findings":
    """Give the families needed for an effect, or the chance of passing the gate.

    Returns the text, to print. The families needed come from a pilot run, or from its `values`.
    """
    from patchstudy.analysis import Run

    from . import arguments, calls, pilots

    pilot = None if run is None else Run(arguments.path(run))
    lines = []
    if accuracy is not None:
        lines.append(pilots.gate_chance(pilot, accuracy, families))
    if accuracy is None or values is not None or effect is not None:
        lines += pilots.families_needed(pilot, values, contrast, estimate, effect, power, hypotheses)
    return calls.Findings(lines)
