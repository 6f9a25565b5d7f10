"""What each result on minimal pairs found, in a few sentences."""

from __future__ import annotations

from dataclasses import replace

import xarray as xr

from ... import behaviour
from ...stats import hypotheses
from ...stats.intervals import Rule
from ...stored import circuit_of, patch_of
from ...wording.parts import Finding, Plot, frame
from ...wording.phrases import amount, first_few, listed, numbers, rounding_noise
from .. import directions, families, several, words
from ..circuits import sections as circuit_sections
from ..effects import CONTROLS, EFFECT, NO_CONTROL, OVERALL
from ..gate import gated_conditions
from ..hypotheses import baselines
from ..reads import sections as read_sections
from ..tasks import task_of
from . import ablations, controls, summary

_MOST_DRAWN = 6


def development(dataset: xr.Dataset) -> Finding:
    """Whether each model passed the gate, and where it fell short if not."""
    task = task_of(dataset)
    unit = words.gated(task, dataset.attrs)
    sentences = []
    for model in dataset["model"].values:
        counts = dataset[["prompts", "prompts_correct", "prompts_required", "stratum_passed"]].sel(model=model)
        rows = frame(counts, "stratum")
        right = f"{rows['prompts_correct'].sum()} of {rows['prompts'].sum()} {unit} {task.succeeded}"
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
    task = task_of(dataset)
    return Plot("pair_margins", f"Each margin. The {task.unit} to the right of zero {task.succeed}.", dataset)


def baseline(dataset: xr.Dataset) -> Finding:
    """The overall margin in a confirmation that patches nothing, and the verdicts."""
    values = baselines(dataset, OVERALL).to_numpy()
    ends = families.mean_effect(values[None], Rule.of(dataset.attrs))[:, 0]
    margin = amount(xr.Dataset(dict(zip(EFFECT, ends, strict=True))), first=True)
    sentence = f"The {task_of(dataset).margin}, was {margin}, over {len(values)} families"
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
        warnings += [f"“{name}”: {warning}" if name else warning for warning in controls.past_the_whole(strongest)]
    plot: Plot | None
    if "" in by_test:
        shown = several.at_largest_dose(dataset)
        sentences = [each for at_dose, result in shown.items() for each in _of_one_test(result, at_dose, count)]
        plot = plot_of_a_test(dataset, _MOST_DRAWN) if len(shown) == 1 else None
        notes = sentences
    else:
        groups = several.by_outcome(dataset)
        sentences = [*(each for group in groups for each in _of_tests(group, count)), *_of_others(dataset)]
        notes = [words.what_an_effect_is(dataset)] if len(groups) == 1 else []
        plot = None if len(by_test) < dataset.sizes["test"] or len(groups) > 1 else tests_plot(dataset)
    return _with_estimates(dataset, Finding(sentences, plot, warnings, notes=notes), count)


def without_patches(dataset: xr.Dataset) -> Finding:
    """Each read's mean, each tested circuit's faithfulness and necessity, and any verdicts."""
    count = dataset["families"].sel(contrast=OVERALL).item()
    [first, *others], picture = several.split(dataset).values(), None
    if circuit_of(first) and circuit_sections.can_be_drawn(first) and not others:
        picture = circuit_sections.picture(first)
    if "pattern" in first and all("pattern" in each for each in others):  # which have no estimate to draw
        picture = read_sections.patterns(first)
    finding = Finding(_of_others(dataset), picture, Rule.of(dataset.attrs).too_narrow(count))
    return _with_estimates(dataset, finding, count)


def _with_estimates(dataset: xr.Dataset, finding: Finding, count: int) -> Finding:
    """Close a finding, and add its table. Those rows are also drawn, if they have verdicts or it has no other plot."""
    rows, caveats = summary.estimates(dataset), _caveats(dataset)
    notes = [words.example(dataset), *finding.notes]
    has_verdicts = bool(rows) and all(row.hypothesis for row in rows)
    for name, circuit in several.circuits(dataset).items():
        notes.append(circuit_sections.accuracy_in_words(name, circuit))
    if has_verdicts:  # whose rows would hide a loss that both prompts have
        lossy = {name: each for name, each in several.patches(dataset).items() if name and directions.has_losses(each)}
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
    unit = words.gated(task_of(dataset), dataset.attrs)
    return behaviour.sentences(dataset.attrs, margins, unit, dataset.attrs["gate_fraction"])


def _of_others(dataset: xr.Dataset) -> list[str]:
    """The sentences of those of its tests that are no patches."""
    sentences = [read_sections.sentence(name, result) for name, result in several.reads(dataset).items()]
    for name, result in several.circuits(dataset).items():
        sentences += circuit_sections.sentences(name, result)
    return sentences


def _at_largest_dose(result: xr.Dataset) -> tuple[str, xr.Dataset]:
    """A result at its largest dose, if it has any, after the words that say which that is."""
    return several.at_each_dose(result).popitem()


def _of_one_test(result: xr.Dataset, at_dose: str, count: int) -> list[str]:
    overall = result.sel(contrast=OVERALL)
    patch = patch_of(result)
    subject = words.action(patch, at_dose)
    if directions.has_losses(result):
        return [
            f"{subject} cost the answer {ablations.cost(result)}, over {count} families.",
            *ablations.that_removed(result),
            controls.why_none(result)
            or f"Its {words.control_name(patch)} cost the answer {ablations.cost(result, 'random', first=False)}.",
        ]
    return [
        f"{subject} {words.changed(result)} by {amount(overall.sel(estimate='cross'), first=True)}, "
        f"over {count} families.",
        *ablations.that_removed(result),
        *(_what_was_added(result) if patch.steers_by_mean_difference and patch.subspace else []),
        controls.sentence(overall),
    ]


def _what_was_added(result: xr.Dataset) -> list[str]:
    """For steering within a subspace, how long the projection was. It may be a small part of the mean difference."""
    [norm] = numbers(result["patch_norm"].sel(kind="steer").mean().item())
    return [f"What was added at a site had a mean L2 norm of {norm}."]


def plot_of_a_test(result: xr.Dataset, most: int, where: str = "") -> Plot:
    """One patch beside its controls, in at most so many contrasts: as curves if it has several doses."""
    estimates = [name for name in ("cross", "random", *CONTROLS) if name in result["estimate"]]
    shown = result.sel(estimate=estimates)
    if result.sizes["contrast"] == 2 and result.sizes["stratum"] == 1:  # a lone construction repeats `overall`
        shown = shown.isel(contrast=[0])
    shown, left_out = first_few(shown, "contrast", most)
    action = words.action(patch_of(result), where).removesuffix(",")
    if len(patch_of(result).dose) > 1:
        return Plot("dose_curve", f"{action}, by dose. Bands are 95% intervals.{left_out}", shown)
    _, shown = _at_largest_dose(shown)
    return Plot("forest", f"{action}. Bars are 95% intervals, and dots are item families.{left_out}", shown)


def tests_plot(dataset: xr.Dataset, of: str = "") -> Plot:
    caption = "Each test and its controls. Bars are 95% intervals, and dots are item families."
    return Plot("tests_forest", caption, dataset, of)


def _of_tests(dataset: xr.Dataset, count: int) -> list[str]:
    """The overall effects of the first few tests, what any ablations removed, and the largest random control."""
    clauses: list[str] = []
    of_ablations: list[str] = []
    random = []
    by_test = several.patches(dataset).items()
    for name, at_dose, result in (
        (name, *shown) for name, each in by_test for shown in several.at_largest_dose(each).items()
    ):
        overall = result.sel(contrast=OVERALL)
        if NO_CONTROL not in result.attrs:
            random.append(overall["effect_mean"].sel(estimate="random").item())
        removed = ablations.removed(result)
        if directions.has_losses(result):
            cost = ablations.cost(result, first=not of_ablations)
            of_ablations.append(f"“{name}” cost the answer {cost}{f', and removed {removed}' if removed else ''}.")
            continue
        clauses.append(f"{amount(overall.sel(estimate='cross'), first=not clauses)} in “{name}”{at_dose}")
        if removed:
            of_ablations.append(f"“{name}” {ablations.verb(result)} {removed}{at_dose}.")
    if clauses:
        opening = f"Over {count} families, the edits {words.changed(dataset)} by {listed(clauses, _MOST_DRAWN)}."
    else:
        opening = f"The ablations were made in {count} families."
    if (more := len(of_ablations) - _MOST_DRAWN) > 0:
        of_ablations[_MOST_DRAWN:] = [f"The tables have {more} more."]
    of_controls = [f"The largest effect of a random control was {numbers(max(random, key=abs))[0]}."] if random else []
    return [opening, *of_ablations, *of_controls]
