"""What a confirmation says, from its run's record, about how its sites came to be chosen."""

from __future__ import annotations

import xarray as xr

from patchstudy.analysis import stamps
from patchstudy.analysis.deviations import Code, Deviation, note
from patchstudy.analysis.stored import circuit_of, patch_of, read_of, sweep_of
from patchstudy.analysis.wording.parts import map_size, what_is_patched

from ..folder.opened import Opened
from ..folder.run_folder import RunFolder
from ..kind import D
from .sightings import has_scored, search_command


def of_run(folder: RunFolder) -> list[Deviation]:
    """A line for each map and exploration of this run that saved a score: over which sites, and when."""
    lines = {}
    for attempt in folder.events.attempts():
        command = search_command(attempt)
        if command and has_scored(folder, attempt):
            sites = _sites_of(folder[attempt.stage]) if attempt.published else "without finishing"
            day = attempt.started.time[:10]
            verb = "looked at" if "read" in (attempt.started.request or {}) else "patched"
            lines[attempt.stage] = note(f"An earlier `{command}` {verb} the development families {sites}, on {day}")
    return [*lines.values()]


def _sites_of(result: xr.Dataset) -> str:
    """Say where a map or an exploration patched, as in "at subject@3"."""
    if result.attrs["result"] == "circuit":
        return f"in circuits of {result.sizes['size']} sizes" + (
            f", of {result.attrs['of']}" if "of" in result.attrs else ""
        )
    if circuit := circuit_of(result):
        return f"with {circuit}"
    if read := read_of(result):
        return f"at {stamps.site(result.attrs) or f'{map_size(result)} sites'}{read.how}"
    patch = patch_of(result)
    if result.attrs["result"] not in ("map", "pair_map"):
        return f"at {stamps.site(result.attrs)}{patch.how}"
    screened = f"{result['measured'].sum().item()} of " if sweep_of(result).screen else ""
    return f"at {screened}{map_size(result)} sites, each {what_is_patched(result)}{patch.replace(subspace=None).how}"


def has_searched_first(folder: RunFolder) -> bool:
    """Whether the run mapped or explored before its confirmation started, which is when its sites were frozen."""
    for attempt in folder.events.attempts():
        if attempt.stage == "confirmation":
            break
        if search_command(attempt) and has_scored(folder, attempt):
            return True
    return False


def how_chosen(run: Opened[D], has_searched: bool) -> list[Deviation]:
    """A line for each thing that the confirmation tests, and that the study file did not say."""
    assert run.kind.gated
    how = "chosen after exploring" if has_searched else "given to `confirm` with no search on record"
    lines = []
    for choice in run.kind.gated.unplanned(run.design):
        text = f"{choice.subject} {how}, and frozen before this run scored any confirmation family"
        if choice.planned:
            lines.append(Deviation(Code.OTHER_SITE, f"{text}; the study file names {choice.planned}"))
        else:
            lines.append(note(text))
    return lines
