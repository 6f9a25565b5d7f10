"""Time `ioi`'s map of GPT-2's 144 attention patterns, beside TransformerLens's, and the maps of its three reads."""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import map_stages, prompts
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .heads import GPT2, compare, with_transformer_lens
from .timing import TREE, median, saving_scorer, show

READS = [{"read": "attention", "keys": "repeated"}, {"read": "lens"}, {"read": "direct"}]


def measure(options: argparse.Namespace, scratch: Path) -> None:
    files, device = PAIRS.gather(BUILT_IN["ioi"]), devices.choose_device(options.device)
    design, checkpoint = PAIRS.parse(files, {}).without_tests(), Model.named(GPT2).checkpoint()
    backend = local.Local.load(checkpoint, device)
    engine, items = Engine(checkpoint, backend), prompts.build(design, design.side("development"), checkpoint)

    def tree(flags: dict[str, str], component: str) -> Any:
        asked = design.with_flags(flags)
        stage = map_stages.stage(asked, Sweep(["end"], component))
        return stage.measure(asked, saving_scorer(PAIRS, files, engine, options.batch_size, scratch))

    row, patterns = median(partial(tree, {}, "pattern"), engine)
    rows = {TREE: row}
    if not options.tree_only and importlib.util.find_spec("transformer_lens"):
        peer = with_transformer_lens(device, of_patterns=True)
        rows["TransformerLens"] = compare(peer, items, patterns["log_odds"], device)
    for flags in READS:
        rows[f"our map by --read {flags['read']}"], _ = median(partial(tree, flags, "residual"), engine)
    print(f"The pattern map of {GPT2} on {len(items)} pairs, in both directions; {backend.hardware()}\n")
    show(rows)
