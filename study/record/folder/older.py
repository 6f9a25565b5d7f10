"""What to tell the reader of a run that keeps the rules of format 1 or 2, where today's would read it otherwise."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from patchstudy.analysis import ResultError
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.runs.registration import FORMAT_VERSION
from patchstudy.study.errors import Refusal

from ..kind import D, Kind
from . import changes, paths
from .run_folder import RunFolder


def text_warnings(kind: Kind[D], folder: RunFolder) -> list[Deviation]:
    """A warning, if a new run would read other text from this one's files."""
    if folder.registration.format_version >= 3:
        return []
    files = {name: replace(file, format_version=FORMAT_VERSION) for name, file in folder.frozen.items()}
    for name, hint in folder.registration.origins.items():
        if hint.lower().endswith(".xlsx") and (workbook := paths.locate(hint, folder.path, Path.is_file)):
            with suppress(Refusal):
                files[name] = kind.file(name, workbook)
    frozen = kind.design(folder.frozen, folder.registration)
    try:
        changed = changes.between(frozen, kind.design(files, folder.registration))[1]
    except Refusal:
        changed = ["materials"]
    return [
        warning(
            f"this run keeps the text that it was frozen with, and today's rule would read its {name} otherwise. "
            "To see how, and to score them so, start a new run with the same files"
        )
        for name in changed
    ]


def for_a_report(kind: Kind[D], folder: RunFolder) -> list[Deviation]:
    """That warning, and today's reading of the confirmation's scores."""
    try:
        lines = text_warnings(kind, folder)
        if folder.registration.format_version < 3 and kind.gated and "confirmation" in folder.results:
            lines += kind.gated.reading_today(folder.design(kind), folder["confirmation"])
    except (Refusal, ResultError):  # it is damaged, which the report says
        return []
    return lines
