"""The `patchstudy` command. Each subcommand imports what it needs, so that --help stays quick."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from .arguments import (
    AnyRun,
    Demonstrations,
    Families,
    GatedRun,
    Ladder,
    Latest,
    NewRun,
    OneModel,
    StudyFile,
    explained,
    runs_a_model,
)
from .errors import Refusal
from .options import Options

if TYPE_CHECKING:
    from .start import Request

app = typer.Typer(
    help="Preregistered activation-patching studies on language models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
LATEST = Path("runs/latest")


class BuiltIn(StrEnum):
    v4 = "v4"
    address = "address"


class FigureFormat(StrEnum):
    pdf = "pdf"
    svg = "svg"


def _v4(
    options: Options,
    run: Path | None,
    model: list[str] | None,
    study: Path | None,
    families: Path | None = None,
    demonstrations: Path | None = None,
    latest: bool = False,
) -> "Request":
    from .start import Request

    files = {"families.csv": families, "demonstrations.txt": demonstrations}
    return Request(run, model or (), study, files, options=options, latest=latest)


@app.command()
@explained
@runs_a_model
def check(
    options: Options,
    run: Annotated[Path | None, Option(help="Check this run's frozen study.")] = None,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
) -> None:
    """Show the prompts, their alignment and the memory needed, without weights."""
    from .v4.check import check

    check(_v4(options, run, model, study, families, demonstrations))


@app.command()
@explained
@runs_a_model
def dev_gate(
    options: Options,
    run: NewRun = None,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
    latest: Latest = False,
) -> None:
    """Freeze a study, and gate each model on its development families."""
    from .v4 import stages

    stages.dev_gate(_v4(options, run, model, study, families, demonstrations, latest))


@app.command()
@explained
@runs_a_model
def confirm(
    options: Options,
    run: GatedRun = None,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
) -> None:
    """Patch the confirmation families, after a passed gate.

    The model, study and materials come from the gate's record. Any given here must be the same.
    """
    from .v4 import stages

    stages.confirm(_v4(options, run, model, study, families, demonstrations))


@app.command()
@explained
@runs_a_model
def explore(options: Options, run: GatedRun = None, model: Ladder = None, study: StudyFile = None) -> None:
    """Patch the development families, whatever the gate said. Exploratory."""
    from .v4 import stages

    stages.explore(_v4(options, run, model, study))


@app.command("map")
@explained
@runs_a_model
def patch_map(
    options: Options,
    run: GatedRun = None,
    region: Annotated[list[str] | None, Option(help="Repeatable. By default, every region after the gap.")] = None,
    controls: Annotated[bool, Option("--controls", help="Add identity, lexical and random patches.")] = False,
    model: Ladder = None,
    study: StudyFile = None,
) -> None:
    """Patch the development families at every block and region. Exploratory."""
    from .v4 import stages

    stages.patch_map(_v4(options, run, model, study), region or (), controls)


@app.command()
@explained
@runs_a_model
def address(
    options: Options,
    run: NewRun = None,
    model: OneModel = None,
    study: StudyFile = None,
    facts: Annotated[Path | None, Option(help="A CSV file of entities and their answers.")] = None,
    wordings: Annotated[Path | None, Option(help="A text file with one wording on each line.")] = None,
    continent: Annotated[bool, Option("--continent", help="Add a third relation.")] = False,
    entity_splice: Annotated[bool, Option("--entity-splice", help="Also splice the entity's tokens.")] = False,
    latest: Latest = False,
) -> None:
    """Run ADDRESS-BUILD-1: transplants and readers at every block."""
    from .address import stage
    from .start import Request

    files = {"facts.csv": facts, "wordings.txt": wordings}
    choices = {"continent": continent, "entity_splice": entity_splice}
    stage.address(Request(run, [model] if model else (), study, files, choices, options, latest))


@app.command()
@explained
@runs_a_model
def surprisal(
    options: Options,
    run: NewRun = None,
    model: OneModel = None,
    items: Annotated[Path | None, Option(help="A CSV file of pairs (ours or SAP's), or a SyntaxGym suite.")] = None,
    leading_space: Annotated[bool, Option("--leading-space", help="Put a space before each sentence.")] = False,
    bos: Annotated[bool, Option(help="Put the tokenizer's BOS before each sentence.")] = True,
    ambiguous: Annotated[str | None, Option(help="A suite's ambiguous condition.")] = None,
    unambiguous: Annotated[str | None, Option(help="A suite's unambiguous condition.")] = None,
    critical_region: Annotated[int | None, Option(help="The number of a suite's disambiguating region.")] = None,
    patch: Annotated[list[int] | None, Option(min=0, help="Patch this block's output. Repeatable.")] = None,
    every_layer: Annotated[bool, Option("--map", help="Patch every block.")] = False,
    words_before: Annotated[
        list[int] | None, Option(min=1, help="The site, in words before the disambiguator: 1, or 1 and 2 for a map.")
    ] = None,
    latest: Latest = False,
) -> None:
    """Score sentences word by word, and give the garden-path cost."""
    from .start import Request
    from .surprisal import stage

    choices = {
        "bos": bos,
        "leading_space": leading_space,
        "ambiguous": ambiguous,
        "unambiguous": unambiguous,
        "critical_region": critical_region,
    }
    request = Request(run, [model] if model else (), None, {"items": items}, choices, options, latest)
    stage.surprisal(request, patch or (), every_layer, words_before or ())


@app.command()
@explained
def init(
    folder: Annotated[Path, Argument(help="A new folder.")],
    study: Annotated[BuiltIn, Option(help="The built-in study to copy.", case_sensitive=False)] = BuiltIn.v4,
) -> None:
    """Write an editable copy of a built-in study, with its materials."""
    from . import outputs
    from .address.design import ADDRESS
    from .start import Request
    from .v4.design import V4

    files = (V4 if study == BuiltIn.v4 else ADDRESS).gather(Request())
    command = "dev-gate" if study == BuiltIn.v4 else "address"
    outputs.write_study(folder, {name: file.data for name, file in files.items()}, command)


@app.command()
@explained
def amend(
    run: AnyRun,
    folder: Annotated[Path, Argument(help="A new folder for the amended study.")],
    reason: Annotated[str, Option(help="Why the study changes. It is shown with the results.")],
) -> None:
    """Fork a run's study for editing, keeping its lineage."""
    from . import outputs
    from .v4 import lineage

    outputs.write_study(folder, lineage.fork(run, reason), "dev-gate")


@app.command()
@explained
def report(run: AnyRun = LATEST) -> None:
    """Write a run's report.html."""
    from . import outputs

    outputs.report(run)


@app.command()
@explained
def audit(run: AnyRun = LATEST) -> None:
    """Recompute a run from its raw scores, and check its hashes and order."""
    from .audit import audit

    audit(run)


@app.command()
@explained
def export(
    run: AnyRun = LATEST,
    out: Annotated[Path | None, Option(help="By default, export/ in the run folder.")] = None,
    figures: Annotated[FigureFormat, Option(help="The figures' format.", case_sensitive=False)] = FigureFormat.pdf,
) -> None:
    """Write tidy CSV, LaTeX and Markdown tables, and figures."""
    from . import outputs

    outputs.export(run, out, figures.value)


@app.command()
@explained
def power(
    run: Annotated[Path | None, Argument(help="A pilot run.")] = None,
    values: Annotated[str | None, Option(help='A pilot\'s family values instead, as "0.2, 0.4, 0.1".')] = None,
    effect: Annotated[float | None, Option(help="The effect to detect, in nats. By default, the pilot's.")] = None,
    contrast: Annotated[str | None, Option(help="By default, each of the pilot's.")] = None,
    estimate: Annotated[str, Option(help="The pilot's estimate to use.")] = "cross",
    level: Annotated[float, Option("--power", help="The chance of an interval that excludes zero.")] = 0.8,
    accuracy: Annotated[float | None, Option(help="Give the chance that such a model passes the gate.")] = None,
    families: Annotated[int | None, Option(min=1, help="Development families in that gate.")] = None,
) -> None:
    """Give the families needed for an effect, or the chance of passing the gate."""
    from . import outputs, terminal

    if accuracy is not None:
        terminal.show(outputs.gate_chance(run, accuracy, families))
    if accuracy is None or values or effect is not None:
        try:
            pilot = [float(value) for value in (values or "").replace(",", " ").split()]
        except ValueError:
            raise Refusal('--values must be numbers with decimal points, as in "0.2, 0.4, 0.1".') from None
        terminal.show(outputs.power(run, pilot, contrast, estimate, effect, level))


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app()
