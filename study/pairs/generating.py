"""The greedy continuation of each patched prompt, a token at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs.effects import KINDS
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Likeliest

from ..errors import Refusal
from ..measure.cells import Cells, Labels
from ..measure.scorer import Scorer
from .datasets import patch_grid
from .passes.jobs import in_jobs, stem_of
from .passes.queries import Patches
from .prompts import Item

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_room(test: Patch, items: list[Item], checkpoint: Checkpoint) -> None:
    """Refuse a continuation that would run past the model's positions."""
    longest = max(len(tokens.prompt.tokens) for item in items for tokens in item.tokens.values())
    if test.generate and checkpoint.context and longest + test.generate > checkpoint.context:
        raise Refusal(
            f"The longest prompt has {longest:,} tokens, and {checkpoint.source.location} has {checkpoint.context:,} "
            "positions. Generate fewer tokens."
        )


def generated(patches: Patches, scorer: Scorer, items: list[Item]) -> xr.DataArray:
    """The text that follows each kind of patch, up to any token that ends a text. The identity's is the baseline's."""
    test, tokenizer = patches.test, scorer.checkpoint.tokenizer
    regions = [*test.regions, *test.given_regions]
    jobs = in_jobs(items, test.regions)
    tokens = patch_grid(patches.design, test, items, kind=KINDS, step=range(test.generate))

    def so_far(labels: Labels, step: int) -> tuple[int, ...]:
        at = tuple(places[labels[dim]] for dim, places in tokens.places.items() if dim != "step")
        return tuple(tokens.data[at][:step].astype(int).tolist())

    def queries(item: Item, step: int) -> Iterator[tuple[Labels, Query]]:
        for labels, query in patches.together(item).having("kind"):
            unpatched = Query(query.prompt.followed_by(so_far(labels, step)), (Likeliest(),))
            if labels["kind"] == "identity":
                yield labels | {"step": step}, unpatched
            else:
                yield labels | {"step": step}, Query(unpatched.prompt, unpatched.reads, query.edits)
                yield {"family": labels["family"]}, unpatched  # by which the cross-check finds a patch that moves

    for step in range(test.generate):
        groups = (Cells(cell for item in job for cell in queries(item, step)) for job in jobs)
        title = f"Generating token {step + 1} of {test.generate}"
        for scores in scorer.stream(groups, len(jobs), title, stem_of(items, regions), packed=True):
            tokens.fill(scores.having("step").map(lambda score: score.likeliest and score.likeliest[0]))

    def text(ids: np.ndarray) -> str:
        kept = [int(token) for token in ids if not np.isnan(token)]  # a control that could not be made has none
        if tokenizer.eos_token_id in kept:
            kept = kept[: kept.index(tokenizer.eos_token_id) + 1]
        # After another token, since some tokenizers drop a text's opening space.
        opening = tokenizer.encode(".", add_special_tokens=False)
        return tokenizer.decode([*opening, *kept]).removeprefix(tokenizer.decode(opening)).replace("\0", "")

    cells = tokens.array("").isel(step=0, drop=True)
    texts = np.array([text(ids) for ids in tokens.data.reshape(-1, test.generate)], object)
    return labelled(cells.copy(data=texts.reshape(cells.shape)), "the greedy continuation")
