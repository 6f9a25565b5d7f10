"""The logit lens and direct attribution. Like `kernel.py`, this travels to servers as source.

Both start from states that a forward has kept, and run none of the model's blocks.
"""

from __future__ import annotations

from typing import Any

import torch

from .head_kernel import after_norm, gains, head_values, wide
from .job.sites import COMPONENTS
from .logit_kernel import logits_at, rows_of
from .plans.wire import Attribution, Forward, Layout, Memory, Result, Slot

EMBEDDING, HEAD, ATTENTION, MLP, RESIDUAL = map(COMPONENTS.index, ("embedding", "head", "attention", "mlp", "residual"))
AT_ONCE = 128  # states that the whole output head is applied to


def read_states(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result) -> None:
    """Fill in a finished forward's lenses and direct attributions."""
    for start in range(0, len(forward["lenses"]), AT_ONCE):
        lenses = forward["lenses"][start : start + AT_ONCE]
        kept = [memory["states"][layer, RESIDUAL][forward["number"], node] for layer, node, _, _ in lenses]
        states = torch.stack([each.to(kept[0].device) for each in kept])  # (lens, 1, unit)
        with torch.no_grad(), model.trace(input_ids=torch.zeros(len(lenses), 1, dtype=torch.long), use_cache=False):
            _skip_blocks(model, layout, states)
            _read_lenses(logits_at(model, layout, list(range(len(lenses)))).float(), lenses, out)
            model.output = ()
    if forward["attributions"]:
        final = memory["states"][len(model.get(layout["blocks"])) - 1, RESIDUAL]
        with torch.no_grad(), model.trace(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False):
            for attribution in forward["attributions"]:
                slot = forward["number"], attribution["node"]
                out["direct"].append(_attributed(model, layout, attribution, slot, final[slot], memory))
            _skip_blocks(model, layout, final[slot][None])
            model.output = ()


def _skip_blocks(model: Any, layout: Layout, states: torch.Tensor) -> None:
    """Have the last block give these states, so that the model's own code does all that follows."""
    blocks = model.get(layout["blocks"])
    for layer, block in enumerate(blocks):
        output = states if layer == len(blocks) - 1 else states[:1].clone()
        block.skip((output, None) if layout["tuples"] else output)


def _read_lenses(logits: torch.Tensor, lenses: list, out: Result) -> None:
    """Each lens's margin, and its likeliest token with that one's log-probability and lead."""
    top_logits, top_tokens = (each.tolist() for each in logits.topk(2))
    log_normalisers = logits.logsumexp(dim=-1).tolist()
    for row, (_, _, token, rival) in enumerate(lenses):
        (best, second), likeliest = top_logits[row], top_tokens[row][0]
        against = (second if token == likeliest else best) if rival is None else logits[row, rival].item()
        out["lenses"].append(
            (logits[row, token].item() - against, likeliest, best - log_normalisers[row], best - second)
        )


def _attributed(
    model: Any, layout: Layout, attribution: Attribution, slot: Slot, final: torch.Tensor, memory: Memory
) -> list[list[float]]:
    """What each of some senders adds to one margin, under the scale that the final norm gave this node's state."""
    norm = model.get(layout["final_norm"])
    signs = torch.ones_like(final)
    signs[:, ::2] = -1  # whose mean is 0 and whose scale is 1, so that the norm gives its own weights
    bias, of_signs, of_ones, of_final = wide(norm(torch.cat([0 * final, signs, signs.abs(), final]))).unbind()
    weights = (of_signs - bias) * signs[0].to(bias)
    is_centring = bool((of_ones - bias).norm() < weights.norm() / 2)

    def weighted(states: torch.Tensor) -> torch.Tensor:
        states = wide(states).to(weights)
        return weights * (states - states.mean(dim=-1, keepdim=True) * is_centring)

    unscaled = weighted(final)[0]
    scale = unscaled @ (of_final - bias) / (unscaled @ unscaled)
    values = [_value(model, layout, sender, slot, memory) for sender in attribution["senders"]]
    vectors = torch.cat([bias[None], *(scale * weighted(each) for each in values)])
    margins, of_zero = _margins(model, layout, vectors, attribution["tokens"], final)
    of_bias, *of_senders = margins.split([1, *map(len, values)])
    return [each.tolist() for each in (of_bias + of_zero, *of_senders)]


def _value(model: Any, layout: Layout, sender: tuple, slot: Slot, memory: Memory) -> torch.Tensor:
    """What a sender adds to the residual stream, as (head, unit). Any other than heads has one row."""
    layer, component, (first, stop) = sender
    block, wiring = model.get(layout["blocks"])[layer], layout["wiring"]

    def state(component: int) -> torch.Tensor:
        return memory["states"][layer, component][slot]

    def added(component: int) -> torch.Tensor:
        norm = wiring["after_attention" if component == ATTENTION else "after_mlp"]
        return wiring["multiplier"] * wide(after_norm(block, norm, state(component)))

    if component == EMBEDDING:  # all that enters the first block, with any embedding of its position
        return wide(state(RESIDUAL)) - added(ATTENTION) - added(MLP)
    if component != HEAD:
        return added(component)
    mixer = model.get(layout["places"][layer, HEAD]["module"])
    values = head_values(mixer, layout, wide(state(HEAD))[None], state(ATTENTION), has_bias=True)[0, first:stop]
    if wiring["after_attention"]:
        return values * gains(block.get(wiring["after_attention"]), state(ATTENTION), added(ATTENTION))
    return values * wiring["multiplier"]


def _margins(
    model: Any, layout: Layout, vectors: torch.Tensor, tokens: tuple[int, int], like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One token's logit less another's, before any soft cap: what each vector adds to that, and the head's own bias."""
    head = model.get(layout["head"])
    with_zero = torch.cat([vectors, 0 * vectors[:1]])
    if layout["reads_weights"]:
        logits = torch.nn.functional.linear(with_zero, *rows_of(head.weight, head.bias, list(tokens), vectors.dtype))
    else:
        logits = torch.cat([wide(head(part.to(like.dtype)))[:, list(tokens)] for part in with_zero.split(AT_ONCE)])
    margins = (logits[:, 0] - logits[:, 1]) * layout["logit_scale"]
    return margins[:-1] - margins[-1], margins[-1]
