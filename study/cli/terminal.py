"""Results in a terminal, with the commands that may follow. They go to standard output."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from patchstudy.analysis import Run, columns
from patchstudy.analysis.results import describe
from patchstudy.analysis.runs.run import PREREGISTRATION
from patchstudy.analysis.wording import parts as sections

from ..api.calls import Findings
from ..progress import inert
from ..record.folder.paths import quoted, relative


def show(parts: Iterable[sections.Part]) -> None:
    """Print text, headings, notices and tables. Any other part, such as a figure, is left out."""
    console = Console(width=None if sys.stdout.isatty() else 160)
    for part in parts:
        if isinstance(part, sections.Table):
            console.print(inert(f"\n{part.caption}", "bold"), soft_wrap=True)
            console.print(_table(part))
        elif isinstance(part, sections.Heading):
            console.print(inert(f"\n{part.text}", "bold underline"), soft_wrap=True)
        elif isinstance(part, sections.Notice):
            console.print(inert(part.text, "yellow"), soft_wrap=True)
        elif isinstance(part, str):
            console.print(inert(part), soft_wrap=True)


def _table(part: sections.Table) -> Table:
    """Lay out a table. Where rows share their first cell, a rule follows each such group."""
    table = Table(box=box.SQUARE)
    for name, number in zip(part.header, part.numeric, strict=True):
        table.add_column(inert(name), justify="right" if number else "left", overflow="fold")
    rows = part.rows
    grouped = len({row[0] for row in rows}) < len(rows)
    for index, row in enumerate(rows):
        last_of_group = index + 1 < len(rows) and rows[index + 1][0] != row[0]
        table.add_row(*map(inert, row), end_section=grouped and last_of_group)
    return table


def show_outcome(outcome: Run | Findings | Path | list[Path] | list[Run], command: str) -> None:
    """Print whatever a function of the API gave."""
    if isinstance(outcome, Run) and command == "register":
        _show_registered(outcome)
    elif isinstance(outcome, Run):
        _show_result(outcome)
    elif isinstance(outcome, Findings):
        show(outcome.parts)
    elif isinstance(outcome, list):
        for each in outcome:
            show([f"{relative(each.path)}: {each.state}" if isinstance(each, Run) else str(each)])
    elif outcome.is_dir():
        _show_study(outcome)
    else:
        show([f"Wrote {relative(outcome.resolve())}"])


def _show_registered(run: Run) -> None:
    """Print where the preregistration is, and what to do with it."""
    assert run.preregistration
    show([f"Registered on {run.preregistration.time}: {relative(run.path / PREREGISTRATION)}", str(run.outlook)])
    show(
        [
            "Deposit that file with a registry, and do not edit it. Next:",
            f"  patchstudy dev-gate --run {quoted(run.path)}",
        ]
    )


def _show_result(run: Run) -> None:
    """Print a summary of the run's current result, and the commands that may follow."""
    name = str(run.current)
    show(describe(columns.prefixed(run[name]), full=False))
    if run.outlook:
        show([f"\n{run.outlook}"])
    show([f"\nSaved in {relative(run.path / f'{name}.nc')}", "Next:"])
    steps = [*_next_steps(run, name), f"patchstudy report {quoted(run.path)}"]
    show(f"  {step}" for step in steps)


def _next_steps(run: Run, name: str) -> list[str]:
    """List the commands that make sense after the result of this name, each with what it does."""
    here = quoted(run.path)
    amend = f'patchstudy amend {here} my-study --reason "..."'
    is_pairs = run.registration.kind == "pairs"
    sweep = f"patchstudy map --run {here}  (make map): patch the development families at every block and region"
    match name.split("-")[0]:
        case "development" | "map" | "exploration" if is_pairs and "gate passed" in run.state:
            steps = []
            if "map" not in name:
                steps.append(sweep)
            if "confirmation" not in run.results:
                steps.append(f"patchstudy confirm --run {here} [--site SITE]...: run the confirmation families, once")
            return steps
        case "development" if is_pairs:
            return [
                sweep,
                f"{amend}: change the pairs, and keep the lineage",
                "patchstudy dev-gate --model ID ...: try another model",
            ]
        case "development" if run[name]["passed"][-1]:
            return [f"patchstudy confirm --run {here}  (make confirm): run the confirmation families, once"]
        case "development":
            return [
                f"patchstudy explore --run {here}  (make explore): patch the development families, as exploratory",
                f"{amend}: change the study, and keep its lineage",
                "patchstudy dev-gate --model ID  (make dev-gate MODEL=ID): try another model",
            ]
        case "circuit":
            return [f"patchstudy confirm --run {here} --circuit EDGES: test the circuit of so many edges, once"]
        case "subspace" | "means":
            return [f"patchstudy confirm --run {here} ...: test it, with the same flags but for --fit-only"]
        case "surprisal":
            return [f"patchstudy export {here}: write surprisal-words.csv, with a row for each word"]
        case "exploration":
            return [f"patchstudy map --run {here}: the same, at every block and region"]
        case "map" if not is_pairs:
            return [f"{amend}: freeze a site in [site]"]
    return []


def _show_study(folder: Path) -> None:
    """Print the files of a new study, and the commands that run it."""
    names = sorted(path.name for path in folder.iterdir())
    commands = ["address"] if "facts.csv" in names else ["check", "register"]
    steps = [f"  patchstudy {command} --study {quoted(folder)} --model ID" for command in commands]
    if "register" in commands:
        steps.append("To go on with no preregistration, give dev-gate the same flags.")
    show([f"Wrote {', '.join(names)} in {folder}. Edit the study and its materials, then:", *steps])
