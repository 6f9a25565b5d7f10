"""From the output head to scores. Like `kernel.py`, this travels to servers as source.

Logits are (node, vocabulary), for the nodes that a forward reads. They are reduced here, so that only scores travel.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .plans.wire import Forward, Layout, Memory, Reads, Result


def read_scores(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result) -> None:
    """Apply no more of the output head than a forward's reads need, and fill in its scores."""
    reads = forward["reads"]
    nodes = reads["nodes"]
    if layout["reads_weights"] and not reads["normalised"]:
        out["logp"] = some_logits(model, layout, reads).tolist()
        return
    if layout["reads_weights"] and layout["head_is_last"] and reads["surveyed"] and not reads["summaries"]:
        _survey(_logits_in_slices(model, layout, nodes), layout, reads, out)
        return
    logits = logits_at(model, layout, nodes)
    if nodes:
        read_logits(logits.float(), layout, forward, memory, out)


def logits_at(model: Any, layout: Layout, nodes: list[int] | None) -> torch.Tensor:
    """The logits at these nodes, or else at every token of a forward of one row."""
    head = model.get(layout["head"])
    hidden = head.input if nodes is None else head.input.flatten(0, 1)[nodes][None]
    if not layout["head_is_last"]:
        head.input = hidden
        return model.output.logits[0]
    # A call's result crosses a sandbox's socket once. A value that is read crosses it twice.
    logits = head(hidden)
    head.skip(logits[..., :1].clone())
    return logits[0]


def some_logits(model: Any, layout: Layout, reads: Reads) -> torch.Tensor:
    """The logit of each target, from only the targets' rows of the head. The model still scales or caps them."""
    head = model.get(layout["head"])
    tokens = sorted({token for _, token in reads["targets"]})
    hidden = head.input.flatten(0, 1)[reads["nodes"]][None].to(head.weight.device)
    head.skip(torch.nn.functional.linear(hidden, *rows_of(head.weight, head.bias, tokens, hidden.dtype)))
    column_of = {token: column for column, token in enumerate(tokens)}
    rows = [row for row, _ in reads["targets"]]
    columns = [column_of[token] for _, token in reads["targets"]]
    return model.output.logits[0][rows, columns]


def target_scores(model: Any, layout: Layout, reads: Reads) -> torch.Tensor:
    """`Result.logp`, as a tensor of (target,) that a gradient can be taken of."""
    if layout["reads_weights"] and not reads["normalised"]:
        return some_logits(model, layout, reads)
    logp = logits_at(model, layout, reads["nodes"]).log_softmax(dim=-1)
    return logp[[row for row, _ in reads["targets"]], [token for _, token in reads["targets"]]]


def rows_of(weight: torch.Tensor, bias: torch.Tensor | None, rows: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Some rows of the head's weight and bias, in the precision of its input, which may be wider than theirs."""
    return weight[rows].to(dtype), None if bias is None else bias[rows].to(dtype)


def read_logits(logits: torch.Tensor, layout: Layout, forward: Forward, memory: Memory, out: Result) -> None:
    """Fill in a forward's log-probabilities, surveys and summaries, from the logits at the nodes that it reads."""
    reads = forward["reads"]
    if reads["surveyed"]:
        _survey(logits.split(_slice_width(logits), dim=1), layout, reads, out)

    peak = logits.amax(dim=-1, keepdim=True)
    # In parts that stay in the processor's cache.
    sums = [(part - top).exp_().sum(dim=-1) for part, top in zip(logits.split(8), peak.split(8), strict=True)]
    log_sums = torch.cat(sums).double().log()
    log_normaliser = log_sums + peak[:, 0].double()
    rows = [row for row, _ in reads["targets"]]
    tokens = [token for _, token in reads["targets"]]
    out["logp"] = (logits[rows, tokens].double() - log_normaliser[rows]).tolist()

    if reads["leads"] or reads["likeliest"]:
        _leads(logits, log_normaliser, reads, out)
    out["divergences"] = _divergences(logits, peak, log_sums, forward, memory)
    for row, function in reads["measures"]:
        out["measures"].append(function(logits[row] - peak[row] - log_sums[row].item()))
    for row, baseline in reads["summaries"]:
        if baseline[0] == forward["number"]:  # this is the unpatched forward itself
            memory["unpatched_logits"][baseline] = logits[row].clone()
    for start in range(0, len(reads["summaries"]), 4):
        some = reads["summaries"][start : start + 4]
        after = logits[[row for row, _ in some]]
        before = torch.stack([memory["unpatched_logits"][baseline] for _, baseline in some])
        out["summaries"] += _summaries(after, before)


def _leads(logits: torch.Tensor, log_normaliser: torch.Tensor, reads: Reads, out: Result) -> None:
    """Fill in how far each of some tokens leads the best of the others, and which token is the likeliest."""
    top_logits, top_tokens = (each.tolist() for each in logits.topk(2))
    own = logits[[row for row, _ in reads["leads"]], [token for _, token in reads["leads"]]].tolist()
    for (row, token), logit in zip(reads["leads"], own, strict=True):
        best, second = top_logits[row]
        out["leads"].append(logit - (second if token == top_tokens[row][0] else best))
    for row in reads["likeliest"]:
        best, second = top_logits[row]
        out["likeliest"].append((top_tokens[row][0], best - log_normaliser[row].item(), best - second))


def _divergences(
    logits: torch.Tensor, peak: torch.Tensor, log_sums: torch.Tensor, forward: Forward, memory: Memory
) -> list[float]:
    """Keep a forward's references, and give its divergences.

    With z the logits less their peak and s = log Σ exp z, KL(p ‖ q) = p·(z_p − z_q) − s_p + s_q. Taking the difference
    first keeps float32's rounding near 1e-7, where the divergence is small.
    """
    reads = forward["reads"]
    for row in reads["references"]:
        below_peak = logits[row] - peak[row]
        memory["references"][forward["number"], reads["nodes"][row]] = below_peak, below_peak.softmax(0), log_sums[row]
    divergences = []
    for row, slot in reads["divergences"]:
        below_peak, probabilities, log_sum = memory["references"][slot]
        difference = (peak[row] - logits[row]).add_(below_peak)
        divergences.append(difference.mul_(probabilities).sum().double() - log_sum + log_sums[row])
    return torch.stack(divergences).clamp_min(0).tolist() if divergences else []


def _summaries(after: torch.Tensor, before: torch.Tensor) -> Iterable[tuple]:
    """The fields of a `Summary` for each row, from its logits after and before the patch."""
    logit_change = (after - before).abs_().amax(dim=-1)
    top_tokens = after.topk(2).indices
    logp_after = after.log_softmax(-1, torch.float64)
    logp_before = before.log_softmax(-1, torch.float64)
    kl = (logp_before - logp_after).mul_(logp_before.exp()).sum(dim=-1)
    top_logp = logp_after.gather(1, top_tokens)
    return zip(top_tokens.tolist(), top_logp.tolist(), kl.tolist(), logit_change.tolist(), strict=True)


def _slice_width(like: torch.Tensor) -> int:
    """How much of the vocabulary to take at once on this tensor's device, so that the logits stay in its cache."""
    return 4_096 if like.device.type == "cpu" else 65_536


def _logits_in_slices(model: Any, layout: Layout, nodes: list[int]) -> Iterator[torch.Tensor]:
    """The logits at these nodes, as (node, slice), for one slice of the vocabulary after another."""
    head = model.get(layout["head"])
    linear = layout.get("linear", torch.nn.functional.linear)
    hidden = head.input.flatten(0, 1)[nodes].to(head.weight.device)
    weight, bias = head.weight, head.bias
    head.skip(hidden[None, :, :1].clone())
    width = _slice_width(hidden)
    for start in range(0, len(weight), width):
        part = slice(start, start + width)
        yield linear(hidden, *rows_of(weight, bias, part, hidden.dtype)).float()


def _survey(slices: Iterable[torch.Tensor], layout: Layout, reads: Reads, out: Result) -> None:
    """Fill in the targets' scores and the last four of `SURVEYED`, from the logits of successive slices of vocabulary.

    With w = exp(logit − the slice's peak), a slice is reduced to its peak, Σ w·(logit − peak), and Σ w over each
    class of token. Those are then brought to one scale, in float64.
    """
    rows, tokens = torch.tensor(reads["targets"], dtype=torch.long).view(-1, 2).T
    target_logits = torch.zeros(len(rows), dtype=torch.float64)
    reduced = []
    start = 0
    for logits in slices:
        stop = start + logits.shape[1]
        inside = (start <= tokens) & (tokens < stop)
        target_logits[inside] = logits[rows[inside].tolist(), (tokens[inside] - start).tolist()].double().cpu()
        peak = logits.amax(dim=-1, keepdim=True)
        below_peak = logits - peak
        weights = below_peak.exp()
        masses = weights @ layout["token_classes"][start:stop].to(weights)
        moment = below_peak.mul_(weights).sum(dim=-1, keepdim=True)
        reduced.append(torch.cat([peak, moment, masses], dim=-1))
        start = stop

    peaks, moments, masses = torch.stack(reduced).double().cpu().split([1, 1, 3], dim=-1)  # (slice, node, _)
    sums = masses[..., :2].sum(dim=-1, keepdim=True)  # every token is in just one of the first two classes
    log_normaliser = (peaks + sums.log()).logsumexp(dim=0)
    scale = (peaks - log_normaliser).exp()
    shares = (masses * scale).sum(dim=0).clamp_min(1e-300).log()  # a tokenizer may have no token of a class
    entropy = -((moments + (peaks - log_normaliser) * sums) * scale).sum(dim=0)
    out["logp"] = (target_logits - log_normaliser[rows, 0]).tolist()
    out["surveys"] = torch.cat([shares, entropy], dim=-1).tolist()
