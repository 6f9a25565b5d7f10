"""Read a run folder. docs/results.md describes the format."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from .. import deviations
from ..address.verdicts import with_t1_relabelled
from ..cells import ResultError
from ..columns import prefixed
from ..formats import FORMAT_VERSION
from ..pairs import several
from ..results import result_type
from ..spec.values import html_table
from ..stamps import FITS, evidence
from ..stats import hypotheses
from ..subspaces import with_fit
from ..surprisal import upgrade
from . import links
from .history import Ended, Frozen, History, Published, Registered, Started
from .registration import Registration

RECORD, HISTORY, PREREGISTRATION = "record.json", "history.jsonl", "preregistration.md"
_UPGRADES = {"address": with_t1_relabelled, "surprisal": upgrade.whole}  # by the type of result


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Run:
    """A run folder as it stood when it was opened. Results are loaded whole, so no file stays open.

    `run["confirmation"]` is the Dataset in confirmation.nc, and `run.results` lists the names.
    """

    def __init__(self, path: str | Path, current: str | None = None, outlook: str | None = None) -> None:
        self.path = links.follow(Path(path))
        self._current = current
        self.outlook = outlook  # from `dev_gate`: the stamp that a confirmation would get, and why
        if not self.path.is_dir():
            raise ResultError(f"There is no run folder at {path}. Check the path, or start one with `dev-gate`.")
        try:
            self.record: dict[str, Any] = json.loads((self.path / RECORD).read_bytes())
            version = self.record["format_version"]
            if version > FORMAT_VERSION:
                raise ResultError(f"{path} has format version {version}, from a later patchstudy. Upgrade to open it.")
            self.registration = Registration.model_validate(self.record)
        except ResultError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise self._damaged(RECORD) from None
        self.events = self.read_events()
        self._loaded: dict[tuple[str, str], xr.Dataset] = {}

    def read_events(self) -> History:
        """Read the history as it now stands on disk."""
        try:
            events = History((self.path / HISTORY).read_bytes())
        except (OSError, ValueError, RecursionError):
            raise self._damaged(HISTORY) from None
        if not events.lines:
            raise self._damaged(HISTORY)
        return events

    def _damaged(self, name: str) -> ResultError:
        return ResultError(
            f"{self.path} is not a whole run folder: {name} is missing or damaged. "
            "Check the path, restore the file from a copy, or start again in a new folder."
        )

    @property
    def id(self) -> str:
        """The hash of its record, which no move or copy changes."""
        return next((event.record for event in self.events.of(Frozen)), "")

    @property
    def preregistration(self) -> Registered | None:
        """The event of writing preregistration.md, if that was done."""
        return next(iter(self.events.of(Registered)), None)

    @property
    def results(self) -> list[str]:
        """The names of the results so far, in the order of their making."""
        return list(dict.fromkeys(event.stage for event in self.events.of(Published)))

    def __getitem__(self, name: str) -> xr.Dataset:
        """Load the result of this name. One of an older format is brought up to date in memory."""
        if name not in self.results:
            raise ResultError(f"{self.path} has no {name} result. It has: {', '.join(self.results) or 'none'}.")
        key = name, self.events.of(Published, name)[-1].sha256  # a ladder adds to its gate's result
        if key not in self._loaded:
            try:
                stored = xr.load_dataset(self.path / f"{name}.nc", engine="netcdf4")
                to_current_format = _UPGRADES.get(stored.attrs.get("result", ""))
                self._loaded[key] = to_current_format(stored) if to_current_format else stored
            except (OSError, ValueError, RuntimeError, KeyError, IndexError):
                raise self._damaged(f"{name}.nc") from None
        return self._loaded[key]

    @property
    def current(self) -> str | None:
        """The name of the result of the call that returned this Run, or else of the newest result."""
        return self._current or next(reversed(self.results), None)

    @property
    def main(self) -> str | None:
        """The name of the result to lead with: the confirmation, or else the newest on the last model gated."""
        current = [name for name in self.results if name not in self.superseded()]
        return "confirmation" if "confirmation" in current else next(reversed(current), None)

    @property
    def patching(self) -> xr.Dataset:
        """The confirmation result if there is one, and otherwise the exploratory one, on the last model gated."""
        if "confirmation" in self.results:
            return self["confirmation"]
        return self._newest("exploration", "explore")

    @property
    def map(self) -> xr.Dataset:
        """The newest map."""
        return self._newest("map", "map")

    @property
    def circuit(self) -> xr.Dataset:
        """The newest result of `circuit`: each edge's score, and the faithfulness curve."""
        return self._newest("circuit", "circuit")

    def _newest(self, stage: str, command: str) -> xr.Dataset:
        """A stage's newest result or, if the call that returned this Run was for an earlier one, that."""
        names = [name for name in self.results if name.split("-")[0] == stage]
        names.sort(key=lambda name: name == self._current)
        if names and set(names) <= set(self.superseded()):
            raise ResultError(
                f"The {stage} in {self.path} is of {self[names[-1]].attrs['model']}, and the ladder has moved on. "
                f'Run `{command}` again, or ask for run["{names[-1]}"].'
            )
        return self[names[-1] if names else stage]

    @property
    def tests(self) -> dict[str, xr.Dataset]:
        """Each test as a Dataset of its own, with its fits. A lone test may have the empty name.

        They are the exploration's if `explore` returned this Run, and otherwise those of `patching`.
        """
        was_explored = str(self._current).startswith("exploration")
        tested = self[str(self._current)] if was_explored else self.patching
        by_name = several.split(tested.drop_dims("hypothesis", errors="ignore"))
        for name, result in by_name.items():
            for fit in (result.attrs.get(f"{stage}_result") for stage in FITS):
                by_name[name] = with_fit(by_name[name], self[fit]) if fit else by_name[name]
        return by_name

    @property
    def verdicts(self) -> pd.DataFrame:
        """A row for each hypothesis: its mean, the interval that judged it, its verdict, and the stamp."""
        confirmation = self["confirmation"]
        return hypotheses.as_frame(confirmation).assign(evidence=evidence(confirmation.attrs))

    def superseded(self) -> list[str]:
        """Results on a model that the ladder has since left behind."""
        gated = [event.model for event in self.events.of(Published, "development")]
        later = [each for each in self.events.attempts() if each.published and each.stage != "development"]
        return [each.stage for each in later if each.model in gated[:-1]]

    def altered(self) -> list[str]:
        """Results that are not, byte for byte, what the history says was written."""
        written: dict[str, str] = {}
        for event in self.events:
            if isinstance(event, Published):
                written[f"{event.stage}.nc"] = event.sha256
            elif isinstance(event, Started) and not self.events.finished(event.stage):
                written.pop(f"{event.stage}.nc", None)  # a ladder's next model may be in the file already
        return [
            name
            for name, digest in written.items()
            if not (self.path / name).is_file() or sha256((self.path / name).read_bytes()) != digest
        ]

    @property
    def history(self) -> pd.DataFrame:
        """One row for each attempt at a stage."""
        rows = []
        for attempt in self.events.attempts():
            end = attempt.ended or Ended(stage=attempt.stage, outcome="running, or killed")
            peak_gb = None if end.peak_bytes is None else end.peak_bytes / 1e9
            rows.append((attempt.started.time, attempt.stage, attempt.model, end.outcome, end.seconds, peak_gb))
        table = pd.DataFrame(rows, columns=["started", "stage", "model", "outcome", "seconds", "peak GB"])
        return table.astype({"seconds": float, "peak GB": float})

    @property
    def state(self) -> str:
        """Where the run stands, in a few words."""
        words = []
        for stage in dict.fromkeys(event.stage for event in self.events.of(Started)):
            if not self.events.finished(stage):
                words.append(f"{stage} unfinished")
                continue
            passed = self.events.of(Published, stage)[-1].passed
            if passed is None:  # so it is no gate
                words.append(f"{stage} finished")
            else:
                words.append("gate passed" if passed else "gate failed")
        return ", ".join(words) or f"{'registered' if self.preregistration else 'frozen'}, with no inference yet"

    def _summary(self) -> dict[str, str]:
        """The rows that show the run in a terminal or a notebook."""
        stamped = dict.fromkeys(each.text for name in self.results for each in deviations.of(self[name].attrs))
        rows = {"run": str(self.path), "protocol": self.registration.protocol, "state": self.state}
        rows["models"] = ", ".join(model.name for model in self.registration.models)
        for name in self.results:
            attrs = self[name].attrs
            earlier = f", on an earlier model: {attrs['model']}" if name in self.superseded() else ""
            rows[f'run["{name}"]'] = f"{attrs['title']} ({evidence(attrs)}){earlier}"
        if self.outlook:
            rows["outlook"] = self.outlook
        rows["deviations"] = "; ".join(stamped or self.registration.deviations) or "none"
        if altered := self.altered():
            rows["WARNING"] = f"{', '.join(altered)} changed after the run: see `patchstudy audit`"
        return rows

    def __repr__(self) -> str:
        return "\n".join(f"{key}: {value}" for key, value in self._summary().items())

    def _repr_html_(self) -> str:
        """Its summary and, unless it has been altered, the table that opens its report."""
        page = html_table(self._summary())
        if self.main and not self.altered():
            result = prefixed(self[self.main])
            finding = result_type(result).finding(result)
            if finding.estimates:
                page += finding.table.frame.to_html(index=False, classes="tex2jax_ignore")
                page += html_table(
                    {f"{self.main} ({evidence(result.attrs)})": " ".join([f"{finding.caption}.", *finding.notes])}
                )
        return page


def open_run(path: str | Path = "runs/latest") -> Run:
    """Open a run folder, in any state."""
    return Run(path)
