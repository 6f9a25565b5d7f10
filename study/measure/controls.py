"""The kinds of patch that the studies share: the cross patch, and its controls."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchstudy.traces.job.edits import Basis, Change, Edit, NormMatched, RandomDirection, Swap, Toward
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.sites import Site


def random_seed(*parts: object) -> int:
    """V4's rule: the first eight bytes, big-endian, of the SHA256 of the parts with colons between them."""
    return int.from_bytes(hashlib.sha256(":".join(map(str, parts)).encode()).digest()[:8], "big")


@functools.lru_cache(maxsize=16)  # a map uses one for all its sites
def random_basis(seed: int, width: int, rank: int) -> Basis:
    """A random subspace: the span of seeded standard normal columns."""
    return Basis.of(np.linalg.qr(np.random.default_rng(seed).normal(size=(width, rank))).Q)


def edit(kind: str, place: Site, recipient: Span, change: Change, seed: int, lexical: Span | None = None) -> Edit:
    """The edit of one kind, in the part of the model that `place` names and at the recipient's tokens.

    cross     makes the change, such as a swap
    identity  writes the recipient's state back
    random    moves as far as `cross`, in a direction drawn with `seed`
    lexical   moves as far as `cross`, toward the state at `lexical`
    """
    site = replace(place, at=recipient.at)
    match kind:
        case "cross":
            return Edit(site, change)
        case "identity":
            return Edit(site, Swap(recipient))
        case "random":
            return Edit(site, NormMatched(change, RandomDirection(seed)))
        case "lexical" if lexical:
            return Edit(site, NormMatched(change, Toward(lexical)))
    raise ValueError(f"there is no {kind} patch here")


def kinds_in_a_map(every_kind: Sequence[str], with_controls: bool, in_subspace: bool) -> list[str]:
    """The kinds of patch that a map makes. Unless controls are asked for, only a subspace gets one."""
    if with_controls:
        return list(every_kind)
    return ["cross", "random"] if in_subspace else ["cross"]
