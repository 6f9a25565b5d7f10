"""Time `ioi`'s map of GPT-2's 144 heads at the last token: the tree, hand-batched nnsight and TransformerLens.

Each peer takes all the prompts of one length as a batch. It is timed on one head of each block, since a block's
heads cost it the same.
"""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.mapping import maps
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import TREE, Row, median, saving_scorer, show, timed

GPT2, HEADS = "openai-community/gpt2", 12
SAMPLE = [(layer, (layer + 9) % HEADS) for layer in range(12)]  # with 10.7, which has the largest effect
# Runs the recipients and the donors unpatched. Gives what then finds log_odds, by sampled head and prompt.
Peer = Callable[[torch.Tensor, torch.Tensor, Callable[[torch.Tensor], torch.Tensor]], Callable[[], torch.Tensor]]


def with_nnsight(model: Any) -> Peer:
    """It resumes at the patched block, and applies the output head only at the last token."""
    blocks = model.transformer.h

    def run(tokens: torch.Tensor, layer: int = 0, resume: Any = None, head: int = 0, donor: Any = None) -> Any:
        residuals, mixed, logits = [], [], []
        with model.trace(input_ids=tokens, use_cache=False):
            if donor is None:
                for block in blocks:
                    residuals.append(block.input.clone())
                    mixed.append(block.attn.c_proj.input[:, -1].clone())
            else:
                for block in blocks[:layer]:
                    block.skip(resume)
                blocks[layer].attn.c_proj.input[:, -1].chunk(HEADS, -1)[head][:] = donor.chunk(HEADS, -1)[head]
            model.lm_head.input = model.lm_head.input[:, -1:]
            logits.append(model.output.logits)
        return logits[0], residuals, mixed

    def prepare(recipients: torch.Tensor, donors: torch.Tensor, odds: Any) -> Any:
        (before, residuals, _), mixed = run(recipients), run(donors)[2]

        def sweep() -> torch.Tensor:
            after = [run(recipients, layer, residuals[layer], head, mixed[layer])[0] for layer, head in SAMPLE]
            return torch.stack([*map(odds, after)]) - odds(before)

        return sweep

    return prepare


def with_transformer_lens(device: str, of_patterns: bool = False) -> Peer:
    """Its own map of heads' outputs, or of their patterns, by position, asked only for the last position."""
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(GPT2, device=device, dtype=torch.float32)

    cells = pd.DataFrame([(layer, -1, head) for layer, head in SAMPLE], columns=["layer", "pos", "head"])
    function, hook = patching.get_act_patch_attn_head_out_by_pos, "hook_z"
    if of_patterns:
        function, hook = patching.get_act_patch_attn_head_pattern_by_pos, "hook_pattern"
        cells = cells[["layer", "head", "pos"]].rename(columns={"head": "head_index", "pos": "dest_pos"})
    patch = partial(function, index_axis_names=None, index_df=cells, reduce="none")

    def prepare(recipients: torch.Tensor, donors: torch.Tensor, odds: Any) -> Any:
        _, cache = bridge.run_with_cache(donors, names_filter=lambda name: name.endswith(hook))
        before = odds(bridge(recipients))
        return lambda: patch(bridge, recipients, cache, odds).values - before

    return prepare


@torch.no_grad()
def compare(peer: Peer, items: list[prompts.Item], log_odds: Any, device: str) -> Row:
    by_length: dict[int, list[Any]] = {}
    for item in items:
        for donor, recipient in (("source", "base"), ("base", "source")):
            answers = {each.name: each.tokens[0] for each in item.tokens[recipient].candidates}
            tokens = [item.tokens[name].prompt.tokens for name in (recipient, donor)]
            by_head = log_odds.sel(pair=item.pair.number, direction=f"{donor}_to_{recipient}", region="end").values
            row = *tokens, [answers[donor], answers[recipient]], [by_head[cell] for cell in SAMPLE]
            by_length.setdefault(len(tokens[0]), []).append(row)
    seconds = difference = 0.0
    for rows in by_length.values():
        recipients, donors, wanted, ours = (torch.tensor(column, device=device) for column in zip(*rows, strict=True))
        once, sweep = timed(partial(peer, recipients, donors, partial(_odds, wanted)))
        taken, theirs = timed(sweep)
        seconds, difference = seconds + once + taken * HEADS, max(difference, (theirs.T - ours).abs().max().item())
    return Row(seconds, f"{len(SAMPLE)} of {len(SAMPLE) * HEADS} heads", difference)


def _odds(answers: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    of_donor, of_recipient = logits[:, -1].gather(1, answers).T
    return of_donor - of_recipient


def measure(options: argparse.Namespace, scratch: Path) -> None:
    files, device = PAIRS.gather(BUILT_IN["ioi"]), devices.choose_device(options.device)
    design, checkpoint = PAIRS.parse(files, {}), Model.named(GPT2).checkpoint()
    backend = local.Local.load(checkpoint, device)
    engine, items = Engine(checkpoint, backend), prompts.build(design, design.side("development"), checkpoint)

    def tree() -> Any:
        scorer = saving_scorer(PAIRS, files, engine, options.batch_size, scratch)
        return maps.patch_map(design.without_tests(), scorer, Sweep(["end"], "head"))["log_odds"]

    row, log_odds = median(tree, engine)
    rows = {TREE: row}
    if not options.tree_only:
        rows["hand-batched nnsight"] = compare(with_nnsight(backend.model), items, log_odds, device)
        if importlib.util.find_spec("transformer_lens"):
            rows["TransformerLens"] = compare(with_transformer_lens(device), items, log_odds, device)
    print(f"The head map of {GPT2} on {len(items)} pairs, in both directions; {backend.hardware()}\n")
    show(rows)
