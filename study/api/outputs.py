"""Write the files of `report`, `export` and `compare`, without replacing any of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from patchstudy.analysis import Run, columns
from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.runs.run import RECORD
from patchstudy.analysis.wording.parts import ONE_COLUMN, TWO_COLUMNS

from .. import progress
from ..errors import Refusal, is_disk_full
from ..record.folder import storage
from . import owned


def report(run: Run, out: Path, damage: list[str], outdated: list[Deviation]) -> Path:
    """Write a run's report as the .html file `out`, or in the folder `out`, and give its path."""
    from patchstudy.analysis.reports.page import render

    file = out if out.suffix.lower() == ".html" else out / "report.html"
    try:
        page = render(run, damage, outdated).encode()
        _put_aside_if_older(run, file, default_place=run.path / "report.html")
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
    """Write a run's tables, figures and text in `out`, and give their paths. Refuses a run that was altered."""
    from patchstudy.analysis.reports.export import files, told_apart

    if altered := run.altered():
        raise Refusal(f"{', '.join(altered)} changed after the run wrote it. See `patchstudy audit {run.path}`.")
    if not run.results:
        raise Refusal(f"{run.path} has no result yet. Run the same command again to continue it.")
    exported = told_apart(files(run, figure_format, widths, damage, outdated, bits))
    _put_aside_if_older(run, out, default_place=run.path / "export")
    return owned.write(out, exported)


def _put_aside_if_older(run: Run, place: Path, default_place: Path) -> None:
    """Rename the report or export in an older run's folder to NAME-earlier, before a new one takes its place.

    Formats 1 and 2 kept no hashes of those, so nobody can tell whether they were edited.
    """
    if run.registration.rules.hashes_outputs or place.resolve() != default_place.resolve() or not place.exists():
        return
    aside = place.with_stem(f"{place.stem}-earlier")
    if not owned.is_tracked(place if place.is_dir() else place.parent) and not storage.is_taken(aside):
        place.rename(aside)
        progress.note(f"The earlier {place.name} is kept, as {aside}")


def compare(runs: Sequence[Run], out: Path) -> Path:
    """Write the runs' combined data, figures and page in `out`, and give the page's path."""
    from patchstudy.analysis.reports.comparison import Comparison
    from patchstudy.analysis.reports.export import figures
    from patchstudy.analysis.reports.page import page

    comparison = Comparison.of(runs)
    files = {"combined.nc": storage.dataset_bytes(columns.unprefixed(comparison.combined))}
    for component, maps in comparison.maps.items():
        files[f"maps-{component}.nc"] = storage.dataset_bytes(maps)
    for stem, plot in comparison.plots().items():
        files.update(figures(stem, plot, "pdf", (ONE_COLUMN, TWO_COLUMNS)))
    files["report.html"] = page(comparison.answer(), list(comparison.parts()), list(comparison.chapters())).encode()
    owned.write(out, files)
    return out / "report.html"


def for_comparison(out: Path) -> Path:
    """Give `out` back if it could take a comparison, and refuse it if not, before a panel spends hours on one."""
    if out.is_file() or (out / RECORD).exists():
        what = "file" if out.is_file() else "run"
        raise Refusal(f"{out} is a {what}. Give the comparison its own folder, with --out.")
    patterns = ["report.html", "combined.nc", "maps-*.nc", "map-*-[0-9]*.pdf", "map-*-caption.txt"]
    patterns += [
        f"{stem}{end}" for stem in ("forest", "summary") for end in (".pdf", "-one-column.pdf", "-caption.txt")
    ]
    in_the_way: list[str] = []
    for pattern in patterns:
        in_the_way += [file.name for file in out.glob(pattern)]
    owned.require_free(out, in_the_way)
    return out
