"""Results for R, spreadsheets and papers. Users' text stays text in each format."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

import pandas as pd
import xarray as xr

from .results import describe, result_type
from .runs import Run
from .sections import Plot, Table, frame

_STAMP = ("protocol", "model", "evidence", "deviations")
_LATEX = {c: "\\" + c for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, a bracket or a star would be read as an argument
    "*": "{*}",
    "−": "$-$",
    "→": r"$\to$",
    "×": r"$\times$",
    "\n": "; ",
}


def files(run: Run, figure_format: str) -> Iterator[tuple[str, bytes]]:
    """The name and content of each exported file."""
    for name in run.results:
        dataset = run[name]
        stamp = {key: str(dataset.attrs[key]).replace("\n", "; ") for key in _STAMP}
        note = " ".join(f"{key.capitalize()}: {value}." for key, value in stamp.items())
        for variable in result_type(dataset).exported:
            if variable in dataset:
                yield f"{name}-{variable}.csv", _csv(_tidy(dataset[variable]), stamp)
        for part in describe(dataset, full=True):
            if isinstance(part, Table):
                yield f"{name}-{part.name}.csv", _csv(part.frame, stamp)
                if not part.folded:
                    yield f"{name}-{part.name}.tex", _latex(part, note).encode()
                    yield f"{name}-{part.name}.md", _markdown(part, note).encode()
            elif isinstance(part, Plot):
                buffer = io.BytesIO()
                part.draw().savefig(buffer, format=figure_format)
                yield f"{name}-{part.name}.{figure_format}", buffer.getvalue()


def _tidy(values: xr.DataArray) -> pd.DataFrame:
    table = frame(values, *map(str, values.dims)).dropna()
    beside = [name for name, own in values.coords.items() if own.dims == ("pair",) and name != "pair"]
    return table.assign(**{str(name): table["pair"].map(values[name].to_series()) for name in beside})


def _csv(table: pd.DataFrame, stamp: dict[str, str]) -> bytes:
    def inert(cell: object) -> object:
        """A spreadsheet would run these as formulas."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    table = table.assign(**{key: value for key, value in stamp.items() if key not in table})
    return table.map(inert).rename(columns=inert).to_csv(index=False).encode()


def _latex(table: Table, note: str) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    def line(cells: list[str]) -> str:
        cells = [re.sub("^-", "−", cell) if number else cell for cell, number in zip(cells, table.numeric, strict=True)]
        return " & ".join(map(escape, cells)) + r" \\"

    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(table.caption.rstrip('.'))}. {escape(note)}}}",
            rf"\begin{{tabular}}{{{''.join('r' if number else 'l' for number in table.numeric)}}}",
            r"\hline",
            line(table.header),
            r"\hline",
            *map(line, table.rows),
            r"\hline",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _markdown(table: Table, note: str) -> str:
    def escape(text: str) -> str:
        text = re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("\n", " "))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    rule = ["---:" if number else "---" for number in table.numeric]
    rows = [map(escape, table.header), rule, *(map(escape, row) for row in table.rows)]
    return "\n".join([escape(table.caption), "", *(f"| {' | '.join(row)} |" for row in rows), "", escape(note), ""])
