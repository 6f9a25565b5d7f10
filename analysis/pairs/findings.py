"""What each result on minimal pairs found, in a few sentences."""

from __future__ import annotations

import numpy as np
import xarray as xr

from .. import foregone, stamps
from ..stats import hypotheses
from ..wording.parts import Finding, Plot, frame
from ..wording.phrases import PEAK, amount, in_words, listed, numbers, peak, site_name, too_narrow
from .effects import CONTROLS, OVERALL
from .intervals import Rule

_MOST_DRAWN = 6


def development(dataset: xr.Dataset) -> Finding:
    sentences = []
    for model in dataset["model"].values:
        own = dataset[["prompts", "prompts_correct", "prompts_required", "stratum_passed"]].sel(model=model)
        rows = frame(own, "stratum")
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
    own, sites = dataset.sel(contrast=OVERALL), dataset["site"].values.tolist()
    cross, families = own.sel(estimate="cross"), own["families"].item()
    within = stamps.subspace(dataset.attrs)
    sentences = [
        f"Patching {f'{within}, in ' * bool(within)}{in_words(*sites)}{',' * bool(within)} changed the log odds of the "
        f"donor's answer by {amount(cross, first=True)}, over {families} families.",
        _controls(own),
        *hypotheses.sentences(dataset),
    ]
    most = 1 if dataset.sizes["contrast"] == 2 else _MOST_DRAWN  # a lone construction repeats `overall`
    shown = dataset.sel(
        estimate=["cross", "random", *(CONTROLS if within else ())], contrast=hypotheses.drawn(dataset, most)
    )
    caption = f"The patch and its control{'s' * bool(within)}, with 95% intervals. Small points are families."
    warnings = [*_too_narrow(dataset, families), *_past_the_whole(dataset)]
    return Finding(sentences, Plot("forest", caption + hypotheses.caption(dataset), shown), warnings)


def _too_narrow(dataset: xr.Dataset, families: int) -> list[str]:
    if not Rule.of(dataset.attrs).is_studentised:
        return too_narrow(families)
    warning = f"With {families} families, a 95% interval misses a skewed effect more often than one time in twenty."
    return [warning] if 1 < families < 12 else []


def _controls(cell: xr.Dataset) -> str:
    def of(estimate: str) -> str:
        return amount(cell.sel(estimate=estimate))

    if "whole" in cell["estimate"]:
        return (
            f"The whole state gave {of('whole')}, and a random subspace of the same rank {of('random')}. "
            f"Selectivity over two arbitrary answers was {of('selectivity')}."
        )
    control, cross = f"random patch of the same size gave {of('random')}.", cell.sel(estimate="cross")
    if cross["share_recovered"] >= 0 and np.isfinite(cross["share_recovered_low"]):
        return f"That is {cross['share_recovered'].item():.0%} of what the donor's whole prompt does, and a {control}"
    return f"A {control}"


def _past_the_whole(site: xr.Dataset) -> list[str]:
    """Judged in each construction, since the others can hide it."""
    if "whole" not in site["estimate"]:
        return []
    found = []
    for name in dict.fromkeys([OVERALL, *site["stratum"].values]):
        cross, whole = (site.sel(contrast=name, estimate=estimate) for estimate in ("cross", "whole"))
        if cross["effect_low"] > 0 and _is_larger(cross, whole):
            where = "overall" if name == OVERALL else f"in “{name}”"
            sizes = " against ".join(numbers(cross["effect_mean"].item(), whole["effect_mean"].item()))
            found.append(f"{where} ({sizes} nats)")
    warning = f"The subspace moves the answer more than the whole state does {listed(found, 8)}"
    return [f"{warning}, so it may use a pathway that is idle."] if found else []


def _is_larger(one: xr.Dataset, other: xr.Dataset) -> bool:
    """Family by family, where their values are kept, and by more than rounding."""
    if "family_effect" not in one.data_vars:
        return bool(one["effect_low"] > other["effect_high"])
    differences = (one["family_effect"] - other["family_effect"]).dropna("family_name").values
    return bool(Rule.of(one.attrs).of_mean(differences)[0] > one.attrs["tolerance_engines"])


def patch_map(dataset: xr.Dataset) -> Finding:
    cross = dataset[["effect_mean", "effect_low", "effect_high"]].sel(estimate="cross", contrast=OVERALL, drop=True)
    candidates = foregone.open_cells(dataset, cross["effect_mean"])
    at = peak(candidates)
    place = [at[dim] for dim in ("region", "layer", "head") if dim in at]
    sentences = [
        f"Of {foregone.count(candidates)}, {in_words(site_name(dataset, *place))} changed the log odds of "
        f"the donor's answer most: by {amount(cross.sel(at), first=True)}.",
    ]
    warnings = [PEAK]
    if "whole" in dataset["estimate"]:
        sentences.append(_controls(dataset.sel(at).sel(contrast=OVERALL)))
        warnings += _past_the_whole(dataset.sel(at))
    shown = dataset.sel(contrast=[OVERALL], region=[at["region"]] if "head" in at else slice(None))
    return Finding(sentences, Plot("map_heatmaps", "The cross patch's effect, block by block.", shown), warnings)
