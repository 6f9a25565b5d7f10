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
        patch = query.patch
        foreign = patch is not None and patch.donor.prompt != query.prompt
        return (patch is not None, foreign, query.prompt.has_gap, foreign and bool(patch and patch.toward is None))

    queries = [query for job in jobs for query in job.queries]
    best = max(map(strength, queries))
    pool = [query for query in queries if strength(query) == best]
    rng = random.Random(seed)
    chosen = rng.choice(pool)
    if chosen.patch is None:
        return Job(tuple(rng.sample(pool, min(3, len(pool)))))
    prompts = (chosen.prompt, chosen.patch.donor.prompt)
    baselines = {query.prompt: query for query in queries if query.patch is None and query.prompt in prompts}
    return Job((*baselines.values(), chosen))


def difference(one: Score, other: Score) -> float:
    """The largest difference between two engines' log-probabilities, in nats."""
    first, second = ([*score.totals, *score.probes, *(score.top_logp or [])] for score in (one, other))
    return float(np.abs(np.subtract(first, second)).max(initial=0.0))
