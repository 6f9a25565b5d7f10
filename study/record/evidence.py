"""What kind of evidence a stage gives."""

from __future__ import annotations

from patchstudy.analysis.history import Started

from . import lineage
from .kind import D, Stage
from .start import Opened


def judge(run: Opened[D], stage: Stage[D]) -> tuple[str, list[str]]:
    """The stamp, and the deviations that go with it."""
    if not (stage.evidence == "confirmatory" and run.kind.gated):
        return stage.evidence, list(stage.deviations)
    started = {event.stage.split("-")[0] for event in run.folder.events.of(Started)}
    commands = [command for name, command in {"exploration": "explore", "map": "map"}.items() if name in started]
    deviations = [f"An earlier `{command}` patched the development families" for command in commands]
    if seen := lineage.seen_among(run.kind, run.folder, run.kind.gated.families(run.design, "confirmation")):
        deviations.append(f"Confirmation families already seen by an earlier study: {', '.join(seen)}")
    return "exploratory" if seen else "confirmatory", deviations
