"""Time a DAS map of Pythia-70M beside CausalGym's recipe run one site at a time, by pyvene or else by plain hooks.

The recipe runs both prompts whole for each batch, with the weights frozen. It is timed on one site of each block.
It fits only toward the real answers, while the tree also fits toward arbitrary ones and scores three controls.
"""

from __future__ import annotations

import argparse
import importlib.util
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from patchstudy.analysis.spec.sites import Sweep
from patchstudy.study.measure.models import Model
from patchstudy.study.pairs import prompts
from patchstudy.study.pairs.design import BUILT_IN, TABLE, Design, regions_of
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.traces import devices
from patchstudy.traces.backends import local
from patchstudy.traces.engine import Engine

from .timing import TREE, Row, median, saving_scorer, show, timed

PYTHIA, STEPS, BATCH = "EleutherAI/pythia-70m", 100, 4
# Takes the recipients' and the donors' inputs and sites. Gives the patched logits.
Patched = Callable[[dict[str, Any], dict[str, Any], list[int], list[int]], torch.Tensor]


def _by_pyvene(module: Any, layer: int) -> tuple[Patched, Any]:
    import pyvene

    site = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
    config = pyvene.IntervenableConfig([site], pyvene.LowRankRotatedSpaceIntervention)
    wrapped = pyvene.IntervenableModel(config, module)
    wrapped.set_device(module.device)

    def patched(recipient: dict[str, Any], donor: dict[str, Any], at: list[int], source: list[int]) -> torch.Tensor:
        places = [[[index] for index in source]], [[[index] for index in at]]
        return wrapped(recipient, [donor], {"sources->base": places})[1].logits

    return patched, wrapped.get_trainable_parameters()


def _by_hooks(module: Any, layer: int) -> tuple[Patched, Any]:
    direction = torch.nn.functional.normalize(torch.randn(module.config.hidden_size), dim=0)
    direction, block = direction.to(module.device).requires_grad_(), module.gpt_neox.layers[layer]

    def patched(recipient: dict[str, Any], donor: dict[str, Any], at: list[int], source: list[int]) -> torch.Tensor:
        rows, states, unit = range(len(at)), [], direction / direction.norm()

        def swap(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            change = torch.zeros_like(output)
            change[rows, at] = ((states[0] - output[rows, at]) @ unit)[:, None] * unit
            return output + change

        with block.register_forward_hook(lambda _module, _inputs, output: states.append(output[rows, source])):
            module(**donor)
        with block.register_forward_hook(swap):
            return module(**recipient).logits

    return patched, [direction]


def _logits(patched: Patched, batch: list[prompts.Item], region: str, device: str) -> tuple[torch.Tensor, ...]:
    """The patched logits at each base's last token; and the ids of the source's answer and the base's."""
    bases = [item.tokens["base"] for item in batch]
    sources = [item.tokens["source"] for item in batch]

    def inputs(side: list[prompts.Tokens]) -> dict[str, Any]:
        rows = [torch.tensor(tokens.prompt.tokens, device=device) for tokens in side]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        return {"input_ids": pad(rows), "attention_mask": pad([*map(torch.ones_like, rows)])}

    base_sites = [base.stops[region] for base in bases]
    source_sites = [source.stops[region] for source in sources]
    logits = patched(inputs(bases), inputs(sources), base_sites, source_sites)
    answers = [[base.answer(name)[0] for name in ("source", "base")] for base in bases]
    return logits[range(len(batch)), [base.prompt.last for base in bases]], torch.tensor(answers, device=device)


def _one_site(peer: Any, module: Any, train: list[Any], scored: list[Any], region: str, layer: int) -> None:
    """Train a direction at one site by the recipe, and then score with it."""
    patched, parameters = peer(module, layer)
    device = module.device
    adam = torch.optim.Adam(parameters, 5e-3)
    schedule = transformers.get_linear_schedule_with_warmup(adam, STEPS // 10, STEPS)
    for batch in np.random.default_rng(0).choice(len(train), (STEPS, BATCH)):
        logits, answers = _logits(patched, [train[index] for index in batch], region, device)
        adam.zero_grad()
        torch.nn.functional.cross_entropy(logits, answers[:, 0]).backward()
        adam.step()
        schedule.step()
    with torch.no_grad():
        for start in range(0, len(scored), BATCH):
            _logits(patched, scored[start : start + BATCH], region, device)


def measure(options: argparse.Namespace, scratch: Path) -> None:
    """On `--pairs`, or else on the built-in `agreement`, which has no training split and so is cross-fitted."""
    files = PAIRS.gather(given={TABLE: options.pairs}) if options.pairs else PAIRS.gather(BUILT_IN["agreement"])
    design: Design = PAIRS.parse(files, {}).without_tests().with_flags({"subspace": "das"})
    device, checkpoint = devices.choose_device(options.device), Model.named(PYTHIA).checkpoint()
    backend = local.Local.load(checkpoint, device)
    regions = [name for name in regions_of(design.pairs) if not options.pairs or name not in ("span0", "end")]
    assert PAIRS.gated
    engine, stage = Engine(checkpoint, backend), PAIRS.gated.map(design, Sweep(regions))

    def tree() -> Any:
        scorer = saving_scorer(PAIRS, files, engine, options.batch_size, scratch)
        return stage.measure(design, scorer, fits={"subspace": stage.fits["subspace"].measure(design, scorer)})

    row, found = median(tree, engine)
    rows, peak = {TREE: row}, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    sites, folds = len(regions) * checkpoint.blocks, len({*found["fold"].values})
    if not options.tree_only:
        name, peer = ("pyvene", _by_pyvene) if importlib.util.find_spec("pyvene") else ("plain hooks", _by_hooks)
        scored = prompts.build(design, design.side("development"), checkpoint)
        train = prompts.build(design, design.side("train"), checkpoint) or scored
        module = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32).to(device)
        one_site = partial(_one_site, peer, module.requires_grad_(False), train, scored[::folds])
        sample = [(regions[layer % len(regions)], layer) for layer in range(checkpoint.blocks)]
        seconds = sum(timed(partial(one_site, *site))[0] for site in sample) * folds * len(regions)
        rows[f"one site at a time, by {name}"] = Row(seconds, f"{len(sample)} of {sites} sites")
    overall = found["effect_mean"].sel(estimate="cross", contrast="overall").max("region").mean().item()
    memory = f", in {peak:.2f} GB at most" if options.das else ""  # else the peak may be an earlier benchmark's
    print(f"A DAS map of {sites} sites on {PYTHIA}{memory}; {backend.hardware()}")
    print(f"The best region of each block gives {overall:.2f} nats on average.\n")
    show(rows)
