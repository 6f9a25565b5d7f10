"""Every nnsight trace in the product.

This module travels to NDIF servers as source. It may import only what nnsight itself needs, and it
takes and returns only tensors and plain containers. `wire` describes what it is sent.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import TYPE_CHECKING, Any

import nnsight
import torch
from transformers import DynamicCache
from transformers.utils import cached_file

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from .plans.wire import Branching, Forward, Point, Prefix, Reads, Tap, Write

HEADS, RESIDUAL = 0, 3  # of `job.COMPONENTS`
TRIM_FROM = 256  # tokens in a forward; below that, trimming saves nothing


def on_server(model: Any, backend: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    """Run one of this module's functions as a single remote job."""
    with model.session(backend=backend):
        result = nnsight.save({"value": function(model, *arguments)})
    return result["value"]


def commit_of(model: Any, name: str | None, revision: str | None) -> str | None:
    """A loaded model does not keep its commit, but the cache that it came from does."""
    if name:
        with contextlib.suppress(OSError):
            return str(cached_file(name, "config.json", revision=revision, local_files_only=True).split("/")[-2])
    return None


def observe(model: Any, layout: dict[str, Any], tokens: list[int], name: str | None, revision: str | None) -> dict:
    """`engine.Numerics`, read off activations: in a sandbox the weights are stand-ins that misreport them."""
    seen: dict[str, Any] = {"eager_attention": model.config._attn_implementation == "eager"}  # noqa: SLF001
    ids, blocks = torch.tensor([tokens[:8]]), model.get(layout["blocks"])
    with torch.no_grad(), model.trace(input_ids=ids, use_cache=False):
        if layout["attention"]:  # only eager attention has weights
            seen["eager_attention"] = blocks[0].get(layout["attention"]).output[1] is not None
        states = [_hidden(block.output) for block in blocks]
        seen["dtype"] = str(states[0].dtype).removeprefix("torch.")
        seen["device"] = ", ".join(dict.fromkeys(str(state.device) for state in states))
        seen["one_stream"] = states[0].shape[:-1] == ids.shape
        seen["true_float32"] = _keeps_bits(model.get(layout["head"]))
        model.output = ()
    ours = {"position_ids": torch.arange(8)[None], "attention_mask": torch.ones_like(ids)}
    own, same = _plain(model, input_ids=ids), _plain(model, input_ids=ids, **ours)
    changed = _plain(model, input_ids=torch.tensor([tokens[:4] + tokens[8:]]), **ours)
    gapped = _plain(model, input_ids=ids, **ours | {"position_ids": torch.tensor([[0, 1, 2, 3, 6, 7, 8, 9]])})
    scale = (changed[4:] - same[4:]).abs().max()
    seen["future_effect"] = ((changed[:4] - same[:4]).abs().max() / scale).item()
    seen["input_effect"] = ((own - same).abs().max() / scale).item()
    return seen | {"takes_positions": not torch.equal(gapped, same), "commit": commit_of(model, name, revision)}


def _keeps_bits(head: Any) -> bool:
    """TF32 and bfloat16 products round 1 + 2^-13 to 1. A row of zeros takes the head's bias out."""
    signs = torch.ones_like(head.input[:, :1])
    signs[..., ::2] = -1
    rows = 64 * signs.repeat(1, 64, 1)  # large, so that adding the bias costs no bits
    rows[:, 0] = 0
    rows[:, 32:] *= 1 + 2**-13
    head.input = rows
    bias, plain, nudged = head.output[0, [0, 1, -1]].double()
    gain = (nudged - plain) @ (plain - bias) / ((plain - bias) @ (plain - bias)) * 2**13
    return bool(abs(gain.item() - 1) < 0.25)


def _plain(model: Any, **inputs: torch.Tensor) -> torch.Tensor:
    found = []
    with torch.no_grad(), model.trace(**inputs, use_cache=False):
        found.append(model.output.logits[0].float().log_softmax(dim=-1))
    return found[0]


def run_literal(model: Any, layout: dict[str, Any], plans: list[list[tuple[Forward, Prefix | None]]]) -> list:
    results = []
    for plan in plans:
        memory: dict[str, Any] = {"states": {}, "logits": {}}
        results.append([_trace(model, _literal, layout, forward, prefix, memory) for forward, prefix in plan])
    return results


def run_tree(model: Any, layout: dict[str, Any], plans: list[list[tuple[Forward, Branching]]], stems: dict) -> list:
    """`stems` keeps the latest stem's keys and values between plans."""
    results: list[list[dict]] = []
    for plan in plans:
        memory: dict[str, Any] = {"states": {}, "logits": {}, "past": [], "held": {}}
        memory["trim_from"] = TRIM_FROM if _may_trim(model, layout, [forward for forward, _ in plan]) else math.inf
        results.append([])
        for forward, how in plan:
            if how["stem"] in stems:
                memory["past"] = stems[how["stem"]]
                results[-1].append(_nothing())
                continue
            results[-1].append(_trace(model, _tree, layout, forward, how, memory))
            if how["stem"]:
                stems.clear()
                stems[how["stem"]] = memory["past"]
    return results


def run_trunk(model: Any, layout: dict[str, Any], forward: Forward, how: Branching) -> dict[str, Any]:
    """The unpatched states, keys and values that lessons start from. They stay on this machine."""
    memory: dict[str, Any] = {"states": {}, "logits": {}, "past": [], "held": {}, "trim_from": math.inf}
    _trace(model, _tree, layout, forward, how, memory)
    return memory


def run_lesson(
    model: Any, layout: dict[str, Any], plan: list[tuple[Forward, Any]], trunk: dict | None, bases: dict
) -> tuple[list[dict], dict[int, torch.Tensor]]:
    """The scores, and the gradient in each basis of the sum of their negatives. Without a trunk the plan is literal."""
    leaves = {number: basis.detach().requires_grad_() for number, basis in bases.items()}
    memory: dict[str, Any] = (trunk or {"states": {}}) | {"bases": leaves, "pooled": [], "forwards": len(plan)}
    results = [_trace(model, _lesson, layout, forward, how, memory) for forward, how in plan]
    tokens = [token for forward, _ in plan for _, token in forward["reads"]["targets"]]
    # Cross-entropy's gradient in the logits, written out: autograd's own takes four more passes over the vocabulary.
    logp, targets = memory["logits"].detach()[0], (range(len(tokens)), tokens)
    torch.log_softmax(logp, -1, out=logp)
    for out, own in zip(results, logp[targets].split([len(pooled) for pooled in memory["pooled"]]), strict=True):
        out["logp"] = own.tolist()
    slope = logp.exp_()
    slope[targets] -= 1
    gradients = torch.autograd.grad(memory["logits"], [*leaves.values()], slope[None])
    return results, dict(zip(leaves, gradients, strict=True))


def _may_trim(model: Any, layout: dict[str, Any], forwards: list[Forward]) -> bool:
    last = len(model.get(layout["blocks"])) - 1
    return layout["trim"] and not any(layer == last for forward in forwards for layer, _ in forward["taps"])


def _nothing() -> dict[str, Any]:
    return {"logp": [], "summaries": [], "surveys": [], "states": {}, "norms": {}, "prefix_error": 0.0}


def _trace(model: Any, engine: Any, layout: dict[str, Any], forward: Forward, how: Any, memory: dict) -> dict:
    """One forward. nnsight needs `engine` to touch modules in the order in which they run."""
    out = _nothing()
    with torch.set_grad_enabled("bases" in memory), model.trace(**forward["inputs"], use_cache=False):
        engine(model, layout, forward, how, memory, out)
        model.output = ()  # a sandbox would be sent it, cache and all; tracer.stop() there breaks the next trace
    return out


def _literal(model: Any, layout: dict, forward: Forward, prefix: Prefix | None, memory: dict, out: dict) -> None:
    _literal_blocks(model, layout, forward, memory, out)
    logits = _logits(model, layout, None)
    if prefix:
        own = logits[: prefix["length"]]
        if prefix["first"]:
            memory["prefix"] = own.clone()
        out["prefix_error"] = (own - memory["prefix"]).abs().max().item()
    if forward["reads"]["nodes"]:
        _read(logits[forward["reads"]["nodes"]].float(), layout, forward, memory["logits"], out)


def _literal_blocks(model: Any, layout: dict, forward: Forward, memory: dict, out: dict) -> None:
    blocks = model.get(layout["blocks"])
    for point in sorted(forward["taps"]):
        _visit(blocks[point[0]], layout, point, forward, memory, out)


def _lesson(model: Any, layout: dict, forward: Forward, how: Branching | None, memory: dict, out: dict) -> None:
    """The last forward takes the output head for all of them, since one large product is faster than several."""
    if how:
        memory["trim_from"] = 0 if _may_trim(model, layout, [forward]) else math.inf
        _tree_blocks(model, layout, forward, how, memory, out)
    else:
        _literal_blocks(model, layout, forward, memory, out)
    head, reads = model.get(layout["head"]), forward["reads"]
    memory["pooled"].append(head.input.flatten(0, 1)[[reads["nodes"][row] for row, _ in reads["targets"]]])
    if len(memory["pooled"]) < memory["forwards"]:
        head.skip(memory["pooled"][-1][None, :, :1].clone())
        return
    head.input = torch.cat(memory["pooled"])[None]
    memory["logits"] = model.output.logits.float()


def _tree_blocks(model: Any, layout: dict, forward: Forward, how: Branching, memory: dict, out: dict) -> None:
    blocks, decoder = model.get(layout["blocks"]), model.get(layout["decoder"])
    resumes, nodes, tokens = how["resumes"], forward["reads"]["nodes"], forward["inputs"]["input_ids"]
    _enter_tree(decoder, layout, how, memory["past"])
    if resumes is not None:
        held = memory["held"][resumes] if how["origins"] is None else memory["held"][resumes][:, how["origins"]]
        hidden = _tap(held, 1, (resumes, RESIDUAL), forward, memory, out)
        for layer in range(resumes + 1):
            output = hidden if layer == resumes else hidden[:1, :1].clone()  # only the last one is used
            blocks[layer].skip((output, None) if layout["tuples"] else output)
    holds = {(layer, RESIDUAL) for layer in how["holds"]}
    for point in sorted({*forward["taps"], *holds} - {(resumes, RESIDUAL)}):
        hidden = _visit(blocks[point[0]], layout, point, forward, memory, out)
        if point in holds:
            memory["held"][point[0]] = hidden.clone()
    if tokens.numel() >= memory["trim_from"] and 0 < len(nodes) < tokens.numel():
        _trim(blocks[-1].get(layout["mlp"]), nodes)
    if how["extends"]:
        cache = next(value for value in decoder.output.values() if isinstance(value, DynamicCache))
        memory["past"] = _extend(memory["past"], cache, tokens.shape[1])


def _tree(model: Any, layout: dict, forward: Forward, how: Branching, memory: dict, out: dict) -> None:
    _tree_blocks(model, layout, forward, how, memory, out)
    reads, nodes = forward["reads"], forward["reads"]["nodes"]
    if layout["head_rows"] and not reads["normalised"]:
        out["logp"] = _some_logits(model, layout, reads)
        return
    if layout["head_rows"] and layout["head_is_last"] and reads["surveyed"] and not reads["summaries"]:
        _survey(_logits_in_slices(model, layout, nodes), layout, reads, out)
        return
    logits = _logits(model, layout, nodes)
    if nodes:
        _read(logits.float(), layout, forward, memory["logits"], out)


def _enter_tree(decoder: Any, layout: dict[str, Any], how: Branching, past: list) -> None:
    """Give the decoder the ancestor masks, and the keys and values of each row's earlier ancestors."""
    args, kwargs = decoder.inputs
    device, dtype = kwargs["position_ids"].device, getattr(torch, layout["dtype"])
    # Additive floats: eager attention silently misreads a boolean mask.
    masks = {
        kind: torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min).to(device)
        for kind, visible in how["visible"].items()
    }
    # Built anew for each pass, since a cache grows in place locally but not in a sandbox.
    cache = DynamicCache()
    for layer, pair in enumerate(past if how["context"].numel() else []):
        if how["resumes"] is None or layer > how["resumes"]:
            cache.update(*[tensor[:, how["context"]].transpose(0, 1) for tensor in pair], layer)
    name = "cache" if "cache" in kwargs else "past_key_values"  # transformers is renaming it
    mask = masks if layout["mask_by_type"] else next(iter(masks.values()))
    decoder.inputs = (args, {**kwargs, "attention_mask": mask, name: cache, "use_cache": True})


def _visit(block: Any, layout: dict, point: Point, forward: Forward, memory: dict, out: dict) -> torch.Tensor:
    module = block if point[1] == RESIDUAL else block.get(layout["components"][point[1]])
    if point[1] == HEADS:
        hidden = _tap(module.input, layout["heads"], point, forward, memory, out)
        if point in out["norms"]:
            module.input = hidden
        return hidden
    output = module.output
    hidden = _tap(_hidden(output), 1, point, forward, memory, out)
    if point in out["norms"]:
        module.output = (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden
    return hidden


def _tap(hidden: torch.Tensor, heads: int, point: Point, forward: Forward, memory: dict, out: dict) -> torch.Tensor:
    """Keep, send and write states. Indexing by a list copies, so later blocks cannot change what is kept."""
    tap: Tap | None = forward["taps"].get(point)
    if tap is None:
        return hidden
    states, kept = hidden.reshape(-1, heads, hidden.shape[-1] // heads), memory["states"].setdefault(point, {})
    kept.update(zip([(forward["number"], node) for node in tap["keep"]], states[tap["keep"]], strict=True))
    if tap["send"]:
        out["states"][point] = states[tap["send"]].float().cpu()
    if tap["writes"]:
        states, out["norms"][point] = _patch(states, tap["writes"], kept, memory.get("bases", {}))
    return states.view(hidden.shape)


def _trim(mlp: Any, reads: list[int]) -> None:
    """Nothing attends to the last block's output, so its MLP is needed only where a score is read."""
    whole = mlp.input
    mlp.input = whole.flatten(0, 1)[reads][None]
    output = torch.zeros_like(whole).flatten(0, 1)  # not the input itself, which in OLMo 2 is the residual stream
    output[reads] = mlp.output[0]
    mlp.output = output.view(whole.shape)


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


def _some_logits(model: Any, layout: dict[str, Any], reads: Reads) -> list[float]:
    """The targets' logits, from only their rows of the head. The model still scales or caps them."""
    head, tokens = model.get(layout["head"]), sorted({token for _, token in reads["targets"]})
    hidden = head.input.flatten(0, 1)[reads["nodes"]][None].to(head.weight.device)
    head.skip(torch.nn.functional.linear(hidden, head.weight[tokens], None if head.bias is None else head.bias[tokens]))
    columns = {token: column for column, token in enumerate(tokens)}
    rows, wanted = [row for row, _ in reads["targets"]], [columns[token] for _, token in reads["targets"]]
    return model.output.logits[0][rows, wanted].tolist()


def _extend(past: list, cache: Any, length: int) -> list:
    """Append a one-row step's keys and values, each (heads, nodes, width), to those of earlier steps."""
    new = [(layer.keys[0, :, -length:], layer.values[0, :, -length:]) for layer in cache.layers]
    if not past:
        return new
    return [[torch.cat([past[i][j], pair[j]], dim=1) for j in (0, 1)] for i, pair in enumerate(new)]


def _patch(states: torch.Tensor, writes: list[Write], kept: dict, bases: dict) -> tuple[torch.Tensor, list[float]]:
    """`states` is (node, head, unit). All the writes are made at once, since a map has hundreds."""
    places = [node for write in writes for node in write["at"]], [w["head"] for w in writes for _ in w["at"]]
    own = states[places].float()
    new = torch.stack([kept[slot] for write in writes for slot in write["donor"]])[range(len(own)), places[1]].float()
    ends = list(itertools.accumulate(len(write["at"]) for write in writes))
    within: dict[Any, list[int]] = {}
    for write, end in zip(writes, ends, strict=True):
        if write["basis"] is not None:
            within.setdefault(write["basis"], []).extend(range(end - len(write["at"]), end))
        if (toward := write["toward"]) is None:
            continue
        rows = slice(end - len(write["at"]), end)
        if isinstance(toward, list):
            direction = torch.stack([kept[slot][write["head"]] for slot in toward]).float() - own[rows]
        else:
            direction = toward.to(own.device)
        size = (new[rows] - own[rows]).norm(dim=-1, keepdim=True)
        new[rows] = own[rows] + size * direction / direction.norm(dim=-1, keepdim=True)
    for basis, inside in within.items():
        columns = (bases[basis] if isinstance(basis, int) else basis).to(own.device)
        new[inside] = own[inside] + (new[inside] - own[inside]) @ columns @ columns.T
    patched = states.clone(memory_format=torch.contiguous_format)
    patched[places] = new.to(states.dtype)
    moved = (patched[places].float() - own).norm(dim=-1).tolist()
    return patched, [math.hypot(*moved[start:end]) for start, end in itertools.pairwise([0, *ends])]


def _read(logits: torch.Tensor, layout: dict, forward: Forward, kept: dict, out: dict) -> None:
    """Reduce the logits where the model runs, so that only scores travel."""
    reads: Reads = forward["reads"]
    if reads["surveyed"]:
        _survey(logits.split(_slice_width(logits), dim=1), layout, reads, out)
    peak = logits.amax(dim=-1, keepdim=True)
    # In parts that stay in the processor's cache.
    sums = [(part - top).exp_().sum(dim=-1) for part, top in zip(logits.split(8), peak.split(8), strict=True)]
    total = torch.cat(sums).double().log() + peak[:, 0].double()
    rows, tokens = [row for row, _ in reads["targets"]], [token for _, token in reads["targets"]]
    out["logp"] = (logits[rows, tokens].double() - total[rows]).tolist()
    for row, twin in reads["summaries"]:
        if twin[0] == forward["number"]:
            kept[twin] = logits[row].clone()
    for start in range(0, len(reads["summaries"]), 4):
        own = reads["summaries"][start : start + 4]
        out["summaries"] += _summaries(logits[[row for row, _ in own]], torch.stack([kept[twin] for _, twin in own]))


def _summaries(after: torch.Tensor, before: torch.Tensor) -> Iterable[tuple]:
    """The fields of `job.Summary`, for each row."""
    change, tokens = (after - before).abs_().amax(dim=-1), after.topk(2).indices
    after, before = after.log_softmax(-1, torch.float64), before.log_softmax(-1, torch.float64)
    kl = (before - after).mul_(before.exp()).sum(dim=-1)
    return zip(tokens.tolist(), after.gather(1, tokens).tolist(), kl.tolist(), change.tolist(), strict=True)


def _slice_width(like: torch.Tensor) -> int:
    """Of the vocabulary, such that a slice's logits stay in a processor's cache."""
    return 4_096 if like.device.type == "cpu" else 65_536


def _logits_in_slices(model: Any, layout: dict[str, Any], nodes: list[int]) -> Iterator[torch.Tensor]:
    head, linear = model.get(layout["head"]), layout.get("linear", torch.nn.functional.linear)
    hidden, weight, bias = head.input.flatten(0, 1)[nodes].to(head.weight.device), head.weight, head.bias
    head.skip(hidden[None, :, :1].clone())
    for start in range(0, len(weight), width := _slice_width(hidden)):
        yield linear(
            hidden, weight[start : start + width], None if bias is None else bias[start : start + width]
        ).float()


def _survey(slices: Iterable[torch.Tensor], layout: dict, reads: Reads, out: dict) -> None:
    """The targets' scores, and the last four of `job.SURVEYED`, from the logits of successive slices of vocabulary."""
    rows, tokens = torch.tensor(reads["targets"], dtype=torch.long).view(-1, 2).T
    picked, start, found = torch.zeros(len(rows), dtype=torch.float64), 0, []
    for logits in slices:
        stop = start + logits.shape[1]
        inside = (start <= tokens) & (tokens < stop)
        picked[inside] = logits[rows[inside].tolist(), (tokens[inside] - start).tolist()].double().cpu()
        peak = logits.amax(dim=-1, keepdim=True)
        below = logits - peak
        weights = below.exp()
        masses = weights @ layout["token_classes"][start:stop].to(weights)
        found.append(torch.cat([peak, below.mul_(weights).sum(dim=-1, keepdim=True), masses], dim=-1))
        start = stop
    peaks, moments, masses = torch.stack(found).double().cpu().split([1, 1, 3], dim=-1)
    sums = masses[..., :2].sum(dim=-1, keepdim=True)
    total = (peaks + sums.log()).logsumexp(dim=0)
    scale = (peaks - total).exp()
    shares = (masses * scale).sum(dim=0).clamp_min(1e-300).log()  # a tokenizer may have no token of a class
    entropy = -((moments + (peaks - total) * sums) * scale).sum(dim=0)
    out["logp"], out["surveys"] = (picked - total[rows, 0]).tolist(), torch.cat([shares, entropy], dim=-1).tolist()


def _hidden(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple | list) else output
