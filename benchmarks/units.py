"""Time the search for GPT-2's agreement neurons beside plain hooks, and measure what a large dictionary holds.

It takes every third pair. The hooks score the neurons in five steps, and run the same sets. They are timed a prompt at
a time, on a sample, and with the prompts of one length in batches.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
import transformers
import xarray as xr

from patchstudy import study
from patchstudy.analysis.pairs.circuits.graph import largest
from patchstudy.analysis.pairs.circuits.measures import RANKINGS, ranked
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.circuits import unit_finding
from patchstudy.study.pairs.circuits.units import is_aligned
from patchstudy.study.pairs.design import BUILT_IN, TABLE
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import peak, saving_scorer, timed
from .tokens import GPT2

STEPS, FEATURES, SAMPLE = 5, 65_536, 3


def _margins(model: Any, embedded: torch.Tensor, answers: torch.Tensor, change: Any) -> torch.Tensor:
    with ExitStack() as hooks:
        for layer, block in enumerate(model.transformer.h):
            hook = partial(lambda layer, _, inputs: (change(layer, inputs[0]),), layer)
            hooks.enter_context(block.mlp.c_proj.register_forward_pre_hook(hook))
        own, other = model(inputs_embeds=embedded, logits_to_keep=1).logits[:, -1].gather(1, answers).T
    return own - other


def _by_hooks(model: Any, items: list[prompts.Item], own: str, sets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For these pairs' prompts of one condition: the neurons' summed scores, and the margins as (prompt, set)."""
    sides = own, "source" if own == "base" else "base"
    answers = torch.tensor([[item.tokens[own].answer(name)[0] for name in sides] for item in items]).to(model.device)
    tokens = torch.tensor([[item.tokens[side].prompt.tokens for item in items] for side in sides]).to(model.device)
    ours, theirs = model.transformer.wte(tokens)

    def neurons(embedded: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        seen: list[torch.Tensor] = []
        return _margins(model, embedded, answers, lambda _, states: seen.append(states) or states), seen

    donor = neurons(theirs)[1]
    difference = torch.stack(neurons(ours)[1]) - torch.stack(donor)
    scores = 0
    for step in range(STEPS):
        margins, seen = neurons(torch.lerp(theirs, ours, step / STEPS).requires_grad_())
        scores += (torch.stack(torch.autograd.grad(margins.sum(), seen)) * difference).sum(dim=(1, 2)) / STEPS
    by_set = [
        _margins(model, ours, answers, lambda layer, states, kept=kept: states.where(kept[layer], donor[layer]))
        for kept in sets
    ]
    return scores.flatten(), torch.stack(by_set, dim=1)


def _plain(items: list[prompts.Item], found: xr.Dataset, device: str, seconds: float) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).to(device).requires_grad_(False)
    # Our own ranking, since rounding may order two neurons of almost equal score either way.
    ours = found["unit_score"].values
    sets = [largest(ranked(ours, ranking), size) for ranking in RANKINGS for size in found["size"].values]
    masks = torch.tensor(np.stack(sets)).view(len(sets), len(model.transformer.h), -1).to(device)
    by_length: dict[int, list[prompts.Item]] = {}
    for item in items:
        by_length.setdefault(item.tokens["base"].prompt.last, []).append(item)
    batches = [same[start : start + 32] for same in by_length.values() for start in range(0, len(same), 32)]

    def work(groups: list[list[prompts.Item]]) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
        return [[_by_hooks(model, group, own, masks) for group in groups] for own in ("base", "source")]

    batched, results = timed(partial(work, batches))
    scores = sum(each for side in results for each, _ in side).cpu().numpy() / (2 * len(items))
    margins = torch.stack([torch.cat([each for _, each in side]) for side in results]).cpu().numpy()
    curve = found["curve_margin"].sel(pair=[item.pair.number for batch in batches for item in batch])
    curve = curve.transpose("condition", "pair", "ranking", "size").values.reshape(margins.shape)
    error = max(abs(scores - ours).max(), abs(margins - curve).max())
    sample = items[:: len(items) // SAMPLE][:SAMPLE]
    singly = timed(partial(work, [[item] for item in sample]))[0] * len(items) / SAMPLE
    print(f"Plain hooks take {singly / seconds:.1f} times as long a prompt at a time (from {SAMPLE} pairs), and")
    print(f"{batched / seconds:.1f} times as long in batches. The largest difference is {error:.1e}.")


def _large_dictionary(folder: Path) -> float:
    """Save one that rebuilds any state from its first features, and give its size in GB."""
    rows = torch.cat([torch.eye(768), -torch.eye(768), torch.zeros(FEATURES - 1536, 768)])
    weights = {"W_enc": rows.T.contiguous(), "W_dec": rows, "b_enc": torch.zeros(FEATURES), "b_dec": torch.zeros(768)}
    config = {"architecture": "standard", "d_in": 768, "d_sae": FEATURES}
    folder.mkdir()
    (folder / "cfg.json").write_text(json.dumps(config | {"metadata": {"hook_name": "blocks.6.hook_resid_post"}}))
    safetensors.torch.save_file(weights, folder / "sae_weights.safetensors")
    return (folder / "sae_weights.safetensors").stat().st_size / 1e9


def _peak_of_a_search(run: Path, pairs: int, keys: dict[str, Any]) -> float:
    table = pd.read_csv(BUILT_IN["agreement"] / TABLE).head(pairs).assign(split="dev")
    study.find_circuit(study.dev_gate(run=run, model=GPT2, pairs=table.assign(family=range(pairs))), steps=1, **keys)
    return peak()


def _measure_memory(scratch: Path) -> None:
    """Each search, and the making of the dictionary, has a process to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        size = pool.submit(_large_dictionary, scratch / "large").result()
        features = {"of": "features", "dictionary": scratch / "large"}
        searches = [(4, {"of": "heads"}), (4, features), (16, features)]
        peaks = [
            pool.submit(_peak_of_a_search, scratch / f"peak-{n}", *each).result() for n, each in enumerate(searches)
        ]
    print(f"A search of heads peaks at {peaks[0]:.2f} GB. With {FEATURES:,} features, of {size:.2f} GB, it peaks at")
    print(f"{peaks[1]:.2f} GB, and at {peaks[2]:.2f} GB with four times the pairs.\n")


def measure(options: argparse.Namespace, scratch: Path) -> None:
    if options.memory:
        _measure_memory(scratch)
    files, device = PAIRS.gather(BUILT_IN["agreement"]), devices.choose_device(options.device)
    checkpoint, design = Model.named(GPT2).checkpoint(), PAIRS.parse(files, {})
    items = prompts.build(design, design.pairs, checkpoint)
    design = replace(
        design, pairs=[item.pair for item in items if item.pair.number % 3 == 0 and is_aligned(item, "end")]
    )  # as the hooks need
    scorer = saving_scorer(PAIRS, files, Engine(checkpoint, local.Local.load(checkpoint, device)), None, scratch)
    seconds, found = timed(partial(unit_finding.measure, design, scorer, study.Circuit(1, of="neurons")))
    print(f"Finding the neurons of {GPT2} on {found.sizes['pair']} pairs, in both directions, takes {seconds:.1f} s.")
    if not options.tree_only:
        _plain(prompts.build(design, design.side("development"), checkpoint), found, device, seconds)
