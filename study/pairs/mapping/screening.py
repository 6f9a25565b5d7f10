"""Estimate every site of a map from one gradient, and choose those that are then really patched."""

from __future__ import annotations

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import screening
from patchstudy.analysis.runs.registration import FLOAT32
from patchstudy.analysis.spec.sites import BLOCK_PATTERNS, EVERYWHERE, NamedSite, Sweep
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.screening import Screen
from patchstudy.traces.job.sites import Site

from ...errors import Refusal
from ...measure.cells import Cells
from ...measure.scorer import Scorer
from ..checks import idle
from ..datasets import patch_grid
from ..design import Design
from ..passes.jobs import in_packed_jobs
from ..passes.queries import Patches
from ..prompts import Item
from .sweeps import Sites


def require_float32(precision: str) -> None:
    if precision != FLOAT32:
        raise Refusal(f"Gradients cannot be checked in {precision}. Leave out --screen.")


def require_served(design: Design, test: Patch, asked: Sweep) -> None:
    """Refuse a map whose effects a gradient cannot estimate."""
    require_float32(design.precision)
    if not test.outcome.is_of_logp:
        raise Refusal(f"--screen estimates log odds and probabilities, and not {test.outcome.label}. Leave it out.")
    if asked.component in ("pattern", BLOCK_PATTERNS):
        raise Refusal("--screen estimates edits of states, and not of patterns. Leave it out.")
    if EVERYWHERE in (region.strip().lower() for region in asked.regions):
        raise Refusal(f"--screen does not follow an edit into the answer, as {EVERYWHERE} needs. Use prompt.all.")


def screen(
    patches: Patches, scorer: Scorer, items: list[Item], regions: list[str], places: Cells[Site], asked: Sweep
) -> dict[str, xr.DataArray]:
    """A screened map's further variables: each pair's estimates, their mean, and which sites are to be `measured`."""
    require_float32(scorer.engine.numerics.dtype)
    design = patches.design
    estimates = _by_window(_estimates(patches, scorer, items, regions, places, asked), asked.window)
    units = np.array([design.units[item.pair.family] for item in items])
    long_name = f"first-order estimate of the {patches.outcome.long_name}"
    estimates = labelled(estimates, long_name, patches.outcome.units)
    assert asked.screen
    return {patches.outcome.variable("estimated"): estimates, **screening.choice(estimates, units, asked.screen)}


def measured(sites: Sites, is_measured: xr.DataArray) -> Sites:
    """Those of a map's sites that screening chose."""
    by_site = is_measured.to_series()  # by region, layer and any head, as the sites' labels are
    chosen = set(by_site.index[by_site])
    return Cells((labels, each) for labels, each in sites if tuple(labels.values()) in chosen)


def _estimates(
    patches: Patches, scorer: Scorer, items: list[Item], regions: list[str], places: Cells[Site], asked: Sweep
) -> xr.DataArray:
    """Each pair's estimate at each region and place. It is NaN where the pair lacks the region."""
    grid = patch_grid(patches.design, patches.test, items, region=regions, **places.axes)
    for item in items:
        grid.set(0.0, pair=[item.pair.number], region=filter(item.has_region, regions))

    def is_live(item: Item, region: str) -> bool:
        return item.has_region(region) and not idle.is_unchanged(patches.test, item, region)

    def screens(item: Item) -> Cells[Screen]:
        """Tokens share a screen. Regions may overlap, so each has its own."""
        live = [region for region in regions if is_live(item, region)]
        found = []
        for some in [live] if asked.tokens else [[region] for region in live]:
            sites = [NamedSite(region, place) for region in some for place in places.values]
            found += [(labels | {"region": some}, each) for labels, each in patches.screens(item, sites)]
        return Cells(found)

    jobs = in_packed_jobs([item for item in items if any(is_live(item, region) for region in regions)], stem=0)
    groups = (Cells.join(map(screens, job)) for job in jobs)
    shape = [len(labels) for labels in places.axes.values()]
    for found in scorer.screen(groups, len(jobs), "Gradients, in groups"):
        for labels, estimates in found:
            at = {dim: label if dim == "region" else [label] for dim, label in labels.items()}
            grid.set(estimates.reshape(len(labels["region"]), *shape), **at)
    return grid.array("")


def _by_window(estimates: xr.DataArray, size: int) -> xr.DataArray:
    """A window's estimate is the sum of its blocks'."""
    windows = (estimates.sel(layer=slice(layer, layer + size - 1)) for layer in estimates["layer"].values)
    sums = [window.sum("layer", skipna=False) for window in windows]
    return xr.concat(sums, estimates["layer"]).transpose(*estimates.dims)
