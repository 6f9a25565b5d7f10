"""What each of V4's results found, in a few sentences. They give estimates, since V4 forbids binary claims."""

from __future__ import annotations

from functools import partial

import xarray as xr

from .. import behaviour, foregone
from ..spec.hypothesis import Hypothesis
from ..stats import hypotheses
from ..stats.intervals import Rule
from ..stored import patch_of
from ..wording.estimates import Estimate
from ..wording.parts import Finding, Plot
from ..wording.phrases import PEAK, amount, first_few, in_words, listed, numbers, peak, site_name
from .gate import STRATUM, gate
from .protocol import log_odds

_MOST_DRAWN = 6
_NOTE = (
    "The clean prompt has the text, such as a comma, that the other lacks. Effects are in the log odds of the two "
    "participants. Controls are shifts of equal size: toward another word's state (lexical), or at random."
)
_OF_V4 = {
    "first_mention": "Shift toward the participant who is mentioned first",
    "event_subject": "Shift toward the grammatical subject of the event",
    "semantic_agent": "Shift toward the agent of the event",
    "construction_interaction": "Shift toward the first participant, in active clauses more than in passive ones",
    "role_selective": "Shift toward the right answer to the question asked",
}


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
    """The finding at one site: the contrasts in the study's order, their controls, and any verdicts.

    None is singled out, since the largest of several would often seem real where there is no effect.
    """
    attrs, count = dataset.attrs, dataset.sizes["family"]
    cross = dataset.sel(estimate="cross")
    amounts = [
        f"{name} was {amount(cross.sel(contrast=name), first=number == 0)}"
        for number, name in enumerate(dataset["contrast"].values[:_MOST_DRAWN])
    ]
    if (more := dataset.sizes["contrast"] - len(amounts)) > 0:
        amounts.append(f"the table has {more} more")
    patched = patch_of(dataset).subspace or "the clean state"
    where = f"at “{attrs['region']}” after block {attrs['layer']}"
    effect = f"With {patched} patched in {where}, over {count} families, {'; '.join(amounts)}."
    controls = f"The lexical control gave {_range(dataset, 'lexical')}, and the random one {_range(dataset, 'random')}."
    estimates = ["cross", "lexical", "random"]
    if "whole_logp" in dataset:
        controls += f" The whole state gave {_range(dataset, 'whole')}."
        estimates.append("whole")

    shown, left_out = first_few(dataset.sel(estimate=estimates), "contrast", _MOST_DRAWN)
    caption = f"The patch and its controls. Bars are 95% intervals, and dots are item families.{left_out}"
    rows = hypotheses.estimates(dataset, partial(_of_a_hypothesis, attrs["protocol"]))
    plot = hypotheses.plot(dataset, rows) if rows else Plot("forest", caption, shown)
    notes = [f"The patch puts {patched} in {where}.", _NOTE]
    if not rows:
        rows = [_of_a_contrast(shown, contrast) for contrast in shown["contrast"].values]
        notes.append(left_out.replace("drawn", "here").strip())

    margins = log_odds(dataset["baseline_logp"].sel(condition="clean")) * dataset["answer_sign"]
    caveats = behaviour.sentences(attrs, margins, "prompts")
    return Finding(
        [effect, controls, *hypotheses.sentences(dataset), *caveats],
        plot,
        Rule.of(attrs).too_narrow(count),
        rows,
        hypotheses.caption(dataset, count, rows),
        [*filter(None, notes), *caveats],
    )


def _measure(protocol: str, contrast: str) -> str:
    """What a contrast measures. Another study may give one of V4's names other weights."""
    return _OF_V4[contrast] if protocol == "V4" else f"The patch's effect on the contrast {contrast}"


def _of_a_hypothesis(protocol: str, hypothesis: Hypothesis) -> str:
    _, _, control = hypothesis.estimate.partition("_minus_")
    return _measure(protocol, hypothesis.contrast) + (f", minus the {control} control" if control else "")


def _of_a_contrast(dataset: xr.Dataset, contrast: str) -> Estimate:
    cell = dataset.sel(contrast=contrast)
    lexical, random = numbers(*cell["effect_mean"].sel(estimate=["lexical", "random"]).values)
    measure, control = _measure(dataset.attrs["protocol"], contrast), f"lexical: {lexical}, random: {random}"
    return Estimate.of(cell.sel(estimate="cross"), "effect", contrast, measure, control=control)


def _range(dataset: xr.Dataset, estimate: str) -> str:
    """The range of one estimate's means over the contrasts, as in "from −0.01 to 0.02"."""
    means = dataset["effect_mean"].sel(estimate=estimate)
    lowest, highest = numbers(means.min().item(), means.max().item())
    return lowest if lowest == highest else f"from {lowest} to {highest}"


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
    return Finding(sentences, Plot("map_heatmaps", "The patch's effect, block by block.", shown), [PEAK])
