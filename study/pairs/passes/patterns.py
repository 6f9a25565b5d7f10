"""Edits of attention patterns: what a pair and a model can take, and their controls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.edits import Change, Knockout, Shuffled, Swap
from patchstudy.traces.job.prompts import Span

from ...errors import Refusal
from .. import prompts
from ..prompts import Item, Tokens

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_of_model(patch: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> None:
    """Refuse the swap of a pattern in a model that changes its values after projecting them."""
    is_swapped = not patch.edit.needs_keys and any(site.place.component == "pattern" for site in sites)
    if is_swapped and not checkpoint.values_are_projected:
        raise Refusal(
            f"The patterns of {checkpoint.source.location} ({checkpoint.architecture}) cannot be swapped or restored, "
            "since its heads' values are no projection's plain output. They can be read, and knocked out."
        )


def require_of_pairs(patch: Patch, sites: Sequence[NamedSite], items: Sequence[Item], checkpoint: Checkpoint) -> None:
    """Refuse the pairs that cannot take a patch's edit of these patterns, or its given knockouts."""
    knockouts = [(each.keys, site) for each in patch.given if each.keys for site in each.named_sites]
    own = [site for site in sites if site.place.component == "pattern"]
    knockouts += [(patch.keys, site) for site in own if patch.keys]
    swapped = dict.fromkeys(site.region for site in own if patch.edit.copies_donor)
    problems = []
    for item in items:
        faults = [*_moved(item, list(swapped)), *_stranded(item, knockouts, checkpoint)]
        problems += [f"{item.pair.name}: {fault}" for fault in faults[:1]]
    prompts.refuse(problems, len(items), checkpoint)


def _moved(item: Item, regions: list[str]) -> Iterator[str]:
    for region in filter(item.has_region, regions):
        base, source = (tokens.at(region) for tokens in item.tokens.values())
        if base != source:
            yield (
                f"a swap of a pattern needs {region} at the same index in both prompts, and it ends at {base[-1]} in "
                f"the base and at {source[-1]} in the source"
            )


def _stranded(item: Item, knockouts: list[tuple[str, NamedSite]], checkpoint: Checkpoint) -> Iterator[str]:
    """Name each token that these keys and sites, a test's with its given ones, leave nothing to attend to."""
    for tokens in item.tokens.values():
        blocked: dict[tuple[int, int, int], set[int]] = {}  # by block, head and token
        for keys, site in knockouts:
            for index in tokens.at(site.region) if item.has_region(site.region) else ():
                if index in tokens.at(keys):  # or else it can attend to itself, unless another knockout has that
                    blocked.setdefault((site.place.layer, site.place.head, index), set())
        for layer, head, index in blocked:
            together = {
                key
                for keys, site in knockouts
                if site.place.layer == layer and (site.place.head == head or min(site.place.head, head) < 0)
                if item.has_region(site.region) and index in tokens.at(site.region)
                for key in tokens.at(keys)
            }
            if together >= set(range(checkpoint.block_windows[layer].first_seen(index), index + 1)):
                yield f"the knockout would leave its token {index} nothing to attend to in block {layer}"


def identity(change: Change, recipient: Span) -> Change:
    """The edit of a pattern that changes nothing, in the way that this one is made."""
    return Knockout(()) if isinstance(change, Knockout) else Swap(recipient)


def control(patch: Patch, change: Change, tokens: Tokens, site: NamedSite, seed: int, checkpoint: Checkpoint) -> Change:
    """The random control of an edit of a pattern, which is itself a pattern."""
    if isinstance(change, Swap):
        return Shuffled(change.donor, seed, tokens.after_bos, checkpoint.block_windows[site.place.layer])
    count, others = _other_tokens(patch, tokens, site, checkpoint)
    order = np.random.default_rng(seed).permutation(len(tokens.prompt.tokens)).tolist()
    return Knockout(tuple(sorted([index for index in order if index in others][:count])))


def _other_tokens(patch: Patch, tokens: Tokens, site: NamedSite, checkpoint: Checkpoint) -> tuple[int, set[int]]:
    """How many of a knockout's keys its site's last token can see, and the others that a control may block.

    Those leave out the BOS, any given knockout's keys, and the site's own tokens, so that each can attend to itself.
    """
    own, keys = tokens.at(site.region), set(tokens.at(patch.keys))
    seen = set(range(checkpoint.block_windows[site.place.layer].first_seen(own[-1]), own[-1] + 1))
    given = {key for each in patch.given if each.keys for key in tokens.at(each.keys)}
    return len(keys & seen), seen - keys - given - set(own) - set(range(tokens.after_bos))


def why_no_control(patch: Patch, sites: Sequence[NamedSite], items: Sequence[Item], checkpoint: Checkpoint) -> str:
    """Why a knockout at these sites can have no control of other tokens, or "" if it can."""
    by_window = {(site.region, checkpoint.block_windows[site.place.layer]): site for site in sites if patch.keys}
    for site in by_window.values():
        for item in (each for each in items if each.has_region(site.region)):
            for tokens in item.tokens.values():
                count, others = _other_tokens(patch, tokens, site, checkpoint)
                if len(others) < count:
                    return f"in {item.pair.name} it blocks {count} of the tokens, and the others number {len(others)}"
    return ""
