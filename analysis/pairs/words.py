"""What a study of minimal pairs does, in words that its results and its preregistration share."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pandas as pd
import xarray as xr

from ..spec.edits import MEAN, STEER
from ..spec.tests import Patch
from ..stamps import Attributes
from ..stored import tests_of
from ..wording.parts import frame
from ..wording.phrases import in_words, weights_in_words
from . import outcomes
from .effects import CONDITIONS, DIRECTIONS, EFFECT, ROLES, conditions_of, directions_of
from .families import units_of
from .outcomes import ONE_ANSWER, Outcome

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
    return f"{patch.edit.at(patch.dose)}: {_POOLED_MEAN if is_pooled else patch.edit.meaning}"


def action(patch: Patch, at_dose: str = "") -> str:
    """What a patch does, as the subject of a sentence: "Zeroing block 2's output at “subject”"."""
    patched = in_words(*patch.sites)
    if patch.subspace:
        steered = f"{patched} by the mean difference, projected onto {patch.subspace},"
        patched = steered if patch.edit == STEER else f"{patch.subspace}, in {patched},"
    if patch.to:
        patched = f"{patched.removesuffix(',')}, on its path to {patch.path} alone,"
    return f"{patch.edit.verb} {patched}{at_dose}"


def directions(attrs: Attributes) -> str:
    """Which way the patches go, to follow "patched"."""
    if conditions_of(attrs) != CONDITIONS:
        return "in each row's one prompt"
    first, *others = directions_of(attrs)
    return "in both directions" if others else f"only in the {ROLES[first][1]} prompts"


def gated(outcome: Outcome, attrs: Attributes) -> str:
    """What the gate counts, such as "prompts"."""
    first, *others = directions_of(attrs)
    if outcome.task is ONE_ANSWER or others or conditions_of(attrs) != CONDITIONS:
        return outcome.task.unit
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


def controls(patch: Patch, has_placebo: bool = True) -> str:
    """A test's controls other than the identity. A stored subspace may have no placebo."""
    if not patch.subspace:
        return "a seeded random direction, matched at each token to the L2 norm of the edit's change"
    placebo = "a random change as large as the subspace's (the placebo), " if has_placebo else ""
    return (
        f"a seeded random subspace of the same rank, {placebo}the whole state, and the same method with two arbitrary "
        "words for answers. Selectivity is the subspace's effect less that last one"
    )


def effect(outcome: Outcome, attrs: Attributes) -> str:
    """The sentence that defines an effect."""
    over = "pairs and both directions" if directions_of(attrs) == DIRECTIONS else "pairs"
    formula = outcome.formula if conditions_of(attrs) == CONDITIONS else outcome.formula.replace("donor's", "rival")
    return f"The effect is the change in {formula} ({outcome.units}), averaged over a family's {over}."


def changed(dataset: xr.Dataset) -> str:
    """What a patch did, up to its amount, as in "changed the log odds of the donor's answer"."""
    outcome = outcomes.of(dataset)
    if outcome.task is ONE_ANSWER:
        return f"moved the answer's {outcome.quantity} toward the other prompt's"
    return f"changed the {outcome.quantity} of {_rival(dataset)}"


def what_an_effect_is(dataset: xr.Dataset) -> str:
    """A sentence for a reader who has no manual."""
    outcome, opening = outcomes.of(dataset), f"Effects, {directions(dataset.attrs)},"
    if outcome.task is ONE_ANSWER:
        return f"{opening} shift the answer's {outcome.quantity} toward the other prompt's."
    answer = "the other prompt's answer" if conditions_of(dataset.attrs) == CONDITIONS else "the wrong answer"
    return f"{opening} are rises in the {outcome.quantity} of {answer}."


def sign(dataset: xr.Dataset) -> str:
    """The sentence that says what a positive effect is."""
    outcome = outcomes.of(dataset)
    if outcome.task is ONE_ANSWER:
        ways = {"source_to_base": "likelier after the base", "base_to_source": "less likely after the source"}
        directions = directions_of(dataset.attrs)
        sentence = f"A positive effect makes the answer {', or '.join(ways[each] for each in directions)}."
        if _has_an_ablation(dataset) and len(directions) == 2:
            sentence += " So an ablation's is half of what the pair's margin loses, and 0 if both prompts lose alike."
        return sentence
    return f"A positive effect moves the {outcome.quantity} toward {_rival(dataset)}."


def _has_an_ablation(dataset: xr.Dataset) -> bool:
    return any(isinstance(test, Patch) and test.edit.is_ablation for test in tests_of(dataset).values())


def _rival(dataset: xr.Dataset) -> str:
    """The answer that is not the recipient's own. An ablation has no donor."""
    return "the rival answer" if _has_an_ablation(dataset) else "the donor's answer"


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
