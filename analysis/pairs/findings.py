"""What each result on minimal pairs found, in a few sentences."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xarray as xr

from .. import behaviour, foregone
from ..spec.edits import STEER, SWAP
from ..stats import hypotheses
from ..stats.intervals import Rule
from ..stored import is_share_of_margin, patch_of, sweep_of
from ..wording.parts import Finding, Plot, frame
from ..wording.phrases import (
    PEAK,
    amount,
    first_few,
    in_words,
    listed,
    numbers,
    peak,
    rounding_noise,
    site_name,
    units_of,
)
from . import ablations, families, outcomes, screening, several, summary, words
from .circuits import sections as circuit_sections
from .effects import CONTROLS, EFFECT, OVERALL
from .gate import gated_conditions
from .hypotheses import baselines

_MOST_DRAWN = 6


def development(dataset: xr.Dataset) -> Finding:
    """Whether each model passed the gate, and where it fell short if not."""
    outcome = outcomes.of(dataset)
    unit = words.gated(outcome, dataset.attrs)
    sentences = []
    for model in dataset["model"].values:
        counts = dataset[["prompts", "prompts_correct", "prompts_required", "stratum_passed"]].sel(model=model)
        rows = frame(counts, "stratum")
        right = f"{rows['prompts_correct'].sum()} of {rows['prompts'].sum()} {unit} {outcome.task.succeeded}"
        short = [
            f"“{row.stratum}” ({row.prompts_correct} of {row.prompts} {unit} right; {row.prompts_required} needed)"
            for row in rows[~rows["stratum_passed"]].itertuples()
        ]
        if short:
            sentences.append(f"{model} failed the gate in {listed(short)}.")
        else:
            sentences.append(f"{model} passed the gate: {right}, with enough in every construction.")
    return Finding(sentences, margins_plot(dataset.isel(model=[-1])))


def margins_plot(dataset: xr.Dataset) -> Plot:
    task = outcomes.of(dataset).task
    return Plot("pair_margins", f"Each margin. The {task.unit} to the right of zero {task.succeed}.", dataset)


def baseline(dataset: xr.Dataset) -> Finding:
    """The overall margin in a confirmation that patches nothing, and the verdicts."""
    values = baselines(dataset, OVERALL).to_numpy()
    ends = families.mean_effect(values[None], Rule.of(dataset.attrs))[:, 0]
    margin = amount(xr.Dataset(dict(zip(EFFECT, ends, strict=True))), first=True)
    sentence = f"The {outcomes.of(dataset).task.margin}, was {margin}, over {len(values)} families"
    sentence += " and both prompts of their pairs." if dataset.sizes["condition"] == dataset.sizes["candidate"] else "."
    warnings = Rule.of(dataset.attrs).too_narrow(len(values))
    return _with_estimates(dataset, Finding([sentence], None, warnings), len(values))


def patching(dataset: xr.Dataset) -> Finding:
    """The overall effect of each test, its controls, and any verdicts."""
    by_test = several.patches(dataset)
    count = dataset["families"].sel(contrast=OVERALL).item()
    warnings = Rule.of(dataset.attrs).too_narrow(count)
    for name, result in by_test.items():
        _, strongest = _at_largest_dose(result)
        warnings += [f"“{name}”: {warning}" if name else warning for warning in _past_the_whole(strongest)]
    plot: Plot | None
    if "" in by_test:
        sentences, plot = _of_one_test(dataset, count), plot_of_a_test(dataset, _MOST_DRAWN)
        notes = sentences
    else:
        sentences = [*_of_tests(dataset, by_test, count), *_of_circuits(dataset)]
        notes = [words.what_an_effect_is(dataset)]
        plot = None if several.circuits(dataset) else tests_plot(dataset)
    return _with_estimates(dataset, Finding(sentences, plot, warnings, notes=notes), count)


def circuits(dataset: xr.Dataset) -> Finding:
    """The faithfulness and the necessity of each tested circuit, and any verdicts."""
    count = dataset["families"].sel(contrast=OVERALL).item()
    first, *others = several.circuits(dataset).values()
    picture = circuit_sections.picture(first) if circuit_sections.can_be_drawn(first) and not others else None
    finding = Finding(_of_circuits(dataset), picture, Rule.of(dataset.attrs).too_narrow(count))
    return _with_estimates(dataset, finding, count)


def _with_estimates(dataset: xr.Dataset, finding: Finding, count: int) -> Finding:
    """Close a finding, and add its table. Those rows are also drawn, if they have verdicts or it has no other plot."""
    rows, caveats = summary.estimates(dataset), _caveats(dataset)
    notes = [words.example(dataset), *finding.notes]
    has_verdicts = all(row.hypothesis for row in rows)
    for name, circuit in several.circuits(dataset).items():
        notes.append(circuit_sections.accuracy_in_words(name, circuit))
    if has_verdicts:  # whose rows would hide a loss that both prompts have
        lossy = {name: each for name, each in several.patches(dataset).items() if name and ablations.has_losses(each)}
        notes += [f"“{name}” cost the answer {ablations.cost(each, first=False)}." for name, each in lossy.items()]
        tested = {name for each in hypotheses.read(dataset).values() for name in (each.test, each.minus)}
        by_test = several.split(dataset)
        if len(by_test) > 1 and (others := [f"“{name}”" for name in by_test if name not in tested]):
            notes.append(f"No hypothesis is about {listed(others)}: see below.")
    return replace(
        finding,
        sentences=[*finding.sentences, *rounding_noise(dataset), *hypotheses.sentences(dataset), *caveats],
        plot=finding.plot if finding.plot and not has_verdicts else hypotheses.plot(dataset, rows),
        estimates=rows,
        caption=hypotheses.caption(dataset, count, rows),
        notes=[*filter(None, notes), *rounding_noise(dataset), *hypotheses.reasons(dataset), *caveats],
    )


def _caveats(dataset: xr.Dataset) -> list[str]:
    """The model's accuracy, if that is in doubt."""
    first = next(iter(several.split(dataset).values()))
    margins = first["margin"].sel(condition=gated_conditions(first))
    unit = words.gated(outcomes.of(dataset), dataset.attrs)
    return behaviour.sentences(dataset.attrs, margins, unit, dataset.attrs["gate_fraction"])


def _of_circuits(dataset: xr.Dataset) -> list[str]:
    return [
        each for name, result in several.circuits(dataset).items() for each in circuit_sections.sentences(name, result)
    ]


def _at_largest_dose(result: xr.Dataset) -> tuple[str, xr.Dataset]:
    """A result at its largest dose, if it has any, after the words that say which that is."""
    return several.at_each_dose(result).popitem()


def _of_one_test(dataset: xr.Dataset, count: int) -> list[str]:
    at_dose, result = _at_largest_dose(dataset)
    overall = result.sel(contrast=OVERALL)
    patch = patch_of(dataset)
    subject = words.action(patch, at_dose)
    if ablations.has_losses(result):
        return [
            f"{subject} cost the answer {ablations.cost(result)}, over {count} families.",
            *ablations.that_removed(result),
            f"Its random control cost the answer {ablations.cost(result, 'random', first=False)}.",
        ]
    return [
        f"{subject} {words.changed(dataset)} by {amount(overall.sel(estimate='cross'), first=True)}, "
        f"over {count} families.",
        *ablations.that_removed(result),
        *(_what_was_added(result) if patch.edit == STEER and patch.subspace else []),
        _controls(overall),
    ]


def _what_was_added(result: xr.Dataset) -> list[str]:
    """For steering within a subspace, how long the projection was. It may be a small part of the mean difference."""
    [norm] = numbers(result["patch_norm"].sel(kind="steer").mean().item())
    return [f"What was added at a site had a mean L2 norm of {norm}."]


def plot_of_a_test(result: xr.Dataset, most: int) -> Plot:
    """One patch beside its controls, in at most so many contrasts: as curves if it has several doses."""
    estimates = [name for name in ("cross", "random", *CONTROLS) if name in result["estimate"]]
    shown = result.sel(estimate=estimates)
    if result.sizes["contrast"] == 2 and result.sizes["stratum"] == 1:  # a lone construction repeats `overall`
        shown = shown.isel(contrast=[0])
    shown, left_out = first_few(shown, "contrast", most)
    action = words.action(patch_of(result)).removesuffix(",")
    if len(patch_of(result).dose) > 1:
        return Plot("dose_curve", f"{action}, by dose. Bands are 95% intervals.{left_out}", shown)
    _, shown = _at_largest_dose(shown)
    return Plot("forest", f"{action}. Bars are 95% intervals, and dots are item families.{left_out}", shown)


def tests_plot(dataset: xr.Dataset) -> Plot:
    return Plot(
        "tests_forest", "Each test and its controls. Bars are 95% intervals, and dots are item families.", dataset
    )


def _of_tests(dataset: xr.Dataset, by_test: dict[str, xr.Dataset], count: int) -> list[str]:
    """The overall effects of the first few tests, what any ablations removed, and the largest random control."""
    clauses: list[str] = []
    of_ablations: list[str] = []
    controls = []
    for name, result in by_test.items():
        at_dose, strongest = _at_largest_dose(result)
        overall = strongest.sel(contrast=OVERALL)
        controls.append(overall["effect_mean"].sel(estimate="random").item())
        removed = ablations.removed(strongest)
        if ablations.has_losses(result):
            cost = ablations.cost(result, first=not of_ablations)
            of_ablations.append(f"“{name}” cost the answer {cost}{f', and removed {removed}' if removed else ''}.")
            continue
        clauses.append(f"{amount(overall.sel(estimate='cross'), first=not clauses)} in “{name}”{at_dose}")
        if removed:
            of_ablations.append(f"“{name}” removed {removed}.")
    if clauses:
        opening = f"Over {count} families, the edits {words.changed(dataset)} by {listed(clauses, _MOST_DRAWN)}."
    else:
        opening = f"The ablations were made in {count} families."
    if (more := len(of_ablations) - _MOST_DRAWN) > 0:
        of_ablations[_MOST_DRAWN:] = [f"The tables have {more} more."]
    [largest] = numbers(max(controls, key=abs))
    return [opening, *of_ablations, f"The largest effect of a random control was {largest}."]


def _controls(cell: xr.Dataset) -> str:
    """A sentence on the controls of one contrast at one site, with the share recovered if that is well defined."""

    def of(estimate: str) -> str:
        return amount(cell.sel(estimate=estimate))

    if "whole" in cell["estimate"]:
        placebo = (
            f"A random change as large as the subspace's gave {of('placebo')}. "
            if "placebo" in cell["estimate"]
            else ""
        )
        return (
            f"The whole state gave {of('whole')}, and a random subspace of the same rank {of('random')}. {placebo}"
            f"Selectivity over two arbitrary answers was {of('selectivity')}."
        )
    control = f"random patch of the same size gave {of('random')}."
    other = "changing to the other prompt" if patch_of(cell).edit.is_ablation else "the donor's whole prompt"
    cross = cell.sel(estimate="cross")
    if not is_share_of_margin(cell) and cross["share_recovered"] >= 0 and np.isfinite(cross["share_recovered_low"]):
        return f"That is {cross['share_recovered'].item():.0%} of what {other} does, and a {control}"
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
            found.append(f"{where} ({sizes} {units_of(cross)})")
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
    at_dose, dataset = _at_largest_dose(dataset)
    patch, sweep = patch_of(dataset), sweep_of(dataset)
    cross = dataset[list(EFFECT)].sel(estimate="cross", contrast=OVERALL, drop=True)
    candidates = foregone.open_cells(dataset, cross["effect_mean"])
    at = peak(candidates)
    site = in_words(site_name(dataset, *(at[dim] for dim in sweep.dims if dim in at)))
    if sweep.tokens and (example := words.example_tokens(dataset)[at["region"]]) != "…":
        site += f" (such as “{example.strip().replace('/ ', '/')}”)"
    if patch.to:
        site += f", on its path to {patch.path},"
    among = "those" if sweep.screen else foregone.count(candidates)
    if sweep.screen and candidates.count() < cross["effect_mean"].count():
        among += " whose outcome is not foregone"
    sentences = [screening.sentence(dataset)] if sweep.screen else []
    if ablations.has_losses(dataset):
        cost = ablations.cost(dataset.sel(at))
        sentences.append(f"Of {among}, {site} had the largest effect: it cost the answer {cost}.")
    else:
        largest = amount(cross.sel(at), first=True)
        sentences.append(f"Of {among}, {site} {words.changed(dataset)} most{at_dose}: by {largest}.")
    sentences += [*ablations.that_removed(dataset.sel(at)), *rounding_noise(dataset)]
    warnings = [PEAK, screening.MISSES] if sweep.screen else [PEAK]
    if "whole" in dataset["estimate"]:
        sentences.append(_controls(dataset.sel(at).sel(contrast=OVERALL)))
        warnings += _past_the_whole(dataset.sel(at))
    shown = dataset.sel(contrast=[OVERALL], region=[at["region"]] if "head" in at else slice(None))
    return Finding(sentences, map_plot(shown, at_dose), warnings)


def map_plot(dataset: xr.Dataset, at_dose: str, of: str = "") -> Plot:
    """The heat map of a map at one dose."""
    patch, sweep = patch_of(dataset), sweep_of(dataset)
    edit = "a patch" if patch.edit == SWAP else patch.edit.noun
    if sweep.tokens and not sweep.has_heads:
        caption = f"The effect of {edit}{at_dose} by block and token, under the tokens of one pair."
        return Plot("token_heatmap", caption, dataset, of)
    return Plot("map_heatmaps", f"The effect of {edit}{at_dose}, block by block.", dataset, of)
