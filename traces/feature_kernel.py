"""A dictionary's features of some states, and the states of some features. This travels to servers as source."""

from __future__ import annotations

import torch

from .plans.wire import Coder


def move(coder: Coder, device: torch.device) -> None:
    """Put a dictionary's weights on a device, where they stay for later forwards."""
    coder["weights"] = {name: weight.to(device) for name, weight in coder["weights"].items()}


def as_it_is_read(coder: Coder, states: torch.Tensor) -> torch.Tensor:
    """The states that the dictionary stands for, in float32."""
    states = states.float()
    return states - states.mean(dim=-1, keepdim=True) if coder["is_centred"] else states


def encode(coder: Coder, states: torch.Tensor) -> torch.Tensor:
    """Each feature's activation. The last dimension is the states' units, and then the features."""
    weights, states = coder["weights"], as_it_is_read(coder, states)
    if coder["subtracts_bias"]:
        states = states - weights["b_dec"]
    excitation = states @ weights["W_enc"] + weights["b_enc"]
    if "norms" in weights:
        excitation = excitation * weights["norms"]
    if coder["top_k"]:
        largest, features = excitation.topk(coder["top_k"], dim=-1)
        return torch.zeros_like(excitation).scatter(-1, features, largest.relu())
    if "threshold" in weights:
        return excitation.relu() * (excitation > weights["threshold"])
    return excitation.relu()


def decode(coder: Coder, features: torch.Tensor) -> torch.Tensor:
    """The sum of the decoder's rows by these activations, without its bias."""
    weights = coder["weights"]
    if "norms" in weights:
        features = features / weights["norms"].where(weights["norms"] > 0, 1)
    return features @ weights["W_dec"]
