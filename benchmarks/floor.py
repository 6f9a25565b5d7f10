"""The least time in which this machine could do a job's matrix products."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from patchstudy.traces.backends.shortcuts import onednn
from patchstudy.traces.job.edits import NormMatched, RandomDirection
from patchstudy.traces.job.prompts import Prompt
from patchstudy.traces.job.queries import Job
from patchstudy.traces.job.reads import Probe
from patchstudy.traces.models.checkpoint import Checkpoint

from .timing import Row

SHAPES = [(2048, 2048, 2048), (1024, 1024, 4096)]


def matrix_rate(device: str) -> float:
    """Float32 operations a second: the best of many large products, by every path, packed weights included."""
    rates = []
    for rows, width, outputs in SHAPES if device == "cpu" else [(8192, 8192, 8192)]:
        states, weight = torch.randn(rows, width, device=device), torch.randn(outputs, width, device=device)
        products = [partial(torch.nn.functional.linear, states, weight), partial(torch.mm, weight, states.T)]
        with suppress(AttributeError, RuntimeError):  # no oneDNN for this torch or device
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)  # noqa: SLF001
            products += [partial(onednn, states, weight), partial(onednn, states, packed)]
        for product in products * 10:
            started = time.perf_counter()
            product()[0, 0].item()
            rates.append(2 * rows * width * outputs / (time.perf_counter() - started))
    return max(rates)


def operations(jobs: Sequence[Job], checkpoint: Checkpoint, module: Any) -> float:
    """Each distinct token in context once through the weights, and again after each patch that reaches it.

    The head counts only where a score is read. Attention's own products and the cross-check do not count.
    """
    unpatched: set[Any] = set()
    patched: set[Any] = set()
    reads: set[Any] = set()

    def node(prompt: Prompt, index: int) -> int:
        return hash((prompt.tokens[: index + 1], prompt.positions[: index + 1]))

    for query in (query for job in jobs for query in job.queries):
        edit, name = next(iter(query.edits), None), None  # V4 makes one at a time
        if edit:
            direction = edit.change.direction if isinstance(edit.change, NormMatched) else None
            drawn = direction if isinstance(direction, RandomDirection) else None
            name = (edit.site.layer, drawn, *(node(span.prompt, span.at[0]) for span in edit.sources))
            unpatched |= {node(span.prompt, i) for span in edit.sources for i in range(span.at[0] + 1)}
        probes = [read.index for read in query.reads if isinstance(read, Probe)]
        for candidate in query.candidates:
            whole = query.prompt.followed_by(candidate.tokens[:-1])
            nodes = [node(whole, index) for index in range(len(whole.tokens))]
            unpatched.update(nodes)
            patched.update((name, each) for each in nodes[edit.site.at[0] if edit else len(nodes) :])
            reads.update((name, each) for each in [*nodes[query.prompt.last :], *(nodes[i] for i in probes)])
    block = sum(p.numel() for p in module.get_submodule(checkpoint.layout["blocks"])[0].parameters() if p.dim() == 2)
    passes = len(unpatched) * checkpoint.blocks + sum(checkpoint.blocks - 1 - edit[0] for edit, _ in patched)
    return 2.0 * (passes * block + len(reads) * checkpoint.hidden_size * checkpoint.vocabulary)


def row(jobs: Sequence[Job], checkpoint: Checkpoint, module: Any) -> Row:
    work, rate = operations(jobs, checkpoint, module), matrix_rate(str(module.device))
    return Row(work / rate, f"{work / 1e12:.2f} TFLOP at {rate / 1e9:.0f} GFLOP/s")
