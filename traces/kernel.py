"""The nnsight traces that run a plan: literally, as a tree, or with gradients.

This module and the other kernels travel to NDIF servers as source, function by function. At run time a function may
name only other functions, constants and the libraries that nnsight itself needs. It takes and returns only tensors and
plain containers, which `plans/wire.py` describes.

Inside a trace, nnsight needs modules to be touched in the order in which they run.
"""

from __future__ import annotations

import math
from typing import Any

import nnsight
import torch
from transformers import DynamicCache

from .job.sites import COMPONENTS
from .lens_kernel import read_states
from .logit_kernel import logits_at, read_logits, read_scores
from .plans.wire import Branching, Forward, KeysAndValues, Layout, Memory, Prefix, Result
from .tap_kernel import apply_tap, visit

EMBEDDING, RESIDUAL = map(COMPONENTS.index, ("embedding", "residual"))
TRIM_FROM = 256  # tokens in a forward; below that, trimming saves nothing


# What a backend calls.


def on_server(model: Any, backend: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    """Run a kernel's function as a single remote job."""
    with model.session(backend=backend):
        result = nnsight.save({"value": without_autocast(model, function, arguments)})
    return result["value"]


def without_autocast(model: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    """Keep our own float32 arithmetic in float32, though a server on a GPU runs each job under autocast.

    A sandbox still runs the model's layers under it, so a norm may give float32 where the stream is narrower.
    """
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        return function(model, *arguments)


def run_literal(model: Any, layout: Layout, plans: list[list[tuple[Forward, Prefix | None]]]) -> list[list[Result]]:
    """Run plans of the literal engine. Gives a result for each forward of each plan."""
    results = []
    for plan in plans:
        memory = empty_memory()
        results.append([trace(model, _literal, layout, forward, memory, prefix) for forward, prefix in plan])
    return results


def run_tree(
    model: Any, layout: Layout, plans: list[list[tuple[Forward, Branching]]], stems: dict
) -> list[list[Result]]:
    """Run plans of the tree engine. Gives a result for each forward of each plan.

    `stems` keeps the latest stem's keys and values, so that a later plan with that stem can skip its forward.
    """
    results: list[list[Result]] = []
    for plan in plans:
        memory = empty_memory()
        if _may_trim(model, layout, plan):
            memory["trim_from"] = TRIM_FROM
        results.append([])
        for forward, how in plan:
            if not layout["rounds_alike"]:  # or else all of the plan's forwards are trimmed, or none
                memory["trim_from"] = 0 if _may_trim(model, layout, [(forward, how)]) else math.inf
            if how["stem"] in stems:
                memory["past"] = stems[how["stem"]]
                results[-1].append(_empty_result())
                continue
            results[-1].append(trace(model, _tree, layout, forward, memory, how))
            if how["stem"]:
                stems.clear()
                stems[how["stem"]] = memory["past"]
    return results


def run_trunk(model: Any, layout: Layout, forward: Forward, how: Branching) -> Memory:
    """Compute the unpatched states, keys and values that training batches start from. They stay on this machine."""
    memory = empty_memory()
    trace(model, _tree, layout, forward, memory, how)
    return memory


def run_training_batch(
    model: Any, layout: Layout, plan: list[tuple[Forward, Any]], trunk: Memory | None, bases: dict
) -> tuple[list[Result], dict[int, torch.Tensor]]:
    """Run one training batch, forward and backward. Without a trunk the plan is a literal one.

    Gives each forward's result, and the gradient of the loss in each of the numbered `bases`, as (unit, axis).
    The loss is the sum of −log p over all the targets.
    """
    leaves = {number: basis.detach().requires_grad_() for number, basis in bases.items()}
    memory = trunk.copy() if trunk else empty_memory()
    memory["gradients"] = True
    memory["trained_bases"] = leaves
    batch: dict[str, Any] = {"forwards": len(plan), "head_inputs": []}
    results = [trace(model, _training, layout, forward, memory, how, batch) for forward, how in plan]

    logits = batch["logits"]  # (1, target, vocabulary)
    tokens = [token for forward, _ in plan for _, token in forward["reads"]["targets"]]
    targets = (range(len(tokens)), tokens)
    logp = logits.detach()[0]
    torch.log_softmax(logp, -1, out=logp)
    targets_per_forward = [len(inputs) for inputs in batch["head_inputs"]]
    for result, scores in zip(results, logp[targets].split(targets_per_forward), strict=True):
        result["logp"] = scores.tolist()

    # Cross-entropy's gradient in the logits, written out: autograd takes four more passes over the vocabulary.
    slope = logp.exp_()
    slope[targets] -= 1
    gradients = torch.autograd.grad(logits, list(leaves.values()), slope[None])
    return results, dict(zip(leaves, gradients, strict=True))


# One forward, in each of the three ways: literal, tree and training.


def empty_memory() -> Memory:
    return {
        "gradients": False,
        "states": {},
        "unpatched_logits": {},
        "references": {},
        "patterns": {},
        "values": torch.empty(0),
        "prefix_logits": None,
        "past": [],
        "held": {},
        "trim_from": math.inf,
        "trained_bases": {},
        "shares": None,
        "by_unit": [],
    }


def _empty_result() -> Result:
    return {
        "logp": [],
        "leads": [],
        "likeliest": [],
        "divergences": [],
        "measures": [],
        "summaries": [],
        "surveys": [],
        "states": {},
        "attention": {},
        "patterns": {},
        "lenses": [],
        "direct": [],
        "norms": {},
        "prefix_error": 0.0,
    }


def trace(model: Any, body: Any, layout: Layout, forward: Forward, memory: Memory, *more: Any) -> Result:
    """Run one forward, with `body` inside its trace to fill in the result. `more` ends the body's arguments."""
    out = _empty_result()
    with torch.set_grad_enabled(memory["gradients"]), model.trace(**forward["inputs"], use_cache=False):
        body(model, layout, forward, memory, out, *more)
        model.output = ()  # a sandbox would be sent it, cache and all; tracer.stop() there breaks the next trace
    read_states(model, layout, forward, memory, out)
    return out


def _literal(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, prefix: Prefix | None) -> None:
    """A literal forward: every block and all the logits, with the causal-prefix comparison."""
    through_blocks(model, layout, forward, memory, out, None)
    logits = logits_at(model, layout, None)  # (token, vocabulary)
    if prefix:
        over_prompt = logits[: prefix["length"]]
        if prefix["first"]:
            memory["prefix_logits"] = over_prompt.clone()
        else:
            out["prefix_error"] = (over_prompt - memory["prefix_logits"]).abs_().max().item()
    if nodes := forward["reads"]["nodes"]:
        read_logits(logits[nodes].float(), layout, forward, memory, out)


def _tree(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Branching) -> None:
    """A tree's forward: its blocks, and then its scores."""
    _tree_blocks(model, layout, forward, memory, out, how)
    read_scores(model, layout, forward, memory, out)


def _tree_blocks(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Branching) -> None:
    """Take a tree's forward through the blocks, and leave in memory what later forwards need."""
    blocks = model.get(layout["blocks"])
    decoder = model.get(layout["decoder"])
    if how["resumes"] is not None and how["resumes"] >= layout["skippable"]:
        how = {**how, "resumes": None}
    holds = {(layer, RESIDUAL) for layer in how["holds"]}
    points = sorted({*forward["taps"], *holds})
    if how["resumes"] is not None:  # what it resumes from has had any given edits so far
        points = [point for point in points if point > (how["resumes"], RESIDUAL)]
    if layout["embeds_first"] and (0, EMBEDDING) in points:
        visit(model, layout, points.pop(0), forward, memory, out)
    enter_tree(decoder, layout, how, memory["past"])

    resumes = how["resumes"]
    if resumes is not None:
        held = memory["held"][resumes]  # (row, token, unit)
        if how["origins"] is not None:
            held = held[:, how["origins"]]
        hidden = apply_tap(held, 1, (resumes, RESIDUAL), forward, memory, out)
        for layer in range(resumes + 1):
            output = hidden if layer == resumes else hidden[:1, :1].clone()  # only the last one is used
            blocks[layer].skip((output, None) if layout["tuples"] else output)

    for point in points:
        hidden = visit(model, layout, point, forward, memory, out, how["context"])
        if point in holds:
            memory["held"][point[0]] = hidden.clone()

    nodes = forward["reads"]["nodes"]
    tokens = forward["inputs"]["input_ids"]
    if tokens.numel() >= memory["trim_from"] and 0 < len(nodes) < tokens.numel():
        _trim(blocks[-1].get(layout["mlp"]), nodes)
    if how["extends"]:
        cache = next(value for value in decoder.output.values() if isinstance(value, DynamicCache))
        memory["past"] = _extend(memory["past"], cache, tokens.shape[1])


def enter_tree(decoder: Any, layout: Layout, how: Branching, past: KeysAndValues) -> None:
    """Give the decoder the ancestor masks, and the keys and values of each row's earlier ancestors."""
    args, kwargs = decoder.inputs
    device = kwargs["position_ids"].device
    dtype = getattr(torch, layout["dtype"])
    # Additive floats: eager attention silently misreads a boolean mask.
    masks = {
        kind: torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min).to(device)
        for kind, visible in how["visible"].items()
    }
    # Built anew for each pass, since a cache grows in place locally but not in a sandbox.
    cache = DynamicCache()
    context = how["context"]
    if context.numel():
        for layer, (keys, values) in enumerate(past):
            if how["resumes"] is None or layer > how["resumes"]:
                cache.update(keys[:, context].transpose(0, 1), values[:, context].transpose(0, 1), layer)
    name = "cache" if "cache" in kwargs else "past_key_values"  # transformers is renaming it
    mask = masks if layout["mask_by_type"] else torch.cat([*masks.values()], dim=1)  # one, but for GPT-Neo
    decoder.inputs = (args, {**kwargs, "attention_mask": mask, name: cache, "use_cache": True})


def _extend(past: KeysAndValues, cache: Any, length: int) -> KeysAndValues:
    """Append the keys and values of a one-row forward of `length` tokens to those of earlier forwards.

    The cache's tensors are (row, head, token, unit), and those of `past` are (head, node, unit).
    """
    new = [(layer.keys[0, :, -length:], layer.values[0, :, -length:]) for layer in cache.layers]
    if not past:
        return new
    joined = []
    for (old_keys, old_values), (keys, values) in zip(past, new, strict=True):
        joined.append((torch.cat([old_keys, keys], dim=1), torch.cat([old_values, values], dim=1)))
    return joined


def _may_trim(model: Any, layout: Layout, forwards: list[tuple[Forward, Branching]]) -> bool:
    """Whether `_trim` is safe: the architecture allows it, and nothing is read, written or held in the last block."""
    visited = {layer for forward, how in forwards for layer in (*how["holds"], *(at for at, _ in forward["taps"]))}
    return layout["trim"] and len(model.get(layout["blocks"])) - 1 not in visited


def _trim(mlp: Any, nodes: list[int]) -> None:
    """Run the last block's MLP only at the nodes where a score is read. Nothing attends to its output."""
    whole = mlp.input  # (row, token, unit)
    mlp.input = whole.flatten(0, 1)[nodes][None]
    trimmed = mlp.output[0]  # under a server's autocast, or a device map, its dtype or its card is not the input's
    output = trimmed.new_zeros(whole.shape).flatten(0, 1)
    output[nodes] = trimmed
    mlp.output = output.view(whole.shape)


def through_blocks(
    model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Branching | None
) -> None:
    """Take a forward through the blocks by itself: as a tree, or else literally."""
    if how:
        memory["trim_from"] = 0 if _may_trim(model, layout, [(forward, how)]) else math.inf
        _tree_blocks(model, layout, forward, memory, out, how)
    else:
        for point in sorted(forward["taps"]):
            visit(model, layout, point, forward, memory, out)


def _training(model: Any, layout: Layout, forward: Forward, memory: Memory, out: Result, how: Any, batch: dict) -> None:
    """A forward of a training batch, which collects the output head's input at its targets, as (target, unit).

    The batch's last forward applies the head to all that were collected: one large product is faster than several.
    """
    through_blocks(model, layout, forward, memory, out, how)
    head = model.get(layout["head"])
    reads = forward["reads"]
    at_targets = head.input.flatten(0, 1)[[reads["nodes"][row] for row, _ in reads["targets"]]]
    batch["head_inputs"].append(at_targets)
    if len(batch["head_inputs"]) < batch["forwards"]:
        head.skip(at_targets[None, :, :1].clone())
        return
    head.input = torch.cat(batch["head_inputs"])[None]
    batch["logits"] = model.output.logits.float()
