"""Commands joined by --then. Each takes the run of the one before, whatever another terminal has started since."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Refusal

THEN = "--then"
_NEED_A_RUN = ("confirm", "explore", "map", "report", "audit", "export", "amend")
_START_A_RUN = ("register", "dev-gate", "address", "surprisal")
_GO_ON_WITH_A_RUN = ("check", "register", "dev-gate")  # unless they are given what makes another
_MAKE_ANOTHER = ("model", "study", "families", "demonstrations", "pairs", "facts", "wordings", "construction", "text")
_LATEST = (Path("runs/latest"), Path("runs/latest-gate"))

Flags = Mapping[str, Any]


def steps(words: Sequence[str]) -> list[list[str]]:
    """Each command's words."""
    return [[*step] for is_break, step in itertools.groupby(words, THEN.__eq__) if not is_break]


def require_runs(commands: Sequence[tuple[str, Flags]]) -> None:
    """Refuse a chain in which a command would have to take whichever run is the latest by then."""
    has_run = False
    for index, (name, flags) in enumerate(commands):
        if name in _NEED_A_RUN and index and not has_run and not _names_a_run(flags):
            raise Refusal(f"`{name}` follows `{commands[index - 1][0]}`, which leaves it no one run. Name its run.")
        has_run = name != "panel" and (has_run or name in (*_NEED_A_RUN, *_START_A_RUN) or _names_a_run(flags))


@dataclass
class Chain:
    run: Path | None = None  # the run of the commands so far

    def flags_for(self, command: str, flags: Flags) -> dict[str, Any]:
        """The command's flags, with this chain's run unless they name another."""
        if flags.get("run") and (_names_a_run(flags) or not self.run) and command != "panel":
            self.run = Path(flags["run"]).expanduser().resolve()
            return dict(flags)
        goes_on = command in _GO_ON_WITH_A_RUN and not any(map(flags.get, _MAKE_ANOTHER))
        if self.run and (command in _NEED_A_RUN or goes_on or (flags.get("run") and command != "panel")):
            return {**flags, "run": self.run}
        return dict(flags)


def _names_a_run(flags: Flags) -> bool:
    return bool(flags.get("run")) and Path(flags["run"]) not in _LATEST
