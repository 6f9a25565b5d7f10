"""The `patchstudy` command. Each subcommand only declares its flags, which go to one function of the Python API."""

import atexit
import gc
import os
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import Refusal
from . import chain
from .arguments import (
    AnyRun,
    Chat,
    Command,
    ComparisonFolder,
    Construction,
    Demonstrations,
    Facts,
    Families,
    FitOn,
    GatedRun,
    Ladder,
    Latest,
    Models,
    NewRun,
    Pairs,
    Rank,
    Seed,
    Sites,
    StudyFile,
    Subspace,
    Text,
    Wordings,
    calls,
)

app = typer.Typer(
    help="Preregistered activation-patching studies on language models.",
    epilog="Commands joined by --then work on one run, in one process, and stop at the first that fails.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
command = partial(app.command, cls=Command)
LATEST, COMPARISON = Path("runs/latest"), Path("comparison")


class BuiltIn(StrEnum):
    v4 = "v4"
    address = "address"
    pairs = "pairs"
    agreement = "agreement"
    ioi = "ioi"


class Component(StrEnum):
    residual = "residual"
    attention = "attention"
    mlp = "mlp"
    head = "head"


class FigureFormat(StrEnum):
    pdf = "pdf"
    svg = "svg"


@command()
@calls("check")
def check(
    run: Annotated[Path | None, Option(help="Check this run's frozen study.")] = None,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
    facts: Facts = None,
    wordings: Wordings = None,
    pairs: Pairs = None,
    construction: Construction = None,
    chat: Chat = None,
    text: Text = None,
    **options: Any,
) -> None:
    """Show the prompts, their alignment, the memory needed and the stamp to expect, without weights."""


@command()
@calls("register")
def register(
    run: NewRun = None,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
    pairs: Pairs = None,
    construction: Construction = None,
    chat: Chat = None,
    text: Text = None,
    latest: Latest = False,
    **options: Any,
) -> None:
    """Freeze a study with no inference, and write its preregistration.md."""


@command()
@calls("dev_gate")
def dev_gate(
    run: NewRun = None,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
    pairs: Pairs = None,
    construction: Construction = None,
    chat: Chat = None,
    text: Text = None,
    latest: Latest = False,
    **options: Any,
) -> None:
    """Freeze a study, and gate each model on its development families."""


@command()
@calls("confirm")
def confirm(
    run: GatedRun = None,
    site: Sites = None,
    subspace: Subspace = None,
    rank: Rank = None,
    fit_on: FitOn = None,
    seed: Seed = None,
    fit_only: Annotated[bool, Option("--fit-only", help="Stop once the subspace is saved and hashed.")] = False,
    model: Ladder = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
    pairs: Pairs = None,
    **options: Any,
) -> None:
    """Patch the confirmation families, after a passed gate.

    The model, study and materials come from the gate's record. Any given here must be the same.
    """


@command()
@calls("explore")
def explore(
    run: GatedRun = None,
    site: Sites = None,
    subspace: Subspace = None,
    rank: Rank = None,
    fit_on: FitOn = None,
    seed: Seed = None,
    model: Ladder = None,
    study: StudyFile = None,
    **options: Any,
) -> None:
    """Patch the development families, whatever the gate said. Exploratory."""


@command("map")
@calls("map_sites")
def patch_map(
    run: GatedRun = None,
    region: Annotated[list[str] | None, Option(help="Repeatable. By default all; in V4, all after the gap.")] = None,
    component: Annotated[
        Component, Option(help="What to patch in each block.", case_sensitive=False)
    ] = Component.residual,
    controls: Annotated[bool, Option("--controls", help="Add the control patches.")] = False,
    subspace: Subspace = None,
    rank: Rank = None,
    fit_on: FitOn = None,
    seed: Seed = None,
    model: Ladder = None,
    study: StudyFile = None,
    **options: Any,
) -> None:
    """Patch the development families at every block and region. Exploratory."""


@command()
@calls("panel")
def panel(
    run: Annotated[Path | None, Option(help="The runs become RUN-1, RUN-2 and so on. By default, under runs/.")] = None,
    model: Models = None,
    study: StudyFile = None,
    families: Families = None,
    demonstrations: Demonstrations = None,
    pairs: Pairs = None,
    construction: Construction = None,
    chat: Chat = None,
    text: Text = None,
    map: Annotated[bool, Option("--map", help="Also map each model's blocks.")] = False,
    register_only: Annotated[bool, Option("--register-only", help="Stop before any inference.")] = False,
    out: ComparisonFolder = COMPARISON,
    **options: Any,
) -> None:
    """Run one study on several models: register, gate and confirm each, and compare them all."""


@command()
@calls("run_address")
def address(
    run: NewRun = None,
    model: Models = None,
    study: StudyFile = None,
    facts: Facts = None,
    wordings: Wordings = None,
    continent: Annotated[bool | None, Option("--continent", help="Add a third relation.")] = None,
    entity_splice: Annotated[bool | None, Option("--entity-splice", help="Also splice the entity's tokens.")] = None,
    latest: Latest = False,
    **options: Any,
) -> None:
    """Run ADDRESS-BUILD-1: transplants and readers at every block."""


@command()
@calls("run_surprisal")
def surprisal(
    run: NewRun = None,
    model: Models = None,
    items: Annotated[Path | None, Option(help="Plain text, a table, JSON lines or a SyntaxGym suite.")] = None,
    leading_space: Annotated[bool | None, Option("--leading-space", help="Put a space before each sentence.")] = None,
    bos: Annotated[bool | None, Option(help="Put the tokenizer's BOS before each sentence, as by default.")] = None,
    ambiguous: Annotated[str | None, Option(help="A suite's ambiguous condition.")] = None,
    unambiguous: Annotated[str | None, Option(help="A suite's unambiguous condition.")] = None,
    critical_region: Annotated[str | None, Option(help="A suite's disambiguating region, by number or name.")] = None,
    patch: Annotated[list[int] | None, Option(min=0, help="Patch this block's output. Repeatable.")] = None,
    map: Annotated[bool, Option("--map", help="Patch every block.")] = False,
    words_before: Annotated[
        list[int] | None, Option(min=1, help="The site, in words before the disambiguator: 1, or 1 and 2 for a map.")
    ] = None,
    lines: Annotated[bool | None, Option("--lines", help="The file is plain text, with a sentence to a line.")] = None,
    sentence_column: Annotated[list[str] | None, Option(help="A column of sentences. Repeatable.")] = None,
    word_column: Annotated[str | None, Option(help="The column of words, in a table with one to a row.")] = None,
    group_column: Annotated[list[str] | None, Option(help="A column that tells each word's text. Repeatable.")] = None,
    region_column: Annotated[list[str] | None, Option(help="A column that holds a region. Repeat, in order.")] = None,
    window: Annotated[int | None, Option(min=2, help="Tokens in a forward: the context, or at most 2048.")] = None,
    stride: Annotated[int | None, Option(min=1, help="Tokens between windows' starts: half of one.")] = None,
    text: Text = None,
    latest: Latest = False,
    **options: Any,
) -> None:
    """Score texts word by word on each model, with any garden-path costs, regions or accuracy."""


@command()
@calls("init")
def init(
    folder: Annotated[Path, Argument(help="A new folder.")],
    study: Annotated[BuiltIn, Option(help="The built-in study to copy.", case_sensitive=False)] = BuiltIn.v4,
) -> None:
    """Write an editable copy of a built-in study, with its materials."""


@command()
@calls("amend")
def amend(
    run: AnyRun,
    folder: Annotated[Path, Argument(help="A new folder for the amended study.")],
    reason: Annotated[str, Option(help="Why the study changes. It is shown with the results.")],
) -> None:
    """Fork a run's study for editing, keeping its lineage."""


@command()
@calls("report")
def report(
    run: AnyRun = LATEST,
    out: Annotated[Path | None, Option(help="A folder or an .html file. By default, the run folder.")] = None,
) -> None:
    """Write a run's report.html."""


@command()
@calls("audit")
def audit(run: AnyRun = LATEST) -> None:
    """Recompute a run from its raw scores, and check its hashes and order."""


@command()
@calls("export")
def export(
    run: AnyRun = LATEST,
    out: Annotated[Path | None, Option(help="By default, export/ in the run folder.")] = None,
    figures: Annotated[FigureFormat, Option(help="The figures' format.", case_sensitive=False)] = FigureFormat.pdf,
    column_width: Annotated[float, Option(min=2.8, max=20, help="Of one-column figures, in inches.")] = 3.25,
    text_width: Annotated[float, Option(min=2.8, max=20, help="Of two-column figures, in inches.")] = 6.75,
    bits: Annotated[bool, Option("--bits", help="Give the word table in bits.")] = False,
) -> None:
    """Write results.md and methods.md, tables as CSV, LaTeX and Markdown, and figures."""


@command()
@calls("compare")
def compare(
    runs: Annotated[list[Path], Argument(help="Run folders of one study.")], out: ComparisonFolder = COMPARISON
) -> None:
    """Set runs of one study side by side, across models or checkpoints."""


@command()
@calls("power")
def power(
    run: Annotated[Path | None, Argument(help="A pilot run.")] = None,
    values: Annotated[str | None, Option(help='A pilot\'s family values instead, as "0.2, 0.4, 0.1".')] = None,
    effect: Annotated[float | None, Option(help="The effect to detect, in nats. By default, the pilot's.")] = None,
    contrast: Annotated[str | None, Option(help="By default, each of the pilot's.")] = None,
    estimate: Annotated[str, Option(help="The pilot's estimate to use.")] = "cross",
    power: Annotated[float, Option(help="The chance of an interval that excludes zero.")] = 0.8,
    accuracy: Annotated[float | None, Option(help="Give the chance that such a model passes the gate.")] = None,
    families: Annotated[int | None, Option(min=1, help="Development families in that gate.")] = None,
) -> None:
    """Give the families needed for an effect, or the chance of passing the gate."""


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch makes a million objects, which full collections would scan again and again, and once more at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)
    run(sys.argv[1:])


def run(words: list[str]) -> None:
    """Run a command, or several joined by --then. It ends in SystemExit, as a typer application does."""
    *earlier, last = chain.steps(words) or [[]]
    if earlier:
        _check_chain([*earlier, last])
    shared = chain.Chain()
    for arguments in earlier:
        try:
            app(arguments, obj=shared)
        except SystemExit as end:
            if end.code:
                raise
    app(last, obj=shared)


def _check_chain(steps: list[list[str]]) -> None:
    """A mistake in the last command must not wait until the first has spent its families."""
    commands, parsed = typer.main.get_group(app).commands, []
    try:
        for name, *words in steps:
            if name not in commands:
                raise Refusal(f"There is no command {name!r}. Choose from: {', '.join(commands)}.")
            parsed.append((name, commands[name].make_context(name, words).params))
        chain.require_runs(parsed)
    except typer.Exit as end:
        sys.exit(end.exit_code)
    except Refusal as refusal:
        sys.exit(f"patchstudy: {refusal}")
    except typer.TyperException as error:
        sys.exit(f"patchstudy: {name}: {error.format_message()}")
