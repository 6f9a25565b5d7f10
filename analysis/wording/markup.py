"""Parts as Markdown and as LaTeX. Users' text stays text in both."""

from __future__ import annotations

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterable

from .parts import Bullets, Heading, Methods, Notice, Part, Table, Verbatim

# Our own messages, stored ones too, put backticks around a command. Any others are the user's.
COMMAND = re.compile(
    r"`((?:patchstudy|explore|map|amend|confirm|dev-gate|register|surprisal|study\.patch)(?: [\w -]+)?)`"
)
_LATEX = {c: "\\" + c for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after \\, a bracket or a star would be read as an argument
    "*": "{*}",
    "−": "$-$",
    "±": r"$\pm$",
    "→": r"$\to$",
    "×": r"$\times$",
    "·": r"$\cdot$",
    "↵": r"$\hookleftarrow$",
    "⇥": r"$\mapsto$",
    "\n": "; ",
}
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c"  # that every TeX engine and font encoding can set
_WIDEST = 24  # characters in a column that is not wrapped


def without_ticks(text: str) -> str:
    return COMMAND.sub(r"\1", text)


def escaped(text: str) -> str:
    """As one line of Markdown."""
    text = " ".join(without_ticks(text).split())
    text = re.sub(r"[\\`*\[\]|$~^#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _paragraph(text: str) -> str:
    """Whose opening starts no list and no rule."""
    return re.sub(r"^(\d*)([-+=.)])(?=[\s=-]|$)", r"\1\\\2", escaped(text))


def markdown(parts: Iterable[Part], title: str = "") -> str:
    blocks = [f"# {escaped(title)}"] * bool(title)
    for part in parts:
        match part:
            case Heading():
                blocks.append(f"## {escaped(part.text)}")
            case Methods():
                blocks += [f"## {escaped(part.title)}", _paragraph(part.whole)]
            case Notice():
                opening, *items = part.text.split("\n- ")
                blocks.append(textwrap.indent(markdown([Bullets(opening, items)]).strip(), "> ", lambda _: True))
            case Bullets():
                blocks += [_paragraph(part.opening), "\n".join(f"- {_paragraph(item)}" for item in part.items)]
            case Verbatim():
                fence = "~" * max([3, *(len(run) + 1 for run in re.findall("~+", part.text))])
                blocks.append(f"{fence}\n{part.text}\n{fence}")
            case Table():
                rule = ["---:" if number else "---" for number in part.numeric]
                rows = [map(escaped, part.header), rule, *(map(escaped, row) for row in part.rows)]
                blocks += [_paragraph(part.caption), "\n".join(f"| {' | '.join(row)} |" for row in rows)]
            case str():
                blocks.append(_paragraph(part))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _needs_unicode(character: str) -> bool:
    bare = unicodedata.normalize("NFD", character).rstrip(_ACCENTS)
    is_latin = len(bare) == 1 and bare.isascii() and ord(character) < 0x180
    return not (is_latin or character in _LATEX or character in "çÇßøØæÆœŒ“”‘’–—…")


def _tex(text: str) -> str:
    """What pdfLaTeX cannot set appears there by its code points, and as itself in XeLaTeX and LuaLaTeX."""
    pieces = []
    for is_foreign, run in itertools.groupby(unicodedata.normalize("NFC", without_ticks(text)), _needs_unicode):
        own = "".join(run)
        if is_foreign:
            points = " ".join(f"U+{ord(character):04X}" for character in own)
            pieces.append(rf"\ifdefined\Umathchar{{{own}}}\else({points})\fi{{}}")
        else:
            pieces += [_LATEX.get(each, each if each.isprintable() else " ") for each in own]
    return re.sub(r"-(?=-)", "-{}", "".join(pieces))


def latex(table: Table, note: str) -> str:
    """It needs no package. One that is too wide for a column spans the page."""

    def line(cells: list[str]) -> str:
        cells = [re.sub("^-", "−", cell) if number else cell for cell, number in zip(cells, table.numeric, strict=True)]
        return " & ".join(map(_tex, cells)) + r" \\"

    header = [name.replace("_", " ") for name in table.header]
    widths = [max(map(len, column)) for column in zip(header, *table.rows, strict=True)]
    wrapped = [width > _WIDEST and " " in "".join(row[at] for row in table.rows) for at, width in enumerate(widths)]
    share = rf"p{{{0.5 / max(1, sum(wrapped)):.2f}\linewidth}}"
    columns = [share if wraps else "r" if number else "l" for wraps, number in zip(wrapped, table.numeric, strict=True)]
    environment = "table*" if sum(widths) + 2 * len(widths) > 55 else "table"
    return "\n".join(
        [
            rf"\begin{{{environment}}}",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_tex(table.caption.rstrip('.'))}. {_tex(note)}}}\smallskip",
            rf"\begin{{tabular}}{{{''.join(columns)}}}",
            r"\hline",
            line(header),
            r"\hline",
            *map(line, table.rows),
            r"\hline",
            r"\end{tabular}",
            f"\\end{{{environment}}}\n",
        ]
    )
