"""Lengths past which a model lets the texts of one forward change each other's scores, though none attends to another.

A query that would pass one in a tree runs literally, where it has a forward to itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from ..errors import EngineError
from ..job.queries import Job, Query
from .plan import Plan, Step
from .prefixes import Tree
from .wire import Branching


@dataclass(frozen=True)
class Limits:
    longest: int | None = None  # positions. Past it, longrope takes other frequencies for the whole forward.
    widest: int | None = None  # tokens in one row of a forward, with those that it attends to

    @classmethod
    def of(cls, config: Any) -> Limits:
        """The limits of a model with this config."""
        ropes = getattr(config, "rope_parameters", None) or {}
        ropes = [rope for rope in (ropes, *ropes.values()) if isinstance(rope, dict)]  # or one for each type of block
        switches = [rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"]
        # Llama 4 sharpens attention from the `floor_scale`-th token of a forward, whatever that token's position.
        widest = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None
        return cls(longest=min(switches, default=None), widest=widest)

    @property
    def apply(self) -> bool:
        return bool(self.longest or self.widest)

    def fits_a_tree(self, query: Query) -> bool:
        """Whether a query stays within the limits, in a tree that holds nothing else."""
        if self.longest and any(end > self.longest for _, end in _lengths(query)):
            return False
        return not self.widest or _nodes(query) <= self.widest

    def require_one_rotation(self, query: Query) -> None:
        """Refuse a query whose prompt ends within longrope's short range, and whose candidates go past it."""
        for without, with_candidate in _lengths(query):
            if self.longest and without <= self.longest < with_candidate:
                raise EngineError(
                    f"A prompt of {without:,} tokens has an answer that runs past position {self.longest:,}, where "
                    "this model changes its position encoding (longrope). The answer would then change how its own "
                    "prompt is read. Make that prompt a little shorter or longer."
                )

    def is_too_wide(self, step: Step) -> bool:
        """Whether a tree's forward has too many tokens in a row."""
        context = cast("Branching", step.how)["context"]
        width = context.shape[1] + step.forward["inputs"]["input_ids"].shape[1]
        return self.widest is not None and width > self.widest

    def narrowed(self, job: Job, plan: Callable[[Job], Plan]) -> Iterator[tuple[Job, Plan]]:
        """Split a job until no part is too wide, and give each part with its plan. Each query must fit a tree."""
        planned = plan(job)
        if not any(map(self.is_too_wide, planned.steps)):
            yield job, planned
            return
        for part in _smaller(job):
            yield from self.narrowed(part, plan)


def _lengths(query: Query) -> Iterator[tuple[int, int]]:
    """How many positions each of a query's prompts takes: alone, and with the longest candidate."""
    longest = max((len(candidate.tokens) for candidate in query.candidates), default=0)
    for prompt in query.prompts:
        length = prompt.positions[-1] + 1
        yield length, length + longest


def _nodes(query: Query) -> int:
    """How many nodes a tree of this query alone has."""
    tree = Tree()
    tree.nodes_needed(query)
    for prompt in query.prompts:
        tree.path(prompt)
    return len(tree.tokens)


def _smaller(job: Job) -> list[Job]:
    """Narrower jobs with the same queries. A prompt's stay together if they can, so that their rounding cancels."""
    if job.patches_per_row > 1:
        return [replace(job, patches_per_row=1)]
    prompts = list(dict.fromkeys(query.prompt for query in job.queries))
    if len(prompts) > 1:
        first_half = set(prompts[: len(prompts) // 2])
        first = tuple(query for query in job.queries if query.prompt in first_half)
        second = tuple(query for query in job.queries if query.prompt not in first_half)
    else:
        middle = len(job.queries) // 2
        first, second = job.queries[:middle], job.queries[middle:]
    return [replace(job, queries=first), replace(job, queries=second)]
