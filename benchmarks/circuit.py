"""Time the `circuit` stage on GPT-2's `ioi`, beside the same graph in plain PyTorch.

The plain graph scores the edges in five steps, and runs the ten circuits of largest absolute score. It takes all the
prompts of one length as a batch, and shares nothing between them. The stage also runs the circuits by signed score.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xarray as xr
from torch.nn import functional

from patchstudy.analysis.pairs.circuits.graph import Graph, largest
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.circuits import finding
from patchstudy.study.pairs.design import BUILT_IN, TABLE
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import TREE, Row, median, peak, saving_scorer, show, timed
from .tokens import GPT2, tenfold

STEPS, HEADS, WIDTH = 5, 12, 64
Receive = Callable[[list[torch.Tensor], slice], torch.Tensor]


def _forward(model: Any, embedded: torch.Tensor, receive: Receive) -> tuple[torch.Tensor, torch.Tensor]:
    """The last token's logits, and the senders' values as (prompt, token, sender, unit).

    `receive` gives some receivers' inputs, from the values so far.
    """
    values, start = [embedded[:, :, None]], 0
    for block in model.transformer.h:
        normed = block.ln_1(receive(values, slice(start, start + 3 * HEADS)))
        weight, bias = block.attn.c_attn.weight.view(-1, 3 * HEADS, WIDTH), block.attn.c_attn.bias.view(-1, 1, WIDTH)
        projected = torch.einsum("btrd,dre->brte", normed, weight) + bias
        mixed = functional.scaled_dot_product_attention(*projected.chunk(3, dim=1), is_causal=True)
        mixer = block.attn.c_proj
        values.append(torch.einsum("bhte,hed->bthd", mixed, mixer.weight.view(HEADS, WIDTH, -1)) + mixer.bias / HEADS)
        start += 3 * HEADS + 1
        values.append(block.mlp(block.ln_2(receive(values, slice(start - 1, start)))))
    last = receive(values, slice(start, start + 1))[:, -1, 0]
    return model.lm_head(model.transformer.ln_f(last)), torch.cat(values, dim=2)


def _whole(values: list[torch.Tensor], receivers: slice) -> torch.Tensor:
    stream = sum(each.sum(dim=2, keepdim=True) for each in values)
    return stream.expand(-1, -1, receivers.stop - receivers.start, -1)


def _noted(inputs: list[torch.Tensor], values: list[torch.Tensor], receivers: slice) -> torch.Tensor:
    inputs.append(_whole(values, receivers))
    return inputs[-1]


def _rewired(outside: torch.Tensor, donor: torch.Tensor, values: list[torch.Tensor], receivers: slice) -> torch.Tensor:
    own = torch.cat(values, dim=2)
    senders = own.shape[2]
    return own.sum(dim=2, keepdim=True) + outside[receivers, :senders] @ (donor[:, :, :senders] - own)


class Batch:
    """Both prompts of each of some pairs of one length. Each is the other's donor."""

    def __init__(self, model: Any, items: list[prompts.Item]) -> None:
        sides = [("base", "source"), ("source", "base")]
        tokens = torch.tensor([item.tokens[own].prompt.tokens for own, _ in sides for item in items])
        answers = [
            [item.tokens[own].answer(name)[0] for name in (own, other)] for own, other in sides for item in items
        ]
        self.model, self.answers = model, torch.tensor(answers, device=model.device)
        self.embedded = model.transformer.wte(tokens.to(model.device)) + model.transformer.wpe.weight[: tokens.shape[1]]
        self.own = _forward(model, self.embedded, _whole)[1]
        self.donor = self.own.roll(len(items), dims=0)

    def margins(self, embedded: torch.Tensor, receive: Receive) -> torch.Tensor:
        own, other = _forward(self.model, embedded, receive)[0].gather(1, self.answers).T
        return own - other

    def summed_scores(self) -> torch.Tensor:
        scores = []
        for step in range(STEPS):
            inputs: list[torch.Tensor] = []
            start = torch.lerp(self.donor[:, :, 0], self.embedded, step / STEPS).requires_grad_()
            gradients = torch.autograd.grad(self.margins(start, partial(_noted, inputs)).sum(), inputs)
            scores.append(torch.einsum("btrd,btsd->rs", torch.cat(gradients, dim=2), self.own - self.donor))
        return torch.stack(scores).mean(dim=0)


def _plain(items: list[prompts.Item], found: xr.Dataset, device: str) -> Row:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).to(device).requires_grad_(False)
    graph, by_length = Graph.of(found.attrs), dict[int, list[prompts.Item]]()
    for item in items:
        by_length.setdefault(len(item.tokens["base"].prompt.tokens), []).append(item)
    groups = [same[start : start + 8] for same in by_length.values() for start in range(0, len(same), 8)]

    def work() -> tuple[np.ndarray, np.ndarray]:
        summed = sum(Batch(model, group).summed_scores() for group in groups)
        scores = graph.of_edges(summed.cpu().numpy()) / (2 * len(items))
        # Our own ranking, since rounding may order two edges of almost equal score either way.
        circuits = [largest(abs(found["edge_score"].values), size) for size in found["size"].values]
        outsides = torch.tensor(np.stack([graph.as_matrix(~inside) for inside in circuits])).to(device, torch.float32)
        margins = []
        for batch in (Batch(model, group) for group in groups):
            by_size = [batch.margins(batch.embedded, partial(_rewired, each, batch.donor)) for each in outsides]
            margins.append(torch.stack(by_size, dim=-1).view(2, -1, len(outsides)))
        return scores, torch.cat(margins, dim=1).cpu().numpy()

    seconds, (scores, margins) = timed(work)
    ours = found["curve_margin"].sel(ranking="absolute", pair=[item.pair.number for each in groups for item in each])
    errors = found["edge_score"].values - scores, ours.transpose("condition", "pair", "size").values - margins
    return Row(seconds, "all", max(abs(each).max() for each in errors))


def measure(options: argparse.Namespace, scratch: Path) -> None:
    files, device = PAIRS.gather(BUILT_IN["ioi"]), devices.choose_device(options.device)
    checkpoint = Model.named(GPT2).checkpoint()
    backend = local.Local.load(checkpoint, device)
    engine = Engine(checkpoint, backend)

    def stage(files: dict[str, TextFile]) -> xr.Dataset:
        design, scorer = PAIRS.parse(files, {}), saving_scorer(PAIRS, files, engine, options.batch_size, scratch)
        return finding.analysed(design, finding.measure(design, scorer, Circuit(1, steps=STEPS)))

    row, found = median(partial(stage, files), engine)
    print(f"The circuit stage of {GPT2} on {found.sizes['pair']} pairs, in both directions; {backend.hardware()}")
    if options.memory:
        before = peak()
        seconds, larger = timed(partial(stage, files | {TABLE: tenfold(files[TABLE])}))
        times = f"{larger.sizes['pair']} pairs take {seconds / row.seconds:.1f} times as long"
        print(f"{times}, and the peak memory goes from {before:.2f} to {peak():.2f} GB.")
    rows = {TREE: row}
    if not options.tree_only:
        design = PAIRS.parse(files, {})
        rows["plain graph"] = _plain(prompts.build(design, design.side("development"), checkpoint), found, device)
    print()
    show(rows)
