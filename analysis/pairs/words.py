"""What a study of minimal pairs does, in words that its results and its preregistration share."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pandas as pd
import xarray as xr

from ..spec.edits import MEAN, Whole
from ..spec.outcomes import LOG_ODDS, OfAnswers, Outcome
from ..spec.patch import OTHERS
from ..spec.sites import EVERYWHERE
from ..spec.tests import Patch
from ..stamps import Attributes
from ..stored import tests_of
from ..wording.parts import frame
from ..wording.phrases import in_words, listed, region_in_words, weights_in_words
from .effects import EFFECT
from .families import units_of
from .tasks import (
    CONDITIONS,
    DIRECTIONS,
    FACT,
    ONE_ANSWER,
    ROLES,
    TWO_ANSWERS,
    Task,
    conditions_of,
    directions_of,
    task_of,
)

SCORING = (
    "An answer scores as the sum of its tokens' log probabilities, and a set of answers as the log of its members' "
    "total probability."
)
# A mean ablation, in a run from before a span's mean was taken token by token.
_POOLED_MEAN = "the recipient's state is replaced by the mean over other families' prompts and the site's tokens"
EFFECT_HEADINGS = dict(zip(EFFECT, ("mean", "low", "high"), strict=True))


def edit(patch: Patch, has_means_by_token: bool) -> str:
    """A patch's edit with any doses, and what that makes of a state."""
    is_pooled = patch.edit == MEAN and not has_means_by_token
    meaning = _POOLED_MEAN if is_pooled else patch.edit.meaning
    if patch.vector:
        meaning = (
            f"the dose times {patch.vector} (SHA256 {patch.vector.sha256:.12}), as it is, is added to the base's "
            "state, and subtracted from any source's"
        )
    keys = f" of the keys {patch.keys}" if patch.keys else ""
    return f"{patch.edit.at(patch.dose)}{keys}: {meaning}"


def given(patch: Patch, has_means_by_token: bool) -> list[str]:
    """Sentences on a patch's given edits, if it has any."""
    if not patch.given:
        return []
    meanings = dict.fromkeys(edit(each, has_means_by_token) for each in patch.given)
    return [
        f"In force in both the patched pass and its baseline: {patch.background} ({'; '.join(meanings)}).",
        "A given ablation or knockout is made in the donor's pass too, and any other edit only in the recipient's. "
        "Means are fitted with no edit.",
    ]


def action(patch: Patch, at_dose: str = "") -> str:
    """What a patch does, as the subject of a sentence: "Zeroing block 2's output at “subject”"."""
    patched = in_words(*patch.sites)
    if patch.subspace:
        steered = f"{patched} by the mean difference, projected onto {patch.subspace},"
        patched = steered if patch.steers_by_mean_difference else f"{patch.subspace}, in {patched},"
    if patch.to:
        patched = f"{patched.removesuffix(',')}, on its path to {patch.path} alone,"
    if patch.keys:
        patched = f"the attention to {region_in_words(patch.keys)} in {patched}"
    if patch.vector:
        patched = f"{patched} by {patch.vector}"
    if patch.given:
        return f"{patch.edit.verb} {patched.removesuffix(',')}{at_dose}, given {background(patch)},"
    return f"{patch.edit.verb} {patched}{at_dose}"


def background(patch: Patch) -> str:
    """A patch's given edits, as in "noise in the embeddings at every token of “subject”"."""
    by_edit: dict[str, list[str]] = {}
    for each in patch.given:
        keys = f" of {region_in_words(each.keys)}" if each.keys else ""
        by_edit.setdefault(each.edit.at(each.dose) + keys, []).extend(each.sites)
    return listed([f"{edit} in {in_words(*sites)}" for edit, sites in by_edit.items()])


def directions(attrs: Attributes) -> str:
    """Which way the patches go, to follow "patched"."""
    if conditions_of(attrs) != CONDITIONS:
        return "in each row's one prompt"
    first, *others = directions_of(attrs)
    return "in both directions" if others else f"only in the {ROLES[first][1]} prompts"


def gated(task: Task, attrs: Attributes) -> str:
    """What the gate counts, such as "prompts"."""
    first, *others = directions_of(attrs)
    if task is ONE_ANSWER or others or conditions_of(attrs) != CONDITIONS:
        return task.unit
    return f"{ROLES[first][1]} prompts"


def what_a_site_is(sites: Sequence[str]) -> str:
    """A sentence or two that explain how these sites are written."""
    sentence = (
        "A site is a region's last token, in each prompt's own tokens, at a zero-based block: its output or, after a "
        "point, its attention, its MLP or one head."
    )
    further = {
        (".first@", ".all@"): " After a region, .first is its first token, and .all is every one.",
        ("-",): " A range of blocks is patched together, and a negative number counts tokens from the end.",
        (f"{EVERYWHERE}@",): " The region everywhere is every token but any BOS, the answer's included.",
        (
            ".pattern",
        ): " A pattern is the weights with which a head attends or, after a block alone, with which all do.",
        ("@embedding",): " The embedding is the token's, without any of its position.",
        (
            ".q",
            ".k",
            ".v",
        ): " After a head, q, k and v are its slices of those projections, before any rotation or norm.",
    }
    return sentence + "".join(
        more for marks, more in further.items() if any(mark in site for mark in marks for site in sites)
    )


def path(receivers: str) -> str:
    """The sentence that says what confining an edit to these receivers means."""
    return (
        f"The change in what the site sends is added to the input of {receivers}, before its norm, and to no other; "
        "all that follows responds."
    )


def fitted(patch: Patch) -> str:
    """What its edit and its given ones take from other families: "mean", "SD" or both."""
    needs = ("SD" if each.edit.needs_spread else "mean" for each in (patch, *patch.given) if each.needs_means)
    return " and ".join(dict.fromkeys(needs))


def has_patterns(patch: Patch) -> bool:
    return any(site.place.component == "pattern" for site in patch.named_sites)


def control_name(patch: Patch) -> str:
    return "control of other heads" if patch.control == OTHERS else "random control"


def controls(patch: Patch, has_placebo: bool = True) -> str:
    """A test's controls other than the identity. A stored subspace may have no placebo."""
    if patch.control == OTHERS:
        return "the same edit of as many other heads, in the same blocks and at the same tokens, seeded by the family"
    if patch.keys:
        return "a knockout of as many other tokens, seeded, and never the BOS or the site's own"
    if has_patterns(patch):
        return "the same pattern with its weights in a seeded order, but for the BOS's"
    if not patch.subspace:
        return "a seeded random direction, matched at each token to the L2 norm of the edit's change"
    placebo = "a random change as large as the subspace's (the placebo), " if has_placebo else ""
    if not patch.outcome.is_of_logp:
        return f"a seeded random subspace of the same rank, {placebo}and the whole state"
    return (
        f"a seeded random subspace of the same rank, {placebo}the whole state, and the same method with two arbitrary "
        "words for answers. Selectivity is the subspace's effect less that last one"
    )


def effect(outcome: Outcome, task: Task, attrs: Attributes) -> str:
    """The sentence that defines an effect."""
    over = "pairs and both directions" if directions_of(attrs) == DIRECTIONS else "pairs"
    units = " (nats)" if outcome.units == "nats" else ""
    return f"The effect is the change in {_formula(outcome, task, attrs)}{units}, averaged over a family's {over}."


def _formula(outcome: Outcome, task: Task, attrs: Attributes) -> str:
    if not isinstance(outcome, OfAnswers):
        return outcome.formula
    of = outcome.of_an_answer.format
    if task is TWO_ANSWERS:
        other = "donor's answer" if conditions_of(attrs) == CONDITIONS else "rival answer"
        return of(other) + " − " + of("recipient's answer")
    return of("answer") + (", reversed where the base is the donor" if task is ONE_ANSWER else "")


def changed(dataset: xr.Dataset) -> str:
    """What a patch did, up to its amount, as in "changed the log odds of the donor's answer"."""
    outcome, task = shared_outcome(dataset), task_of(dataset)
    if not isinstance(outcome, OfAnswers):
        return f"changed {outcome.quantity}"
    if task is FACT:
        return f"changed the answer's {outcome.quantity}"
    if task is ONE_ANSWER:
        return f"moved the answer's {outcome.quantity} toward the other prompt's"
    if outcome == LOG_ODDS:
        return f"changed the {outcome.quantity} of {_rival(dataset)}"
    return f"moved the {outcome.quantity} toward {_rival(dataset)}"


def shared_outcome(dataset: xr.Dataset) -> Outcome:
    """The outcome of a result whose patches all have the same. See `several.by_outcome`."""
    [outcome] = {test.outcome for test in tests_of(dataset).values() if isinstance(test, Patch)} or {LOG_ODDS}
    return task_of(dataset).outcome(outcome)


def what_an_effect_is(dataset: xr.Dataset) -> str:
    """A sentence for a reader who has no manual."""
    outcome, task = shared_outcome(dataset), task_of(dataset)
    opening = f"Effects, {directions(dataset.attrs)},"
    if not isinstance(outcome, OfAnswers):
        return f"{opening} are rises in {outcome.quantity}."
    if task is FACT:
        return f"{opening} are rises in the answer's {outcome.quantity}."
    if task is ONE_ANSWER:
        return f"{opening} shift the answer's {outcome.quantity} toward the other prompt's."
    answer = "the other prompt's answer" if conditions_of(dataset.attrs) == CONDITIONS else "the wrong answer"
    if outcome == LOG_ODDS:
        return f"{opening} are rises in the {outcome.quantity} of {answer}."
    return f"{opening} are rises in the {outcome.quantity} of {answer}, less that of the right one."


def sign(dataset: xr.Dataset) -> str:
    """The sentence that says what a positive effect is."""
    outcome, task = shared_outcome(dataset), task_of(dataset)
    if not isinstance(outcome, OfAnswers):
        return f"A positive effect raises {outcome.quantity}."
    if task is FACT:
        return f"A positive effect raises the answer's {outcome.quantity}."
    if task is ONE_ANSWER:
        ways = {"source_to_base": "likelier after the base", "base_to_source": "less likely after the source"}
        directions = directions_of(dataset.attrs)
        sentence = f"A positive effect makes the answer {', or '.join(ways[each] for each in directions)}."
        if Whole.MARGIN in _wholes(dataset) and len(directions) == 2:
            sentence += " So an ablation's is half of what the pair's margin loses, and 0 if both prompts lose alike."
        return sentence
    return f"A positive effect moves the {outcome.quantity} toward {_rival(dataset)}."


def _wholes(dataset: xr.Dataset) -> set[Whole]:
    return {test.edit.share_of for test in tests_of(dataset).values() if isinstance(test, Patch)}


def _rival(dataset: xr.Dataset) -> str:
    """The answer that is not the recipient's own. An ablation has no donor."""
    has_donors = _wholes(dataset) <= {Whole.DONOR} and conditions_of(dataset.attrs) == CONDITIONS
    return "the donor's answer" if has_donors else "the rival answer"


def example_tokens(patch_map: xr.Dataset) -> dict[str, str]:
    """Each site's text in one pair, as "base/source" where those differ.

    The pair is the first of the commonest length. A site that it lacks has an ellipsis.
    """
    is_present = (patch_map["site_position"] >= 0).all("condition").transpose("pair", "region").values
    lengths = pd.Series(is_present.sum(axis=1))
    typical = int(lengths.eq(lengths.mode()[0]).argmax())
    tokens = patch_map["site_token"].transpose("pair", "region", "condition").values
    regions = patch_map["region"].values.tolist()
    return {region: "/".join(dict.fromkeys(both)) or "…" for region, both in zip(regions, tokens[typical], strict=True)}


def example(result: xr.Dataset) -> str:
    """The first pair in a sentence, as in "One pair [base|source]: The [key|keys] by the door → [is|are]"."""
    first = result.isel(pair=0)
    prompts, answers = ([text.split() for text in first[name].values] for name in ("prompt", "answer"))
    if len(prompts) == 1:
        return f"One prompt: {_cut(prompts[0])} → {_cut(answers[0])}."
    return f"One pair [base|source]: {_either(*prompts)} → {_either(answers[0], answers[-1])}."


def _either(base: list[str], source: list[str]) -> str:
    """Two texts' words as one text, with the stretch in which they differ as [base|source]."""
    if base == source:
        return _cut(base)
    start = len(os.path.commonprefix([base, source]))  # noqa: RUF071
    shared = len(os.path.commonprefix([base[start:][::-1], source[start:][::-1]]))  # noqa: RUF071
    differing = "|".join(_cut(each[start : len(each) - shared]) for each in (base, source))
    return " ".join(filter(None, [_cut(base[:start]), f"[{differing}]", _cut(base[len(base) - shared :])]))


def _cut(words: list[str]) -> str:
    """Words as a text, without its middle if it is long."""
    text = " ".join(words)
    return text if len(text) <= 80 else f"{text[:35]}…{text[-35:]}"


def size(dataset: xr.Dataset) -> str:
    return f"{dataset.sizes['pair']} pairs in {len(set(units_of(dataset)))} families"


def table(dataset: xr.Dataset, columns: dict[str, str], *dims: str) -> pd.DataFrame:
    """A table with a row for each cell along `dims`. `columns` has its variables, each with its heading."""
    return with_weights(dataset, frame(dataset[[*columns]], *dims).rename(columns=columns))


def with_weights(dataset: xr.Dataset, rows: pd.DataFrame) -> pd.DataFrame:
    """Put each contrast's weights beside its name, if the study file defines any contrasts."""
    if "contrast" not in rows:
        return rows
    weights = {name: weights_in_words(dataset, name) for name in rows["contrast"].unique()}
    if any(weights.values()):
        rows.insert(rows.columns.get_loc("contrast") + 1, "weights", rows["contrast"].map(weights))
    return rows
