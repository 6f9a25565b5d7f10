"""Results for R, spreadsheets and papers. Users' text stays text in each format."""

from __future__ import annotations

import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd
import xarray as xr

from .. import columns, deviations, stamps
from ..deviations import Deviation
from ..figures import draw
from ..pairs import several
from ..pairs.circuits import measures, mib
from ..pairs.circuits.graph import largest
from ..results import describe, result_type
from ..runs.run import Run
from ..wording.markup import latex, markdown, without_ticks
from ..wording.parts import Heading, Methods, Notice, Part, Plot, Table, frame
from . import provenance
from .answer import Answer, answer, main_first

_PAGE_HEIGHT = 9  # inches


def files(
    run: Run,
    figure_format: str,
    widths: tuple[float, float],
    damage: Sequence[str],
    outdated: Sequence[Deviation],
    bits: bool,
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each exported file.

    `widths` are those of one column and of two, in inches. `damage` and `outdated` are what `answer` warns of.
    `bits` asks for the tables of words in bits.
    """
    parts = {name: list(describe(run[name], full=True)) for name in run.results}
    summary = answer(run, damage, outdated)
    yield "results.md", markdown(_results(run, summary), "Results").encode()
    yield "methods.md", markdown(_methods(run, parts, damage), "Methods").encode()
    for name in run.results:
        dataset = run[name]
        stamp = {key: str(dataset.attrs[key]).replace("\n", "; ") for key in stamps.SHOWN}
        note = _table_note(dataset.attrs)
        data_tables = _data_tables(dataset, bits)
        for table_name, table in data_tables.items():
            yield f"{name}-{table_name}.csv", _csv(table, stamp)
        for part in parts[name]:
            if isinstance(part, Table):
                suffix = "-summary" if part.name in data_tables else ""  # so that it overwrites no data
                yield f"{name}-{part.name}{suffix}.csv", _csv(part.frame, stamp)
                if not part.folded:
                    yield f"{name}-{part.name}.tex", latex(part, note).encode()
                    yield f"{name}-{part.name}.md", markdown([part, note]).encode()
            elif isinstance(part, Plot):
                yield from figures(
                    "-".join(filter(None, [name, part.name, part.of])), part, figure_format, widths, note
                )
    yield from _circuits(run)
    if run.main and summary.finding.plot:
        note = " ".join([*_what_it_shows(summary), _table_note(run[run.main].attrs)])
        yield from figures("main", summary.finding.plot, figure_format, widths, note)


def told_apart(named: Iterable[tuple[str, bytes]]) -> dict[str, bytes]:
    """The files by name, with a number added to any name that a Mac or Windows would take for an earlier one."""
    found = {}
    taken = set()
    for name, data in named:
        stem, _, suffix = name.rpartition(".")
        for free in itertools.chain([name], (f"{stem}-{number}.{suffix}" for number in itertools.count(2))):
            if (key := unicodedata.normalize("NFD", free).casefold()) not in taken:
                break
        taken.add(key)
        found[free] = data
    return found


def _circuits(run: Run) -> Iterator[tuple[str, bytes]]:
    """Each circuit in MIB's JSON. The main result's first, or else the newest, is circuit.json.

    A circuit of units is a text file, with a name on each line.
    """
    found = {name: run[name] for name in run.results if run[name].attrs["result"] == "circuit"}
    circuits: dict[str, xr.Dataset] = {}
    newest_first = list(reversed(run.results))
    for name in sorted(newest_first, key=lambda name: name != "confirmation"):
        by_test = {"": run[name]} if name in found else several.circuits(run[name])
        circuits |= {"-".join(filter(None, [name, test, "circuit"])): result for test, result in by_test.items()}
    for number, (name, result) in enumerate(circuits.items()):
        stem = name if number else "circuit"
        if measures.dim_of(result) == "edge":
            yield f"{stem}.json", mib.written(result, found)
        else:
            inside = largest(abs(result["unit_score"].fillna(0).values), measures.size_to_show(result))
            yield f"{stem}.txt", "".join(f"{unit}\n" for unit in result["unit"].values[inside]).encode()


def _table_note(attrs: stamps.Attributes) -> str:
    """A result's stamp, as the note that goes with each of its tables and figures."""
    briefs = "; ".join(deviation.brief for deviation in deviations.of(attrs))
    return (
        f"Protocol: {attrs['protocol']}. Model: {attrs['model']}. Evidence: {stamps.evidence(attrs)}. "
        f"Deviations: {briefs or 'none'}."
    )


def _data_tables(dataset: xr.Dataset, bits: bool) -> dict[str, pd.DataFrame]:
    """A result's numbers as long tables, by name."""
    kind = result_type(dataset)
    exported = (*kind.exported, *kind.named_by_tests(dataset))
    tables = {variable: _tidy(dataset[variable]) for variable in exported if variable in dataset}
    if (
        "baseline_logp" in tables and "unedited_logp" not in tables
    ):  # which every test repeats, so that a model would count each score many times
        tables["baseline_logp"] = _tidy(next(iter(several.split(dataset).values()))["baseline_logp"])
    if kind.observations:
        tables["long"] = _tidy(kind.observations(dataset).rename("effect"))
    return tables | kind.tables(dataset, bits)


def _what_it_shows(summary: Answer) -> list[str]:
    """For a main figure whose rows have only names, what each is, and what the intervals are."""
    finding = summary.finding
    if not (finding.plot and finding.plot.estimates):
        return []
    rows = [f"“{row.name}”: {row.statement} {row.measure}.".replace("  ", " ") for row in finding.estimates]
    return [f"{finding.caption}.", *rows]


def figures(
    name: str, plot: Plot, file_format: str, widths: tuple[float, float], note: str = ""
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of a plot's files: one column wide, two columns wide, and its caption with `note`."""
    paragraphs = [plot.caption, note]
    for suffix, width in zip(("-one-column", ""), widths, strict=True):
        figure = draw(plot, width)
        if suffix and figure.get_figheight() > _PAGE_HEIGHT:
            paragraphs.append(f"[No one-column file: it would be {figure.get_figheight():.1f} inches tall.]")
            continue
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=300)
        yield f"{name}{suffix}.{file_format}", buffer.getvalue()
    yield f"{name}-caption.txt", without_ticks("\n\n".join(filter(None, paragraphs)) + "\n").encode()


def _results(run: Run, summary: Answer) -> Iterator[Part]:
    """The parts of results.md: the answer, then each result in brief, without its checks or what the answer said."""
    yield summary.question
    yield f"{summary.subject}. Stamp: {summary.stamp}. {summary.why}"
    if summary.finding.estimates:
        yield summary.finding.table
    yield " ".join(summary.finding.sentences)
    yield from map(Notice, summary.warnings)
    for name in main_first(run):
        for part in describe(run[name], full=False):
            is_repeated = isinstance(part, str) and part in summary.finding.sentences
            if not is_repeated and not _is_checks(part):
                yield part


def _methods(run: Run, parts: dict[str, list[Part]], damage: Sequence[str]) -> Iterator[Part]:
    """The parts of methods.md, from each result's `parts`. What several results share is said once."""
    for problem in damage:
        yield Notice(f"{problem}.")
    paragraphs: list[Methods] = []
    for result_parts in parts.values():
        paragraphs += [part for part in result_parts if isinstance(part, Methods)]
    openings = dict.fromkeys(sentence for paragraph in paragraphs for sentence in paragraph.opening)
    yield Methods("Model and scoring", " ".join(openings))
    yield from provenance.study(run.registration)

    by_title: dict[str, list[str]] = {}
    limits_last = sorted(paragraphs, key=lambda paragraph: paragraph.title.startswith("Limits"))
    for paragraph in limits_last:
        title = paragraph.title.removeprefix("Methods: ").capitalize()
        by_title.setdefault(title, []).append(paragraph.text)
    for title, texts in by_title.items():
        yield Heading(title)
        yield from dict.fromkeys(texts)

    yield Heading("Registration, deviations and amendments")
    yield from provenance.record(run)
    for name, result_parts in parts.items():
        for checks in filter(_is_checks, result_parts):
            yield Heading(f"Numerical checks: {name}")
            yield checks


def _is_checks(part: Part) -> bool:
    return isinstance(part, Table) and part.name == "checks"


def _tidy(values: xr.DataArray) -> pd.DataFrame:
    """Make a table with a row for each cell, and beside it any pair's family, construction and user's columns."""
    table = frame(values, *map(str, values.dims)).dropna()
    if "pair" not in values.dims:
        return table
    headers = {name: name for name in ("family", "family_unit", "construction") if name in values.coords}
    user_columns = columns.users(values)
    wanted = [name.removeprefix(columns.PREFIX) for name in user_columns]
    taken = {*table, *headers, *stamps.SHOWN}
    headers.update(zip(user_columns, columns.free_names(wanted, taken), strict=True))
    for coordinate, header in headers.items():
        table[header] = table["pair"].map(values[coordinate].to_series())
    return table


def _csv(table: pd.DataFrame, stamp: dict[str, str]) -> bytes:
    """A table as CSV, with the stamp in every row."""

    def inert(cell: object) -> object:
        """Put an apostrophe before text that a spreadsheet would run as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    table = table.assign(**{key: value for key, value in stamp.items() if key not in table})
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(inert)
    return table.rename(columns=inert).to_csv(index=False).encode()
