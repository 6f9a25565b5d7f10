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
    """Users' text is never read as markup, or as a terminal's control codes."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text), style)


def note(text: str) -> None:
    Console(stderr=True).print(inert(text, "dim"), soft_wrap=True)


@contextmanager
def bar(title: str, total: int) -> Iterator[Callable[[int], Any]]:
    console = Console(stderr=True)
    if sys.stderr.isatty() and not console.is_jupyter:
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console) as live:
            task = live.add_task(title, total=total)
            yield lambda count: live.advance(task, count)
        return
    show, done = _notebook_bar(title, total) if console.is_jupyter else lambda done: note(f"{title}: {done}/{total}"), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if done * _MOST_STEPS // total > (done - count) * _MOST_STEPS // total:
            show(done)

    yield advance


def _notebook_bar(title: str, total: int) -> Callable[[int], None]:
    """Plain HTML, since rich's bar would need ipywidgets."""
    from IPython.display import HTML, display

    def drawn(done: int) -> HTML:
        return HTML(f'<progress value="{done}" max="{total}"></progress> {html.escape(title)}: {done}/{total}')

    shown = display(drawn(0), display_id=True)
    return lambda done: shown.update(drawn(done))
