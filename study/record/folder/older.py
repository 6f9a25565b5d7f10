"""What to tell the reader of a run that keeps the rules of an older format, where today's would read it otherwise."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from patchstudy.analysis import ResultError
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.formats import TODAY
from patchstudy.analysis.runs.history import Started
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.files import TextFile

from ..kind import D, Kind
from . import changes, paths
from .run_folder import RunFolder


def text_warnings(kind: Kind[D], folder: RunFolder) -> list[Deviation]:
    """Warn of each material from which a new run would read other text than this one does."""
    if folder.registration.rules == TODAY:
        return []
    files = _as_read_today(kind, folder)
    frozen = kind.design(folder.frozen, folder.registration)
    try:
        today = kind.design(files, folder.registration)
        _, changed = changes.between(frozen, today)
        _read_attachments(kind, today, folder)
    except Refusal:
        changed = ["materials"]
    return [
        warning(
            f"this run keeps the text that it was frozen with, and today's rule would read its {name} otherwise. "
            "To see how, and to score them so, start a new run with the same files"
        )
        for name in changed
    ]


def _as_read_today(kind: Kind[D], folder: RunFolder) -> dict[str, TextFile]:
    """The frozen files under today's rules. A workbook that format 2 froze as CSV is read again, if it can be found."""
    files = {name: replace(file, rules=TODAY) for name, file in folder.frozen.items()}
    for name, hint in folder.registration.origins.items() if not folder.registration.rules.has_text_rule else ():
        if hint.lower().endswith(".xlsx") and (workbook := paths.locate(hint, folder.path, Path.is_file)):
            with suppress(Refusal):
                files[name] = kind.file(name, workbook)
    return files


def _read_attachments(kind: Kind[D], design: D, folder: RunFolder) -> None:
    """Read by today's rules the files that its tests were given, such as circuits. Raises Refusal as they do."""
    for event in folder.events.of(Started):
        if kind.gated and event.request and event.stage.startswith(("confirmation", "exploration")):
            kind.gated.as_requested(design, event.request, folder.attachment)


def of_result(kind: Kind[D], folder: RunFolder, name: str) -> list[Deviation]:
    """Say how today's rules would change one result."""
    if folder.registration.rules == TODAY:
        return []
    return list(kind.reading_today(folder.design(kind), folder[name]))


def for_a_report(kind: Kind[D], folder: RunFolder) -> list[Deviation]:
    """What a report adds for an older run: any warnings about its text, and today's reading of its results."""
    try:
        return text_warnings(kind, folder) + [line for name in folder.results for line in of_result(kind, folder, name)]
    except (Refusal, ResultError):  # it is damaged, which the report says
        return []
