"""What a study of minimal pairs does, in words that its results and its preregistration share."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
import xarray as xr

from ..stamps import ABLATIONS, BY_TOKEN, Attributes
from ..wording.parts import frame
from ..wording.phrases import weights_in_words
from . import outcomes
from .effects import EFFECT, ROLES, directions_of
from .families import units_of
from .outcomes import ONE_ANSWER, Outcome

SCORING = (
    "An answer scores as the sum of its tokens' log probabilities, and a set of answers as the log of its members' "
    "total probability."
)
_EDITS = {
    "swap": "the recipient's state is replaced by the other prompt's unpatched state",
    "zero": "the recipient's state is set to zero",
    "mean": "the recipient's state is replaced by the mean over other families' prompts and the site's tokens",
    "steer": "the dose times the mean difference between the donor's and the recipient's states, over other families' "
    "pairs, is added to the recipient's state",
}
_BY_TOKEN = (
    "the recipient's state is replaced by the mean over other families' prompts. A span's is taken token by token, "
    "over those whose span is as long or, if there are none, over all tokens"
)
VERBS = {"swap": "Patching", "zero": "Zeroing", "mean": "Mean-ablating", "steer": "Steering"}
EFFECT_HEADINGS = dict(zip(EFFECT, ("mean", "low", "high"), strict=True))


def edit_of(attrs: Attributes) -> str:
    return str(attrs.get("edit", "swap"))


def edit(attrs: Attributes) -> str:
    """What the edit makes of a state."""
    return _BY_TOKEN if attrs.get("span_mean") == BY_TOKEN else _EDITS[edit_of(attrs)]


def directions(attrs: Attributes) -> str:
    """Which way the patches go, to follow "patched"."""
    if "only_condition" in attrs:
        return "in each row's one prompt"
    if "only_direction" in attrs:
        return f"only in the {ROLES[attrs['only_direction']][1]} prompts"
    return "in both directions"


def gated(outcome: Outcome, attrs: Attributes) -> str:
    """What the gate counts, such as "prompts"."""
    if outcome.task is ONE_ANSWER or "only_direction" not in attrs or "only_condition" in attrs:
        return outcome.task.unit
    return f"{ROLES[attrs['only_direction']][1]} prompts"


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


def controls(attrs: Attributes, has_placebo: bool = True) -> str:
    """A test's controls other than the identity. A stored subspace may have no placebo."""
    if "subspace" not in attrs:
        return "a seeded random direction, matched at each token to the L2 norm of the edit's change"
    placebo = "a random change as large as the subspace's (the placebo), " if has_placebo else ""
    return (
        f"a seeded random subspace of the same rank, {placebo}the whole state, and the same method with two arbitrary "
        "words for answers. Selectivity is the subspace's effect less that last one"
    )


def effect(outcome: Outcome, attrs: Attributes) -> str:
    """The sentence that defines an effect."""
    over = "pairs" if "only_direction" in attrs else "pairs and both directions"
    formula = outcome.formula.replace("donor's", "rival") if "only_condition" in attrs else outcome.formula
    return f"The effect is the change in {formula}, averaged over a family's {over}."


def changed(dataset: xr.Dataset) -> str:
    """What a patch did, up to its amount, as in "changed the log odds of the donor's answer"."""
    outcome = outcomes.of(dataset)
    if outcome.task is ONE_ANSWER:
        return f"moved the answer's {outcome.quantity} toward the other prompt's"
    return f"changed the {outcome.quantity} of {_rival(dataset)}"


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
    edits = dataset["edit"].values.ravel() if "edit" in dataset.coords else [edit_of(dataset.attrs)]
    return any(each in ABLATIONS for each in edits)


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
