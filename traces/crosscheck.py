"""Hold the tree engine to the literal one.

In a tree the candidates share their prefix, so the causal-prefix assertion cannot fail, and an identity
patch cannot reveal a wrong mask. Re-scoring a few rows literally tests both.
"""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from .job import Job, Query, Score


def sample(jobs: Sequence[Job], seed: int) -> Job:
    """A patched row with its recipient's and its donor's baselines, or else three unpatched rows.

    Where the jobs have them, the patch comes from another prompt and goes into one with a gap.
    """

    def strength(query: Query) -> tuple[bool, ...]:
        foreign = [edit for edit in query.edits if edit.donor.prompt != query.prompt]
        return bool(query.edits), bool(foreign), query.prompt.has_gap, any(edit.toward is None for edit in foreign)

    queries = [query for job in jobs for query in job.queries]
    best = max(map(strength, queries))
    pool = [query for query in queries if strength(query) == best]
    rng = random.Random(seed)
    chosen = rng.choice(pool)
    if not chosen.edits:
        return Job(tuple(rng.sample(pool, min(3, len(pool)))))
    prompts = (chosen.prompt, *(edit.donor.prompt for edit in chosen.edits))
    baselines = {query.prompt: query for query in queries if not query.edits and query.prompt in prompts}
    return Job((*baselines.values(), chosen))


def difference(one: Score, other: Score) -> float:
    """The largest difference between two scores' log-probabilities, in nats."""
    first, second = (
        [*score.totals.values(), *score.probes.values(), *(score.summary.top_logp if score.summary else [])]
        for score in (one, other)
    )
    return float(np.abs(np.subtract(first, second)).max(initial=0.0))
