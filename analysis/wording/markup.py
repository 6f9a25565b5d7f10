"""Parts as Markdown and as LaTeX. Users' text stays text in both."""

from __future__ import annotations

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterable

from .parts import Bullets, Heading, Methods, Notice, Part, Table, Verbatim

# Our own messages, stored ones too, put backticks around a command. Any others are the user's.
# This matches one of our commands' names in backticks, with any words and flags after it, and captures what is inside.
COMMAND = re.compile(
    r"`((?:patchstudy|check|register|dev-gate|confirm|explore|map|circuit|amend|surprisal|study\.patch)(?: [\w -]+)?)`"
)
# What Markdown would read as markup. An underscore is that only if it lacks a letter or a digit on one side.
_MARKDOWN_SPECIAL = re.compile(
    r"""
    [\\`*\[\]|$~^#]
    | (?<![^\W_])_  # an underscore with no letter or digit before it
    | _(?![^\W_])   # or with none after it
    """,
    re.VERBOSE,
)
# An opening that would start a list or a rule, such as "- ", "1. " or "---": any digits, and then the mark.
_LIST_OR_RULE = re.compile(r"^(\d*)([-+=.)])(?=[\s=-]|$)")
_LATEX = {character: "\\" + character for character in "#$%&_{}"} | {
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
_WIDEST_TABLE = 55  # characters in a table that fits in one column of a paper


def without_ticks(text: str) -> str:
    """Remove the backticks around our commands."""
    return COMMAND.sub(r"\1", text)


def escaped(text: str) -> str:
    """Turn text into one line of Markdown that shows it as it is."""
    text = " ".join(without_ticks(text).split())
    text = _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)  # a backslash before each
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _paragraph(text: str) -> str:
    """Escape text as a Markdown paragraph, whose opening starts no list and no rule."""
    return _LIST_OR_RULE.sub(r"\1\\\2", escaped(text))  # a backslash before the mark


def markdown(parts: Iterable[Part], title: str = "") -> str:
    """Write the parts as a Markdown document. Plots are left out."""
    blocks = [f"# {escaped(title)}"] if title else []
    for part in parts:
        match part:
            case Heading():
                blocks.append(f"## {escaped(part.text)}")
            case Methods():
                blocks += [f"## {escaped(part.title)}", _paragraph(part.whole)]
            case Notice():
                opening, *items = part.text.split("\n- ")
                quoted = markdown([Bullets(opening, items)]).strip()
                blocks.append(textwrap.indent(quoted, "> ", lambda _: True))  # blank lines too
            case Bullets():
                blocks += [_paragraph(part.opening), "\n".join(f"- {_paragraph(item)}" for item in part.items)]
            case Verbatim():
                most_tildes = max(map(len, re.findall("~+", part.text)), default=0)
                fence = "~" * max(3, most_tildes + 1)  # so that nothing in the text closes it
                blocks.append(f"{fence}\n{part.text}\n{fence}")
            case Table():
                blocks += [_paragraph(part.caption), _markdown_table(part)]
            case str():
                blocks.append(_paragraph(part))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(table: Table) -> str:
    """Write a table's header and rows, with its numbers aligned to the right."""
    header = [escaped(name) for name in table.header]
    rule = ["---:" if is_number else "---" for is_number in table.numeric]
    rows = [header, rule]
    for row in table.rows:
        rows.append([escaped(cell) for cell in row])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _needs_unicode(character: str) -> bool:
    """Whether pdfLaTeX, with no package, cannot set this character."""
    bare = unicodedata.normalize("NFD", character).rstrip(_ACCENTS)
    is_latin = len(bare) == 1 and bare.isascii() and ord(character) < 0x180  # the end of Latin Extended-A
    return not (is_latin or character in _LATEX or character in "çÇßøØæÆœŒ“”‘’–—…")


def _tex(text: str) -> str:
    """Escape text for LaTeX.

    What pdfLaTeX cannot set appears there by its code points, and as itself in XeLaTeX and LuaLaTeX.
    """
    text = unicodedata.normalize("NFC", without_ticks(text))
    pieces = []
    for needs_unicode, characters in itertools.groupby(text, _needs_unicode):
        stretch = "".join(characters)
        if needs_unicode:
            points = " ".join(f"U+{ord(character):04X}" for character in stretch)
            pieces.append(rf"\ifdefined\Umathchar{{{stretch}}}\else({points})\fi{{}}")
        else:
            pieces += [_LATEX.get(character, character if character.isprintable() else " ") for character in stretch]
    return re.sub(r"-(?=-)", "-{}", "".join(pieces))  # parts adjacent hyphens, which TeX would join into a dash


def _latex_columns(table: Table, widths: list[int]) -> list[str]:
    """Each column's type in a `tabular`. Wide columns of words wrap, and share half of the line between them."""
    columns = ["r" if is_number else "l" for is_number in table.numeric]
    rows = table.rows
    wrapped = [
        index for index, width in enumerate(widths) if width > _WIDEST and any(" " in row[index] for row in rows)
    ]
    for index in wrapped:
        columns[index] = rf"p{{{0.5 / len(wrapped):.2f}\linewidth}}"
    return columns


def latex(table: Table, note: str) -> str:
    """Write a table as LaTeX that needs no package, with `note` after its caption.

    One that is too wide for a column spans the page.
    """

    def line(cells: list[str]) -> str:
        written = []
        for cell, is_number in zip(cells, table.numeric, strict=True):
            if is_number and cell.startswith("-"):
                cell = "−" + cell[1:]
            written.append(_tex(cell))
        return " & ".join(written) + r" \\"

    header = [name.replace("_", " ") for name in table.header]
    widths = [max(map(len, column)) for column in zip(header, *table.rows, strict=True)]
    columns = _latex_columns(table, widths)
    environment = "table*" if sum(widths) + 2 * len(widths) > _WIDEST_TABLE else "table"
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
