"""Whether some edits replace all by which a pair's two prompts differ, on its way to the answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch

from ..prompts import Item, Tokens

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def replaces_the_output(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> bool:
    """Whether the sites include the last block's output at the last token, from which the answer is read."""
    outputs = [
        site for site in sites if (site.place.layer, site.place.component) == (checkpoint.blocks - 1, "residual")
    ]
    return any(all(each.at(site.region)[-1] == each.prompt.last for each in item.tokens.values()) for site in outputs)


def leaves_no_difference(
    item: Item, sites: Sequence[NamedSite], given: Sequence[Patch], checkpoint: Checkpoint
) -> bool:
    """Whether both prompts must give the same next token, once they have the same states at these sites.

    A given ablation makes them the same too. Any given edit that is made in the recipient alone parts them.
    """
    if replaces_the_output(item, sites, checkpoint):
        return True
    base, *others = (tokens.prompt.tokens for tokens in item.tokens.values())
    if [len(each) for each in others] != [len(base)]:
        return False
    ablated = [site for patch in given if patch.edit.is_ablation and not patch.subspace for site in patch.named_sites]
    parting = [site for patch in given if not patch.edit.changes_the_model for site in patch.named_sites]
    differing = {position for position, token in enumerate(base) if token != others[0][position]}
    return _is_levelled(item, differing, parting, [*sites, *ablated], checkpoint)


def undoes(item: Item, sites: Sequence[NamedSite], given: Sequence[Patch], checkpoint: Checkpoint) -> bool:
    """Whether a prompt under these given edits gives its unedited next token, once it is restored at these sites."""
    parting = [site for patch in given for site in patch.named_sites]
    each_alone = (replace(item, tokens={"base": tokens}) for tokens in item.tokens.values())
    return replaces_the_output(item, sites, checkpoint) or all(
        _is_levelled(alone, set(), parting, sites, checkpoint) for alone in each_alone
    )


def _is_levelled(
    item: Item, differing: set[int], parting: Sequence[NamedSite], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> bool:
    """Whether two passes end alike, if they differ in some tokens and at `parting`, and are the same at `sites`."""
    # In some models a block also reads the tokens themselves, or an earlier block's keys.
    if not checkpoint.embedding_width or checkpoint.last_mixing_block < checkpoint.blocks - 1:
        return False
    last = item.tokens["base"].prompt.last
    deciding = {last, last + 1} if _is_decided_later(item) else {last}
    return deciding.isdisjoint(_still_differing(item, differing, parting, sites, checkpoint))


def _is_decided_later(item: Item) -> bool:
    """Whether both answers can begin with the same token, so that a later one tells them apart."""
    tokens = item.tokens["base"]
    firsts = [{member[0] for member in tokens.members(candidate.name)} for candidate in tokens.candidates]
    return len(firsts) == 2 and not firsts[0].isdisjoint(firsts[1])


def _still_differing(
    item: Item, differing: set[int], parting: Sequence[NamedSite], sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> set[int]:
    """Follow the difference between two passes of one length through the model, and give its positions at the end.

    The position after the prompts' last stands for an answer's tokens.
    """
    length = len(item.tokens["base"].prompt.tokens)
    edited = _edited(item, sites, checkpoint)
    parted: dict[tuple[int, str], set[int]] = defaultdict(set)
    for site in parting:
        for tokens in item.tokens.values():
            parted[site.place.layer, site.place.component] |= _positions(tokens, site)

    def at(layer: int, component: str, arriving: set[int]) -> set[int]:
        return (arriving | parted[layer, component]) - edited[layer, component]

    stream = at(0, "embedding", differing)
    # Of several unedited blocks in a row, only the first spreads the difference any further.
    layers = {0, *(site.place.layer + step for site in (*sites, *parting) for step in (0, 1))} - {checkpoint.blocks}
    for layer in sorted(layers):
        in_keys_or_values = at(layer, "k", stream) | at(layer, "v", stream)
        reading_those = set(range(min(in_keys_or_values), length + 1)) if in_keys_or_values else set()
        heads = at(layer, "head", reading_those | at(layer, "q", stream) | parted[layer, "pattern"])
        stream |= at(layer, "attention", heads) | parted[layer, "attention.feature"]
        stream |= at(layer, "mlp", at(layer, "neuron", set()))  # an MLP carries nothing to another position
        stream = at(layer, "residual", stream | parted[layer, "mlp.feature"] | parted[layer, "feature"])
    return stream


def _positions(tokens: Tokens, site: NamedSite) -> set[int]:
    return {*tokens.at(site.region), *([len(tokens.prompt.tokens)] if tokens.is_onward(site.region) else [])}


def _edited(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> dict[tuple[int, str], set[int]]:
    """By block and component, the positions that are edited in both prompts, and in every head."""
    first, *others = item.tokens.values()
    heads: dict[tuple[int, str, int], set[int]] = defaultdict(set)
    edited: dict[tuple[int, str], set[int]] = defaultdict(set)
    for site in sites:
        place = site.place
        is_in_one_place = all(tokens.at(site.region) == first.at(site.region) for tokens in others)
        for position in _positions(first, site) if is_in_one_place and not place.units else ():
            heads[place.layer, place.component, position].add(place.head)
            if len(heads[place.layer, place.component, position]) == checkpoint.heads_at(place):
                edited[place.layer, place.component].add(position)
    return edited
