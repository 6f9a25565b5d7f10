"""Read and write the states at a point of a forward. Like `kernel.py`, this travels to servers as source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from .feature_kernel import decode, encode, move
from .job.edits import Confined
from .job.sites import COMPONENTS
from .pattern_kernel import knock_out, read_weights, swapped, with_context
from .plans.wire import Forward, Layout, Memory, Point, Result, Slot, Term, Write

PATTERN, V, HEAD, ATTENTION = map(COMPONENTS.index, ("pattern", "v", "head", "attention"))
_confined = Confined.compute  # so that the function travels without its class


def hidden_of(output: Any) -> torch.Tensor:
    """The states in a module's output, which in some architectures is a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(output: Any, hidden: torch.Tensor) -> Any:
    """A module's output, with other states."""
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden


def visit(
    model: Any,
    layout: Layout,
    point: Point,
    forward: Forward,
    memory: Memory,
    out: Result,
    context: torch.Tensor | None = None,
) -> Any:
    """Tap one point, and hand the model the states if they were patched. Gives those states, as (row, token, unit).

    `context` is a tree's, as in `Branching`. A pattern has no states: its knockouts are made here, and the rest of what
    is done to it at the points that follow.
    """
    place = layout["places"][point]
    module = model.get(place["module"])
    if point[1] == PATTERN:
        knock_out(module, layout, forward, point[0], is_a_tree=context is not None)
        return None
    held = getattr(module, place["side"])
    ours = slice(place["start"], place["stop"])
    grouped = hidden_of(held).unflatten(-1, (place["groups"], -1))  # (row, token, group, unit)
    hidden = own = grouped[..., ours].flatten(-2)
    layer, component = point
    patterns = forward["patterns"].get(layer)
    if patterns and component == HEAD and patterns["swaps"]:
        hidden = swapped(hidden, memory["values"], place["heads"], forward, layer, memory)
    if patterns and component == ATTENTION:
        read_weights(held[1], forward, layer, memory, out)
    if "coder" in forward["taps"].get(point, ()):
        hidden = _through_features(hidden, point, forward, memory, out)
    else:
        hidden = apply_given(hidden, place["heads"], point, forward, memory)
        hidden = apply_tap(hidden, place["heads"], point, forward, memory, out)
    if patterns and component == V and patterns["swaps"]:
        memory["values"] = with_context(hidden, place["heads"], memory, layer, context)
    if hidden is not own:
        whole = hidden
        if place["stop"] is not None:  # the rest of a fused projection's output stays as it is
            grouped = grouped.clone()
            grouped[..., ours] = hidden.unflatten(-1, (place["groups"], -1))
            whole = grouped.flatten(-2)
        setattr(module, place["side"], with_hidden(held, whole))
    return hidden


def _through_features(
    hidden: torch.Tensor, point: Point, forward: Forward, memory: Memory, out: Result
) -> torch.Tensor:
    """Tap a dictionary's features of `hidden`. Only their change is decoded, so the dictionary's error is kept."""
    coder = forward["taps"][point]["coder"]
    move(coder, hidden.device)
    # An estimate's change is fixed, so no gradient need pass through the encoder.
    features = encode(coder, hidden if memory["shares"] is None or forward["taps"][point]["given"] else hidden.detach())
    edited = apply_tap(apply_given(features, 1, point, forward, memory), 1, point, forward, memory, out)
    return hidden if edited is features else (hidden + decode(coder, edited - features)).to(hidden.dtype)


def apply_given(hidden: torch.Tensor, heads: int, point: Point, forward: Forward, memory: Memory) -> torch.Tensor:
    """Make a forward's given edits at a point. Gives `hidden` itself if there are none. It is as in `apply_tap`."""
    tap = forward["taps"].get(point)
    if not tap or not tap["given"]:
        return hidden
    states = hidden.reshape(-1, heads, hidden.shape[-1] // heads)
    kept = _keep(states, point, forward, memory)  # their donors may be in this very forward
    return _patch(states, tap["given"], kept, {})[0].view(hidden.shape)


def _keep(states: torch.Tensor, point: Point, forward: Forward, memory: Memory) -> dict[Slot, torch.Tensor]:
    """Keep those of the (node, head, unit) states that edits need. Gives all that are kept at this point."""
    nodes = forward["taps"][point]["keep"]
    kept = memory["states"].setdefault(point, {})
    # Indexing by a list copies, so later blocks cannot change what is kept.
    kept.update(zip([(forward["number"], node) for node in nodes], states[nodes], strict=True))
    return kept


def apply_tap(
    hidden: torch.Tensor, heads: int, point: Point, forward: Forward, memory: Memory, out: Result
) -> torch.Tensor:
    """Keep, send and write the states that a forward asks for at a point. Gives `hidden`, with the writes made.

    `hidden` is (row, token, unit), with the units of its `heads` side by side.
    """
    tap = forward["taps"].get(point)
    if tap is None:
        return hidden
    states = hidden.reshape(-1, heads, hidden.shape[-1] // heads)  # (node, head, unit)
    kept = _keep(states, point, forward, memory)
    if tap["send"]:
        out["states"][point] = states[tap["send"]].float().cpu()
    if tap["writes"]:
        patched, out["norms"][point] = _patch(states, tap["writes"], kept, memory["trained_bases"])
        if memory["shares"] is None or (memory["by_unit"] and point not in memory["by_unit"]):
            return patched.view(hidden.shape)
        share = states.new_zeros(states.shape if memory["by_unit"] else (*states.shape[:2], 1)).requires_grad_()
        memory["shares"][forward["number"], point] = share
        return (states + share * (patched - states).detach()).view(hidden.shape)
    return hidden


def _patch(
    states: torch.Tensor, writes: list[Write], kept: dict[Slot, torch.Tensor], trained_bases: dict[int, torch.Tensor]
) -> tuple[torch.Tensor, list[float]]:
    """Make the writes in a copy of `states`, which is (node, head, unit). Gives it, and the norm of each change."""
    by_units: dict[tuple[int, ...], list[int]] = {}
    for index, write in enumerate(writes):
        by_units.setdefault(write["units"], []).append(index)
    if list(by_units) == [()]:
        return _patch_whole(states, writes, kept, trained_bases)
    patched = states.clone(memory_format=torch.contiguous_format)
    norms: dict[int, float] = {}
    for units, indices in by_units.items():
        chosen, alike = list(units) or slice(None), [writes[index] for index in indices]
        patched[..., chosen], moved = _patch_whole(patched[..., chosen], alike, kept, trained_bases)
        norms.update(zip(indices, moved, strict=True))
    return patched, [norms[index] for index in range(len(writes))]


def _patch_whole(
    states: torch.Tensor, writes: list[Write], kept: dict[Slot, torch.Tensor], trained_bases: dict[int, torch.Tensor]
) -> tuple[torch.Tensor, list[float]]:
    """As `_patch`, where `states` has just the units that all these writes have.

    A map has hundreds of writes at one point, so they are made together: each token of each is a row of one matrix.
    """
    nodes: list[int] = []
    heads: list[int] = []
    rows_of_writes = []
    for write in writes:
        rows_of_writes.append(range(len(nodes), len(nodes) + len(write["at"])))
        nodes += write["at"]
        heads += [write["head"]] * len(write["at"])

    recipient = states[nodes, heads].float()  # (token, unit)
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
        return term["compute"], *map(_form, term["operands"].values())
    if term["kind"] == "constant":
        return term["value"]
    if term["kind"] == "fixed":
        return term["key"]
    return term["kind"]


def _evaluate(terms: list[Any], writes: list[Write], recipient: torch.Tensor, kept: dict) -> Any:
    """Compute terms of one form, one from each of `writes`. A tensor has a row for each token of each write."""
    first = terms[0]
    if first["kind"] == "constant":
        return first["value"]
    if first["kind"] == "fixed":
        return first["columns"].to(recipient.device)
    if first["kind"] == "vector":
        vectors = [term["vector"].expand(len(write["at"]), -1) for term, write in zip(terms, writes, strict=True)]
        return torch.cat(vectors).to(recipient.device)
    if first["kind"] == "states":
        with_all_heads = torch.stack([kept[slot] for term in terms for slot in term["slots"]])
        if writes[0]["units"]:
            with_all_heads = with_all_heads[..., list(writes[0]["units"])]
        heads = [write["head"] for term, write in zip(terms, writes, strict=True) for _ in term["slots"]]
        return with_all_heads[range(len(heads)), heads].float()
    if first["mixes_tokens"] and len(terms) > 1:
        each = zip(terms, writes, recipient.split([len(write["at"]) for write in writes]), strict=True)
        return torch.cat([_evaluate([term], [write], rows, kept) for term, write, rows in each])
    operands = {}
    for name in first["operands"]:
        operands[name] = _evaluate([term["operands"][name] for term in terms], writes, recipient, kept)
    return first["compute"](recipient, **operands)


def _subspaces(
    writes: list[Write], rows_of_writes: list[range], trained_bases: dict[int, torch.Tensor]
) -> Iterable[tuple[torch.Tensor, list[int]]]:
    """The (unit, axis) columns of each basis that confines some writes, with the rows of those writes."""
    found: dict[Any, tuple[torch.Tensor, list[int]]] = {}
    for write, rows in zip(writes, rows_of_writes, strict=True):
        within = write["within"]
        if within is not None:
            columns = trained_bases[within["key"]] if within["kind"] == "trained" else within["columns"]
            _, confined = found.setdefault((within["kind"], within["key"]), (columns, []))
            confined.extend(rows)
    return found.values()
