"""Time a causal trace of GPT-2 on docs/facts.csv, beside the same through TransformerLens's hooks.

Each block's output is restored at each token, under the same noise in the subject's embeddings. The peer is timed on
one block, since each of its patches is a whole forward: once with each fact by itself, as Meng et al. (2022) run
them, and once with all the facts of one length as a batch.
"""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure.fits.means import Means
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import map_stages, prompts
from patchstudy.study.pairs.design import TABLE
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.pairs.passes import editor
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import TREE, Row, median, saving_scorer, show, timed

GPT2, BLOCKS, SAMPLED = "openai-community/gpt2", 12, 4
FACTS = Path(__file__).parents[1] / "docs" / "facts.csv"
TRACE = {"given": "noise:subject.all@embedding", "edit": "restore", "outcome": "probability"}
Fact = tuple[prompts.Item, torch.Tensor]  # with the noise that is added to its embeddings, as (token, unit)


def _with_noise(item: prompts.Item, noise: editor.Editor, width: int) -> Fact:
    [edit] = editor.passes_of(item, [noise]).recipients["base"].given
    added = np.zeros((len(item.tokens["base"].prompt.tokens), width), np.float32)
    added[list(edit.site.at)] = edit.change.dose * edit.change.direction.draw(edit.site.at, width)
    return item, torch.from_numpy(added)


@torch.no_grad()
def _transformer_lens(bridge: Any, batches: list[list[Fact]], effects: Any, device: str) -> Row:
    seconds = difference = 0.0
    for batch in batches:
        taken, theirs = _trace(bridge, batch, device)
        regions = [str(index) for index in range(-theirs.shape[1], 0)]
        ours = effects.sel(pair=[item.pair.number for item, _ in batch], region=regions, layer=SAMPLED)
        seconds += taken
        difference = max(difference, abs(ours.squeeze("direction").values - theirs).max())
    return Row(seconds, f"1 of {BLOCKS} blocks", difference)


def _trace(bridge: Any, batch: list[Fact], device: str) -> tuple[float, np.ndarray]:
    """The seconds for every block, and the sampled block's effects by fact and token."""
    name = f"blocks.{SAMPLED}.hook_resid_post"
    answers = [item.tokens["base"].answer("answer") for item, _ in batch]
    tokens = [item.tokens["base"].prompt.tokens + answer[:-1] for (item, _), answer in zip(batch, answers, strict=True)]
    tokens, targets = torch.tensor(tokens, device=device), torch.tensor(answers, device=device)
    noise = torch.stack([each for _, each in batch]).to(device)
    length = noise.shape[1]
    noise = torch.nn.functional.pad(noise, (0, 0, 0, tokens.shape[1] - length))

    def probability(*hooks: Any) -> torch.Tensor:
        logits = bridge.run_with_hooks(tokens, fwd_hooks=[("hook_embed", lambda states, hook: states + noise), *hooks])
        return logits[:, length - 1 :].softmax(-1).gather(2, targets[..., None]).prod(1)[:, 0]

    def restore(states: torch.Tensor, hook: Any, at: int) -> torch.Tensor:
        states[:, at] = cache[name][:, at]
        return states

    once, ((_, cache), before) = timed(lambda: (bridge.run_with_cache(tokens, names_filter=name), probability()))
    taken, after = timed(lambda: [probability((name, partial(restore, at=at))) for at in range(1, length)])
    return once + taken * BLOCKS, (torch.stack(after) - before).T.cpu().numpy()


def measure(options: argparse.Namespace, scratch: Path) -> None:
    files, device = PAIRS.gather(given={TABLE: FACTS}), devices.choose_device(options.device)
    design, checkpoint = PAIRS.parse(files, {}).with_flags(TRACE), Model.named(GPT2).checkpoint()
    backend = local.Local.load(checkpoint, device)
    engine, stage = Engine(checkpoint, backend), map_stages.stage(design, Sweep(tokens=True))

    def tree() -> Any:
        scorer = saving_scorer(PAIRS, files, engine, options.batch_size, scratch)
        fits = {key: fit.measure(design, scorer) for key, fit in stage.fits.items()}
        return stage.measure(design, scorer, fits=fits)["probability"], fits["given_means"]

    row, (effects, means) = median(tree, engine)
    rows = {TREE: row}
    if not options.tree_only and importlib.util.find_spec("transformer_lens"):
        from transformer_lens.model_bridge import TransformerBridge

        bridge = TransformerBridge.boot_transformers(GPT2, device=device, dtype=torch.float32)
        noise = editor.Editor(design, design.only_patch.given[0], Means(means))
        by_length: dict[tuple[int, int], list[Fact]] = {}
        for item in prompts.build(design, design.side("development"), checkpoint):
            lengths = len(item.tokens["base"].prompt.tokens), len(item.tokens["base"].answer("answer"))
            by_length.setdefault(lengths, []).append(_with_noise(item, noise, checkpoint.hidden_size))
        singly = [[fact] for batch in by_length.values() for fact in batch]
        rows["TransformerLens, a fact at a time"] = _transformer_lens(bridge, singly, effects, device)
        rows["TransformerLens, batched"] = _transformer_lens(bridge, list(by_length.values()), effects, device)
    print(f"The causal trace of {GPT2} on {effects.sizes['pair']} facts, in probability; {backend.hardware()}\n")
    show(rows)
