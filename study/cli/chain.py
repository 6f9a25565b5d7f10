"""Commands joined by --then. Each takes the run of the one before, whatever another terminal has started since."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Refusal

THEN = "--then"
NEED_NO_MODEL = ("init", "amend", "report", "audit", "export", "compare", "power")
_NEED_A_RUN = ("confirm", "explore", "map", "circuit", "report", "audit", "export", "amend")
_START_A_RUN = ("register", "dev-gate", "address", "surprisal")
_GO_ON_WITH_A_RUN = ("check", "register", "dev-gate")  # unless they are given what makes another
_LATEST = (Path("runs/latest"), Path("runs/latest-gate"))

Flags = Mapping[str, Any]


def steps(words: Sequence[str]) -> list[list[str]]:
    """Split a command line at each --then, into each command's words."""
    groups = itertools.groupby(words, lambda word: word == THEN)
    return [list(group) for is_then, group in groups if not is_then]


def require_runs(commands: Sequence[tuple[str, Flags]]) -> None:
    """Refuse a chain in which a command would have to take whichever run is the latest by then."""
    has_run = False
    for index, (name, flags) in enumerate(commands):
        if index > 0 and name in _NEED_A_RUN and not has_run and not _names_a_run(flags):
            previous, _ = commands[index - 1]
            raise Refusal(f"`{name}` follows `{previous}`, which leaves it no one run. Name its run.")
        if name == "panel":  # which makes several runs
            has_run = False
        elif name in _NEED_A_RUN or name in _START_A_RUN or _names_a_run(flags):
            has_run = True


@dataclass
class Chain:
    """What the commands of one command line share."""

    run: Path | None = None  # the run of the commands so far

    def flags_for(self, command: str, flags: Flags, makes_another_run: bool) -> dict[str, Any]:
        """Give the command's flags, with this chain's run unless they name or make another."""
        if command == "panel":  # whose --run is only the start of its runs' names
            return dict(flags)
        if flags.get("run") and (_names_a_run(flags) or not self.run):
            self.run = Path(flags["run"]).expanduser().resolve()
            return dict(flags)
        asks_for_the_latest = bool(flags.get("run"))
        goes_on = command in _GO_ON_WITH_A_RUN and not makes_another_run
        if self.run and (command in _NEED_A_RUN or goes_on or asks_for_the_latest):
            return {**flags, "run": self.run}
        return dict(flags)


def _names_a_run(flags: Flags) -> bool:
    """Tell whether the flags name a particular run, and not just the latest."""
    return bool(flags.get("run")) and Path(flags["run"]) not in _LATEST
