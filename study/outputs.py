"""The commands that need no model: `init`, `amend`, `report`, `export` and `power`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from patchstudy.analysis import ResultError, open_run

from . import storage, terminal
from .errors import Refusal


def write_study(folder: Path, files: dict[str, bytes], command: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal(f"{folder} already exists, and nothing is ever overwritten. Give a new folder.")
    for name, data in files.items():
        storage.write(folder / name, data)
    step = f"  patchstudy {command} --study {terminal.quoted(folder)} --model ID"
    terminal.show([f"Wrote {', '.join(files)} in {folder}. Edit the study and its materials, then:", step])


def report(path: Path) -> None:
    from patchstudy.analysis.report import render

    storage.write(path / "report.html", render(open_run(path)).encode())
    terminal.show([f"Wrote {terminal.relative(path.resolve() / 'report.html')}"])


def export(path: Path, out: Path | None, figure_format: str) -> None:
    from patchstudy.analysis.export import files

    run, out = open_run(path), out or path / "export"
    if run._altered:
        raise Refusal(f"{', '.join(run._altered)} changed after the run wrote it. See `patchstudy audit {path}`.")
    if not run.results:
        raise Refusal(f"{path} has no result yet. Run the same command again to continue it.")
    for name, data in files(run, figure_format):
        storage.write(out / name, data)
        terminal.show([str(out / name)])


def power(
    path: Path | None, values: Sequence[float], contrast: str | None, estimate: str, effect: float | None, level: float
) -> Iterator[str]:
    from patchstudy.analysis.power import families_needed

    if bool(path) == bool(values):
        raise Refusal("Give one pilot: a run with patching results, or --values. For the gate alone, give --accuracy.")
    pilots = {"pilot": np.array(values)}
    if path:
        found = open_run(path).patching["family_effect"]
        for dim, label in (("contrast", contrast), ("estimate", estimate)):
            if label and label not in found[dim]:
                raise Refusal(f"There is no {dim} {label}. Choose from: {', '.join(found[dim].values)}.")
        names = [contrast] if contrast else found["contrast"].values
        pilots = {f"{name} ({estimate})": found.sel(contrast=name, estimate=estimate).values for name in names}
    elif len(values) < 2:
        raise Refusal("--values needs at least two family values.")
    yield f"Confirmation families for {level:.0%} power with a 95% t interval (the families file holds twice as many):"
    for name, pilot in pilots.items():
        size, spread = pilot.mean() if effect is None else effect, pilot.std(ddof=1)
        try:
            needed = families_needed(spread, size, level)
            yield f"  {name}: {needed} for {size:.3g} nats, at the pilot's SD of {spread:.3g}"
        except ResultError as error:
            if len(pilots) == 1:
                raise
            yield f"  {name}: {error}"
    yield "A small pilot's SD is uncertain" + (", and its own mean flatters: set --effect." if effect is None else ".")


def gate_chance(path: Path | None, accuracy: float, families: int | None) -> Iterator[str]:
    from patchstudy.analysis import power

    size, strata, fraction = 6, 8, 0.75
    if path:
        scores = open_run(path)["development"]
        sign = scores["answer_sign"]
        size, strata, fraction = scores.sizes["family"], sign.size, sign.attrs["gate_fraction"]
    chance = power.gate_chance(accuracy, families or size, strata, fraction)
    yield (
        f"A model that gets each prompt right with probability {accuracy:g}, independently, passes a gate of "
        f"{families or size} development families and {strata} strata with probability {chance:.3g}."
    )
