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
    found, sentences = gate(dataset["baseline_logp"]), []
    need = f"{found['families_required'].item()} of {dataset.sizes['family']} families right"
    for model in dataset["model"].values:
        own = found.sel(model=model)
        counts = own["families_correct"].transpose(*STRATUM).to_series()
        short = counts[~own["stratum_passed"].transpose(*STRATUM).values.ravel()].sort_values(kind="stable")
        if short.empty:
            sentences.append(f"{model} passed the gate: every stratum had at least the {need} that it needs.")
            continue
        names = [f"{construction}/{question} ({count} right)" for (construction, question), count in short.items()]
        sentences.append(
            f"{model} failed the gate in {len(short)} of {len(counts)} strata, which each need {need}: {listed(names)}."
        )
    sentences.append(f"It answered {(own['margin'] > 0).mean().item():.0%} of the prompts rightly.")
    return Finding(sentences, Plot("gate_grid", "The gate, by construction and question.", dataset.isel(model=[-1])))


def patching(dataset: xr.Dataset) -> Finding:
    attrs, cross = dataset.attrs, dataset.sel(estimate="cross")
    largest = peak(cross["effect_mean"])["contrast"]
    own, others = dataset.sel(contrast=largest), cross["effect_mean"].drop_sel(contrast=largest)
    patched = stamps.subspace(attrs) or "the clean state"
    sentences = [
        f"With {patched} patched in at “{attrs['region']}” after block {attrs['layer']}, the "
        f"{'largest ' * bool(others.size)}contrast, {largest}, was {amount(own.sel(estimate='cross'), first=True)}, "
        f"over {dataset.sizes['family']} families.",
        f"There the lexical control gave {amount(own.sel(estimate='lexical'))}, and the random one "
        f"{amount(own.sel(estimate='random'))}.",
    ]
    estimates = ["cross", "lexical", "random"]
    if "whole_logp" in dataset:
        sentences[-1] += f" The whole state gave {amount(own.sel(estimate='whole'))}."
        estimates.append("whole")
    ends = dict.fromkeys(numbers(others.min().item(), others.max().item())) if others.size else {}
    rest = f"The other contrasts ran from {' to '.join(ends)}." if len(ends) > 1 else f"The rest gave {''.join(ends)}."
    sentences += hypotheses.sentences(dataset) or [rest] * bool(ends)
    shown = dataset.sel(estimate=estimates, contrast=hypotheses.drawn(dataset, _MOST_DRAWN))
    caption = "The patch and its controls, with 95% intervals. Small points are families."
    return Finding(
        sentences, Plot("forest", caption + hypotheses.caption(dataset), shown), too_narrow(dataset.sizes["family"])
    )


def patch_map(dataset: xr.Dataset) -> Finding:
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
