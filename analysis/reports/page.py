"""One self-contained HTML page: the answer first, and all else folded below it."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from .. import stamps
from ..deviations import Deviation
from ..figures import draw
from ..results import describe
from ..runs.run import Run
from ..wording.markup import COMMAND
from ..wording.parts import TWO_COLUMNS, Heading, Notice, Part, Plot, title
from . import provenance
from .answer import Answer, answer, main_first

_MAIN_WIDTH = 3.6  # inches, at which a figure's text is still legible on a phone


def render(run: Run, damage: Sequence[str] = (), outdated: Sequence[Deviation] = ()) -> str:
    """A run's report as HTML: its answer, then a chapter for each result, for the study and for the record.

    `damage` and `outdated` are what `answer` warns of.
    """
    chapters = []
    for name in main_first(run):
        chapter = list(describe(run[name], full=True))
        chapter[0] = Heading(f"{title(run[name])} ({name}.nc)")
        if name in run.superseded():
            chapter[0] = Heading(f"{title(run[name])}, on {run[name].attrs['model']} ({name}.nc)")
            chapter.insert(1, Notice("This is of an earlier model of the ladder, not of the last one gated."))
        chapters.append(chapter)
    if study := provenance.study(run.registration):
        chapters.append(study)
    chapters.append([Heading(f"History and record: {run.state}"), *provenance.record(run)])
    return page(answer(run, damage, outdated), [], chapters)


def page(first: Answer, unfolded: Sequence[Part], chapters: Sequence[Sequence[Part]]) -> str:
    """Fill the HTML template: the answer, the parts that are always shown, and the folded chapters.

    Each chapter starts with its heading.
    """
    template = (Path(__file__).parent / "report.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["prose"] = lambda text: Markup(COMMAND.sub(r"<code>\1</code>", str(escape(text))))
    return environment.from_string(template).render(
        answer=first,
        main=first.finding.plot and _png(_without_footer(first.finding.plot), _MAIN_WIDTH, 220),
        unfolded=unfolded,
        chapters=chapters,
        kind=lambda part: type(part).__name__,
        png=_png,
        zip=zip,
    )


def _without_footer(plot: Plot) -> Plot:
    """The plot without the attributes that its footer shows, since the first screen has the stamp already."""
    attrs = {key: value for key, value in plot.dataset.attrs.items() if key not in stamps.SHOWN}
    return replace(plot, dataset=plot.dataset.drop_attrs(deep=False).assign_attrs(attrs))


def _png(plot: Plot, width: float = TWO_COLUMNS, dpi: int = 150) -> str:
    """Draw a plot as a PNG, in base 64."""
    buffer = io.BytesIO()
    draw(plot, width).savefig(
        buffer, format="png", dpi=dpi, metadata={"Software": None}, pil_kwargs={"compress_level": 3}
    )
    return base64.b64encode(buffer.getvalue()).decode()
