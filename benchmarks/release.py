"""Time whole commands beside those of an earlier commit, with their peak memory, and compare what they saved."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import xarray as xr

ROOT, SMALL = Path(__file__).parents[1], "HuggingFaceTB/SmolLM2-135M"
# Each make target, with its settings and the result that is compared.
COMMANDS = {
    "dev-gate": ([f"MODEL={SMALL}"], "development"),
    "explore": ([], "exploration"),
    "map": (["ARGS=--region end"], "map"),
    "demo": ([], "exploration"),
    "agreement": ([], "confirmation"),
    "address": (["MODEL=HuggingFaceTB/SmolLM2-360M"], "address"),
}
_AFTER_THE_GATE = ("explore", "map")


def _install(commit: str | None, folder: Path) -> Path:
    """Install a commit, or else the files as they are now, beside the libraries that are installed here."""
    source = folder / "source"
    source.mkdir(parents=True)
    if commit:
        archive = subprocess.check_output(["git", "archive", "--", commit], cwd=ROOT)
    else:
        names = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
        archive = subprocess.check_output(["tar", "-c", "-T", "-"], input=names, cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return folder


def _make(version: Path, target: str, name: str) -> tuple[float, float]:
    """Make a target in a new folder of this name. Gives its seconds, and the GB of its largest process."""
    folder, site = version / name, version / "site"
    if target in _AFTER_THE_GATE:
        if not (version / "gate").exists():
            _make(version, "dev-gate", "gate")
        shutil.copytree(version / "gate", folder, symlinks=True)
    folder.mkdir(exist_ok=True)
    command = shlex.join(["env", f"PYTHONPATH={site}", str(site / "bin" / "patchstudy")])
    make = ["make", "--file", version / "source" / "Makefile", "--assume-old=install", target, "RUN=run"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "ARGS"))}
    with (log := folder / "log").open("w") as output:
        started = time.perf_counter()
        child = subprocess.Popen(
            [*make, f"PATCHSTUDY={command}", *COMMANDS[target][0]], cwd=folder, env=plain, stdout=output, stderr=output
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(log.read_text())
    return time.perf_counter() - started, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def _difference(files: list[Path]) -> float:
    one, other = map(xr.load_dataset, files)
    scores = [name for name in one if str(name).endswith("_logp")]
    return max(np.nanmax(abs(one[name] - other[name])) for name in scores)


def measure(options: argparse.Namespace, scratch: Path) -> None:
    versions = [_install(options.against, scratch / "then"), _install(None, scratch / "now")]
    print(f"The medians of {options.rounds} alternating runs\n")
    print(f"| make | seconds at {options.against} | now | × faster | GB then | now | largest difference (nats) |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for target in options.commands:
        rounds = [[_make(each, target, f"{target}-{number}") for each in versions] for number in range(options.rounds)]
        (before, was), (after, peak) = np.median(rounds, axis=0)
        difference = _difference([each / f"{target}-0" / "run" / f"{COMMANDS[target][1]}.nc" for each in versions])
        figures = f"{before:.1f} | {after:.1f} | {before / after:.2f} | {was:.2f} | {peak:.2f} | {difference:.1e}"
        print(f"| {target} | {figures} |", flush=True)
