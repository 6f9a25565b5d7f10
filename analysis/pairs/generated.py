"""The greedy continuations of a test that asked for them. They are shown, and never judged."""

from __future__ import annotations

from collections.abc import Iterator

import xarray as xr

from ..stored import patch_of
from ..wording.parts import Part, Table
from ..wording.phrases import SPACES, with_spaces_shown
from .tasks import ROLES

_MOST_PAIRS, _MOST_IN_A_TERMINAL = 200, 2


def sections(result: xr.Dataset, full: bool) -> Iterator[Part]:
    """A table of the first pairs' continuations, with a column for each kind of patch."""
    if "generated" not in result:
        return
    shown = result.isel(pair=slice(_MOST_PAIRS if full else _MOST_IN_A_TERMINAL))
    baseline = "given edits alone" if patch_of(result).given else "no patch"
    texts = shown["generated"].to_series().map(with_spaces_shown).unstack("kind", sort=False)
    table = texts.rename(columns={"identity": baseline}).rename_axis(columns=None).reset_index()
    prompts = shown["prompt"].to_series()
    recipients = zip(table["pair"], (ROLES[direction][1] for direction in table["direction"]), strict=True)
    table.insert(1, "prompt", [f"…{text[-60:]}" if len(text) > 60 else text for text in map(prompts.get, recipients)])
    caption = f"Greedy continuations of the first {shown.sizes['pair']} pairs, to look at. {SPACES}"
    yield Table("generated", caption, table.drop(columns="direction"))
