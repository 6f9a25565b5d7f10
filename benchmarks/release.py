"""Time whole commands beside those of an earlier commit, with their peak memory, and compare what they saved."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import xarray as xr

from patchstudy.study.measure import sites
from patchstudy.study.measure.models import Model
from patchstudy.study.v4 import measure as v4
from patchstudy.study.v4 import prompts
from patchstudy.study.v4.kind import V4
from patchstudy.traces.backends.local import Local
from patchstudy.traces.job.queries import Job

from . import floor

ROOT, SMALL = Path(__file__).parents[1], "HuggingFaceTB/SmolLM2-135M"
# Each make target, its run folder, and its model.
COMMANDS = [
    ("demo", "demo", ""),
    ("dev-gate", "v4", SMALL),
    ("explore", "v4", ""),
    ("map", "v4", ""),
    ("agreement", "agreement", ""),
    ("address", "address", "HuggingFaceTB/SmolLM2-360M"),
]
RESULTS = {"dev-gate": "development", "demo": "exploration", "explore": "exploration", "agreement": "confirmation"}


def _install(commit: str, scratch: Path) -> tuple[Path, str]:
    """Its source, and its command, which uses the libraries that are installed here."""
    source, site = scratch / "source", scratch / "site"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", "--", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    return source, shlex.join(["env", f"PYTHONPATH={site}", str(site / "bin" / "patchstudy")])


def _make(source: Path, command: str, target: str, run: Path, model: str) -> tuple[float, float]:
    """Seconds, and the GB of its largest process."""
    run.parent.mkdir(parents=True, exist_ok=True)
    make = ["make", "--file", source / "Makefile", "--assume-old=install", target, f"PATCHSTUDY={command}"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "ARGS"))}
    with (log := run.parent / "log").open("w") as output:
        started = time.perf_counter()
        child = subprocess.Popen(
            [*make, f"RUN={run.name}", f"MODEL={model}"], cwd=run.parent, env=plain, stdout=output, stderr=output
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(log.read_text())
    return time.perf_counter() - started, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def _difference(runs: list[Path], result: str) -> float:
    one, other = (xr.load_dataset(next(run.rglob(f"{result}.nc"))) for run in runs)
    scores = [name for name in one if str(name).endswith("_logp")]
    return max(np.nanmax(abs(one[name] - other[name])) for name in scores)


def _floor_of_the_map(regions: list[str]) -> floor.Row:
    design, checkpoint = V4.built_in(), Model.named(SMALL).checkpoint()
    families, places = (
        prompts.build(design, design.development, checkpoint, regions),
        sites.sweep("residual", checkpoint),
    )
    groups = [v4.queries(design, items, region, places, ["cross"]) for region in regions for items in families]
    return floor.row([Job(tuple(group.values)) for group in groups], checkpoint, Local.load(checkpoint, "cpu").module)


def measure(commit: str, scratch: Path) -> None:
    versions = {
        "then": _install(commit, scratch),
        "now": (ROOT, shlex.join([sys.executable, "-m", "patchstudy.study"])),
    }
    print(f"| make | seconds at {commit} | now | × faster | GB then | now | largest difference (nats) |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for target, folder, model in COMMANDS:
        runs = [scratch / name / folder / "run" for name in versions]
        (before, was), (after, peak) = (
            _make(*version, target, run, model) for version, run in zip(versions.values(), runs, strict=True)
        )
        difference = _difference(runs, RESULTS.get(target, target))
        figures = f"{before:.1f} | {after:.1f} | {before / after:.2f} | {was:.2f} | {peak:.2f} | {difference:.1e}"
        print(f"| {target} | {figures} |", flush=True)
    regions = xr.load_dataset(next((scratch / "now" / "v4").rglob("map.nc")))["region"].values.tolist()
    seconds, work, _ = _floor_of_the_map(regions)
    print(f"\nThe floor of that map, of {len(regions)} regions, is {seconds:.1f} s: {work}.\n")
