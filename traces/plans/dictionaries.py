"""A dictionary's weights, as the kernel takes them."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

import safetensors.torch

from ..errors import EngineError
from ..job.sites import Dictionary
from .wire import Coder

_ACTIVATIONS = 2**21  # in one forward. An edit holds some ten copies of them.


@cache
def coder(dictionary: Dictionary) -> Coder:
    """Read a dictionary's file, once. `coder.cache_clear()` lets go of the weights."""
    with Path(dictionary.file).open("rb") as file:  # which on another node may be another file
        if hashlib.file_digest(file, "sha256").hexdigest() != dictionary.sha256:
            raise EngineError(f"{dictionary.file} is not the dictionary that was frozen. Restore it, on every node.")
    weights = {name: weight.float() for name, weight in safetensors.torch.load_file(dictionary.file).items()}
    if dictionary.scales_by_norms:
        weights["norms"] = weights["W_dec"].norm(dim=-1)
    return Coder(
        weights=weights,
        top_k=dictionary.top_k,
        is_centred=dictionary.is_centred,
        subtracts_bias=dictionary.subtracts_bias,
    )


def tokens_that_fit(dictionaries: set[Dictionary], most: int) -> int:
    """How many tokens a forward should have if it encodes each by these dictionaries."""
    features = sum(dictionary.size for dictionary in dictionaries)
    return min(most, max(most // 8, _ACTIVATIONS // max(features, 1)))
