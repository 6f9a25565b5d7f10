"""The patching stage as an expert would batch it by hand, in nnsight and in TransformerLens.

Both run whole sequences in batches, resume patched passes at the site, reuse the baselines' states as
donors, and apply the output head only where the answers are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from patchstudy.traces.job.edits import Change, NormMatched, RandomDirection, Swap, Toward
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job
from patchstudy.traces.models.checkpoint import Checkpoint

BATCH = 32
# (inputs, residual to resume from or None, first position read) -> (logits from there on, residual at the site's block)
Forward = Callable[[dict[str, torch.Tensor], torch.Tensor | None, int], tuple[torch.Tensor, torch.Tensor]]


def with_nnsight(model: Any, checkpoint: Checkpoint, layer: int) -> Forward:
    blocks, head = (model.get(checkpoint.layout[name]) for name in ("blocks", "head"))

    def forward(inputs: dict[str, torch.Tensor], residual: torch.Tensor | None, start: int) -> Any:
        kept = []
        with model.trace(**inputs, use_cache=False):
            if residual is None:
                kept.append(blocks[layer].output.clone())
            else:
                for block in blocks[: layer + 1]:
                    block.skip(residual)
                kept.append(residual)
            head.input = head.input[:, start:]
            kept.append(model.output.logits)
        return kept[1], kept[0]

    return forward


def with_transformer_lens(checkpoint: Checkpoint, layer: int, device: str) -> Forward:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(checkpoint.source.location, device=device, dtype=torch.float32)
    site = f"blocks.{layer}.hook_out"

    def forward(inputs: dict[str, torch.Tensor], residual: torch.Tensor | None, start: int) -> Any:
        rest = {name: inputs[name].to(device) for name in ("attention_mask", "position_ids")}
        with bridge.unembed.register_forward_pre_hook(lambda _, hidden: (hidden[0][:, start:],)):
            if residual is not None:
                return bridge(residual, start_at_layer=layer + 1, **rest), residual
            logits, cache = bridge.run_with_cache(inputs["input_ids"].to(device), names_filter=site, **rest)
        return logits, cache[site]

    return forward


@torch.no_grad()
def score(job: Job, forward: Forward) -> list[list[float]]:
    """Each query's candidates' log-probabilities."""
    rows = [(query, candidate.tokens) for query in job.queries for candidate in query.candidates]
    longest = max(len(query.prompt.tokens) + len(tokens) for query, tokens in rows)
    start = min(len(query.prompt.tokens) for query in job.queries) - 1
    residuals: dict[Prompt, torch.Tensor] = {}
    states: dict[Prompt, torch.Tensor] = {}  # by the prefix that ends at the site
    found = {}

    def run(prompts: Sequence[Prompt], resume: Sequence[torch.Tensor] = ()) -> Any:
        def pad(values: list[tuple[int, ...]]) -> torch.Tensor:
            return torch.tensor([row + (0,) * (longest - len(row)) for row in values])

        columns = [p.tokens for p in prompts], [p.positions for p in prompts], [(1,) * len(p.tokens) for p in prompts]
        inputs = dict(zip(("input_ids", "position_ids", "attention_mask"), map(pad, columns), strict=True))
        return forward(inputs, torch.stack(list(resume)) if resume else None, start)

    def prefix(span: Span) -> Prompt:
        return Prompt(span.prompt.tokens[: span.at[0] + 1], span.prompt.positions[: span.at[0] + 1])

    def new_state(change: Change, recipient: torch.Tensor) -> torch.Tensor:
        match change:
            case Swap(donor):
                return states[prefix(donor)]
            case NormMatched(matched, Toward(other)):
                direction = states[prefix(other)] - recipient
            case NormMatched(matched, RandomDirection() as random):
                direction = torch.from_numpy(random.draw(len(recipient))).to(recipient)
            case _:
                raise ValueError(f"V4 has no such patch: {change}")
        return recipient + (new_state(matched, recipient) - recipient).norm() * direction / direction.norm()

    def patched(query: Any, whole: Prompt) -> torch.Tensor:
        [edit] = query.edits
        residual = residuals[whole].clone()
        residual[edit.site.at[0]] = new_state(edit.change, residual[edit.site.at[0]])
        return residual

    spans = [span for query in job.queries for edit in query.edits for span in edit.sources]
    for is_patched in (False, True):
        chosen = [row for row in rows if bool(row[0].edits) == is_patched]
        for batch in (chosen[at : at + BATCH] for at in range(0, len(chosen), BATCH)):
            wholes = [query.prompt.followed_by(tokens) for query, tokens in batch]
            resume = [patched(query, whole) for (query, _), whole in zip(batch, wholes, strict=True) if is_patched]
            logits, residual = run(wholes, resume)
            for (query, tokens), whole, row, state in zip(batch, wholes, logits, residual, strict=True):
                logp = row[len(query.prompt.tokens) - 1 - start :][: len(tokens)].log_softmax(-1)
                found[query, tokens] = logp[range(len(tokens)), tokens].sum().item()
                if not is_patched:
                    residuals[whole] = state
                    states |= {prefix(span): state[span.at[0]] for span in spans if span.prompt == query.prompt}
        if lexical := [*{prefix(span) for span in spans} - set(states)]:
            states |= {p: state[len(p.tokens) - 1] for p, state in zip(lexical, run(lexical)[1], strict=True)}
    return [[found[query, each.tokens] for each in query.candidates] for query in job.queries]
