"""Read a run folder. docs/results.md describes the format."""

from __future__ import annotations

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from .cells import ResultError

FORMAT_VERSION = 1
RECORD, HISTORY = "record.json", "history.jsonl"
Event = dict[str, Any]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Run:
    """A run folder as it stood when it was opened. Results are loaded whole, so no file stays open.

    `run["confirmation"]` is the Dataset in confirmation.nc, and `run.results` lists the names.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise ResultError(f"There is no run folder at {path}. Check the path, or start one with `dev-gate`.")
        try:
            self.record: dict[str, Any] = json.loads((self.path / RECORD).read_bytes())
            if (version := self.record["format_version"]) > FORMAT_VERSION:
                raise ResultError(f"{path} has format version {version}, from a later patchstudy. Upgrade to open it.")
            if missing := {"kind", "files", "models", "settings", "protocol", "study"} - set(self.record):
                raise KeyError(*missing)
        except ResultError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            raise self._damaged(RECORD) from None
        try:
            self._events: list[Event] = [json.loads(line) for line in (self.path / HISTORY).read_bytes().splitlines()]
            if not self._events or any({"event", "time", "hash"} - set(event) for event in self._events):
                raise ValueError
        except (OSError, ValueError, TypeError):
            raise self._damaged(HISTORY) from None
        self._loaded: dict[str, xr.Dataset] = {}

    def _damaged(self, name: str) -> ResultError:
        return ResultError(
            f"{self.path} is not a whole run folder: {name} is missing or damaged. "
            "Check the path, restore the file from a copy, or start again in a new folder."
        )

    def _log(self, event: str, stage: str | None = None) -> list[Event]:
        return [e for e in self._events if e["event"] == event and stage in (None, e.get("stage"))]

    @property
    def results(self) -> list[str]:
        """The names of the results so far, in the order of their making."""
        return list(dict.fromkeys(event["stage"] for event in self._log("result")))

    def __getitem__(self, name: str) -> xr.Dataset:
        if name not in self.results:
            raise ResultError(f"{self.path} has no {name} result. It has: {', '.join(self.results) or 'none'}.")
        if name not in self._loaded:
            try:
                self._loaded[name] = xr.load_dataset(self.path / f"{name}.nc", engine="netcdf4")
            except (OSError, ValueError, RuntimeError):
                raise self._damaged(f"{name}.nc") from None
        return self._loaded[name]

    @property
    def patching(self) -> xr.Dataset:
        """The confirmation result if there is one, and otherwise the exploratory one."""
        return self["confirmation" if "confirmation" in self.results else "exploration"]

    def _finished(self, stage: str) -> bool:
        return any(event["final"] for event in self._log("result", stage))

    @cached_property
    def _altered(self) -> list[str]:
        """Finished results that are not, byte for byte, what the history says was written."""
        written = {f"{event['stage']}.nc": event["sha256"] for event in self._log("result") if event["final"]}
        return [
            name
            for name, digest in written.items()
            if not (self.path / name).is_file() or sha256((self.path / name).read_bytes()) != digest
        ]

    @property
    def history(self) -> pd.DataFrame:
        """One row for each attempt at a stage."""
        rows: list[dict[str, Any]] = []
        for event in self._events:
            if event["event"] == "started":
                rows.append({"started": event["time"], "stage": event["stage"], "model": event["model"]})
                rows[-1]["outcome"] = "running, or killed"
            elif event["event"] == "ended" and rows:
                rows[-1] |= {"outcome": event["outcome"], "seconds": event.get("seconds")}
                rows[-1]["peak GB"] = event["peak_bytes"] / 1e9 if "peak_bytes" in event else None
        return pd.DataFrame(rows, columns=["started", "stage", "model", "outcome", "seconds", "peak GB"])

    @property
    def state(self) -> str:
        """Where the run stands, in a few words."""
        stages = dict.fromkeys(event["stage"] for event in self._log("started"))
        words = []
        for stage in stages:
            if not self._finished(stage):
                words.append(f"{stage} unfinished")
            elif stage == "development":
                words.append("gate passed" if self._log("result", stage)[-1]["passed"] else "gate failed")
            else:
                words.append(f"{stage} finished")
        return ", ".join(words) or "frozen, with no inference yet"

    def _summary(self) -> dict[str, str]:
        stamps = [self[name].attrs["deviations"].split("\n") for name in self.results]
        deviations = dict.fromkeys(line for lines in stamps for line in lines if line != "none")
        rows = {"run": str(self.path), "protocol": self.record["protocol"], "state": self.state}
        rows["models"] = ", ".join(model["name"] for model in self.record["models"])
        rows |= {
            f'run["{name}"]': f"{self[name].attrs['title']} ({self[name].attrs['evidence']})" for name in self.results
        }
        rows["deviations"] = "; ".join(deviations or self.record["deviations"]) or "none"
        if self._altered:
            rows["WARNING"] = f"{', '.join(self._altered)} changed after the run: see `patchstudy audit`"
        return rows

    def __repr__(self) -> str:
        return "\n".join(f"{key}: {value}" for key, value in self._summary().items())

    def _repr_html_(self) -> str:
        from markupsafe import Markup

        row = Markup('<tr><th>{}</th><td style="text-align:left">{}</td></tr>')
        return f'<table class="tex2jax_ignore">{"".join(row.format(*item) for item in self._summary().items())}</table>'


def open_run(path: str | Path = "runs/latest") -> Run:
    """Open a run folder, in any state."""
    return Run(path)
