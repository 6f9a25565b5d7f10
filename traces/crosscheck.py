"""Hold the tree engine to the literal one.

In a tree the candidates share their prefix, so the causal-prefix assertion cannot fail, and an identity
patch cannot reveal a wrong mask. Re-scoring a few rows literally tests both.
"""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from .job.prompts import Prompt
from .job.queries import Job, Query
from .job.scores import Score

MOVES = 1e-3  # nats: a patch that does less would pass the check even if it were ignored


def sample(answers: dict[Query, Score], blocks: int, seed: int) -> tuple[Job, bool]:
    """Choose queries to score again: a patched one with the baselines of its prompts, or else three unpatched ones.

    The patched one is drawn from those most likely to show a fault. The second result says whether it moves its score.
    """
    baselines: dict[Prompt, Query] = {query.prompt: query for query in answers if not query.edits}

    def moves(query: Query) -> bool:
        baseline = baselines.get(query.prompt)
        return query.can_move and baseline is not None and difference(answers[query], answers[baseline]) > MOVES

    def strength(query: Query) -> tuple[bool, ...]:
        """What makes a query a good test, with the most important first."""
        has_blocks_after = any(edit.site.layer < blocks - 1 for edit in query.edits)
        is_no_control = any(not edit.change.is_control for edit in query.edits)
        return bool(query.edits), moves(query), query.can_move, has_blocks_after, query.prompt.has_gap, is_no_control

    strengths = {query: strength(query) for query in answers}
    best = max(strengths.values())
    pool = [query for query in answers if strengths[query] == best]
    rng = random.Random(seed)
    chosen = rng.choice(pool)
    if not chosen.edits:
        return Job(tuple(rng.sample(pool, min(3, len(pool))))), False
    prompts = [chosen.prompt, *(span.prompt for edit in chosen.edits for span in edit.sources)]
    unpatched = [baselines[prompt] for prompt in dict.fromkeys(prompts) if prompt in baselines]
    return Job((*unpatched, chosen)), moves(chosen)


def difference(one: Score, other: Score) -> float:
    """The largest difference in the log-probabilities, entropies and KL that both scores have, in nats."""
    gaps = [0.0]
    for first, second in ((one.totals, other.totals), (one.probes, other.probes)):
        gaps += [first[name] - second[name] for name in first.keys() & second.keys()]
    for name in one.candidates.keys() & other.candidates.keys():
        gaps += [a - b for a, b in zip(one.candidates[name], other.candidates[name], strict=False)]
    if one.survey and other.survey:
        gaps += np.subtract(one.survey, other.survey).ravel().tolist()
    if (a := one.summary) and (b := other.summary):
        gaps += [a.kl - b.kl, *np.subtract(a.top_logp, b.top_logp)]
        if a.top_tokens[0] != b.top_tokens[0]:  # which only a tie excuses
            gaps.append(a.top_logp[0] - a.top_logp[1])
    return float(np.abs(gaps).max())


def relative_difference(one: Score, other: Score) -> float:
    """The same for norms, states and logit changes, whose scale is the model's own: ‖a − b‖ / (1 + ‖b‖)."""
    pairs: list[tuple[Any, Any]] = [*zip(one.norms, other.norms, strict=True)]
    pairs += [(one.states[site], state) for site, state in other.states.items()]
    if one.summary and other.summary:
        pairs.append((one.summary.logit_change, other.summary.logit_change))
    return max((float(np.linalg.norm(np.subtract(a, b)) / (1 + np.linalg.norm(b))) for a, b in pairs), default=0.0)
