"""How today's rules read a result that keeps those of an older format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import xarray as xr

from patchstudy.analysis.deviations import Deviation, note, warning
from patchstudy.analysis.formats import TODAY
from patchstudy.analysis.pairs import effects, several
from patchstudy.analysis.pairs.circuits.measures import CONTROL
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.pairs.hypotheses import sample
from patchstudy.analysis.pairs.shown import ablations
from patchstudy.analysis.spec.edits import MEAN
from patchstudy.analysis.stats import hypotheses
from patchstudy.analysis.stored import patch_of
from patchstudy.analysis.wording.phrases import amount, listed

from .. import orientation
from ..datasets import with_effects
from ..design import Design
from ..table import token_ids


def changes(design: Design, stored: xr.Dataset) -> Iterator[Deviation]:
    """Say what would change in one of an older run's results."""
    if stored.attrs["result"] == "pair_development":
        yield from _token_ids(design, stored)
    yield from _necessity(stored)
    if stored.attrs["result"] not in ("pair_patching", "pair_map"):
        return
    if not design.rules.studentises_pairs and stored.attrs["split"] == "confirmation":
        yield from _weights_and_intervals(design, stored)
    yield from _shares(stored)
    for name, result in several.patches(stored).items():
        yield from _means(design, _called(name, result), result)


def _token_ids(design: Design, gate: xr.Dataset) -> Iterator[Deviation]:
    """Warn if a published table's ids may have been taken for GPT-2's with nothing to show that."""
    if design.pairs[0].others.get("idx_tokenizer") != "gpt2":
        return
    words = dict.fromkeys(word for answer in gate["answer"].values.ravel() for word in answer.split("|"))
    if not token_ids.are_plainly_answers(words):
        answers = listed([repr(word) for word in words])
        yield warning(f"the table's ids were read as GPT-2's, so check that its answers are {answers}")


def _called(test: str, result: xr.Dataset) -> str:
    return f"“{test}”" if test else f"the {result.attrs['title'].lower()}"


def _necessity(stored: xr.Dataset) -> Iterator[Deviation]:
    """Say of each circuit whose necessity has no control that it shows little. A verdict on that gets a warning."""
    has_a_verdict = any(each.estimate == "necessity" for each in hypotheses.read(stored).values())
    for name, result in several.circuits(stored).items():
        if CONTROL not in result and "edge" in result.dims:
            said = (
                f"the necessity of {_called(name, result)} has no control. Any circuit that cuts off the input has one "
                "near 1, so a new run may find it inconclusive"
            )
            yield warning(said) if has_a_verdict else note(said[0].upper() + said[1:])


def _weights_and_intervals(design: Design, stored: xr.Dataset) -> Iterator[Deviation]:
    """Analyse a confirmation of format 2 again.

    A contrast's size or a verdict gets a warning. The overall effect's interval alone gets a note.
    """
    if several.doses_of(stored):  # its hypotheses predate doses, and name none
        stored = stored.isel(dose=0, drop=True)
    scores = stored.drop_dims(["estimate", "contrast", "hypothesis", "family_name"], errors="ignore")
    today = with_effects(replace(design, rules=TODAY), scores)
    today = hypotheses.with_verdicts(today, design.study.stated, sample)
    opening = "this run keeps the weights and the test that it was frozen with. By today's rules"
    for contrast in stored["contrast"].values:
        old = stored.sel(contrast=contrast, estimate="cross")
        new = today.sel(contrast=contrast, estimate="cross")
        said = f"{opening} the contrast {contrast} is {amount(new, first=True)}, over {new['families'].item()} families"
        if abs(new["effect_mean"] - old["effect_mean"]) > 1e-9:
            yield warning(said)
        elif contrast == OVERALL and amount(new) != amount(old):
            yield note(said[0].upper() + said[1:])
    for change in hypotheses.changed(stored, today):
        yield warning(f"{opening} {change}")


def _shares(stored: xr.Dataset) -> Iterator[Deviation]:
    """Warn of each ablation, whose share is of a swap's effect, and of any verdict that today's share would change."""
    by_test = several.split(stored)
    ablated = [name for name, result in by_test.items() if patch_of(result).edit.is_ablation]
    opening = "this run takes an ablation's share of what changing to the other prompt does. By today's rules"
    for name in ablated:
        result = by_test[name] = by_test[name].assign_attrs(share_of="margin")
        if stored.attrs["result"] == "pair_map":
            yield warning(f"{opening} it is of the unpatched margin, which about doubles the map's shares")
        elif removed := ablations.removed(result.assign(effects.contrasts(result))):
            yield warning(f"{opening} {_called(name, result)} removed {removed}")
    if ablated and hypotheses.variables(stored):
        today = hypotheses.with_verdicts(several.joined(by_test), hypotheses.read(stored), sample)
        for change in hypotheses.changed(stored, today):
            yield warning(f"{opening} {change}")


def _means(design: Design, subject: str, result: xr.Dataset) -> Iterator[Deviation]:
    """Warn of a test whose means a new run would take otherwise. Those cannot be told from its scores."""
    patch = patch_of(result)
    sites = patch.sites or result["region"].values  # a map has none of its own
    if patch.edit == MEAN and any(".all" in site for site in sites):
        yield warning(
            f"{subject} has one mean for all of a span's tokens, which also erases how they differ. "
            "A new run takes the mean token by token, and may give a far smaller effect"
        )
    if patch.uses_mean_difference:
        today = replace(design, rules=TODAY)
        doubt = orientation.doubt(today)
        if not doubt and orientation.turned(today) != orientation.turned(design):
            doubt = "a construction whose bases are all of the second base_type was not turned"
        if doubt:
            yield warning(
                f"the pairs' differences may cancel in {subject}, since {doubt}. "
                "Start a new run, in which a column base_type says what each base is"
            )
