"""What each of V4's results found, in a few sentences. They give estimates, since V4 forbids binary claims."""

from __future__ import annotations

import xarray as xr

from .. import foregone, stamps
from ..stats import hypotheses
from ..wording.parts import Finding, Plot
from ..wording.phrases import PEAK, amount, in_words, listed, numbers, peak, site_name, too_narrow
from .gate import STRATUM, gate

_MOST_DRAWN = 6


def development(dataset: xr.Dataset) -> Finding:
    """The gate's finding: one sentence for each model, in order, and then the last model's accuracy."""
    gates = gate(dataset["baseline_logp"])
    need = f"{gates['families_required'].item()} of {dataset.sizes['family']} families right"
    sentences = [_gate_sentence(model, gates.sel(model=model), need) for model in dataset["model"].values]
    accuracy = (gates["margin"].isel(model=-1) > 0).mean().item()
    sentences.append(f"It answered {accuracy:.0%} of the prompts rightly.")
    return Finding(sentences, Plot("gate_grid", "The gate, by construction and question.", dataset.isel(model=[-1])))


def _gate_sentence(model: str, outcome: xr.Dataset, need: str) -> str:
    """Say that this model passed the gate, or else which strata it failed, with the worst first."""
    counts = outcome["families_correct"].transpose(*STRATUM).to_series()
    passed = outcome["stratum_passed"].transpose(*STRATUM).values.ravel()
    failed = counts[~passed].sort_values(kind="stable")
    if failed.empty:
        return f"{model} passed the gate: every stratum had at least the {need} that it needs."
    names = [f"{construction}/{question} ({count} right)" for (construction, question), count in failed.items()]
    return f"{model} failed the gate in {len(failed)} of {len(counts)} strata, which each need {need}: {listed(names)}."


def patching(dataset: xr.Dataset) -> Finding:
    """The finding at one site: the largest contrast, its controls, and then the verdicts or the other contrasts."""
    attrs = dataset.attrs
    means = dataset["effect_mean"].sel(estimate="cross")
    name = peak(means)["contrast"]
    largest = dataset.sel(contrast=name)
    others = means.drop_sel(contrast=name)

    patched = stamps.subspace(attrs) or "the clean state"
    which = "largest contrast" if others.size else "contrast"
    effect = (
        f"With {patched} patched in at “{attrs['region']}” after block {attrs['layer']}, the "
        f"{which}, {name}, was {amount(largest.sel(estimate='cross'), first=True)}, "
        f"over {dataset.sizes['family']} families."
    )
    controls = (
        f"There the lexical control gave {amount(largest.sel(estimate='lexical'))}, and the random one "
        f"{amount(largest.sel(estimate='random'))}."
    )
    estimates = ["cross", "lexical", "random"]
    if "whole_logp" in dataset:
        controls += f" The whole state gave {amount(largest.sel(estimate='whole'))}."
        estimates.append("whole")
    rest = hypotheses.sentences(dataset) or _other_contrasts(others)

    shown = dataset.sel(estimate=estimates, contrast=hypotheses.drawn(dataset, _MOST_DRAWN))
    caption = "The patch and its controls, with 95% intervals. Small points are families."
    plot = Plot("forest", caption + hypotheses.caption(dataset), shown)
    return Finding([effect, controls, *rest], plot, too_narrow(dataset.sizes["family"]))


def _other_contrasts(means: xr.DataArray) -> list[str]:
    """A sentence that gives the range of these contrasts' means, if there are any."""
    if not means.size:
        return []
    lowest, highest = numbers(means.min().item(), means.max().item())
    if lowest == highest:
        return [f"The rest gave {lowest}."]
    return [f"The other contrasts ran from {lowest} to {highest}."]


def patch_map(dataset: xr.Dataset) -> Finding:
    """A map's finding: the site and contrast of the largest cross effect, of those that are not foregone."""
    cross = dataset[["effect_mean", "effect_low", "effect_high"]].sel(estimate="cross", drop=True)
    candidates = foregone.open_cells(dataset, cross["effect_mean"])
    at = peak(candidates)
    place = [at[dim] for dim in ("region", "layer", "head") if dim in at]
    sentences = [
        f"Of {foregone.count(candidates.isel(contrast=0))}, "
        f"{in_words(site_name(dataset, *place))} had the largest effect, on the contrast {at['contrast']}: "
        f"{amount(cross.sel(at), first=True)}.",
    ]
    shown = dataset.sel(contrast=[at["contrast"]], region=[at["region"]] if "head" in at else slice(None))
    return Finding(sentences, Plot("map_heatmaps", "The cross patch's effect, block by block.", shown), [PEAK])
