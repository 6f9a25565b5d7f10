"""Check a run from its folder alone: no model, no torch."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from patchstudy.analysis import ResultError
from patchstudy.analysis.results import result_kind

from . import terminal
from .errors import Refusal, refuse_any
from .folder import RunFolder, source_digest
from .v4 import audit as v4_audit


def audit(path: Path) -> None:
    folder = RunFolder(path)
    checks: dict[str, Callable[[], list[str]]] = {
        "the record, frozen files, results and history match their hashes": folder.damage,
        "the source snapshots match their hashes": partial(_sources, folder),
    }
    for name in folder.results:
        checks[f"{name}.nc follows from its raw scores, within its tolerances"] = partial(_result, folder, name)
    if folder.record["kind"] == "v4":
        checks["the families, cells, signs and weights are the frozen study's"] = partial(v4_audit.cells, folder)
        checks["the gate came before any confirmation inference"] = partial(v4_audit.order, folder)
    problems = []
    for claim, check in checks.items():
        try:
            found = check()
        except (ResultError, Refusal) as error:
            found = [str(error)]
        except (KeyError, ValueError, IndexError) as error:
            found = [f"cannot check that {claim}: something is missing or misshapen ({error})"]
        terminal.show([f"{'FAILED' if found else 'ok    '} {claim}"])
        problems += found
    refuse_any(f"The audit of {path} failed:", problems)
    terminal.show([f"The audit passed ({folder.state})."])


def _sources(folder: RunFolder) -> list[str]:
    problems = []
    for entry in (folder.record, *folder._log("disclosed")):
        name = f"source/{entry['source'][:16]}.zip"
        try:
            with zipfile.ZipFile(folder.path / name) as archive:
                found = source_digest({member: archive.read(member) for member in archive.namelist()})
        except (OSError, zipfile.BadZipFile):
            found = None
        if found != entry["source"]:
            problems.append(f"{name} is missing or has changed")
    return problems


def _result(folder: RunFolder, name: str) -> list[str]:
    dataset = folder[name]
    try:
        problems = result_kind(dataset).verify(dataset)
    except ResultError as error:
        problems = [str(error)]
    attrs = dataset.attrs
    observed = {"identity": "identity_error", "causal_prefix": "causal_prefix_error", "engines": "engine_difference"}
    problems += [
        f"{key} is past its tolerance" for check, key in observed.items() if attrs[key] > attrs[f"tolerance_{check}"]
    ]
    if attrs["engine"] == "tree" and not attrs["engine_difference"] >= 0:
        problems.append("the tree engine was not cross-checked")
    return [f"{name}.nc: {problem}" for problem in problems]
