"""Users' text in a figure: never read as mathtext, and never drawn as empty boxes."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

FAMILY = "DejaVu Sans"  # comes with matplotlib


@functools.cache
def _installed() -> list[str]:
    """List the system's font files. Those with TrueType outlines come first, since a PDF embeds them best."""
    return sorted(font_manager.findSystemFonts(), key=lambda path: ("CJK" in path, "Bold" in path, path))


@functools.cache
def family_for(character: str) -> str | None:
    """Name a font family that can draw a character, or give None if none is installed."""
    if character.isascii() or font_manager.get_font(font_manager.findfont(FAMILY)).get_char_index(ord(character)):
        return FAMILY
    for path in _installed():
        with suppress(OSError, RuntimeError, NotImplementedError):  # a font that matplotlib cannot use
            font = FT2Font(path)
            if font.scalable and font.get_char_index(ord(character)):
                return _family(path)
    return None


@functools.cache
def _family(path: str) -> str:
    """Make a font file known to matplotlib, and give its family's name."""
    font_manager.fontManager.addfont(path)
    return FT2Font(path).family_name


def families(text: str) -> list[str]:
    """List the font families that a text needs, with the usual one first."""
    return [*dict.fromkeys([FAMILY, *filter(None, map(family_for, text))])]


def plain(text: Any, width: int = 28, lines: int | None = 3) -> str:
    """Wrap a text for a figure, and escape its dollars. A character that no font has is given by its code point."""
    drawable = "".join(each if family_for(each) else f"<U+{ord(each):04X}> " for each in str(text))
    return textwrap.fill(drawable, max(width, 4), max_lines=lines, placeholder="…").replace("$", r"\$")


def labels(values: Iterable[Any], width: int = 28) -> list[str]:
    """Make names into a figure's labels, with spaces for their underscores."""
    return [plain(str(value).replace("_", " "), width) for value in values]


def token_label(text: str) -> str:
    """A token, or the base's and the source's, without the spaces before them. White space alone is shown."""
    pieces = (
        [piece.strip() or repr(piece)[1:-1].replace(" ", "·") for piece in text.split("/")] if text != "/" else [text]
    )
    joined = "/".join(pieces)
    return plain(joined if len(joined) <= 18 else f"{joined[:17]}…", 80, 1)
