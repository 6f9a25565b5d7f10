"""What a map of minimal pairs found, in a few sentences."""

from __future__ import annotations

from dataclasses import replace

import xarray as xr

from ... import foregone
from ...spec.edits import SWAP
from ...spec.sites import BLOCK_PATTERNS
from ...stored import patch_of, sweep_of
from ...wording.parts import Finding, Plot
from ...wording.phrases import PEAK, amount, in_words, peak, region_in_words, rounding_noise, site_name
from .. import directions, screening, several, words
from ..effects import EFFECT, OVERALL
from . import ablations, controls


def patch_map(dataset: xr.Dataset) -> Finding:
    """The site with the largest overall effect, among those whose result was not known beforehand."""
    first, *others = (_of_a_map(shown, at_dose) for at_dose, shown in several.at_largest_dose(dataset).items())
    return replace(first, sentences=list(dict.fromkeys(each for found in (first, *others) for each in found.sentences)))


def _of_a_map(dataset: xr.Dataset, at_dose: str) -> Finding:
    patch, sweep = patch_of(dataset), sweep_of(dataset)
    cross = dataset[list(EFFECT)].sel(estimate="cross", contrast=OVERALL, drop=True)
    candidates = foregone.open_cells(dataset, cross["effect_mean"])
    at = peak(candidates)
    site = in_words(site_name(dataset, *(at[dim] for dim in sweep.dims if dim in at)))
    if sweep.tokens and (example := words.example_tokens(dataset)[at["region"]]) != "…":
        site += f" (such as “{example.strip().replace('/ ', '/')}”)"
    if patch.keys:
        site = f"knocking {region_in_words(patch.keys)} out of {site}"
    if patch.to:
        site += f", on its path to {patch.path},"
    among = "those" if sweep.screen else foregone.count(candidates)
    if sweep.screen and candidates.count() < cross["effect_mean"].count():
        among += " whose outcome is not foregone"
    sentences = [screening.sentence(dataset)] if sweep.screen else []
    if patch.given:
        sentences.append(f"Each patched pass, and its baseline, was given {words.background(patch)}.")
    if directions.has_losses(dataset):
        cost = ablations.cost(dataset.sel(at))
        sentences.append(f"Of {among}, {site} had the largest effect: it cost the answer {cost}.")
    else:
        largest = amount(cross.sel(at), first=True)
        sentences.append(f"Of {among}, {site} {words.changed(dataset)} most{at_dose}: by {largest}.")
    sentences += [*ablations.that_removed(dataset.sel(at)), *rounding_noise(dataset)]
    warnings = [PEAK, screening.MISSES] if sweep.screen else [PEAK]
    if "whole" in dataset["estimate"]:
        sentences.append(controls.sentence(dataset.sel(at).sel(contrast=OVERALL)))
        warnings += controls.past_the_whole(dataset.sel(at))
    shown = dataset.sel(contrast=[OVERALL], region=[at["region"]] if "head" in at else slice(None))
    return Finding(sentences, map_plot(shown, at_dose), warnings)


def map_plot(dataset: xr.Dataset, at_dose: str, of: str = "") -> Plot:
    """The heat map of a map at one dose."""
    patch, sweep = patch_of(dataset), sweep_of(dataset)
    edit = "a patch" if patch.edit == SWAP else patch.edit.noun
    if sweep.tokens and not sweep.has_heads:
        caption = f"The effect of {edit}{at_dose} by block and token, under the tokens of one pair."
        return Plot("token_heatmap", caption, dataset, of)
    if sweep.component == BLOCK_PATTERNS:
        return Plot("block_curves", f"The overall effect of {edit}{at_dose}, with 95% intervals.", dataset, of)
    return Plot("map_heatmaps", f"The effect of {edit}{at_dose}, block by block.", dataset, of)
