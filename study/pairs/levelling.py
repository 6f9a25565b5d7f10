"""Whether some edits replace all by which a pair's two prompts differ, on its way to the answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchstudy.analysis.spec.sites import NamedSite

from .prompts import Item

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def replaces_the_output(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> bool:
    """Whether the sites include the last block's output at the last token, from which the answer is read."""
    outputs = [
        site for site in sites if (site.place.layer, site.place.component) == (checkpoint.blocks - 1, "residual")
    ]
    return any(all(each.at(site.region)[-1] == each.prompt.last for each in item.tokens.values()) for site in outputs)


def leaves_no_difference(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> bool:
    """Whether both prompts must give the same next token, once they have the same states at these sites."""
    if replaces_the_output(item, sites, checkpoint):
        return True
    # In some models a block also reads the tokens themselves, or an earlier block's keys.
    reads_only_the_stream = checkpoint.embedding_width and checkpoint.last_mixing_block == checkpoint.blocks - 1
    last, *others = (tokens.prompt.last for tokens in item.tokens.values())
    if others != [last] or not reads_only_the_stream:
        return False
    deciding = {last, last + 1} if _is_decided_later(item) else {last}
    return deciding.isdisjoint(_still_differing(item, sites, checkpoint))


def _is_decided_later(item: Item) -> bool:
    """Whether both answers can begin with the same token, so that a later one tells them apart."""
    tokens = item.tokens["base"]
    firsts = [{member[0] for member in tokens.members(candidate.name)} for candidate in tokens.candidates]
    return len(firsts) == 2 and not firsts[0].isdisjoint(firsts[1])


def _still_differing(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> set[int]:
    """Follow the difference between two prompts of one length through the model, and give its positions at the end.

    The position after the prompts' last stands for an answer's tokens.
    """
    base, source = (tokens.prompt.tokens for tokens in item.tokens.values())
    edited = _edited(item, sites, checkpoint)
    stream = {position for position, token in enumerate(base) if token != source[position]} - edited[0, "embedding"]
    # Of several unedited blocks in a row, only the first spreads the difference any further.
    layers = {0, *(site.place.layer + step for site in sites for step in (0, 1))} - {checkpoint.blocks}
    for layer in sorted(layers):
        in_keys_or_values = stream - (edited[layer, "k"] & edited[layer, "v"])
        reading_those = set(range(min(in_keys_or_values), len(base) + 1)) if in_keys_or_values else set()
        heads = reading_those | (stream - edited[layer, "q"])
        attention = heads - edited[layer, "head"] - edited[layer, "attention"]
        stream = (stream | attention) - edited[layer, "residual"]  # an MLP carries nothing to another position
    return stream


def _edited(item: Item, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> dict[tuple[int, str], set[int]]:
    """By block and component, the positions that are edited in both prompts, and in every head."""
    base, source = item.tokens.values()
    heads: dict[tuple[int, str, int], set[int]] = defaultdict(set)
    edited: dict[tuple[int, str], set[int]] = defaultdict(set)
    for site in sites:
        place = site.place
        for position in base.at(site.region) if base.at(site.region) == source.at(site.region) else ():
            heads[place.layer, place.component, position].add(place.head)
            if len(heads[place.layer, place.component, position]) == checkpoint.heads_at(place):
                edited[place.layer, place.component].add(position)
    return edited
