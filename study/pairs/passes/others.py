"""The control that makes a test's own edit in other heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.analysis.spec.patch import OTHERS
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.sites import EVERY_HEAD, Site

from ...measure.controls import random_seed
from ..prompts import Item
from . import patterns

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def _pools(test: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint) -> dict[Site, tuple[list[int], list[int]]]:
    """For each block's component, the heads of these sites, and those that neither they nor a given edit have."""
    taken = {site.place for site in sites} | {site.place for patch in test.given for site in patch.named_sites}
    pools = {}
    for block in dict.fromkeys(replace(site.place, head=0) for site in sites):
        heads = range(checkpoint.heads_at(block))
        own = {site.place.head for site in sites if site.place.point == block.point}
        pools[block] = sorted(own), [head for head in heads if replace(block, head=head) not in taken]
    return pools


def why_no_control(test: Patch, sites: Sequence[NamedSite], items: Sequence[Item], checkpoint: Checkpoint) -> str:
    """Why a test has too few other heads or, in a knockout, other tokens for its control. Empty if it has enough."""
    if test.control != OTHERS:
        return patterns.why_no_control(test, sites, items, checkpoint)
    if whole := [site for site in sites if site.place.head == EVERY_HEAD]:
        return f"it edits every head of block {whole[0].place.layer}"
    for block, (own, free) in _pools(test, sites, checkpoint).items():
        if len(free) < len(own):
            return f"it edits {len(own)} heads of block {block.layer}, which has {len(free)} others"
    return ""


def drawn(test: Patch, sites: Sequence[NamedSite], checkpoint: Checkpoint, seed: str, family: str) -> list[NamedSite]:
    """For each site, the same tokens in another head of its block. Sites in one head get the same other."""
    other: dict[Site, int] = {}
    for block, (own, free) in _pools(test, sites, checkpoint).items():
        shuffled = np.random.default_rng(random_seed(seed, family, "others", *block.point)).permutation(free).tolist()
        other |= {replace(block, head=head): each for head, each in zip(own, shuffled, strict=False)}
    return [replace(site, place=replace(site.place, head=other[site.place])) for site in sites]


def in_every_head(sites: Sequence[NamedSite], checkpoint: Checkpoint) -> list[NamedSite]:
    """These sites, and all that could be drawn for them."""
    every = (
        replace(site, place=replace(site.place, head=head))
        for site in sites
        for head in range(checkpoint.heads_at(site.place))
    )
    return list(dict.fromkeys(every))
