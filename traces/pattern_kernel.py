"""Read, swap and knock out attention patterns. Like `kernel.py`, this travels to servers as source.

It needs only the attention module's arguments and its output, so it serves every architecture, and a sandbox.
A knockout is made in the mask. A swap gives a head the output that the other weights make of its own values. Weights
are read from the module's output, which is (row, head, token, column), and is dropped with its block.
"""

from __future__ import annotations

from typing import Any

import torch

from .plans.wire import Forward, Layout, Memory, Result


def knock_out(attention: Any, layout: Layout, forward: Forward, layer: int, is_a_tree: bool) -> None:
    """Give a block's attention a mask for each head, without the columns that are knocked out."""
    args, kwargs = attention.inputs
    mask = kwargs["attention_mask"]  # (row, 1, token, column)
    if is_a_tree and layout["window_is_built_in"]:  # its two masks lie where the heads would: see `gpt_neo.py`
        mask = mask[:, :, None].repeat(1, 1, layout["heads"], 1, 1)
    else:
        mask = mask.repeat(1, layout["heads"], 1, 1)
    for node, heads, columns in forward["patterns"][layer]["knockouts"]:
        row, token = divmod(node, mask.shape[-2])
        mask[row, ..., heads[0] : heads[1], token, :][..., columns] = torch.finfo(mask.dtype).min
    attention.inputs = (args, {**kwargs, "attention_mask": mask})


def with_context(values: torch.Tensor, heads: int, memory: Memory, layer: int, context: torch.Tensor | None) -> Any:
    """A forward's (row, token, unit) values, after those of each row's context, as (row, column, head, unit)."""
    values = values.unflatten(-1, (heads, -1))
    if context is None or not context.numel():
        return values
    return torch.cat([memory["past"][layer][1][:, context].permute(1, 2, 0, 3).to(values), values], dim=1)


def swapped(
    outputs: torch.Tensor, values: torch.Tensor, heads: int, forward: Forward, layer: int, memory: Memory
) -> Any:
    """The heads' (row, token, unit) outputs, with each swap made. `values` is as `with_context` gives it."""
    nodes: list[int] = []
    swapped_heads: list[int] = []
    columns: list[torch.Tensor] = []
    weights: list[torch.Tensor] = []
    for node, (first, stop), own_columns, slot in forward["patterns"][layer]["swaps"]:
        some = range(heads)[first:stop]
        nodes += [node] * len(some)
        swapped_heads += some
        columns += [torch.tensor(own_columns)] * len(some)
        weights += memory["patterns"][layer, slot][first:stop]
    padded = torch.nn.utils.rnn.pad_sequence  # with weights of 0
    rows = torch.tensor(nodes)[:, None] // outputs.shape[1]
    value_heads = torch.tensor(swapped_heads)[:, None] // (heads // values.shape[2])
    attended = values[rows, padded(columns, batch_first=True), value_heads]  # (swap, key, unit)
    mixed = padded(weights, batch_first=True)[:, None].to(attended) @ attended
    by_head = outputs.reshape(-1, heads, outputs.shape[-1] // heads).clone()
    by_head[nodes, swapped_heads] = mixed[:, 0].to(by_head)
    return by_head.view(outputs.shape)


def read_weights(weights: torch.Tensor, forward: Forward, layer: int, memory: Memory, out: Result) -> None:
    """Keep the patterns that later swaps take, and give back the weights that were asked for."""
    tap = forward["patterns"][layer]

    def at(node: int, columns: list[int]) -> torch.Tensor:
        row, token = divmod(node, weights.shape[2])
        return weights[row, :, token][:, columns]  # (head, key), and a copy

    for node, columns in tap["keep"]:
        memory["patterns"][layer, (forward["number"], node)] = at(node, columns)
    sums = [at(node, columns)[first:stop].float().sum(dim=1) for node, (first, stop), columns in tap["sums"]]
    out["attention"][layer] = [each.tolist() for each in sums]
    out["patterns"][layer] = [at(node, columns)[head].float().tolist() for node, head, columns in tap["send"]]
