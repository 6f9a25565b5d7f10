"""Every nnsight trace in the product.

This module travels to NDIF servers as source. It may import only what nnsight itself needs, and it
takes and returns only tensors and plain containers. `plan.Step` documents a step's fields.
"""

from __future__ import annotations

from typing import Any

import nnsight
import torch
from transformers import DynamicCache
from transformers.utils import cached_file

TRIM_FROM = 256  # tokens in a forward; below that, trimming saves nothing


def on_server(model: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    """Run one of this module's functions as a single remote job."""
    with model.session(remote=True):
        result = nnsight.save({"value": function(model, *arguments)})
    return result["value"]


def observe(model: Any, layout: dict[str, Any], name: str, revision: str | None) -> dict[str, Any]:
    """Read the numerics off activations: in a sandbox the weights are stand-ins that misreport them."""
    seen: dict[str, Any] = {"eager": model.config._attn_implementation == "eager"}
    with torch.no_grad(), model.trace(input_ids=torch.tensor([[1, 2]]), use_cache=False):
        if layout["attention"]:
            seen["eager"] = model.get(layout["attention"]).output[1] is not None  # only eager has weights
        hidden = _hidden(model.get(layout["blocks"])[0].output)
        seen["dtype"], seen["device"] = str(hidden.dtype).removeprefix("torch."), str(hidden.device)
        # TF32 and bfloat16 products round 1 + 2^-13 to 1, so both halves would come out the same.
        head = model.get(layout["head"])
        ones = torch.ones_like(head.input[:, :1]).repeat(1, 64, 1)
        ones[:, 32:] += 2**-13
        head.input = ones
        product = head.output[0].double()
        seen["gain"] = ((product[-1] - product[0]) @ product[0] / (product[0] @ product[0]) * 2**13).item()
    try:  # a loaded model does not keep its commit, but the cache that it came from does
        seen["commit"] = cached_file(name, "config.json", revision=revision, local_files_only=True).split("/")[-2]
    except OSError:
        seen["commit"] = None
    return seen


def run(model: Any, layout: dict[str, Any], plans: list[list[dict]], stems: dict) -> list[list[dict]]:
    """Run each plan's steps in order. `stems` keeps the latest stem's keys and values between plans."""
    results, last = [], len(model.get(layout["blocks"])) - 1
    with torch.no_grad():
        for steps in plans:
            memory: dict[str, Any] = {"past": [], "states": {}, "resume": {}, "logits": {}}
            memory["trim"] = not any(last in (step["layer"], *step["capture"]) for step in steps)
            results.append([_step(model, layout, step, memory, stems) for step in steps])
    return results


def _step(model: Any, layout: dict[str, Any], step: dict, memory: dict, stems: dict) -> dict:
    out: dict[str, Any] = {}
    if step["stem"] in stems:
        memory["past"] = stems[step["stem"]]
        return out
    # A mask is always passed: without one, transformers reads a jump in positions as a new sequence.
    inputs = {"input_ids": step["tokens"], "position_ids": step["positions"], "attention_mask": step["real"]}
    with model.trace(**inputs, use_cache=False):
        _intervene(model, layout, step, memory, out)
        model.output = ()  # a sandbox would be sent it, cache and all; tracer.stop() there breaks the next trace
    if step["stem"]:
        stems.clear()
        stems[step["stem"]] = memory["past"]
    return out


def _intervene(model: Any, layout: dict[str, Any], step: dict, memory: dict, out: dict) -> None:
    """One forward. nnsight needs modules to be touched in the order in which they run."""
    blocks, layer, tree = model.get(layout["blocks"]), step["layer"], step["visible"] is not None
    if tree:
        _enter_tree(model.get(layout["decoder"]), layout, step, memory["past"])
    if layer is not None and tree:
        patched, out["norms"] = _patch(memory["resume"][layer], step["edits"], memory["states"][layer])
        for index in range(layer):
            blocks[index].skip(patched[:1, :1].clone())  # only the last skipped block's output is used
        blocks[layer].skip(patched)
    elif layer is not None:
        output = blocks[layer].output
        patched, out["norms"] = _patch(_hidden(output), step["edits"], memory["states"][layer])
        blocks[layer].output = (patched, *output[1:]) if isinstance(output, tuple) else patched
    for index in sorted({*step["capture"], *step["resume"]}):
        hidden = _hidden(blocks[index].output).clone()
        if index in step["resume"]:
            memory["resume"][index] = hidden
        nodes = step["capture"].get(index, [])
        slots = [(step["number"], node) for node in nodes]
        memory["states"].setdefault(index, {}).update(zip(slots, hidden.flatten(0, 1)[nodes], strict=True))
    if tree and step["reads"] and memory["trim"] and step["tokens"].numel() >= TRIM_FROM:
        _trim(blocks[-1].mlp, step["reads"])
    if step["export"]:
        wanted = [memory["states"][index][step["number"], node] for index, node in step["export"]]
        out["states"] = torch.stack([state.float().cpu() for state in wanted])
    if step["extends_past"]:
        output = model.get(layout["decoder"]).output
        cache = next(value for value in output.values() if isinstance(value, DynamicCache))
        memory["past"] = _extend(memory["past"], cache, step["tokens"].shape[1])
    logits = _logits(model, layout, step["reads"] if tree else None)
    if step["prefix"]:
        prefix = logits[: step["prefix"]]
        if step["first_candidate"]:
            memory["prefix"] = prefix.clone()
        out["prefix_error"] = (prefix - memory["prefix"]).abs().max().item()
    if step["reads"]:
        _read((logits if tree else logits[step["reads"]]).float(), step, memory["logits"], out)


def _enter_tree(decoder: Any, layout: dict[str, Any], step: dict, past: list) -> None:
    """Give the decoder the ancestor masks, and the keys and values of each row's earlier ancestors."""
    args, kwargs = decoder.inputs
    device, dtype = kwargs["position_ids"].device, getattr(torch, layout["dtype"])
    # Additive floats: eager attention silently misreads a boolean mask.
    masks = {
        kind: torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min).to(device)
        for kind, visible in step["visible"].items()
    }
    # Built anew for each pass, since a cache grows in place locally but not in a sandbox.
    cache = DynamicCache()
    for index, pair in enumerate(past if step["context"].numel() else []):
        if step["layer"] is None or index > step["layer"]:
            cache.update(*[tensor[:, step["context"]].transpose(0, 1) for tensor in pair], index)
    name = "cache" if "cache" in kwargs else "past_key_values"  # transformers is renaming it
    mask = masks if layout["mask_by_type"] else next(iter(masks.values()))
    decoder.inputs = (args, {**kwargs, "attention_mask": mask, name: cache, "use_cache": True})


def _trim(mlp: Any, reads: list[int]) -> None:
    """Nothing attends to the last block's output, so its MLP is needed only where a score is read."""
    whole = mlp.input
    shape, flat = whole.shape, whole.flatten(0, 1)
    mlp.input = flat[reads][None]
    flat[reads] = mlp.output[0]
    mlp.output = flat.view(shape)


def _logits(model: Any, layout: dict[str, Any], nodes: list[int] | None) -> torch.Tensor:
    """At these nodes, or else at all."""
    head = model.get(layout["head"])
    hidden = head.input if nodes is None else head.input.flatten(0, 1)[nodes][None]
    if not layout["head_is_last"]:
        head.input = hidden
        return model.output.logits[0]
    # A call's result crosses a sandbox's socket once. A value that is read crosses it twice.
    logits = head(hidden)
    head.skip(logits[..., :1].clone())
    return logits[0]


def _extend(past: list, cache: Any, length: int) -> list:
    """Append a one-row step's keys and values, each (heads, nodes, width), to those of earlier steps."""
    new = [(layer.keys[0, :, -length:], layer.values[0, :, -length:]) for layer in cache.layers]
    if not past:
        return new
    return [[torch.cat([past[i][j], pair[j]], dim=1) for j in (0, 1)] for i, pair in enumerate(new)]


def _patch(hidden: torch.Tensor, edits: list[dict], states: dict) -> tuple[torch.Tensor, list[float]]:
    flat = hidden.flatten(0, 1).clone()
    norms = []
    for edit in edits:
        own = flat[edit["at"]].float()
        new = torch.stack([states[slot] for slot in edit["donor"]]).float()
        direction = edit["direction"]
        if edit["toward"]:
            direction = torch.stack([states[slot] for slot in edit["toward"]]).float() - own
        if direction is not None:
            direction = direction.to(own.device)
            size = (new - own).norm(dim=-1, keepdim=True)
            new = own + size * direction / direction.norm(dim=-1, keepdim=True)
        flat[edit["at"]] = new.to(flat.dtype)
        norms.append((flat[edit["at"]].float() - own).norm())
    return flat.view(hidden.shape), torch.stack(norms).tolist()


def _read(logits: torch.Tensor, step: dict, kept: dict, out: dict) -> None:
    """Reduce the logits where the model runs, so that only scores travel."""
    peak = logits.amax(dim=-1, keepdim=True)
    # In parts that stay in the processor's cache.
    sums = [(part - top).exp_().sum(dim=-1) for part, top in zip(logits.split(8), peak.split(8), strict=True)]
    total = torch.cat(sums).double().log() + peak[:, 0].double()
    rows, tokens = step["target_rows"], step["target_tokens"]
    out["logp"] = (logits[rows, tokens].double() - total[rows]).tolist()
    if not step["summaries"]:
        return
    for row, key in step["summaries"]:
        if step["layer"] is None:
            kept[key] = logits[row].clone()
    after = logits[[row for row, _ in step["summaries"]]].double()
    before = torch.stack([kept[key] for _, key in step["summaries"]]).double()
    out["logit_change"] = (after - before).abs().amax(dim=-1).tolist()
    after, before = after.log_softmax(dim=-1), before.log_softmax(dim=-1)
    out["kl"] = (before.exp() * (before - after)).sum(dim=-1).tolist()
    top = after.topk(2)
    out["top_logp"], out["top_tokens"] = top.values.tolist(), top.indices.tolist()


def _hidden(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output
