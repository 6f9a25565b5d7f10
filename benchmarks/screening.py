"""Time `map --screen 16` on `ioi`, beside the exact map: GPT-2's heads at the end, and SmolLM2-360M's at every token.

The second exact map is timed on two pairs and a third of the heads.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import xarray as xr

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure import sites
from patchstudy.study.measure.cells import Cells
from patchstudy.study.measure.fits.fitted import NO_FITS
from patchstudy.study.measure.models import Model
from patchstudy.study.measure.scorer import Scorer
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.design import BUILT_IN, Design
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.mapping import maps, sweeps
from patchstudy.study.pairs.measure import patches_of
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .heads import GPT2
from .timing import TREE, Row, median, peak, saving_scorer, show, timed

LARGER, SCREEN, LARGEST = "HuggingFaceTB/SmolLM2-360M", 16, 8


def _overall(patch_map: xr.Dataset) -> xr.DataArray:
    return patch_map["effect_mean"].sel(estimate="cross", contrast="overall", drop=True)


def _sample_of_the_exact_map(design: Design, scorer: Scorer, asked: Sweep) -> Row:
    checkpoint = scorer.checkpoint
    items = prompts.build(design, design.side("development"), checkpoint)
    places = sites.sweep(asked.component, checkpoint)
    some_places = Cells((labels, place) for labels, place in places if labels["head"] % 3 == 0)
    some_items = items[:: len(items) // 2]
    wanted = sweeps.at_regions(maps.regions_in(design, asked, checkpoint), sites.windows(some_places, 1))
    patches = patches_of(design, "", design.only_patch, scorer, NO_FITS, ["cross"], [])
    seconds, _ = timed(lambda: list(sweeps.patch(patches, scorer, some_items, wanted)))
    times = len(items) / len(some_items) * len(places) / len(some_places)
    return Row(seconds * times, f"{len(some_items)} of {len(items)} pairs, {len(some_places)} of {len(places)} heads")


def _measure(name: str, asked: Sweep, options: argparse.Namespace, scratch: Path) -> None:
    files, checkpoint = PAIRS.gather(BUILT_IN["ioi"]), Model.named(name).checkpoint()
    design = PAIRS.parse(files, {}).without_tests()
    backend = local.Local.load(checkpoint, devices.choose_device(options.device))
    engine = Engine(checkpoint, backend)
    scorer = partial(saving_scorer, PAIRS, files, engine, options.batch_size, scratch)

    def mapped(screen: int | None) -> xr.Dataset:
        return maps.patch_map(design, scorer(), replace(asked, screen=screen))

    if asked.tokens:
        seconds, found = timed(partial(mapped, SCREEN))
        print(f"Screening {found['measured'].size:,} sites of {name} took at most {peak():.2f} GB.\n")
        rows = {TREE: Row(seconds, "all"), "exact map": _sample_of_the_exact_map(design, scorer(), asked)}
    else:
        row, found = median(partial(mapped, SCREEN), engine)
        exact_row, exact = median(partial(mapped, None), engine)
        difference = abs(found["log_odds"] - exact["log_odds"]).max().item()
        rows = {TREE: row, "exact map": exact_row._replace(difference=difference)}
        largest = abs(_overall(exact)).to_series().nlargest(LARGEST).index
        count, r = found["measured"].to_series()[largest].sum(), xr.corr(found["estimated_mean"], _overall(exact))
        print(f"Screening {name}'s heads finds {count} of the {LARGEST} largest. Its estimates have r = {r:.3f}.\n")
    show(rows)
    backend.close()


def measure(options: argparse.Namespace, scratch: Path) -> None:
    _measure(GPT2, Sweep(["end"], "head"), options, scratch)
    _measure(LARGER, Sweep(component="head", tokens=True), options, scratch)
