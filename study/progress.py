"""All that the Python API prints: notes and progress bars, for a terminal, a log or a notebook."""

from __future__ import annotations

import html
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

# In a notebook, importing huggingface_hub asks for widgets that our own bar does not need.
warnings.filterwarnings("ignore", "IProgress not found")
_MOST_STEPS = 20  # that a log or a notebook shows


def inert(text: str, style: str = "") -> Text:
    """Make text safe to print: users' text is never read as markup, or as a terminal's control codes."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text), style)


def note(text: str) -> None:
    """Print a line of progress, to standard error."""
    Console(stderr=True).print(inert(text, "dim"), soft_wrap=True)


@contextmanager
def bar(title: str, total: int) -> Iterator[Callable[[int], Any]]:
    """Show progress towards `total`. Gives a function to call with each further count that is done."""
    console = Console(stderr=True)
    if console.is_jupyter:
        yield _in_steps(_notebook_bar(title, total), total)
    elif sys.stderr.isatty():
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console) as live:
            task = live.add_task(title, total=total)
            yield lambda count: live.advance(task, count)
    else:
        yield _in_steps(lambda done: note(f"{title}: {done}/{total}"), total)


def _in_steps(show: Callable[[int], None], total: int) -> Callable[[int], None]:
    """Make a function that adds up counts, and shows their sum each time that it reaches another step."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        last_step = done * _MOST_STEPS // total
        done += count
        if done * _MOST_STEPS // total > last_step:
            show(done)

    return advance


def _notebook_bar(title: str, total: int) -> Callable[[int], None]:
    """Display a bar, and give a function that redraws it. It is plain HTML, since rich's would need ipywidgets."""
    from IPython.display import HTML, display

    def drawn(done: int) -> HTML:
        return HTML(f'<progress value="{done}" max="{total}"></progress> {html.escape(title)}: {done}/{total}')

    shown = display(drawn(0), display_id=True)
    return lambda done: shown.update(drawn(done))
