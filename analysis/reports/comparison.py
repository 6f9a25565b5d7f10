"""Runs of one study on several models, as Datasets, figures and one page. Each run keeps its own stamp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import xarray as xr

from .. import stamps
from ..pairs.effects import OVERALL
from ..runs.history import Observed
from ..runs.reshape import EFFECT, along_runs, by_run, estimates, names_of
from ..runs.run import Run
from ..surprisal.layout import without_grid
from ..wording.parts import Finding, Heading, Notice, Part, Plot, Table
from ..wording.phrases import PEAK, amount, listed
from . import provenance
from .answer import Answer, answer, question

_MOST_DRAWN = 6
_WHY = "Each run keeps its own stamp. No difference between models is tested."


def compared(run: Run) -> xr.Dataset | None:
    """Its confirmation, or else its exploration, or the first result of a study without a gate."""
    if "development" not in run.results:
        return without_grid(run[run.results[0]])
    current = [name for name in run.results if name not in run.superseded()]
    return run.patching if any(name.startswith(("confirmation", "exploration")) for name in current) else None


def _last_gate(run: Run) -> xr.Dataset:
    gate = run["development"].isel(model=[-1])
    named = {"model": gate["model"].item(), "revision": gate["revision"].item()}
    return gate.drop_vars("revision").squeeze("model", drop=True).assign_attrs(named)


def _blocks(run: Run) -> int | None:
    return next((event.blocks for event in reversed(run.events.of(Observed))), None)


def _with_run(run: Run, dataset: xr.Dataset) -> xr.Dataset:
    return dataset.assign_attrs(record=run.id, run_state=run.state)


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, Run]
    combined: xr.Dataset
    maps: dict[str, xr.Dataset]  # by component

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Comparison:
        named, results = dict(zip(names_of(runs), runs, strict=True)), [*map(compared, runs)]
        if any(own is not None for own in results):  # a run that has only its gate keeps its place and its stamp
            filled = [
                xr.Dataset(attrs=_last_gate(run).attrs) if own is None else own
                for run, own in zip(runs, results, strict=True)
            ]
        else:
            filled = [*map(_last_gate, runs)]
        return cls(named, along_runs([*map(_with_run, runs, filled)], [*named]), _maps(named))

    def plots(self) -> dict[str, Plot]:
        """By the name of each one's file. The main one is first."""
        plots, found = {}, estimates(self.combined)
        if found is not None:
            caption = "Each run's estimate, with its 95% interval and its stamp."
            plots["forest"] = Plot("runs_forest", caption, found.isel(contrast=slice(_MOST_DRAWN)))
        if "retention" in self.combined:
            plots["retention"] = Plot("maps_by_depth", "Answers kept after each arm's transplant.", self.combined)
        for component, maps in self.maps.items():
            contrasts = [OVERALL] if OVERALL in maps["contrast"] else maps["contrast"].values[:_MOST_DRAWN]
            for number, name in enumerate(contrasts, 1):
                caption = f"Exploratory maps ({component}) of the contrast {name}, with 95% intervals."
                plots[f"map-{component}-{number}"] = Plot("maps_by_depth", caption, maps.sel(contrast=[name]))
        return plots

    def answer(self) -> Answer:
        first, main = next(iter(self.runs.values())), next(iter(self.plots().values()), None)
        if main and main.name == "runs_forest":
            main = Plot(main.name, main.caption, main.dataset.isel(contrast=[0]))
        finding = Finding([*self._sentences()], main)
        subject = f"{first.registration.protocol}, in {len(self.runs)} runs"
        return Answer(question(first.registration), subject, "comparison", _WHY, finding, [*self._warnings()], [])

    def _sentences(self) -> Iterator[str]:
        runs, found = dict(by_run(self.combined)), estimates(self.combined)
        if "development" in next(iter(self.runs.values())).results:
            failed = [name for name, own in runs.items() if "gate failed" in own.attrs["run_state"]]
            passed = sum("gate passed" in own.attrs["run_state"] for own in runs.values())
            who = f"; {listed(failed)} failed it" * bool(failed)
            yield f"The gate was passed in {passed} of {len(runs)} runs{who}."
        if found is not None:
            cells = [
                (name, own) for name, own in by_run(found.isel(contrast=0, estimate=0)) if own["effect_mean"].notnull()
            ]
            said = [
                f"{amount(own, first=not index)} on {name}, {stamps.evidence(own.attrs)}"
                for index, (name, own) in enumerate(cells)
            ]
            what = "garden-path cost in" if "cost" in found["estimate"] else "patch's effect on the contrast"
            said[4:] = ["the table has the rest"] * (len(said) > 4)
            yield f"The {what} {found['contrast'].values[0]} was {'; '.join(said)}."
        for name, own in runs.items() if "retention" in self.combined else ():
            band = own["layer"].values[own["endpoint_band"].values == 1]
            where = f"from block {band[0]} of {own['retention'].isel(arm=0).count().item()}" if len(band) else "nowhere"
            yield f"In {name} the state carries the answer itself {where}."

    def _warnings(self) -> Iterator[str]:
        stamped = [own.attrs for run in self.runs.values() if (own := compared(run)) is not None]
        if len({stamps.site(attrs) for attrs in stamped}) > 1:
            yield "The runs patch different blocks or heads: see the table."
        elif stamped and stamps.site(stamped[0]) and len({*map(_blocks, self.runs.values())} - {None}) > 1:
            yield "The models differ in their number of blocks, so the same block is at different relative depths."
        if len({attrs.get("split") for attrs in stamped}) > 1:
            yield "Some runs are on the confirmation families, and others on the development ones."
        shown = {model.revision for run in self.runs.values() for model in run.registration.models}
        named = {name: own for run in self.runs.values() for name, own in run.registration.panel.items()}
        if missing := [name for name, revision in named.items() if revision not in shown]:
            yield f"Named for this study with the others, but not shown: {', '.join(missing)}."
        own_warnings = {name: answer(run).warnings for name, run in self.runs.items()}
        for line in dict.fromkeys(line for lines in own_warnings.values() for line in lines if line != PEAK):
            where = [name for name, lines in own_warnings.items() if line in lines]
            yield line if len(where) == len(self.runs) else f"{listed(where)}: {line}"

    def table(self) -> Table:
        rows = []
        for (name, run), (_, own) in zip(self.runs.items(), by_run(self.combined), strict=True):
            attrs = (found if (found := compared(run)) is not None else own).attrs
            row = {"model": attrs["model"], "revision": attrs["revision"].removeprefix("sha256:")[:8], "run": name}
            row["blocks"] = str(_blocks(run) or "")
            if "development" in run.results:
                row |= {"gate": "passed" if _last_gate(run)["passed"].item() else "FAILED", "site": stamps.site(attrs)}
            row["stamp"] = stamps.evidence(attrs)
            if found is not None and "hypothesis" in found.dims:
                row |= {f"“{key}”": word for key, word in found["verdict"].to_series().items()}
            rows.append(row)
        return Table("runs", "The runs", pd.DataFrame(rows).fillna(""))

    def parts(self) -> Iterator[Part]:
        yield self.table()
        yield from self.plots().values()
        if (found := estimates(self.combined)) is not None:
            cells = found.reset_coords(drop=True).to_dataframe(["contrast", "estimate", "run"]).dropna(how="all")
            cells = cells.rename(columns=lambda name: name.removeprefix("effect_")).reset_index()
            yield Table("estimates", "Every estimate (nats), with its 95% interval", cells, folded=True)

    def chapters(self) -> Iterator[list[Part]]:
        for name, run in self.runs.items():
            own = answer(run)
            opening = Heading(f"{name}: {own.subject}; {own.stamp}"), own.why, " ".join(own.finding.sentences)
            yield [*opening, *map(Notice, own.warnings), *provenance.record(run)]


def _maps(runs: dict[str, Run]) -> dict[str, xr.Dataset]:
    """Each run's widest map of each component. Heads, which no two models share, and transfers are left out."""
    found: dict[str, dict[str, xr.Dataset]] = {}
    for name, run in runs.items():
        maps = [run[each] for each in run.results if each.startswith("map") and each not in run.superseded()]
        maps = [own for own in maps if "head" not in own.dims and own.attrs.get("fit_on", stamps.ALL) == stamps.ALL]
        for own in sorted(maps, key=lambda own: own.sizes["region"]):
            cross = own[EFFECT].sel(estimate="cross", drop=True).reset_coords(drop=True)
            depth = (own["layer"] / max(1, own.sizes["layer"] - 1)).assign_attrs(long_name="relative depth", units="1")
            patched = own.attrs.get("patched", "residual"), *(own.attrs.get(key) for key in ("subspace", "rank"))
            found.setdefault("-".join(map(str, filter(None, patched))), {})[name] = _with_run(
                run, cross.assign(depth=depth)
            )
    return {component: along_runs([*own.values()], [*own]) for component, own in found.items()}
