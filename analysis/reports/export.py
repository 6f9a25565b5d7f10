"""Results for R, spreadsheets and papers. Users' text stays text in each format."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence

import pandas as pd
import xarray as xr

from .. import columns, deviations, stamps
from ..deviations import Deviation
from ..results import describe, result_type
from ..runs.run import Run
from ..wording.markup import latex, markdown
from ..wording.parts import Heading, Methods, Notice, Part, Plot, Table, frame
from . import provenance
from .answer import Answer, answer, main_first
from .drawing import draw

_PAGE_HEIGHT = 9  # inches


def files(
    run: Run,
    figure_format: str,
    widths: tuple[float, float],
    damage: Sequence[str],
    outdated: Sequence[Deviation],
    bits: bool,
) -> Iterator[tuple[str, bytes]]:
    """The name and content of each exported file. `widths` are those of one column and of two."""
    parts = {name: [*describe(run[name], full=True)] for name in run.results}
    first = answer(run, damage, outdated)
    yield "results.md", markdown(_results(run, first), "Results").encode()
    yield "methods.md", markdown(_methods(run, parts, damage), "Methods").encode()
    for name in run.results:
        dataset = run[name]
        kind, attrs = result_type(dataset), dataset.attrs
        stamp = {key: str(attrs[key]).replace("\n", "; ") for key in stamps.SHOWN}
        note = (
            f"Protocol: {attrs['protocol']}. Model: {attrs['model']}. Evidence: {stamps.evidence(attrs)}. "
            f"Deviations: {'; '.join(each.brief for each in deviations.of(attrs)) or 'none'}."
        )
        tables = {variable: _tidy(dataset[variable]) for variable in kind.exported if variable in dataset}
        tables |= {"long": _tidy(kind.observations(dataset).rename("effect"))} if kind.observations else {}
        tables |= kind.tables(dataset, bits)
        yield from ((f"{name}-{stem}.csv", _csv(table, stamp)) for stem, table in tables.items())
        for part in parts[name]:
            if isinstance(part, Table):
                yield f"{name}-{part.name}{'-summary' * (part.name in tables)}.csv", _csv(part.frame, stamp)
                if not part.folded:
                    yield f"{name}-{part.name}.tex", latex(part, note).encode()
                    yield f"{name}-{part.name}.md", markdown([part, note]).encode()
            elif isinstance(part, Plot):
                yield from figures(f"{name}-{part.name}", part, figure_format, widths)
    if plot := first.finding.plot:
        yield from figures("main", plot, figure_format, widths)


def figures(name: str, plot: Plot, file_format: str, widths: tuple[float, float]) -> Iterator[tuple[str, bytes]]:
    """At two columns' width, and at one's if that fits on a page."""
    for suffix, width in zip(("-one-column", ""), widths, strict=True):
        figure, buffer = draw(plot, width), io.BytesIO()
        if not suffix or figure.get_figheight() <= _PAGE_HEIGHT:
            figure.savefig(buffer, format=file_format, dpi=300)
            yield f"{name}{suffix}.{file_format}", buffer.getvalue()


def _results(run: Run, first: Answer) -> Iterator[Part]:
    yield from (first.question, f"{first.subject}. Stamp: {first.stamp}. {first.why}")
    yield " ".join(first.finding.sentences)
    yield from map(Notice, first.warnings)
    for name in main_first(run):
        for part in describe(run[name], full=False):
            if not (_is_checks(part) or (isinstance(part, str) and part in first.finding.sentences)):
                yield part


def _methods(run: Run, parts: dict[str, list[Part]], damage: Sequence[str]) -> Iterator[Part]:
    yield from (Notice(f"{problem}.") for problem in damage)
    paragraphs = [part for own in parts.values() for part in own if isinstance(part, Methods)]
    openings = dict.fromkeys(sentence for paragraph in paragraphs for sentence in paragraph.opening)
    yield Methods("Model and scoring", " ".join(openings))
    yield from provenance.study(run.registration)
    by_title: dict[str, list[str]] = {}
    for paragraph in sorted(paragraphs, key=lambda each: each.title.startswith("Limits")):
        by_title.setdefault(paragraph.title.removeprefix("Methods: ").capitalize(), []).append(paragraph.text)
    for title, texts in by_title.items():
        yield Heading(title)
        yield from dict.fromkeys(texts)
    yield from (Heading("Registration, deviations and amendments"), *provenance.record(run))
    for name, own in parts.items():
        for part in filter(_is_checks, own):
            yield from (Heading(f"Numerical checks: {name}"), part)


def _is_checks(part: Part) -> bool:
    return isinstance(part, Table) and part.name == "checks"


def _tidy(values: xr.DataArray) -> pd.DataFrame:
    """A row for each cell, with its pair's family, construction and the user's columns."""
    table = frame(values, *map(str, values.dims)).dropna()
    if "pair" not in values.dims:
        return table
    users = columns.users(values)
    names = {name: name for name in ("family", "family_unit", "construction") if name in values.coords}
    bare = [name.removeprefix(columns.PREFIX) for name in users]
    names |= zip(users, columns.free_names(bare, {*table, *names, *stamps.SHOWN}), strict=True)
    for name, title in names.items():
        table[title] = table["pair"].map(values[name].to_series())
    return table


def _csv(table: pd.DataFrame, stamp: dict[str, str]) -> bytes:
    def inert(cell: object) -> object:
        """A spreadsheet would run these as formulas."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    table = table.assign(**{key: value for key, value in stamp.items() if key not in table})
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(inert)
    return table.rename(columns=inert).to_csv(index=False).encode()
