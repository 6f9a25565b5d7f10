"""The kinds of patch that the studies share: the cross patch, and its controls."""

from __future__ import annotations

import functools
import hashlib

import numpy as np

from patchstudy.traces.job.edits import Basis, Edit
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.sites import Site


def random_seed(*parts: object) -> int:
    """V4's rule: the first eight bytes, big-endian, of the SHA256 of the parts with colons between them."""
    return int.from_bytes(hashlib.sha256(":".join(map(str, parts)).encode()).digest()[:8], "big")


@functools.lru_cache(maxsize=16)  # a map uses one for all its sites
def random_basis(seed: int, width: int, rank: int) -> Basis:
    """The span of standard normal columns."""
    return Basis.of(np.linalg.qr(np.random.default_rng(seed).normal(size=(width, rank))).Q)


def edit(kind: str, place: Site, own: Span, donor: Span, seed: int, lexical: Span | None = None) -> Edit:
    """`place` is in the model. `own` has the tokens in the recipient's prompt, and `donor` in the other prompt."""
    site = Site(place.layer, own.at, place.component, place.head)
    match kind:
        case "cross":
            return Edit(site, donor)
        case "identity":
            return Edit(site, own)
        case "random":
            return Edit(site, donor, toward=seed)
        case "lexical" if lexical:
            return Edit(site, donor, toward=lexical)
    raise ValueError(f"there is no {kind} patch here")
