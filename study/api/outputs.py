"""The commands that need no model: `init`, `amend`, `report`, `export`, `compare` and `power`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchstudy.analysis import ResultError, Run, columns
from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.runs.run import RECORD
from patchstudy.analysis.wording.parts import ONE_COLUMN, TWO_COLUMNS

from .. import progress
from ..errors import Refusal, is_disk_full
from ..record.folder import storage
from ..record.kind import LINEAGE, STUDY_FILE
from . import owned


def write_study(folder: Path, files: dict[str, bytes]) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal(f"{folder} already exists, and nothing is ever overwritten. Give a new folder.")
    try:
        # The study file comes last, so that not even a kill leaves a study without its lineage.
        for name in sorted(files, key=lambda name: (name != LINEAGE, name == STUDY_FILE)):
            storage.write(folder / name, files[name])
    except BaseException:
        for name in files if folder.is_dir() else ():
            (folder / name).unlink(missing_ok=True)
        raise
    return folder


def report(run: Run, out: Path, damage: list[str], outdated: list[Deviation]) -> Path:
    from patchstudy.analysis.reports.page import render

    file = out if out.suffix.lower() == ".html" else out / "report.html"
    try:
        page = render(run, damage, outdated).encode()
        _put_aside_if_older(run, file, own_place=run.path / "report.html")
        owned.write(file.parent, {file.name: page})
    except OSError as error:
        if is_disk_full(error):
            raise
        raise Refusal(f"{file} cannot be written: {error.strerror}. Choose another place with --out.") from None
    return file


def export(
    run: Run,
    out: Path,
    figure_format: str,
    widths: tuple[float, float],
    damage: list[str],
    outdated: list[Deviation],
    bits: bool,
) -> list[Path]:
    from patchstudy.analysis.reports.export import files

    if altered := run.altered():
        raise Refusal(f"{', '.join(altered)} changed after the run wrote it. See `patchstudy audit {run.path}`.")
    if not run.results:
        raise Refusal(f"{run.path} has no result yet. Run the same command again to continue it.")
    exported = dict(files(run, figure_format, widths, damage, outdated, bits))
    _put_aside_if_older(run, out, own_place=run.path / "export")
    return owned.write(out, exported)


def _put_aside_if_older(run: Run, place: Path, own_place: Path) -> None:
    """Formats 1 and 2 kept no hashes of a run's report or export, so nobody can tell whether those were edited."""
    if run.registration.format_version >= 3 or place.resolve() != own_place.resolve() or not place.exists():
        return
    aside = place.with_stem(f"{place.stem}-earlier")
    if not owned.is_tracked(place if place.is_dir() else place.parent) and not storage.is_taken(aside):
        place.rename(aside)
        progress.note(f"The earlier {place.name} is kept, as {aside}")


def compare(runs: Sequence[Run], out: Path) -> Path:
    from patchstudy.analysis.reports.comparison import Comparison
    from patchstudy.analysis.reports.export import figures
    from patchstudy.analysis.reports.page import page

    found = Comparison.of(runs)
    files = {"combined.nc": storage.dataset_bytes(columns.unprefixed(found.combined))}
    for component, maps in found.maps.items():
        files[f"maps-{component}.nc"] = storage.dataset_bytes(maps)
    for stem, plot in found.plots().items():
        files.update(figures(stem, plot, "pdf", (ONE_COLUMN, TWO_COLUMNS)))
    files["report.html"] = page(found.answer(), [*found.parts()], [*found.chapters()]).encode()
    owned.write(out, files)
    return out / "report.html"


def for_comparison(out: Path) -> Path:
    """Refuses a folder that could not take a comparison, before a panel spends hours on one."""
    if out.is_file() or (out / RECORD).exists():
        raise Refusal(
            f"{out} is a {'file' if out.is_file() else 'run'}. Give the comparison its own folder, with --out."
        )
    patterns = ("report.html", "combined.nc", "maps-*.nc", "forest.pdf", "forest-one-column.pdf", "map-*-[0-9]*.pdf")
    owned.require_free(out, [file.name for pattern in patterns for file in out.glob(pattern)])
    return out


def families_needed(
    run: Run | None, given: Any, contrast: str | None, estimate: str, effect: float | None, level: float
) -> Iterator[str]:
    from patchstudy.analysis.stats import power

    try:
        words = given.replace(",", " ").split() if isinstance(given, str) else given
        values = [] if given is None else [*map(float, words)]
    except (TypeError, ValueError):
        raise Refusal('--values must be numbers with decimal points, as in "0.2, 0.4, 0.1".') from None
    if bool(run) == bool(values):
        raise Refusal("Give one pilot: a run with patching results, or --values. For the gate alone, give --accuracy.")
    pilots = {"pilot": np.array(values)}
    if run:
        found = run.patching["family_effect"]
        for dim, label in (("contrast", contrast), ("estimate", estimate)):
            if label and label not in found[dim]:
                raise Refusal(f"There is no {dim} {label}. Choose from: {', '.join(found[dim].values)}.")
        names = [contrast] if contrast else found["contrast"].values
        pilots = {f"{name} ({estimate})": found.sel(contrast=name, estimate=estimate).values for name in names}
    elif len(values) < 2:
        raise Refusal("--values needs at least two family values.")
    studentised = not run or run.registration.kind == "pairs"
    interval = "the 95% interval of minimal pairs" if studentised else "a 95% t interval"
    yield f"Confirmation families for {level:.0%} power with {interval} (the table holds twice as many):"
    for name, pilot in pilots.items():
        if run and len(pilot := pilot[~np.isnan(pilot)]) < 2:
            yield f"  {name}: fewer than two of the pilot's families have this contrast"
            continue
        size, spread = pilot.mean() if effect is None else effect, pilot.std(ddof=1)
        try:
            needed = power.families_needed(spread, size, level, studentised)
            yield f"  {name}: {needed} for {size:.3g} nats, at the pilot's SD of {spread:.3g}"
        except ResultError as error:
            if len(pilots) == 1:
                raise
            yield f"  {name}: {error}"
    yield "A small pilot's SD is uncertain" + (", and its own mean flatters: set --effect." if effect is None else ".")


def gate_chance(run: Run | None, accuracy: float, families: int | None) -> str:
    from patchstudy.analysis.stats import power

    opening = f"A model that gets each prompt right with probability {accuracy:g}, independently, passes a gate of"
    size, strata, fraction = 6, 8, 0.75
    if run and "pair" in (scores := run["development"]).dims:
        size = len(set(scores["family"].values))
        prompts = [max(1, round(count * (families or size) / size)) for count in scores["prompts"].values]
        chance = power.chance_in_each(accuracy, prompts, scores.attrs["gate_fraction"])
        return f"{opening} {families or size} development families like this run's with probability {chance:.3g}."
    if run:
        sign = scores["answer_sign"]
        size, strata, fraction = scores.sizes["family"], sign.size, sign.attrs["gate_fraction"]
    chance = power.gate_chance(accuracy, families or size, strata, fraction)
    return f"{opening} {families or size} development families and {strata} strata with probability {chance:.3g}."
