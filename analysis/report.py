"""One self-contained HTML page for a run in any state."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from .history import Disclosed
from .results import describe
from .runs import Run
from .sections import Heading, Notice, Part, Plot, Table


def render(run: Run, unrecorded: Sequence[str] = ()) -> str:
    template = (Path(__file__).parent / "report.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    chapters = [list(describe(run[name], full=True)) for name in run.results]
    for name, chapter in zip(run.results, chapters, strict=True):
        if name in run.superseded():
            chapter.insert(1, Notice("This is of an earlier model of the ladder, not of the last one gated."))
    return environment.from_string(template).render(
        run=run,
        warnings=list(_warnings(run, unrecorded)),
        chapters=[*chapters, list(_record(run))],
        kind=lambda part: type(part).__name__,
        png=_png,
        zip=zip,
    )


def _warnings(run: Run, unrecorded: Sequence[str]) -> Iterator[Part]:
    for name in unrecorded:
        yield Notice(f"{name}.nc is in the folder but not in the history, so it is left out. See `patchstudy audit`.")
    for name in run.altered():
        yield Notice(f"{name} has changed since the run wrote it. Trust nothing here until `patchstudy audit` passes.")
    if "unfinished" in run.state:
        yield Notice("A stage is unfinished. Its saved work is kept, and the same command continues it.")
    if not run.results and run.registration.deviations:
        yield Notice("Deviations from the shipped protocol:\n- " + "\n- ".join(run.registration.deviations))
    if "gate failed" in run.state:
        yield (
            "A failed gate is a reportable result, and the confirmation families remain unseen. Next: `explore` or "
            "`map` on the development families, `amend` to change the study, or a gate on another model."
        )


def _record(run: Run) -> Iterator[Part]:
    yield Heading("History and record")
    history = run.history
    for column in ("seconds", "peak GB"):
        history[column] = ["" if pd.isna(value) else f"{value:.1f}" for value in history[column]]
    yield Table("history", "Every attempt", history)
    for event in run.events.of(Disclosed):
        yield Notice(f"patchstudy's source changed on {event.time}. Reason given: {event.reason}")
    frozen = run.registration
    if lineage := frozen.lineage:
        yield f"This study amends {lineage.parent}. Reason given: {lineage.reason}"
        yield Table("amendment", "Changes from its parent", pd.DataFrame({"change": lineage.difference}))
        yield f"Families seen by its ancestors: {', '.join(lineage.seen) or 'none'}."
    rows = [*frozen.files.items(), ("patchstudy's source", frozen.source)]
    rows += [(model.name, model.revision) for model in frozen.models]
    yield Table("frozen", f"Frozen on {frozen.created}", pd.DataFrame(rows, columns=["what", "hash"]))


def _png(plot: Plot) -> str:
    buffer = io.BytesIO()
    plot.draw().savefig(buffer, format="png", dpi=110, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    return base64.b64encode(buffer.getvalue()).decode()
