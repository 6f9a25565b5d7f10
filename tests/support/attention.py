"""Attention patterns, the lens and direct attribution in plain PyTorch. Uses nothing from the product.

A pattern is caught at the softmax itself, inside the model's own attention.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

from support.reference import ATTENTIONS


class _AtSoftmax(TorchFunctionMode):
    def __init__(self, before, after):
        super().__init__()
        self.before, self.after = before, after

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") != "softmax" or args[0].ndim != 4:
            return function(*args, **kwargs or {})
        scores = args[0].clone()
        self.before(scores[0])
        weights = function(scores, *args[1:], **kwargs or {})
        self.after(weights[0])
        return weights


@contextlib.contextmanager
def at_softmax(hooked, layer, before=lambda _: None, after=lambda _: None):
    """Call `before` with a block's (head, query, key) scores, and `after` with its weights. A sink is a last key."""
    block, mode = hooked.blocks[layer], _AtSoftmax(before, after)
    attention = next(getattr(block, name) for name in ATTENTIONS if hasattr(block, name))
    with (
        attention.register_forward_pre_hook(lambda *_: (mode.__enter__(), None)[1]),
        attention.register_forward_hook(lambda *_: (mode.__exit__(None, None, None), None)[1]),
    ):
        yield


def pattern(hooked, tokens, layer):
    """(head, query, key)."""
    seen = []
    with at_softmax(hooked, layer, after=lambda weights: seen.append(weights.clone())):
        hooked.forward(tokens)
    return seen[0][..., : len(tokens)]


def knockout(hooked, layer, heads, queries, keys):
    def block(scores):
        for key in keys:
            scores[heads, queries, key] = -torch.inf

    return at_softmax(hooked, layer, before=block)


def swap(hooked, layer, heads, query, donor):
    def write(weights):
        weights[heads, query, : query + 1] = donor[heads, query, : query + 1]

    return at_softmax(hooked, layer, after=write)


def lens(hooked, tokens, layer, index):
    """The log probabilities of a block's output, put in the last block's place."""
    _, state = hooked.forward(tokens, layer=layer, at=index)
    return hooked.forward(tokens, layer=len(hooked.blocks) - 1, at=index, state=state)[0][index]


def direct(hooked, tokens, values, own, rival):
    """What each of these vectors adds to the margin after the prompt, and what the biases add."""
    _, final = hooked.forward(tokens, layer=len(hooked.blocks) - 1, at=len(tokens) - 1)
    decoder = next(each for each in hooked.model.modules() if hooked.blocks in list(each.children()))
    [norm] = [each for each in decoder.children() if "norm" in type(each).__name__.lower()]
    config, head = hooked.model.config.get_text_config(), hooked.model.get_output_embeddings()
    is_centring = "rms" not in type(norm).__name__.lower()
    weight = getattr(norm, "weight", None)
    weight = 1 if weight is None else weight + config.model_type.startswith("gemma")
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)

    def centred(vector):
        return vector - vector.mean() * is_centring

    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    direction = (head.weight[own] - head.weight[rival]) * scale
    size = (centred(final).square().mean() + epsilon).sqrt()
    biases = 0.0 if getattr(norm, "bias", None) is None else (norm.bias @ direction).item()
    biases += 0.0 if head.bias is None else (head.bias[own] - head.bias[rival]).item() * scale
    return [((weight * centred(value) / size) @ direction).item() for value in values], biases
