"""Time V4's patching stage: the tree engine, the literal one, two peers, and the machine's floor."""

from __future__ import annotations

import argparse
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from patchstudy.analysis.v4.protocol import KINDS
from patchstudy.study.measure.cells import Cells
from patchstudy.study.measure.models import REHEARSAL, Model
from patchstudy.study.v4 import measure as v4
from patchstudy.study.v4 import prompts
from patchstudy.study.v4.design import Design
from patchstudy.study.v4.kind import V4
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine
from patchstudy.traces.job.queries import Job
from patchstudy.traces.job.sites import Site
from patchstudy.traces.models.checkpoint import Checkpoint

from . import floor, peers
from .timing import TREE, Row, median, saving_scorer, show, timed

# Gemma 3's shapes, which cost what the real weights do: blocks, width, MLP, heads, key-value heads, head width.
SHAPES = {"gemma-12b-shape": (48, 3840, 15360, 16, 8, 256), "gemma-27b-shape": (62, 5376, 21504, 32, 16, 128)}
LITERAL_CELLS = 4


def load(name: str, blocks: int | None, device: str, precision: str, scratch: Path) -> tuple[Checkpoint, local.Local]:
    if name not in SHAPES:
        checkpoint = Model.named(name).checkpoint()
        return checkpoint, local.Local.load(checkpoint, device, precision=precision)
    fields = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    shape = dict(zip(fields.split(), (blocks or SHAPES[name][0], *SHAPES[name][1:]), strict=True))
    config = transformers.Gemma3TextConfig(vocab_size=262_208, sliding_window=1024, **shape)
    config.save_pretrained(scratch)
    for path in REHEARSAL.glob("tokenizer*"):  # a token a word, much as Gemma's gives
        shutil.copy(path, scratch)
    checkpoint = Model.named(str(scratch)).checkpoint()
    if checkpoint.memory(precision) > (free := devices.free_memory(device)):
        sys.exit(
            f"{name} needs {checkpoint.memory(precision) / 1e9:.0f} GB, and {device} has {free / 1e9:.0f} free. "
            "Add --blocks N (with make test-gpu: BLOCKS=N)."
        )
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=precision)
    return checkpoint, local.Local(module, checkpoint)


def tree_stage(design: Design, engine: Engine, batch_size: int | None, scratch: Path) -> Any:
    """From text to contrasts, with every check and with each family saved."""
    return v4.exploration(design, saving_scorer(V4, V4.gather(), engine, batch_size, scratch))


def whole_process(name: str, device: str, scratch: Path) -> float:
    def run(*arguments: str) -> None:
        command = [Path(sys.executable).with_name("patchstudy"), *arguments, "--run", scratch / "run"]
        subprocess.run(command, check=True, capture_output=True)

    run("dev-gate", "--model", name, "--device", device)
    return timed(partial(run, "explore"))[0]


def measure(model: str, options: argparse.Namespace, scratch: Path) -> None:
    design, device = V4.built_in(), devices.choose_device(options.device)
    rows = {}
    if model not in SHAPES and not options.tree_only:
        rows["whole `explore` process"] = Row(whole_process(model, device, scratch), "all")
    checkpoint, backend = load(model, options.blocks, device, options.precision, scratch)
    engine, site = Engine(checkpoint, backend), design.study.site
    layer = site.block(checkpoint.blocks)
    families = prompts.build(design, design.development, checkpoint)

    def job_for(items: Cells[prompts.Item]) -> Job:
        places = Cells([({"layer": layer}, Site(layer, ()))])
        return Job(tuple(v4.queries(design, items, site.region, places, KINDS, True).values), items.values[0].stem)

    def totals(job: Job, method: str) -> list[list[float]]:
        return [list(score.totals.values()) for score in engine.score([job], method)[0]]

    rows[TREE], _ = median(partial(tree_stage, design, engine, options.batch_size, scratch), engine)
    usage = backend.hardware()

    def compare(name: str, sample: Cells[prompts.Item], scoring: Callable[[Any], Any]) -> None:
        job, cells = job_for(sample), sum(map(len, families))
        seconds, found = timed(partial(scoring, job))
        difference = np.abs(np.subtract(found, totals(job, "tree"))).max()
        rows[name] = Row(seconds * cells / len(sample), f"{len(sample)} of {cells} cells", difference)

    if not options.tree_only:
        spread = Cells(list(families[i])[i * len(families[i]) // LITERAL_CELLS] for i in range(LITERAL_CELLS))
        compare("literal", spread, partial(totals, method="literal"))
        forwards = {"hand-batched nnsight": peers.with_nnsight(backend.model, checkpoint, layer)}
        if importlib.util.find_spec("transformer_lens") and model not in SHAPES:
            forwards["TransformerLens"] = peers.with_transformer_lens(checkpoint, layer, device)
        for name, forward in forwards.items():
            compare(name, families[0], partial(peers.score, forward=forward))
    rows["floor"] = floor.row([job_for(family) for family in families], checkpoint, backend.module)
    print(f"V4's patching stage on {model}, {checkpoint.blocks} blocks, in {options.precision}; {usage}\n")
    show(rows)
