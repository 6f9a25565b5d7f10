"""Neurons, features and sets of units in plain PyTorch hooks. Uses nothing from the product."""

import contextlib
import json
from pathlib import Path

import safetensors.torch
import torch

from support.reference import ATTENTIONS, PROJECTIONS


def save_dictionary(folder, hook_name, weights, metadata=(), **config):
    """In SAELens 6's layout."""
    Path(folder).mkdir(exist_ok=True)
    width, size = weights["W_enc"].shape
    metadata = {"hook_name": hook_name, **dict(metadata)}
    config = {"architecture": "standard", "d_in": width, "d_sae": size, "metadata": metadata} | config
    Path(folder, "cfg.json").write_text(json.dumps(config))
    contiguous = {name: weight.contiguous() for name, weight in weights.items()}
    safetensors.torch.save_file(contiguous, Path(folder, "sae_weights.safetensors"))
    return folder


def fair_weights(width, basis=None):
    """Both signs of each axis of a basis, which rebuild most of any state."""
    seeded = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(width, width, generator=seeded)).Q if basis is None else basis
    rows = torch.cat([basis, -basis])
    return {"W_enc": rows.T, "W_dec": 0.9 * rows, "b_enc": torch.zeros(2 * width), "b_dec": torch.zeros(width)}


def features_of(weights):
    """A standard dictionary's encoder and decoder."""
    return (
        lambda state: ((state - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu(),
        lambda features: features @ weights["W_dec"] + weights["b_dec"],
    )


def _projection(block, part):
    if part == "heads":
        attention = next(getattr(block, name) for name in ATTENTIONS if hasattr(block, name))
        return next(each for name, each in attention.named_modules() if name.split(".")[-1] in PROJECTIONS)
    if hasattr(block, "fc2"):
        return block.fc2
    linears = [each for each in block.mlp.children() if getattr(each, "weight", torch.empty(0)).ndim == 2]
    return linears[-1]


def hook(hooked, layer, part, change, coder=None):
    """Replace a block's units, as (token, unit), by what `change` makes of them. `part` may be a module's name."""
    block = hooked.blocks[layer]

    def changed(hidden):
        rows = hidden.reshape(-1, hidden.shape[-1])
        if not coder:
            return change(rows).view(hidden.shape)
        encode, decode = coder
        features = encode(rows.detach())
        return (rows - decode(features) + decode(change(features))).view(hidden.shape)

    if part in ("heads", "neuron"):
        return _projection(block, part).register_forward_pre_hook(lambda _, inputs: (changed(inputs[0]),))
    module = block if part == "feature" else block.get_submodule(part)
    return module.register_forward_hook(
        lambda _, __, out: (changed(out[0]), *out[1:]) if isinstance(out, tuple) else changed(out)
    )


class Plain:
    """Runs a pair whose answers are one token each. `places` has the arguments of `hook`, without the change."""

    def __init__(self, hooked, places, own, donor, answers):
        self.hooked, self.places, self.answers = hooked, places, answers
        self.own, self.donor = own, donor

    def margin(self, changes, tokens=None, embedded=None):
        ids = torch.tensor([tokens or self.own])
        with contextlib.ExitStack() as hooks:
            for (layer, part, *coder), change in zip(self.places, changes, strict=True):
                hooks.enter_context(hook(self.hooked, layer, part, change, *coder))
            if embedded is not None:
                hooks.enter_context(self.hooked.model.get_input_embeddings().register_forward_hook(lambda *_: embedded))
            logits = self.hooked.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -1]
        return logits[self.answers[0]] - logits[self.answers[1]]

    def states(self, tokens):
        seen = []
        self.margin([lambda units: seen.append(units) or units] * len(self.places), tokens)
        return seen

    def with_only(self, kept, replacements, at):
        """The margin where, at these tokens, each entry that is not `kept` is replaced."""

        def change(inside, replacement):
            def of(units):
                units = units.clone()
                units[at] = torch.where(inside, units[at], replacement[at])
                return units

            return of

        return self.margin([change(*each) for each in zip(kept, replacements, strict=True)]).item()

    def scores(self, replacements, at, steps):
        """Each entry's (own − replacement) · gradient, end to end."""
        embed = self.hooked.model.get_input_embeddings()
        own, donor = (embed(torch.tensor([tokens])) for tokens in (self.own, self.donor))
        differences = [each - other for each, other in zip(self.states(self.own), replacements, strict=True)]
        found = []
        for share in [1] if steps == 1 else [step / steps for step in range(steps)]:
            nudges = [torch.zeros_like(each, requires_grad=True) for each in differences]
            changes = [lambda units, nudge=nudge: units + nudge for nudge in nudges]
            gradients = torch.autograd.grad(self.margin(changes, embedded=donor + share * (own - donor)), nudges)
            found.append(torch.cat([(a * b)[at].sum(0) for a, b in zip(differences, gradients, strict=True)]))
        return torch.stack(found).mean(0)
