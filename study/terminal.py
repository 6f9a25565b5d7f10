"""Results go to standard output and progress to standard error. Users' text is never read as markup."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from patchstudy.analysis import sections
from patchstudy.analysis.results import describe
from patchstudy.analysis.runs import Run


def _text(text: str, style: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text), style)


def note(text: str) -> None:
    Console(stderr=True).print(_text(text, "dim"), soft_wrap=True)


def show(parts: Iterable[sections.Part]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160)
    for part in parts:
        if isinstance(part, sections.Table):
            console.print(_text(f"\n{part.caption}", "bold"), soft_wrap=True)
            console.print(_table(part))
        elif isinstance(part, sections.Heading):
            console.print(_text(f"\n{part.text}", "bold underline"), soft_wrap=True)
        elif isinstance(part, sections.Notice):
            console.print(_text(part.text, "yellow"), soft_wrap=True)
        elif isinstance(part, str):
            console.print(_text(part), soft_wrap=True)


def _table(part: sections.Table) -> Table:
    table = Table(box=box.SQUARE)
    for name, number in zip(part.header, part.numeric, strict=True):
        table.add_column(_text(name), justify="right" if number else "left", overflow="fold")
    rows = part.rows
    grouped = len({row[0] for row in rows}) < len(rows)
    for index, row in enumerate(rows):
        last_of_group = index + 1 < len(rows) and rows[index + 1][0] != row[0]
        table.add_row(*map(_text, row), end_section=grouped and last_of_group)
    return table


def show_result(run: Run, stage: str, next_steps: Iterable[str] = ()) -> None:
    show([*describe(run[stage], full=False), f"\nSaved in {relative(run.path / f'{stage}.nc')}", "Next:"])
    show(f"  {line}" for line in (*next_steps, f"patchstudy report {quoted(run.path)}"))


def relative(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def quoted(path: Path) -> str:
    return shlex.quote(str(relative(path)))


@contextmanager
def progress(label: str, total: int, done: int) -> Iterator[Callable[[int], Any]]:
    if done:
        note(f"{label}: {done} of {total} were already saved")
    if sys.stderr.isatty():
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return

    def log(count: int) -> None:
        nonlocal done
        done += count
        note(f"{label}: {done}/{total}")

    yield log
