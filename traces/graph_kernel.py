"""Forwards in which each receiver has an input of its own: paths, circuits and the gradients that score edges.

Like `kernel.py`, this travels to servers as source. A forward is one row. A receiver reads the model's own residual
stream, plus the changes that reach it from earlier senders. A change is a sender's other value less its own.

A head's query, key and value are projected from its own three inputs, in one of two ways. If `by_weights`,
each head takes its slice of the weights. Otherwise the whole projection is called for each head, which costs more, and
needs no access to any weight. Heads that would share keys then attend in separate replicas of the row.
"""

from __future__ import annotations

from typing import Any

import torch

from .head_kernel import after_norm, by_weights, gains, head_values, weight_of, wide
from .job.sites import COMPONENTS, PROJECTED
from .kernel import EMBEDDING, empty_memory, enter_tree, trace
from .logit_kernel import logits_at, read_scores, target_scores
from .plans.wire import Attributing, Forward, Layout, Memory, Place, Reads, Result, Rewiring
from .tap_kernel import apply_given, apply_tap, hidden_of, visit, with_hidden

HEAD, MLP, *QKV = map(COMPONENTS.index, ("head", "mlp", *PROJECTED))
Pass = dict[str, Any]  # what one forward carries from block to block: see `_start`


def run_graph(model: Any, layout: Layout, plans: list[list[tuple[Forward, Rewiring]]]) -> list[list[Result]]:
    """Run plans of paths and circuits. Gives a result for each forward of each plan."""
    return [[trace(model, _rewired, layout, forward, empty_memory(), how) for forward, how in plan] for plan in plans]


def run_attribution(model: Any, layout: Layout, forward: Forward, how: Attributing) -> torch.Tensor:
    """Each edge's score, as (receiver, sender): its sender's own value less the donor's, times the margin's gradient.

    It is summed over the forward's tokens, points and pairs. Entries that are no edges are 0.
    """
    memory = empty_memory()
    memory["gradients"] = True
    found: Pass = {}
    trace(model, _attributing, layout, forward, memory, how, found)
    changes = found["changes"]
    scores = changes.new_zeros(sum(each.shape[1] for each, _ in found["inputs"]), changes.shape[1])
    nodes, origins = (torch.tensor(how[name], device=changes.device) for name in ("nodes", "origins"))

    def contract(gradient: torch.Tensor, start: int, senders: int) -> None:
        by_token = changes.new_zeros(len(changes), *gradient.shape[1:])
        at_nodes = gradient[nodes.to(gradient.device)].to(changes)
        if by_token.is_cuda:  # each of these two sums in a fixed order only on its own kind of device
            by_token.index_put_((origins,), at_nodes, accumulate=True)
        else:
            by_token.index_add_(0, origins, at_nodes)
        scores[start : start + gradient.shape[1], :senders] = -(by_token @ changes[:, :senders].mT).sum(dim=0)

    # Each block's gradients are contracted as the backward pass reaches them, so that they need not all be held.
    start = 0
    for inputs, senders in found["inputs"]:
        inputs.register_hook(lambda gradient, start=start, senders=senders: contract(gradient, start, senders))
        start += inputs.shape[1]
    found["margin"].backward()
    return scores.cpu()


def _rewired(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Rewiring) -> None:
    has_given_embeddings = (0, EMBEDDING) in forward["taps"]
    if has_given_embeddings and layout["embeds_first"]:
        visit(model, layout, (0, EMBEDDING), forward, memory, out)
    enter_tree(model.get(layout["decoder"]), layout, how["branching"], [])
    if has_given_embeddings and not layout["embeds_first"]:
        visit(model, layout, (0, EMBEDDING), forward, memory, out)
    _blocks(model, layout, _start(forward, how, memory, out))
    read_scores(model, layout, forward, memory, out)


def _attributing(
    model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Attributing, found: Pass
) -> None:
    """Run the points between each pair's prompts, and leave in `found` all that the backward pass needs."""
    rewiring = how["rewiring"]
    enter_tree(model.get(layout["decoder"]), layout, rewiring["branching"], [])

    first = model.get(layout["blocks"])[0]
    stream = first.input.clone()  # (1, node, unit)
    donors = [rewiring["donors"][origin] for origin in how["origins"]]
    toward_donor = stream.new_tensor(how["toward_donor"])[:, None]
    stream[0, how["nodes"]] = torch.lerp(stream[0, how["nodes"]], stream[0, donors], toward_donor)
    first.input = stream.requires_grad_()

    found.update(_start(forward, rewiring, memory, out))
    _blocks(model, layout, found)
    found["margin"] = _margin(model, layout, forward["reads"], how)


def _margin(model: Any, layout: Layout, reads: Reads, how: Attributing) -> torch.Tensor:
    """The weighted sum of a forward's margins, whose gradient is taken."""
    if how["divergences"]:
        logp = logits_at(model, layout, reads["nodes"]).log_softmax(dim=-1)
        rows = [row for row, _ in reads["divergences"]]
        references = logp[[reads["nodes"].index(node) for _, (_, node) in reads["divergences"]]].detach()
        return (references.exp() * (references - logp[rows])).sum(dim=-1) @ logp.new_tensor(how["divergences"])
    targets = target_scores(model, layout, reads)
    terms = []
    for weight, members in how["margin"]:
        total = torch.stack([targets[each].sum() for each in members]).logsumexp(0)
        terms.append(weight * (total.exp() if how["of_probabilities"] else total))
    return torch.stack(terms).sum()


def _start(forward: Forward, how: Rewiring, memory: Memory, out: Result) -> Pass:
    return {
        "forward": forward,
        "how": how,
        "memory": memory,
        "out": out,
        "changes": None,  # (live node, sender, unit)
        "senders": 0,  # how many have sent so far
        "receivers": 0,  # how many have read so far
        "inputs": [],  # with gradients: each group of receivers' inputs, and how many senders come before it
    }


def _blocks(model: Any, layout: Layout, run: Pass) -> None:
    """Take a forward through the blocks, and give the logits their input."""
    blocks = model.get(layout["blocks"])
    wiring, how = layout["wiring"], run["how"]
    for layer, block in enumerate(blocks):
        stream = _stream(block, layout)
        if layer == 0:
            size = len(how["live"]), len(blocks) * (layout["heads"] + 1) + 1, stream.shape[-1]
            run["changes"] = wide(stream).new_empty(size)
            _send(run, _differences(run, stream)[:, None])
        senders_before = run["senders"]
        added = _attention(model, layout, layer, stream, run)
        if wiring["is_parallel"]:
            _mlp(block, layout, layer, stream, run, senders_before)
        else:
            _mlp(block, layout, layer, stream + added, run, run["senders"])

    output = blocks[-1].output
    inputs = _receive(run, hidden_of(output)[0], 1, run["senders"])
    if inputs is not None:
        blocks[-1].output = with_hidden(output, inputs.transpose(0, 1))


def _stream(block: Any, layout: Layout) -> torch.Tensor:
    """A block's input, as (node, unit), on the block's own card. `block.input` may still lie on the one before."""
    if norm := layout["wiring"]["attention_norm"]:
        return block.get(norm).input[0]
    args, kwargs = block.get(layout["attention"]).inputs
    return (args[0] if args else kwargs["hidden_states"])[0]


def _differences(run: Pass, values: torch.Tensor) -> torch.Tensor:
    """From (node, unit) values, the donor's less its own at each live node."""
    values = wide(values)
    return values[run["how"]["donors"]] - values[run["how"]["live"]]


def _send(run: Pass, changes: torch.Tensor | None, count: int = 1) -> None:
    """Record the changes of the next senders, as (live node, sender, unit). None is `count` that no edge reads."""
    count = count if changes is None else changes.shape[1]
    sent = run["changes"]
    sent[:, run["senders"] : run["senders"] + count] = 0 if changes is None else changes.to(sent.device)
    run["senders"] += count


def _is_read(run: Pass, count: int) -> bool:
    """Whether any edge may carry a change from one of the next senders."""
    how = run["how"]
    return not how["skips"] or bool(how["outside"][:, :, run["senders"] : run["senders"] + count].any())


def _receive(run: Pass, stream: torch.Tensor, count: int, senders: int) -> torch.Tensor | None:
    """The inputs of the next receivers, as (node, receiver, unit), or None if they may be left as they are."""
    how, start = run["how"], run["receivers"]
    run["receivers"] += count
    inputs = stream[:, None].expand(-1, count, -1)
    if how["outside"] is None:
        run["inputs"].append((inputs, senders))
        return inputs
    outside = how["outside"][:, start : start + count, :senders]
    if how["skips"] and not outside.any():
        return None
    changes = run["changes"][:, :senders]
    inputs = inputs.to(changes, copy=True, memory_format=torch.contiguous_format)
    inputs[len(stream) - len(changes) :].baddbmm_(outside.to(changes)[how["circuit_of"]], changes)
    return inputs.to(stream)


def _attention(model: Any, layout: Layout, layer: int, stream: torch.Tensor, run: Pass) -> torch.Tensor:
    """Run a block's attention on its heads' own inputs, and send their changes. Gives what it adds to the stream."""
    wiring, heads = layout["wiring"], layout["heads"]
    block = model.get(layout["blocks"])[layer]
    attention, mixer = block.get(layout["attention"]), model.get(layout["places"][layer, HEAD]["module"])
    inputs = _receive(run, stream, 3 * heads, run["senders"])
    if inputs is None:
        mixed = by_the_model = mixer.input
    else:
        projections = [layout["places"][layer, component] for component in QKV]
        normed = after_norm(block, wiring["attention_norm"], inputs).unflatten(1, (3, heads))
        replicas = heads // projections[1]["heads"] if by_weights(layout) else heads
        outputs = _projected(model, layout, projections, normed, replicas)
        _replicate(attention, replicas)
        for path, output in outputs.items():
            model.get(path).skip(output)
        by_the_model = mixer.input
        by_head = by_the_model.unflatten(-1, (heads, -1))
        mixed = by_head[[head % replicas for head in range(heads)], :, range(heads)].transpose(0, 1).flatten(1)[None]
    mixed = apply_given(mixed, heads, (layer, HEAD), run["forward"], run["memory"])
    if mixed is not by_the_model:
        mixer.input = mixed

    written = apply_tap(mixed, heads, (layer, HEAD), run["forward"], run["memory"], run["out"])
    total = hidden_of(attention.output)[0]
    added = wiring["multiplier"] * after_norm(block, wiring["after_attention"], total)
    if not _is_read(run, heads):
        _send(run, None, heads)
        return added

    live, donors = run["how"]["live"], run["how"]["donors"]
    own, edited = (wide(each[0]).unflatten(-1, (heads, -1)) for each in (mixed, written))
    if not wiring["after_attention"]:  # then a head's value is linear in its output, and any bias cancels
        changes = head_values(mixer, layout, (edited[donors] - own[live]) * wiring["multiplier"], total, has_bias=False)
    else:
        scales = gains(block.get(wiring["after_attention"]), total, added)[:, None]
        theirs = scales[donors] * head_values(mixer, layout, edited[donors], total, has_bias=True)
        changes = theirs - scales[live] * head_values(mixer, layout, own[live], total, has_bias=True)
    _send(run, changes)
    return added


def _projected(
    model: Any, layout: Layout, projections: list[Place], normed: torch.Tensor, replicas: int
) -> dict[str, torch.Tensor]:
    """Each projection's output by its path, as (replica, node, unit). `normed` is (node, q k or v, head, unit).

    Head h has its own query, key and value in the replica h mod `replicas`.
    """
    parts: dict[str, list[torch.Tensor]] = {}
    for projection, inputs in zip(projections, normed.unbind(1), strict=True):
        module, groups = model.get(projection["module"]), projection["groups"]
        ours = slice(projection["start"], projection["stop"])
        if by_weights(layout):
            weight = weight_of(module, layout).unflatten(0, (groups, -1))[:, ours]
            weight = weight.reshape(projection["heads"], -1, inputs.shape[-1])
            # Query heads that share a slice of the weights go to different replicas.
            by_slice = inputs.unflatten(1, (projection["heads"], -1)).permute(1, 2, 0, 3)
            output = (by_slice.flatten(1, 2) @ weight.mT).unflatten(1, by_slice.shape[1:3]).permute(1, 2, 0, 3)
            output = output.flatten(2).unflatten(-1, (groups, -1))
            if module.bias is not None:
                output = output + module.bias.unflatten(0, (groups, -1))[:, ours]
        else:
            output = module(inputs.transpose(0, 1).contiguous()).unflatten(-1, (groups, -1))[..., ours]
        parts.setdefault(projection["module"], []).append(output.expand(replicas, -1, -1, -1))
    return {path: torch.cat(each, dim=-1).flatten(-2) for path, each in parts.items()}


def _replicate(attention: Any, replicas: int) -> None:
    """Have the attention run so many replicas of the row. It takes their number from its input, and nothing else."""
    if replicas == 1:
        return
    args, kwargs = attention.inputs
    if args:
        attention.inputs = ((args[0].expand(replicas, -1, -1), *args[1:]), kwargs)
    else:
        attention.inputs = (args, {**kwargs, "hidden_states": kwargs["hidden_states"].expand(replicas, -1, -1)})


def _mlp(block: Any, layout: Layout, layer: int, stream: torch.Tensor, run: Pass, senders: int) -> None:
    """Run a block's MLP on its own input, which so many senders feed, and send its change."""
    wiring = layout["wiring"]
    inputs = _receive(run, stream, 1, senders)
    computed, taken_from = run["how"]["mlp_nodes"].get(layer, (slice(None), None))
    if inputs is not None:
        entry = block.get(wiring["mlp_entry"])
        normed = after_norm(block, wiring["mlp_norm"], inputs[computed])
        entry.input = normed.reshape(*entry.input.shape[:-2], -1, stream.shape[-1])
    mlp = block.get(layout["mlp"])
    output = hidden_of(mlp.output)
    if taken_from:
        output = output[..., taken_from, :]
        mlp.output = with_hidden(mlp.output, output)
    given = apply_given(output, 1, (layer, MLP), run["forward"], run["memory"])
    if given is not output:
        mlp.output = with_hidden(mlp.output, given)
    output = given.reshape(1, *stream.shape)
    written = apply_tap(output, 1, (layer, MLP), run["forward"], run["memory"], run["out"])
    if not _is_read(run, 1):
        _send(run, None)
        return
    live, donors = run["how"]["live"], run["how"]["donors"]
    own, other = (
        after_norm(block, wiring["after_mlp"], each.detach()) for each in (output[0, live], written[0, donors])
    )
    _send(run, wiring["multiplier"] * (wide(other) - wide(own))[:, None])
