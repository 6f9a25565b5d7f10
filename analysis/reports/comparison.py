"""Runs of one study on several models, as Datasets, figures and one page. Each run keeps its own stamp."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from .. import stamps
from ..pairs import several
from ..pairs.circuits.sections import ratio_in_words
from ..pairs.effects import OVERALL
from ..pairs.tasks import directions_of
from ..results import result_type
from ..runs.history import Observed, same_weights
from ..runs.registration import FrozenModel
from ..runs.reshape import EFFECT, along_runs, by_run, estimates, names_of
from ..runs.run import Run
from ..spec.edits import SWAP
from ..spec.outcomes import LOG_ODDS
from ..stats import hypotheses
from ..stored import patch_of, sweep_of
from ..surprisal.layout import without_grid
from ..wording.estimates import Estimate
from ..wording.parts import Finding, Heading, Notice, Part, Plot, Table
from ..wording.phrases import PEAK, amount, listed, units_of
from . import provenance
from .answer import Answer, answer, question

_MOST_DRAWN = 12  # contrasts in one figure
_MOST_SAID = 4  # runs, in the sentence about their estimates
_WHY = "Each run keeps its own stamp. No difference between models is tested."


def compared(run: Run) -> xr.Dataset | None:
    """The result that stands for a run, or None if it has nothing to compare but its gate.

    That is its confirmation, or else its exploration, or the first result of a study without a gate.
    """
    if "development" not in run.results:
        return without_grid(run[run.results[0]])
    current = [name for name in run.results if name not in run.superseded()]
    return run.patching if any(name.startswith(("confirmation", "exploration")) for name in current) else None


def _last_gate(run: Run) -> xr.Dataset:
    """The gate of the last model that the run tried, with that model and its revision as attributes."""
    gate = run["development"].isel(model=[-1])
    named = {"model": gate["model"].item(), "revision": gate["revision"].item()}
    return gate.drop_vars("revision").squeeze("model", drop=True).assign_attrs(named)


def _blocks(run: Run) -> int | None:
    """The number of blocks in the run's latest model, if that was recorded."""
    return next((event.blocks for event in reversed(run.events.of(Observed))), None)


def twins(runs: Sequence[Run]) -> Iterator[str]:
    """Warn of each two runs whose models have different revisions, and yet are one model."""
    for one, other in itertools.combinations(runs, 2):
        first, second = _last_model(one), _last_model(other)
        if first.revision == second.revision:
            continue
        names = f"{_with_revision(first)} and {_with_revision(second)}"
        weights = _weights(one), _weights(other)
        if same_weights(*weights):
            yield f"{names} have the same weights, so they are one model under two names."
        elif not all(weights) and _have_the_same_gate_scores(one, other):  # a server's weights cannot be read
            yield f"{names} gave exactly the same scores at the gate, so they are probably one model under two names."


def _last_model(run: Run) -> FrozenModel:
    """The model of the run's latest attempt."""
    name = run.events.attempts()[-1].model
    return next(model for model in run.registration.models if model.name == name)


def _with_revision(model: FrozenModel) -> str:
    return f"{model.name}@{model.requested}" if model.requested and "@" not in model.name else model.name


def _weights(run: Run) -> str | None:
    """The checksums of the run's latest model, if they were recorded."""
    return next((event.weights for event in reversed(run.events.of(Observed)) if event.weights), None)


def _have_the_same_gate_scores(one: Run, other: Run) -> bool:
    if "development" not in one.results or "development" not in other.results:
        return False
    return np.array_equal(_last_gate(one)["baseline_logp"], _last_gate(other)["baseline_logp"])


def _with_run(run: Run, dataset: xr.Dataset) -> xr.Dataset:
    """Add the run's id and state to a result's attributes."""
    return dataset.assign_attrs(record=run.id, run_state=run.state)


@dataclass(frozen=True)
class Comparison:
    """Several runs side by side. Make one with `Comparison.of`."""

    runs: dict[str, Run]  # by name
    combined: xr.Dataset  # one result of each, along `run`
    maps: dict[str, xr.Dataset]  # by component

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Comparison:
        """Compare these runs by their results or, if none has got further, by their gates."""
        named = dict(zip(names_of(runs), runs, strict=True))
        results = [compared(run) for run in runs]
        only_gates = all(result is None for result in results)
        datasets = []
        for run, result in zip(runs, results, strict=True):
            if result is None:
                gate = _last_gate(run)
                # Beside other runs' results, a run that has only its gate keeps just its place and its stamp.
                result = gate if only_gates else xr.Dataset(attrs=gate.attrs)
            datasets.append(_with_run(run, result))
        return cls(named, along_runs(datasets, list(named)), _maps(named))

    def plots(self) -> dict[str, Plot]:
        """Every plot, by the name of its file. The main one is first."""
        plots = {}
        if any(row.hypothesis for row in self._rows):
            plots["summary"] = hypotheses.plot(self.combined, self._rows)
        found = estimates(self.combined)
        if found is not None:
            starts = range(0, found.sizes["contrast"], _MOST_DRAWN)
            for number, start in enumerate(starts, 1):
                part = f" Part {number} of {len(starts)}." if len(starts) > 1 else ""
                caption = f"Each run's estimate, with its 95% interval and its stamp.{part}"
                shown = found.isel(contrast=slice(start, start + _MOST_DRAWN))
                plots["forest" if number == 1 else f"forest-{number}"] = Plot("runs_forest", caption, shown)
        if "retention" in self.combined:
            plots["retention"] = Plot("maps_by_depth", "Answers kept after each arm's transplant.", self.combined)
        for component, maps in self.maps.items():
            contrasts = [OVERALL] if OVERALL in maps["contrast"] else maps["contrast"].values
            for number, name in enumerate(contrasts, 1):
                caption = f"Exploratory maps ({component}) of the contrast {name}, with 95% intervals."
                plots[f"map-{component}-{number}"] = Plot("maps_by_depth", caption, maps.sel(contrast=[name]))
        return plots

    def answer(self) -> Answer:
        """What the first screen of the comparison's page says."""
        frozen = self._first_run.registration
        main = next(iter(self.plots().values()), None)
        if main and main.name == "runs_forest":
            caption = "Each run's estimate of the first contrast, with its 95% interval. Any others are drawn below."
            main = Plot(main.name, caption, main.dataset.isel(contrast=[0]))
        sentences = list(self._sentences())
        caption = "Each run's estimates. Intervals are corrected for the number of hypotheses"
        finding = Finding(sentences, main, (), self._rows, caption, sentences)
        subject = f"{frozen.protocol}, in {len(self.runs)} runs"
        return Answer(question(frozen), subject, "comparison", _WHY, finding, list(self._warnings()), [])

    @cached_property
    def _rows(self) -> list[Estimate]:
        """Each hypothesis in each run that confirmed it, with the runs side by side."""
        by_name: dict[str, list[Estimate]] = {}
        for (label, _), run in zip(by_run(self.combined), self.runs.values(), strict=True):
            if "confirmation" in run.results:
                result = run["confirmation"]
                for row in filter(lambda row: row.hypothesis, result_type(result).finding(result).estimates):
                    name = f"{row.name}, on {label} ({stamps.evidence(result.attrs)})"
                    by_name.setdefault(row.name, []).append(replace(row, name=name))
        return [row for rows in by_name.values() for row in rows]

    @property
    def _first_run(self) -> Run:
        return next(iter(self.runs.values()))

    def _sentences(self) -> Iterator[str]:
        """Say what the runs found: their gates, their estimates and their endpoint bands, where they have them."""
        results = dict(by_run(self.combined))
        if "development" in self._first_run.results:
            yield _gates_sentence(results)
        found = estimates(self.combined)
        if found is not None:
            yield _estimates_sentence(found)
        if "retention" in self.combined:
            for name, result in results.items():
                yield _endpoint_sentence(name, result)

    def _warnings(self) -> Iterator[str]:
        """Warn of what makes the runs unlike, of any that are missing, and of what each run's report warns of."""
        yield from self._differences()
        yield from twins(list(self.runs.values()))
        yield from self._missing_models()
        yield from self._warnings_of_the_runs()

    def _differences(self) -> Iterator[str]:
        """Warn if the runs differ in their sites, their models' depths or their families."""
        results = [result for result in map(compared, self.runs.values()) if result is not None]
        sites = set(map(stamps.site_or_circuit, results))
        depths = {_blocks(run) for run in self.runs.values()} - {None}
        if len(sites) > 1:
            yield "The runs patch different blocks or heads: see the table."
        elif any(sites) and len(depths) > 1:
            yield "The models differ in their number of blocks, so the same block is at different relative depths."
        if len({run.registration.precision for run in self.runs.values()}) > 1:
            yield "The runs are frozen in different precisions, so rounding alone makes them differ a little."
        if len({result.attrs["title"] == "Confirmation" for result in results}) > 1:
            yield "Some runs are on the confirmation families, and others on the development ones."

    def _missing_models(self) -> Iterator[str]:
        """Warn of models that were registered together with these, but whose runs are not compared."""
        shown: set[str] = set()
        panel: dict[str, str] = {}
        for run in self.runs.values():
            shown.update(model.revision for model in run.registration.models)
            panel |= run.registration.panel
        missing = [name for name, revision in panel.items() if revision not in shown]
        if missing:
            yield f"Named for this study with the others, but not shown: {', '.join(missing)}."

    def _warnings_of_the_runs(self) -> Iterator[str]:
        """Give each of the runs' warnings once, and name the runs that have it unless they all do."""
        runs_with: dict[str, list[str]] = {}
        for name, run in self.runs.items():
            for warning in answer(run).warnings:
                if warning != PEAK:
                    runs_with.setdefault(warning, []).append(name)
        for warning, names in runs_with.items():
            yield warning if len(names) == len(self.runs) else f"{listed(names)}: {warning}"

    def table(self) -> Table:
        """Tabulate each run's model, gate, site and stamp, and any circuit's faithfulness."""
        rows = []
        for (name, run), (_, part) in zip(self.runs.items(), by_run(self.combined), strict=True):
            result = compared(run)
            attrs = part.attrs if result is None else result.attrs
            row = {
                "model": attrs["model"],
                "revision": attrs["revision"].removeprefix("sha256:")[:8],
                "run": name,
                "blocks": str(_blocks(run) or ""),
            }
            if "development" in run.results:
                row["gate"] = "passed" if _last_gate(run)["passed"].item() else "FAILED"
                row["site"] = "" if result is None else stamps.site_or_circuit(result)
            row["stamp"] = stamps.evidence(attrs)
            for test, circuit in ({} if result is None else several.circuits(result)).items():
                heading = f"faithfulness of “{test}”" if test else "faithfulness"
                row[heading] = ratio_in_words(circuit.sel(contrast=OVERALL), "faithfulness")
            rows.append(row)
        return Table("runs", "The runs", pd.DataFrame(rows).fillna(""))

    def parts(self) -> Iterator[Part]:
        """What stands below the answer: the table of runs, the plots and every estimate."""
        yield self.table()
        yield from (plot for plot in self.plots().values() if not plot.estimates)  # that one is above
        found = estimates(self.combined)
        if found is not None:
            cells = found.reset_coords(drop=True).to_dataframe(["contrast", "estimate", "run"]).dropna(how="all")
            cells = cells.rename(columns=lambda name: name.removeprefix("effect_")).reset_index()
            yield Table(
                "estimates", f"Every estimate ({units_of(self.combined)}), with its 95% interval", cells, folded=True
            )

    def chapters(self) -> Iterator[list[Part]]:
        """A chapter for each run, with its answer and its record."""
        for name, run in self.runs.items():
            summary = answer(run)
            yield [
                Heading(f"{name}: {summary.subject}; {summary.stamp}"),
                summary.why,
                " ".join(summary.finding.sentences),
                *map(Notice, summary.warnings),
                *provenance.record(run),
            ]


def _gates_sentence(results: dict[str, xr.Dataset]) -> str:
    """Say how many runs passed the gate, and which failed it."""
    failed = [name for name, result in results.items() if "gate failed" in result.attrs["run_state"]]
    passed = sum("gate passed" in result.attrs["run_state"] for result in results.values())
    who_failed = f"; {listed(failed)} failed it" if failed else ""
    return f"The gate was passed in {passed} of {len(results)} runs{who_failed}."


def _estimates_sentence(found: xr.Dataset) -> str:
    """Say what the first estimate of the first contrast was, in the first few runs that have one."""
    clauses: list[str] = []
    for name, cell in by_run(found.isel(contrast=0, estimate=0)):
        if cell["effect_mean"].notnull():
            clauses.append(f"{amount(cell, first=not clauses)} on {name}, {stamps.evidence(cell.attrs)}")
    if len(clauses) > _MOST_SAID:
        clauses = [*clauses[:_MOST_SAID], "the table has the rest"]
    what = "garden-path cost in" if "cost" in found["estimate"] else "patch's effect on the contrast"
    return f"The {what} {found['contrast'].values[0]} was {'; '.join(clauses)}."


def _endpoint_sentence(name: str, address: xr.Dataset) -> str:
    """Say where one run's endpoint band begins: the blocks whose state carries the answer itself."""
    band = address["layer"].values[address["endpoint_band"].values == 1]
    blocks = address["retention"].isel(arm=0).count().item()
    where = f"from block {band[0]} of {blocks}" if len(band) else "nowhere"
    return f"In {name} the state carries the answer itself {where}."


def _maps(runs: dict[str, Run]) -> dict[str, xr.Dataset]:
    """For each component, each run's map with the most regions, along `run`."""
    by_component: dict[str, dict[str, xr.Dataset]] = {}
    for name, run in runs.items():
        # A wider map comes later, and so replaces a narrower one.
        for patch_map in sorted(_comparable_maps(run), key=lambda patch_map: patch_map.sizes["region"]):
            by_component.setdefault(_component(patch_map), {})[name] = _with_run(run, _cross_by_depth(patch_map))
    return {component: along_runs(list(maps.values()), list(maps)) for component, maps in by_component.items()}


def _comparable_maps(run: Run) -> list[xr.Dataset]:
    """A run's current maps, without those of heads or tokens, which models do not share, or by dose or construction.

    A screened map has too few sites to make a curve.
    """
    maps = [run[name] for name in run.results if name.startswith("map") and name not in run.superseded()]
    return [each for each in maps if "effect_mean" in each and _is_comparable(each)]


def _is_comparable(patch_map: xr.Dataset) -> bool:
    patch, sweep = patch_of(patch_map), sweep_of(patch_map)
    is_of_one_construction = patch.fitted_subspace and patch.fitted_subspace.fit_on not in ("", OVERALL)
    if patch.given or patch.outcome != LOG_ODDS:  # whose curves would lie beside others that mean something else
        return False
    return not (sweep.has_heads or sweep.tokens or sweep.screen or patch.dose or is_of_one_construction)


def _component(patch_map: xr.Dataset) -> str:
    """Name what a map patched, with all that sets it apart, as in "mlp" or "residual-das-1"."""
    patch, sweep, directions = patch_of(patch_map), sweep_of(patch_map), directions_of(patch_map.attrs)
    words: list[object] = [sweep.component]
    if patch.subspace:
        words += [patch.subspace.request["method"], patch.subspace.rank]
    words += [patch.edit != SWAP and patch.edit]
    words += [len(directions) == 1 and directions[0], *patch.to, sweep.window > 1 and f"window-{sweep.window}"]
    return "-".join(str(word) for word in words if word)


def _cross_by_depth(patch_map: xr.Dataset) -> xr.Dataset:
    """A map's cross effect, with each block's `depth`, from 0 at the first to 1 at the last."""
    cross = patch_map[EFFECT].sel(estimate="cross", drop=True).reset_coords(drop=True)
    depth = patch_map["layer"] / max(1, patch_map.sizes["layer"] - 1)
    return cross.assign(depth=depth.assign_attrs(long_name="relative depth", units="1"))
