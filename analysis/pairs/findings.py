"""What each result on minimal pairs found, in a few sentences."""

from __future__ import annotations

import numpy as np
import xarray as xr

from .. import foregone, stamps
from ..stats import hypotheses
from ..wording.parts import Finding, Plot, frame
from ..wording.phrases import PEAK, amount, in_words, listed, numbers, peak, rounding_noise, site_name, too_narrow
from . import outcomes
from .effects import CONTROLS, EFFECT, OVERALL
from .intervals import Rule

_MOST_DRAWN = 6


def development(dataset: xr.Dataset) -> Finding:
    """Whether each model passed the gate, and where it fell short if not."""
    sentences = []
    for model in dataset["model"].values:
        counts = dataset[["prompts", "prompts_correct", "prompts_required", "stratum_passed"]].sel(model=model)
        rows = frame(counts, "stratum")
        right = f"{rows['prompts_correct'].sum()} of {rows['prompts'].sum()} prompts preferred their own answer"
        short = [
            f"“{row.stratum}” ({row.prompts_correct} of {row.prompts} prompts right; {row.prompts_required} needed)"
            for row in rows[~rows["stratum_passed"]].itertuples()
        ]
        if short:
            sentences.append(f"{model} failed the gate in {listed(short)}.")
        else:
            sentences.append(f"{model} passed the gate: {right}, with enough in every construction.")
    caption = "Each prompt's margin. One to the right of zero prefers its own answer."
    return Finding(sentences, Plot("pair_margins", caption, dataset.isel(model=[-1])))


def patching(dataset: xr.Dataset) -> Finding:
    """The overall effect of patching the sites, its controls, and any verdicts."""
    overall = dataset.sel(contrast=OVERALL)
    families = overall["families"].item()
    patched = in_words(*dataset["site"].values.tolist())
    estimates = ["cross", "random"]
    caption = "The patch and its control, with 95% intervals. Small points are families."
    if subspace := stamps.subspace(dataset.attrs):
        patched = f"{subspace}, in {patched},"
        estimates.extend(CONTROLS)
        caption = "The patch and its controls, with 95% intervals. Small points are families."
    sentences = [
        f"Patching {patched} changed the {outcomes.of(dataset).quantity} of the donor's answer by "
        f"{amount(overall.sel(estimate='cross'), first=True)}, over {families} families.",
        _controls(overall),
        *rounding_noise(dataset),
        *hypotheses.sentences(dataset),
    ]
    most = 1 if dataset.sizes["contrast"] == 2 else _MOST_DRAWN  # a lone construction repeats `overall`
    shown = dataset.sel(estimate=estimates, contrast=hypotheses.drawn(dataset, most))
    warnings = [*_too_narrow(dataset, families), *_past_the_whole(dataset)]
    return Finding(sentences, Plot("forest", caption + hypotheses.caption(dataset), shown), warnings)


def _too_narrow(dataset: xr.Dataset, families: int) -> list[str]:
    """A warning, if there are so few families that the intervals cover less often than they claim."""
    if not Rule.of(dataset.attrs).is_studentised:
        return too_narrow(families)
    warning = f"With {families} families, a 95% interval misses a skewed effect more often than one time in twenty."
    return [warning] if 1 < families < 12 else []


def _controls(cell: xr.Dataset) -> str:
    """A sentence on the controls of one contrast at one site, with the share recovered if that is well defined."""

    def of(estimate: str) -> str:
        return amount(cell.sel(estimate=estimate))

    if "whole" in cell["estimate"]:
        return (
            f"The whole state gave {of('whole')}, and a random subspace of the same rank {of('random')}. "
            f"Selectivity over two arbitrary answers was {of('selectivity')}."
        )
    control = f"random patch of the same size gave {of('random')}."
    cross = cell.sel(estimate="cross")
    if cross["share_recovered"] >= 0 and np.isfinite(cross["share_recovered_low"]):
        return f"That is {cross['share_recovered'].item():.0%} of what the donor's whole prompt does, and a {control}"
    return f"A {control}"


def _past_the_whole(site: xr.Dataset) -> list[str]:
    """A warning, if a subspace moves the answer more than the whole state does.

    Each construction is judged too, since the others can hide it in the overall effect.
    """
    if "whole" not in site["estimate"]:
        return []
    found = []
    for name in dict.fromkeys([OVERALL, *site["stratum"].values]):
        cross = site.sel(contrast=name, estimate="cross")
        whole = site.sel(contrast=name, estimate="whole")
        if cross["effect_low"] > 0 and _is_larger(cross, whole):
            where = "overall" if name == OVERALL else f"in “{name}”"
            sizes = " against ".join(numbers(cross["effect_mean"].item(), whole["effect_mean"].item()))
            found.append(f"{where} ({sizes} nats)")
    warning = f"The subspace moves the answer more than the whole state does {listed(found, 8)}"
    return [f"{warning}, so it may use a pathway that is idle."] if found else []


def _is_larger(one: xr.Dataset, other: xr.Dataset) -> bool:
    """Whether one effect is clearly larger than the other.

    Where families' values are kept, the interval of their differences must lie above the engines' rounding. In a map,
    which keeps none, the two intervals must not overlap.
    """
    if "family_effect" not in one.data_vars:
        return bool(one["effect_low"] > other["effect_high"])
    differences = (one["family_effect"] - other["family_effect"]).dropna("family_name").values
    low, _ = Rule.of(one.attrs).of_mean(differences)
    return bool(low > one.attrs["tolerance_engines"])


def patch_map(dataset: xr.Dataset) -> Finding:
    """The site with the largest overall effect, among those whose result was not known beforehand."""
    quantity = outcomes.of(dataset).quantity
    cross = dataset[list(EFFECT)].sel(estimate="cross", contrast=OVERALL, drop=True)
    candidates = foregone.open_cells(dataset, cross["effect_mean"])
    at = peak(candidates)
    place = [at[dim] for dim in ("region", "layer", "head") if dim in at]
    sentences = [
        f"Of {foregone.count(candidates)}, {in_words(site_name(dataset, *place))} changed the {quantity} of "
        f"the donor's answer most: by {amount(cross.sel(at), first=True)}.",
    ]
    sentences += rounding_noise(dataset)
    warnings = [PEAK]
    if "whole" in dataset["estimate"]:
        sentences.append(_controls(dataset.sel(at).sel(contrast=OVERALL)))
        warnings += _past_the_whole(dataset.sel(at))
    shown = dataset.sel(contrast=[OVERALL], region=[at["region"]] if "head" in at else slice(None))
    return Finding(sentences, Plot("map_heatmaps", "The cross patch's effect, block by block.", shown), warnings)
