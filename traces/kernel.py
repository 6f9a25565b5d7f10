"""Every nnsight trace in the product. `graph_kernel.py` has the bodies of those that run paths and circuits.

This module travels to NDIF servers as source. It may import only what nnsight itself needs, and it
takes and returns only tensors and plain containers, which `plans/wire.py` describes.

A `layout` says where the model keeps its modules, and which shortcuts hold for it (see `models/checkpoint.py`).
Inside a trace, nnsight needs modules to be touched in the order in which they run.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from typing import TYPE_CHECKING, Any

import nnsight
import torch
from transformers import DynamicCache
from transformers.utils import cached_file

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .plans.wire import (
        Branching,
        Forward,
        KeysAndValues,
        Memory,
        Point,
        Prefix,
        Projection,
        Reads,
        Result,
        Slot,
        Term,
        Write,
    )

EMBEDDING, QUERIES, HEADS, MLP, RESIDUAL = 0, 1, 4, 6, 7  # indices into `COMPONENTS`
TRIM_FROM = 256  # tokens in a forward; below that, trimming saves nothing


# The arithmetic of edits. Each function is a formula of `job/edits.py`, and takes its fields by name.
# `recipient` is the state before the edit. Tensors are (token, unit), and hold the tokens of many edits at once,
# so a function must treat each row by itself. It must not change its arguments.


def _swap(recipient: torch.Tensor, donor: torch.Tensor) -> torch.Tensor:
    return donor


def _zero(recipient: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(recipient)


def _replace(recipient: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    return state


def _steer(recipient: torch.Tensor, direction: torch.Tensor, dose: float) -> torch.Tensor:
    return recipient + dose * direction


def _confined(recipient: torch.Tensor, change: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    return recipient + (change - recipient) @ basis @ basis.T


def _jitter(recipient: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    return recipient * (1 + 2**-9 * direction)


def _toward(recipient: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return other - recipient


def _partway(recipient: torch.Tensor, change: torch.Tensor, share: float) -> torch.Tensor:
    return recipient + share * (change - recipient)


def _norm_matched(recipient: torch.Tensor, change: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    size = (change - recipient).norm(dim=-1, keepdim=True)
    return recipient + size * direction / direction.norm(dim=-1, keepdim=True)


FORMULAS: dict[str, Callable[..., torch.Tensor]] = {
    "swap": _swap,
    "zero": _zero,
    "replace": _replace,
    "steer": _steer,
    "confined": _confined,
    "jitter": _jitter,
    "toward": _toward,
    "partway": _partway,
    "norm_matched": _norm_matched,
}


# What a backend calls.


def on_server(model: Any, backend: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    """Run one of this module's functions as a single remote job."""
    with model.session(backend=backend):
        result = nnsight.save({"value": function(model, *arguments)})
    return result["value"]


def run_literal(
    model: Any, layout: dict[str, Any], plans: list[list[tuple[Forward, Prefix | None]]]
) -> list[list[Result]]:
    """Run plans of the literal engine. Gives a result for each forward of each plan."""
    results = []
    for plan in plans:
        memory = empty_memory()
        results.append([trace(model, _literal, layout, forward, prefix, memory) for forward, prefix in plan])
    return results


def run_tree(
    model: Any, layout: dict[str, Any], plans: list[list[tuple[Forward, Branching]]], stems: dict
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
            results[-1].append(trace(model, _tree, layout, forward, how, memory))
            if how["stem"]:
                stems.clear()
                stems[how["stem"]] = memory["past"]
    return results


def run_trunk(model: Any, layout: dict[str, Any], forward: Forward, how: Branching) -> Memory:
    """Compute the unpatched states, keys and values that training batches start from. They stay on this machine."""
    memory = empty_memory()
    trace(model, _tree, layout, forward, how, memory)
    return memory


def run_training_batch(
    model: Any, layout: dict[str, Any], plan: list[tuple[Forward, Any]], trunk: Memory | None, bases: dict
) -> tuple[list[Result], dict[int, torch.Tensor]]:
    """Run one training batch, forward and backward. Without a trunk the plan is a literal one.

    Gives each forward's result, and the gradient of the loss in each of the numbered `bases`.
    The loss is the sum of −log p over all the targets.
    """
    leaves = {number: basis.detach().requires_grad_() for number, basis in bases.items()}
    memory = trunk.copy() if trunk else empty_memory()
    memory["gradients"] = True
    memory["trained_bases"] = leaves
    memory["head_inputs"] = []
    memory["forwards_left"] = len(plan)
    results = [trace(model, _training, layout, forward, how, memory) for forward, how in plan]

    logits = memory["target_logits"]
    assert logits is not None
    tokens = [token for forward, _ in plan for _, token in forward["reads"]["targets"]]
    targets = (range(len(tokens)), tokens)
    logp = logits.detach()[0]
    torch.log_softmax(logp, -1, out=logp)
    targets_per_forward = [len(inputs) for inputs in memory["head_inputs"]]
    for result, scores in zip(results, logp[targets].split(targets_per_forward), strict=True):
        result["logp"] = scores.tolist()

    # Cross-entropy's gradient in the logits, written out: autograd takes four more passes over the vocabulary.
    slope = logp.exp_()
    slope[targets] -= 1
    gradients = torch.autograd.grad(logits, list(leaves.values()), slope[None])
    return results, dict(zip(leaves, gradients, strict=True))


def commit_of(model: Any, name: str | None, revision: str | None) -> str | None:
    """The commit that a hub revision means in this machine's cache. A loaded model does not keep it."""
    if name:
        with contextlib.suppress(OSError):
            return str(cached_file(name, "config.json", revision=revision, local_files_only=True).split("/")[-2])
    return None


def observe(model: Any, layout: dict[str, Any], tokens: list[int], name: str | None, revision: str | None) -> dict:
    """Probe the model with twelve distinct tokens, and give the fields of `engine.Numerics`.

    They are read off activations, since in a sandbox the weights are stand-ins that misreport them.
    """
    seen: dict[str, Any] = {"eager_attention": model.config._attn_implementation == "eager"}  # noqa: SLF001
    ids = torch.tensor([tokens[:8]])
    blocks = model.get(layout["blocks"])
    with torch.no_grad(), model.trace(input_ids=ids, use_cache=False):
        if layout["attention"]:  # only eager attention has weights
            seen["eager_attention"] = blocks[0].get(layout["attention"]).output[1] is not None
        states = [hidden_of(block.output) for block in blocks]
        seen["dtype"] = str(states[0].dtype).removeprefix("torch.")
        seen["device"] = ", ".join(dict.fromkeys(str(state.device) for state in states))
        seen["one_stream"] = states[0].shape[:-1] == ids.shape
        seen["float32_head"] = _keeps_bits(model.get(layout["head"]))
        model.output = ()
    seen["true_float32"] = seen["float32_head"] and seen["dtype"] == "float32"
    seen["swapped_kernels"] = _swapped_kernels(model._module)  # noqa: SLF001

    ours = {"position_ids": torch.arange(8)[None], "attention_mask": torch.ones_like(ids)}
    with_defaults = _plain_logp(model, input_ids=ids)
    with_ours = _plain_logp(model, input_ids=ids, **ours)
    with_other_ending = _plain_logp(model, input_ids=torch.tensor([tokens[:4] + tokens[8:]]), **ours)
    with_gap = _plain_logp(model, input_ids=ids, **ours | {"position_ids": torch.tensor([[0, 1, 2, 3, 6, 7, 8, 9]])})
    scale = (with_other_ending[4:] - with_ours[4:]).abs().max()
    seen["future_effect"] = ((with_other_ending[:4] - with_ours[:4]).abs().max() / scale).item()
    seen["input_effect"] = ((with_defaults - with_ours).abs().max() / scale).item()
    seen["takes_positions"] = not torch.equal(with_gap, with_ours)
    seen["commit"] = commit_of(model, name, revision)
    return seen


def _swapped_kernels(module: Any) -> list[str] | None:
    """The classes of the layers that run other code than their own. None if the real layers cannot be seen."""
    layers = list(module.modules())
    is_offloaded = any(hasattr(layer, "_hf_hook") for layer in layers)
    if all(weight.is_meta for weight in module.parameters()) and not is_offloaded:  # a sandbox's stand-ins
        return None
    # A function, such as the rotation, is swapped through a layer that its module keeps out of sight.
    layers += [hidden for layer in layers for hidden in getattr(layer, "_kernel_funcs", {}).values()]
    return sorted({getattr(layer, "kernel_layer_name", type(layer).__name__) for layer in layers if _is_swapped(layer)})


def _is_swapped(layer: Any) -> bool:
    """Whether a layer has a Hub kernel, or any other method, in place of its class's `forward`."""
    held = vars(layer)
    # accelerate and nnsight each put a wrapper there, and keep what they found.
    forwards = held.get("forward"), held.get("_old_forward")
    methods = [forward.__func__ for forward in forwards if inspect.ismethod(forward)]
    traced = getattr(held.get("__nnsight__"), "original", None)
    if traced and not traced.__module__.startswith("nnsight"):  # its own function stands for one that is no method
        methods.append(traced)
    return "_kernel_repo" in held or any(method is not type(layer).forward for method in methods)


def _keeps_bits(head: Any) -> bool:
    """Whether the output head's product tells 1 + 2^-13 from 1, which TF32 and bfloat16 do not."""
    signs = torch.ones_like(head.input[:, :1])
    signs[..., ::2] = -1
    rows = 64 * signs.repeat(1, 64, 1)  # large, so that adding the bias costs no bits
    rows[:, 0] = 0  # which gives the bias alone
    rows[:, 32:] *= 1 + 2**-13
    head.input = rows
    bias, plain, nudged = head.output[0, [0, 1, -1]].double()
    gain = (nudged - plain) @ (plain - bias) / ((plain - bias) @ (plain - bias)) * 2**13
    return bool(abs(gain.item() - 1) < 0.25)


def _plain_logp(model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    """Log-probabilities from an untouched forward of one row, as (token, vocabulary)."""
    found = []
    with torch.no_grad(), model.trace(**inputs, use_cache=False):
        found.append(model.output.logits[0].float().log_softmax(dim=-1))
    return found[0]


# One forward, in each of the three ways: literal, tree and training.


def empty_memory() -> Memory:
    return {
        "gradients": False,
        "states": {},
        "unpatched_logits": {},
        "prefix_logits": None,
        "past": [],
        "held": {},
        "trim_from": math.inf,
        "trained_bases": {},
        "head_inputs": [],
        "forwards_left": 0,
        "target_logits": None,
        "shares": None,
    }


def _empty_result() -> Result:
    return {"logp": [], "summaries": [], "surveys": [], "states": {}, "norms": {}, "prefix_error": 0.0}


def trace(model: Any, body: Any, layout: dict[str, Any], forward: Forward, how: Any, memory: Memory) -> Result:
    """Run one forward, with `body` inside its trace to fill in the result."""
    out = _empty_result()
    with torch.set_grad_enabled(memory["gradients"]), model.trace(**forward["inputs"], use_cache=False):
        body(model, layout, forward, how, memory, out)
        model.output = ()  # a sandbox would be sent it, cache and all; tracer.stop() there breaks the next trace
    return out


def _literal(model: Any, layout: dict, forward: Forward, prefix: Prefix | None, memory: Memory, out: Result) -> None:
    """A literal forward: every block and all the logits, with the causal-prefix comparison."""
    _literal_blocks(model, layout, forward, memory, out)
    logits = logits_at(model, layout, None)
    if prefix:
        over_prompt = logits[: prefix["length"]]
        if prefix["first"]:
            memory["prefix_logits"] = over_prompt.clone()
        else:
            out["prefix_error"] = (over_prompt - memory["prefix_logits"]).abs_().max().item()
    if nodes := forward["reads"]["nodes"]:
        _read(logits[nodes].float(), layout, forward, memory["unpatched_logits"], out)


def _literal_blocks(model: Any, layout: dict, forward: Forward, memory: Memory, out: Result) -> None:
    for point in sorted(forward["taps"]):
        _visit(model, layout, point, forward, memory, out)


def _tree(model: Any, layout: dict, forward: Forward, how: Branching, memory: Memory, out: Result) -> None:
    """A tree's forward: its blocks, and then its scores."""
    _tree_blocks(model, layout, forward, how, memory, out)
    read_scores(model, layout, forward, memory, out)


def read_scores(model: Any, layout: dict, forward: Forward, memory: Memory, out: Result) -> None:
    """Apply no more of the output head than a forward's reads need, and fill in its scores."""
    reads = forward["reads"]
    nodes = reads["nodes"]
    if layout["head_rows"] and not reads["normalised"]:
        out["logp"] = some_logits(model, layout, reads).tolist()
        return
    if layout["head_rows"] and layout["head_is_last"] and reads["surveyed"] and not reads["summaries"]:
        _survey(_logits_in_slices(model, layout, nodes), layout, reads, out)
        return
    logits = logits_at(model, layout, nodes)
    if nodes:
        _read(logits.float(), layout, forward, memory["unpatched_logits"], out)


def _tree_blocks(model: Any, layout: dict, forward: Forward, how: Branching, memory: Memory, out: Result) -> None:
    """Take a tree's forward through the blocks, and leave in memory what later forwards need."""
    blocks = model.get(layout["blocks"])
    decoder = model.get(layout["decoder"])
    if how["resumes"] is not None and how["resumes"] >= layout["skippable"]:
        how = {**how, "resumes": None}
    holds = {(layer, RESIDUAL) for layer in how["holds"]}
    points = sorted({*forward["taps"], *holds} - {(how["resumes"], RESIDUAL)})
    if layout["embeds_first"] and (0, EMBEDDING) in points:
        _visit(model, layout, points.pop(0), forward, memory, out)
    enter_tree(decoder, layout, how, memory["past"])

    resumes = how["resumes"]
    if resumes is not None:
        held = memory["held"][resumes]
        if how["origins"] is not None:
            held = held[:, how["origins"]]
        hidden = apply_tap(held, 1, (resumes, RESIDUAL), forward, memory, out)
        for layer in range(resumes + 1):
            output = hidden if layer == resumes else hidden[:1, :1].clone()  # only the last one is used
            blocks[layer].skip((output, None) if layout["tuples"] else output)

    for point in points:
        hidden = _visit(model, layout, point, forward, memory, out)
        if point in holds:
            memory["held"][point[0]] = hidden.clone()

    nodes = forward["reads"]["nodes"]
    tokens = forward["inputs"]["input_ids"]
    if tokens.numel() >= memory["trim_from"] and 0 < len(nodes) < tokens.numel():
        _trim(blocks[-1].get(layout["mlp"]), nodes)
    if how["extends"]:
        cache = next(value for value in decoder.output.values() if isinstance(value, DynamicCache))
        memory["past"] = _extend(memory["past"], cache, tokens.shape[1])


def enter_tree(decoder: Any, layout: dict[str, Any], how: Branching, past: KeysAndValues) -> None:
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
    """Append the keys and values of a one-row forward of `length` tokens to those of earlier forwards."""
    new = [(layer.keys[0, :, -length:], layer.values[0, :, -length:]) for layer in cache.layers]
    if not past:
        return new
    joined = []
    for (old_keys, old_values), (keys, values) in zip(past, new, strict=True):
        joined.append((torch.cat([old_keys, keys], dim=1), torch.cat([old_values, values], dim=1)))
    return joined


def _may_trim(model: Any, layout: dict[str, Any], forwards: list[tuple[Forward, Branching]]) -> bool:
    """Whether `_trim` is safe: the architecture allows it, and nothing is read, written or held in the last block."""
    visited = {layer for forward, how in forwards for layer in (*how["holds"], *(at for at, _ in forward["taps"]))}
    return layout["trim"] and len(model.get(layout["blocks"])) - 1 not in visited


def _trim(mlp: Any, nodes: list[int]) -> None:
    """Run the last block's MLP only at the nodes where a score is read. Nothing attends to its output."""
    whole = mlp.input
    mlp.input = whole.flatten(0, 1)[nodes][None]
    output = torch.zeros_like(whole).flatten(0, 1)  # not the input itself, which in OLMo 2 is the residual stream
    output[nodes] = mlp.output[0]
    mlp.output = output.view(whole.shape)


def through_blocks(
    model: Any, layout: dict, forward: Forward, how: Branching | None, memory: Memory, out: Result
) -> None:
    """Take a forward with gradients through the blocks: as a tree, or else literally."""
    if how:
        memory["trim_from"] = 0 if _may_trim(model, layout, [(forward, how)]) else math.inf
        _tree_blocks(model, layout, forward, how, memory, out)
    else:
        _literal_blocks(model, layout, forward, memory, out)


def _training(model: Any, layout: dict, forward: Forward, how: Branching | None, memory: Memory, out: Result) -> None:
    """A forward of a training batch, which collects the output head's input at its targets.

    The batch's last forward applies the head to all that were collected: one large product is faster than several.
    """
    through_blocks(model, layout, forward, how, memory, out)
    head = model.get(layout["head"])
    reads = forward["reads"]
    at_targets = head.input.flatten(0, 1)[[reads["nodes"][row] for row, _ in reads["targets"]]]
    memory["head_inputs"].append(at_targets)
    memory["forwards_left"] -= 1
    if memory["forwards_left"]:
        head.skip(at_targets[None, :, :1].clone())
        return
    head.input = torch.cat(memory["head_inputs"])[None]
    memory["target_logits"] = model.output.logits.float()


# Reading and writing states.


def hidden_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def _visit(model: Any, layout: dict, point: Point, forward: Forward, memory: Memory, out: Result) -> torch.Tensor:
    """Tap one point, and hand the model the states if they were patched. Gives those states."""
    layer, component = point
    block = model.get(layout["blocks"])[layer]
    if point in layout["projections"]:
        return _visit_projection(block, layout["projections"][point], point, forward, memory, out)
    if component == EMBEDDING:
        module = model.get(layout["embedding"])
    else:
        module = block if component == RESIDUAL else block.get(layout["components"][component])
    is_patched = point in forward["taps"] and bool(forward["taps"][point]["writes"])
    if component == HEADS:
        hidden = apply_tap(module.input, layout["heads"], point, forward, memory, out)
        if is_patched:
            module.input = hidden
        return hidden
    output = module.output
    hidden = apply_tap(hidden_of(output), 1, point, forward, memory, out)
    if is_patched:
        module.output = (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden
    return hidden


def _visit_projection(
    block: Any, projection: Projection, point: Point, forward: Forward, memory: Memory, out: Result
) -> torch.Tensor:
    """As `_visit`, for the heads' queries, keys or values."""
    module = block.get(projection["module"])
    output = module.output
    ours = slice(projection["start"], projection["stop"])
    grouped = output.unflatten(-1, (projection["groups"], -1))
    hidden = apply_tap(grouped[..., ours].flatten(-2), projection["heads"], point, forward, memory, out)
    if forward["taps"][point]["writes"]:
        grouped = grouped.clone()
        grouped[..., ours] = hidden.unflatten(-1, (projection["groups"], -1))
        module.output = grouped.flatten(-2)
    return hidden


def apply_tap(
    hidden: torch.Tensor, heads: int, point: Point, forward: Forward, memory: Memory, out: Result
) -> torch.Tensor:
    """Keep, send and write the states that a forward asks for at a point. Gives `hidden`, with the writes made."""
    tap = forward["taps"].get(point)
    if tap is None:
        return hidden
    states = hidden.reshape(-1, heads, hidden.shape[-1] // heads)
    kept = memory["states"].setdefault(point, {})
    slots = [(forward["number"], node) for node in tap["keep"]]
    # Indexing by a list copies, so later blocks cannot change what is kept.
    kept.update(zip(slots, states[tap["keep"]], strict=True))
    if tap["send"]:
        out["states"][point] = states[tap["send"]].float().cpu()
    if tap["writes"]:
        patched, out["norms"][point] = _patch(states, tap["writes"], kept, memory["trained_bases"])
        if memory["shares"] is None:
            return patched.view(hidden.shape)
        share = states.new_zeros(*states.shape[:2], 1).requires_grad_()
        memory["shares"][forward["number"], point] = share
        states = states + share * (patched - states).detach()
    return states.view(hidden.shape)


def _patch(
    states: torch.Tensor, writes: list[Write], kept: dict[Slot, torch.Tensor], trained_bases: dict[int, torch.Tensor]
) -> tuple[torch.Tensor, list[float]]:
    """Make the writes in a copy of `states`, which is (node, head, unit). Gives it, and the norm of each change.

    A map has hundreds of writes at one point, so they are made together: each token of each is a row of one matrix.
    """
    nodes: list[int] = []
    heads: list[int] = []
    rows_of_writes = []
    for write in writes:
        rows_of_writes.append(range(len(nodes), len(nodes) + len(write["at"])))
        nodes += write["at"]
        heads += [write["head"]] * len(write["at"])

    recipient = states[nodes, heads].float()
    new = _new_states(recipient, writes, rows_of_writes, kept)
    for columns, rows in _subspaces(writes, rows_of_writes, trained_bases):
        new[rows] = _confined(recipient[rows], new[rows], columns.to(recipient.device))

    patched = states.clone(memory_format=torch.contiguous_format)
    patched[nodes, heads] = new.to(states.dtype)
    moved = (new - recipient).norm(dim=-1).tolist()  # before bfloat16 rounds it, which can swamp a small change
    return patched, [math.hypot(*moved[rows.start : rows.stop]) for rows in rows_of_writes]


def _new_states(recipient: torch.Tensor, writes: list[Write], rows_of_writes: list[range], kept: dict) -> torch.Tensor:
    """What each write's change makes of its rows of `recipient`. Changes of one form are computed together."""
    by_form: dict[Any, list[int]] = {}
    for index, write in enumerate(writes):
        by_form.setdefault(_form(write["change"]), []).append(index)
    if len(by_form) == 1:
        return _evaluate([write["change"] for write in writes], writes, recipient, kept).clone()
    new = torch.empty_like(recipient)
    for indices in by_form.values():
        alike = [writes[index] for index in indices]
        rows = list(itertools.chain.from_iterable(rows_of_writes[index] for index in indices))
        new[rows] = _evaluate([write["change"] for write in alike], alike, recipient[rows], kept)
    return new


def _form(term: Term) -> Any:
    """A key that two terms share if they differ only in their states and vectors."""
    if term["kind"] == "formula":
        return term["name"], *map(_form, term["operands"].values())
    if term["kind"] == "number":
        return term["number"]
    if term["kind"] == "fixed":
        return term["key"]
    return term["kind"]


def _evaluate(terms: list[Any], writes: list[Write], recipient: torch.Tensor, kept: dict) -> Any:
    """Compute terms of one form, one from each of `writes`. A tensor has a row for each token of each write."""
    first = terms[0]
    if first["kind"] == "number":
        return first["number"]
    if first["kind"] == "fixed":
        return first["columns"].to(recipient.device)
    if first["kind"] == "vector":
        vectors = [term["vector"].expand(len(write["at"]), -1) for term, write in zip(terms, writes, strict=True)]
        return torch.cat(vectors).to(recipient.device)
    if first["kind"] == "states":
        with_all_heads = torch.stack([kept[slot] for term in terms for slot in term["slots"]])
        heads = [write["head"] for write in writes for _ in write["at"]]
        return with_all_heads[range(len(heads)), heads].float()
    operands = {}
    for name in first["operands"]:
        operands[name] = _evaluate([term["operands"][name] for term in terms], writes, recipient, kept)
    return FORMULAS[first["name"]](recipient, **operands)


def _subspaces(
    writes: list[Write], rows_of_writes: list[range], trained_bases: dict[int, torch.Tensor]
) -> Iterable[tuple[torch.Tensor, list[int]]]:
    """The columns of each basis that confines some writes, with the rows of those writes."""
    found: dict[Any, tuple[torch.Tensor, list[int]]] = {}
    for write, rows in zip(writes, rows_of_writes, strict=True):
        within = write["within"]
        if within is not None:
            columns = trained_bases[within["key"]] if within["kind"] == "trained" else within["columns"]
            _, confined = found.setdefault((within["kind"], within["key"]), (columns, []))
            confined.extend(rows)
    return found.values()


# From the output head to scores. Logits are reduced where the model runs, so that only scores travel.


def logits_at(model: Any, layout: dict[str, Any], nodes: list[int] | None) -> torch.Tensor:
    """The logits at these nodes, or else at all, as (node, vocabulary)."""
    head = model.get(layout["head"])
    hidden = head.input if nodes is None else head.input.flatten(0, 1)[nodes][None]
    if not layout["head_is_last"]:
        head.input = hidden
        return model.output.logits[0]
    # A call's result crosses a sandbox's socket once. A value that is read crosses it twice.
    logits = head(hidden)
    head.skip(logits[..., :1].clone())
    return logits[0]


def some_logits(model: Any, layout: dict[str, Any], reads: Reads) -> torch.Tensor:
    """The targets' logits, from only their rows of the head. The model still scales or caps them."""
    head = model.get(layout["head"])
    tokens = sorted({token for _, token in reads["targets"]})
    hidden = head.input.flatten(0, 1)[reads["nodes"]][None].to(head.weight.device)
    head.skip(torch.nn.functional.linear(hidden, *_rows_of(head.weight, head.bias, tokens, hidden.dtype)))
    column_of = {token: column for column, token in enumerate(tokens)}
    rows = [row for row, _ in reads["targets"]]
    columns = [column_of[token] for _, token in reads["targets"]]
    return model.output.logits[0][rows, columns]


def target_scores(model: Any, layout: dict[str, Any], reads: Reads) -> torch.Tensor:
    """`Result.logp`, as a tensor that a gradient can be taken of."""
    if layout["head_rows"] and not reads["normalised"]:
        return some_logits(model, layout, reads)
    logp = logits_at(model, layout, reads["nodes"]).log_softmax(dim=-1)
    return logp[[row for row, _ in reads["targets"]], [token for _, token in reads["targets"]]]


def _rows_of(weight: torch.Tensor, bias: torch.Tensor | None, rows: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Some rows of the head's weight and bias, in the precision of its input, which may be wider than theirs."""
    return weight[rows].to(dtype), None if bias is None else bias[rows].to(dtype)


def _read(logits: torch.Tensor, layout: dict, forward: Forward, unpatched_logits: dict, out: Result) -> None:
    """Fill in a forward's log-probabilities, surveys and summaries, from the logits at the nodes that it reads."""
    reads = forward["reads"]
    if reads["surveyed"]:
        _survey(logits.split(_slice_width(logits), dim=1), layout, reads, out)

    peak = logits.amax(dim=-1, keepdim=True)
    # In parts that stay in the processor's cache.
    sums = [(part - top).exp_().sum(dim=-1) for part, top in zip(logits.split(8), peak.split(8), strict=True)]
    log_normaliser = torch.cat(sums).double().log() + peak[:, 0].double()
    rows = [row for row, _ in reads["targets"]]
    tokens = [token for _, token in reads["targets"]]
    out["logp"] = (logits[rows, tokens].double() - log_normaliser[rows]).tolist()

    for row, baseline in reads["summaries"]:
        if baseline[0] == forward["number"]:  # this is the unpatched forward itself
            unpatched_logits[baseline] = logits[row].clone()
    for start in range(0, len(reads["summaries"]), 4):
        some = reads["summaries"][start : start + 4]
        after = logits[[row for row, _ in some]]
        before = torch.stack([unpatched_logits[baseline] for _, baseline in some])
        out["summaries"] += _summaries(after, before)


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


def _logits_in_slices(model: Any, layout: dict[str, Any], nodes: list[int]) -> Iterator[torch.Tensor]:
    """The logits at these nodes, for one slice of the vocabulary after another."""
    head = model.get(layout["head"])
    linear = layout.get("linear", torch.nn.functional.linear)
    hidden = head.input.flatten(0, 1)[nodes].to(head.weight.device)
    weight, bias = head.weight, head.bias
    head.skip(hidden[None, :, :1].clone())
    width = _slice_width(hidden)
    for start in range(0, len(weight), width):
        part = slice(start, start + width)
        yield linear(hidden, *_rows_of(weight, bias, part, hidden.dtype)).float()


def _survey(slices: Iterable[torch.Tensor], layout: dict, reads: Reads, out: Result) -> None:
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

    peaks, moments, masses = torch.stack(reduced).double().cpu().split([1, 1, 3], dim=-1)
    sums = masses[..., :2].sum(dim=-1, keepdim=True)  # every token is in just one of the first two classes
    log_normaliser = (peaks + sums.log()).logsumexp(dim=0)
    scale = (peaks - log_normaliser).exp()
    shares = (masses * scale).sum(dim=0).clamp_min(1e-300).log()  # a tokenizer may have no token of a class
    entropy = -((moments + (peaks - log_normaliser) * sums) * scale).sum(dim=0)
    out["logp"] = (target_logits - log_normaliser[rows, 0]).tolist()
    out["surveys"] = torch.cat([shares, entropy], dim=-1).tolist()
