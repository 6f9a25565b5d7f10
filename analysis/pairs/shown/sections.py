"""The results at named sites, in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
import xarray as xr

from ... import stamps, subspaces
from ...spec.edits import SWAP, Whole
from ...spec.outcomes import LOG_ODDS
from ...spec.patch import OTHERS
from ...stats.intervals import Rule, supplementary
from ...stored import has_means_by_token, is_share_of_margin, patch_of, share_of
from ...wording.parts import Methods, Notice, Part, Plot, Table, frame, methods_opening, numerical_checks
from ...wording.phrases import rounding_noise, units_of
from .. import directions, families, generated, hypotheses, several, unpatched, words
from ..circuits import sections as circuit_sections
from ..effects import ACCURACY, SHARE
from ..reads import sections as read_sections
from ..tasks import CONDITIONS, ROLES, directions_of, outcome_of, task_of
from ..words import EFFECT_HEADINGS, SCORING
from . import ablations, controls
from .findings import plot_of_a_test, tests_plot
from .gate_sections import examples

_MOST_FOR_SUPPLEMENT = 200  # families
_MOST_PANELS = 24
# Each variable's heading in a table.
_SHARE = dict(zip(SHARE, ("share", "low", "high"), strict=True))
_ACCURACY = dict(zip(ACCURACY, ("accuracy", "low", "high"), strict=True))


def baseline(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A confirmation that patches nothing: each contrast's margin and, in full, examples and the methods."""
    margin = task_of(dataset).margin
    rows = []
    for contrast in dataset["contrast"].values:
        values = hypotheses.baselines(dataset, contrast).to_numpy()
        rows.append((contrast, len(values), *families.mean_effect(values[None], Rule.of(dataset.attrs))[:, 0]))
    table = words.with_weights(dataset, pd.DataFrame(rows, columns=["contrast", "families", "mean", "low", "high"]))
    yield Table("margins", f"The {margin} (nats), with 95% intervals over families", table)
    yield numerical_checks(dataset)
    if full:
        yield from unpatched.sections(dataset)
        yield examples(dataset)
        yield Methods(
            "Methods: the confirmation",
            f"We scored {words.size(dataset)} (confirmation) with no patch. The margin is the {margin}, averaged over "
            f"a family's pairs. {Rule.of(dataset.attrs).in_words()} No pair was excluded. The analysis is "
            f"{stamps.evidence(dataset.attrs)}.",
            (methods_opening(dataset), SCORING),
        )


def patching(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A result at named sites: a table for each measure and, in full, figures, supplements and the methods."""
    by_test = several.patches(dataset)
    groups = several.by_outcome(dataset)
    yield f"{words.size(dataset)}, patched {words.directions(dataset.attrs)}." + (
        f" {words.sign(dataset)}" if len(groups) == 1 else ""
    )
    if "" not in by_test:
        yield "“cross” is each test's own edit."
    elif (edit := patch_of(dataset).edit) != SWAP:
        yield f"“cross” is the {edit.label} itself."
    for number, group in enumerate(groups, 1):
        effects = _of_all(several.patches(group), {"families": "families"} | EFFECT_HEADINGS)
        caption = f"Effects in {words.shared_outcome(group).units}, with 95% intervals over families"
        caption += f". {words.sign(group).removesuffix('.')}" if len(groups) > 1 else ""
        yield Table("contrasts" if number == 1 else f"contrasts-{number}", caption, effects)
    for name, result in by_test.items():
        if patch_of(result).control == OTHERS:
            said = controls.why_none(result) or "“random” is the same edit of as many other heads."
            yield from _of_test(name, iter([said]))
    yield from rounding_noise(dataset)
    yield from _too_few(dataset)
    if full:
        yield from _plots(groups)
    yield from _losses(by_test)
    yield from _shares(by_test)
    accuracies = _of_all(by_test, _ACCURACY).query("estimate != 'cross_minus_random'").dropna(subset="accuracy")
    if len(accuracies):
        caption = (
            "Interchange accuracy: how often the patched model prefers the donor's answer. Identity is the base rate"
        )
        yield Table("interchange", caption, accuracies)
    for name, result in by_test.items():
        if "transfer_mean" in result and result.sizes["stratum"] > 1:
            yield from _of_test(name, _transfer(result, full))
    for name, result in by_test.items():
        yield from _of_test(name, generated.sections(result, full))
    yield numerical_checks(dataset)
    if full:
        yield from unpatched.sections(dataset)
        yield from _supplement(dataset, by_test)
        yield examples(dataset)
        yield from _patching_methods(dataset, by_test)
    for name, result in by_test.items():
        yield from _of_test(name, subspaces.beside(result, full))
    yield from _of_others(dataset, full)


def _of_others(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The sections of those of a result's tests that are no patches."""
    for name, result in several.reads(dataset).items():
        yield from _of_test(name, read_sections.tested(result, full))
    for name, result in several.circuits(dataset).items():
        yield from _of_test(name, circuit_sections.tested(result, full))


def without_patches(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A result whose tests are all reads or circuits."""
    yield words.size(dataset) + (f", run {words.directions(dataset.attrs)}." if several.circuits(dataset) else ".")
    yield from _of_others(dataset, full)
    yield from rounding_noise(dataset)
    yield from _too_few(dataset)
    yield numerical_checks(dataset)
    if full:
        yield from unpatched.sections(dataset)
        yield examples(dataset)


def _labelled(by_test: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each test's table, one below the other, with a column for its name unless that is empty."""
    if "" in by_test:
        return by_test[""]
    table = pd.concat(by_test, names=["test"]).reset_index("test").reset_index(drop=True)
    first = [name for name in ("test", "patched", "dose") if name in table]
    return table[[*first, *table.columns.drop(first)]]


def _of_all(by_test: dict[str, xr.Dataset], columns: dict[str, str]) -> pd.DataFrame:
    """A table of these variables, by test, dose, contrast and estimate."""
    tables = {}
    for name, result in by_test.items():
        dims = several.dims_of(result, "contrast", "estimate")
        tables[name] = words.table(result, columns, *dims)
        if directions.may_cancel(result):
            by_recipient = {"both": result} | dict(zip(CONDITIONS, directions.each(result).values(), strict=True))
            each = {recipient: words.table(shown, columns, *dims) for recipient, shown in by_recipient.items()}
            tables[name] = pd.concat(each, names=["patched"]).reset_index("patched").reset_index(drop=True)
    table = _labelled(tables)
    return table.fillna({"patched": "both"})


def _losses(by_test: dict[str, xr.Dataset]) -> Iterator[Table]:
    """Each prompt's loss, in any ablations of prompts that share one answer."""
    tables = {
        name: ablations.losses(each).reset_index() for name, each in by_test.items() if directions.has_losses(each)
    }
    if tables:
        caption = "Each prompt's loss: the fall in the answer's log probability (nats), with 95% intervals"
        yield Table("losses", caption, _labelled(tables).rename(columns=EFFECT_HEADINGS))


def _shares(by_test: dict[str, xr.Dataset]) -> Iterator[Table]:
    """A table of the shares that patches recovered, and one of those that ablations removed."""
    for name, whole, caption in (
        ("recovered", Whole.DONOR, "Share recovered: the effect over what the donor's whole prompt gives"),
        ("removed", Whole.MARGIN, "Share removed: the loss of margin over the unpatched margin"),
        ("restored", Whole.GIVEN, "Share recovered: the effect over what the given edits changed"),
    ):
        if tests := {test: each for test, each in by_test.items() if share_of(each) is whole}:
            shares = _of_all(tests, _SHARE).query("estimate in ['cross', 'random']").dropna(subset="share")
            if len(shares):
                yield Table(name, caption, shares)


def _of_test(name: str, parts: Iterator[Part]) -> Iterator[Part]:
    """These parts, each marked as belonging to the test of this name, unless that is empty."""
    for part in parts:
        match part:
            case _ if not name:
                yield part
            case Table():
                yield replace(part, name=f"{part.name}-{name}", caption=f"“{name}”: {part.caption}")
            case Plot():
                yield replace(part, of=name, caption=f"“{name}”: {part.caption}")
            case Notice() | Methods() if not getattr(part, "title", "").startswith("Limits"):
                yield replace(part, text=f"“{name}”: {part.text}")
            case _:
                yield f"“{name}”: {part}" if isinstance(part, str) else part


def _plots(groups: list[xr.Dataset]) -> Iterator[Part]:
    """The tests of each outcome side by side, and then each by itself."""
    for number, group in enumerate(groups, 1):
        by_test = several.patches(group)
        if len(by_test) > 1:
            yield tests_plot(group, of=str(number) if number > 1 else "")
        for name, result in by_test.items():
            for where, shown in directions.each(result).items():
                plot = plot_of_a_test(shown, _MOST_PANELS, where)
                recipient = ROLES[directions_of(shown.attrs)[0]][1] if where else ""
                caption = f"“{name}”: {plot.caption}" if name else plot.caption
                yield replace(plot, of="-".join(filter(None, [name, recipient])), caption=caption)


def _transfer(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """How a subspace that was fitted on one construction does in each."""
    ends = {f"transfer_{end}": end for end in ("mean", "low", "high")}
    table = words.table(dataset, ends, *several.dims_of(dataset, "fitted_on", "stratum"))
    table = table.rename(columns={"fitted_on": "fitted on", "stratum": "scored on"})
    caption = f"Transfer between constructions ({outcome_of(dataset).units}), with 95% intervals over families"
    yield Table("transfer", caption, table)
    if full:
        at_dose, shown = several.at_each_dose(dataset).popitem()
        caption = f"Each cell is scored{at_dose} on families that its subspace was not fitted on."
        yield Plot("transfer_matrix", caption, shown)


def _patching_methods(dataset: xr.Dataset, by_test: dict[str, xr.Dataset]) -> Iterator[Part]:
    """What was done at the sites, and the method's limits."""
    attrs = dataset.attrs
    tests = " ".join(_test_methods(name, result) for name, result in by_test.items())
    together = " All the tests were frozen together." if len(by_test) > 1 else ""
    patches = [patch_of(result) for result in by_test.values()]
    sites = [site for patch in patches for site in patch.sites]
    outcomes = dict.fromkeys(outcome_of(result) for result in by_test.values())
    effects = " ".join(words.effect(outcome, task_of(dataset), attrs) for outcome in outcomes)
    caveats = " ".join([*rounding_noise(dataset), "No pair was excluded."])
    yield Methods(
        f"Methods: the {attrs['title'].lower()}",
        f"We patched {words.size(dataset)} ({attrs['split']}) {words.directions(attrs)}. {tests}{together} "
        f"{words.what_a_site_is(sites)} {effects} {Rule.of(attrs).in_words()} "
        f"{caveats} The analysis is {stamps.evidence(attrs)}.",
        (methods_opening(dataset), SCORING),
    )
    limits = (
        "A whole state carries everything in which two prompts differ, not only the feature that they were written "
        "to vary. Each family's random direction is fixed, so intervals leave out uncertainty over seeds. Every "
        "contrast is reported, and its 95% interval has no adjustment for multiplicity."
    )
    if any(patch.edit != SWAP for patch in patches):
        limits += (
            " An ablated or steered state may be one that the model never meets, so an effect need not show what the "
            "site normally does. Intervals hold any fitted mean fixed."
        )
    if attrs["materials"] == "shipped":
        limits = f"The shipped pairs are model-written and have not been validated by people. {limits}"
    yield Methods("Limits of the method", limits)


def _test_methods(name: str, result: xr.Dataset) -> str:
    """One test's sites, edit and controls."""
    patch = patch_of(result)
    text = f"In the test “{name}”, the" if name else "The"
    text += f" edit at {patch.where} was {words.edit(patch, has_means_by_token(result))}."
    if is_share_of_margin(result) and result["share_recovered"].notnull().any():
        text += f" {ablations.SHARE_REMOVED}"
    if patch.to:
        text += f" {words.path(patch.path)}"
    text += "".join(f" {each}" for each in words.given(patch, has_means_by_token(result)))
    if name and patch.outcome != LOG_ODDS:
        text += f" It was measured by {patch.outcome.label}."
    if fits := [f"{result.attrs[key]}.nc" for key in ("means_result", "given_means_result") if key in result.attrs]:
        text += f" The {words.fitted(patch)} is over {subspaces.fitted_on(result)}."
        text += f" It is in {' and '.join(fits)}, whose SHA256 was recorded before this scoring began."
    return f"{text} Controls were the identity, and {words.controls(patch, 'placebo' in result['estimate'])}."


def _supplement(dataset: xr.Dataset, by_test: dict[str, xr.Dataset]) -> Iterator[Part]:
    """Other tests of each contrast that has neither too few families for them nor too many."""
    counts = dataset["families"].to_series()
    contrasts = counts.index[counts.between(2, _MOST_FOR_SUPPLEMENT)].tolist()
    if not contrasts:
        return
    tables = {}
    for name, result in by_test.items():
        effects = result["family_effect"].dropna("estimate", how="all")  # a control that could not be made
        by_family = (effects.sel(contrast=[each]).dropna("family_name") for each in contrasts)
        found = xr.concat([supplementary(values, dim="family_name") for values in by_family], "contrast")
        tables[name] = words.with_weights(result, frame(found, *several.dims_of(result, "contrast", "estimate")))
    yield "A plain t interval, a sign-flip test and the mean without each family follow, as supplements."
    caption = f"95% t interval, sign-flip p and leave-one-family-out range ({units_of(dataset)})"
    yield Table("supplementary", caption, _labelled(tables), folded=True)


def _too_few(dataset: xr.Dataset) -> Iterator[Part]:
    """A notice of the contrasts that have too few families for an interval."""
    names = dataset["contrast"].values[dataset["families"].values < 2].tolist()
    if names:
        yield Notice(f"No interval for {', '.join(names)}: fewer than two families have all that the contrast needs.")
