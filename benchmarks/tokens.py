"""Time `ioi`'s map of GPT-2's blocks by token, beside TransformerLens's `get_act_patch_resid_pre`.

Both patch the source into the base. The peer takes all the prompts of one length as a batch. It is timed on one block,
since each of its patches is a whole forward, whatever the block. Its input to a block is our output of the one before.
"""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.design import BUILT_IN, TABLE
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.mapping import maps
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import TREE, Row, median, peak, saving_scorer, show, timed

GPT2, BLOCKS, SAMPLED = "openai-community/gpt2", 12, 8
CHOICES = {"direction": "source_to_base"}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday", "Today", "Yesterday", "Later"]


@torch.no_grad()
def _transformer_lens(items: list[prompts.Item], log_odds: Any, device: str) -> Row:
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(GPT2, device=device, dtype=torch.float32)
    by_length: dict[int, list[prompts.Item]] = {}
    for item in items:
        by_length.setdefault(len(item.tokens["base"].prompt.tokens), []).append(item)
    seconds = difference = 0.0
    for length, batch in by_length.items():
        bases, sources = (
            torch.tensor([item.tokens[name].prompt.tokens for item in batch], device=device)
            for name in ("base", "source")
        )
        answers = [[item.tokens["base"].answer(name)[0] for name in ("source", "base")] for item in batch]
        odds = partial(_odds, torch.tensor(answers, device=device))
        once, (_, cache) = timed(partial(bridge.run_with_cache, sources))
        cells = pd.DataFrame([(SAMPLED, position) for position in range(length)], columns=["layer", "pos"])
        patch = partial(patching.get_act_patch_resid_pre, index_axis_names=None, index_df=cells, reduce="none")
        taken, after = timed(partial(patch, bridge, bases, cache, odds))
        seconds += once + taken * BLOCKS
        theirs = (after.values - odds(bridge(bases)))[1:].T.cpu().numpy()  # without the BOS
        regions = [str(index) for index in range(1 - length, 0)]
        ours = log_odds.sel(pair=[item.pair.number for item in batch], region=regions, layer=SAMPLED - 1)
        difference = max(difference, abs(ours.squeeze("direction").values - theirs).max())
    return Row(seconds, f"1 of {BLOCKS} blocks", difference)


def _odds(answers: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    of_donor, of_recipient = logits[:, -1].gather(1, answers).T
    return of_donor - of_recipient


def tenfold(table: TextFile) -> TextFile:
    """Each pair ten times, after another opening word each time, so that no two copies share any work."""
    pairs = pd.read_csv(table.path, dtype=str)
    copies = [pairs.assign(**{name: f"{day} " + pairs[name] for name in ("family", "base", "source")}) for day in DAYS]
    return TextFile(table.path, pd.concat(copies).to_csv(index=False).encode())


def measure(options: argparse.Namespace, scratch: Path) -> None:
    files, device = PAIRS.gather(BUILT_IN["ioi"]), devices.choose_device(options.device)
    checkpoint = Model.named(GPT2).checkpoint()
    backend = local.Local.load(checkpoint, device)
    engine = Engine(checkpoint, backend)

    def tree(files: dict[str, TextFile]) -> Any:
        scorer = saving_scorer(PAIRS, files, engine, options.batch_size, scratch, CHOICES)
        return maps.patch_map(PAIRS.parse(files, CHOICES).without_tests(), scorer, Sweep(tokens=True))["log_odds"]

    row, log_odds = median(partial(tree, files), engine)
    if options.memory:
        before = peak()
        tree(files | {TABLE: tenfold(files[TABLE])})
        print(f"Ten times the pairs take the peak memory from {before:.2f} to {peak():.2f} GB.")
    rows = {TREE: row}
    if not options.tree_only and importlib.util.find_spec("transformer_lens"):
        design = PAIRS.parse(files, CHOICES)
        items = prompts.build(design, design.side("development"), checkpoint)
        rows["TransformerLens"] = _transformer_lens(items, log_odds, device)
    print(
        f"The block × token map of {GPT2} on {log_odds.sizes['pair']} pairs, in one direction; {backend.hardware()}\n"
    )
    show(rows)
