"""Hold the tree engine to the literal one.

In a tree the candidates share their prefix, so the causal-prefix assertion cannot fail, and an identity
patch cannot reveal a wrong mask. Re-scoring a few rows literally tests both.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from .job.prompts import Prompt
from .job.queries import Job, Query
from .job.reads import AnyOf, Read
from .job.scores import Score, Summary
from .job.sites import Site

MOVES = 1e-3  # nats: a patch that does less would pass the check even if it were ignored


class Scale(Enum):
    """How a difference between two scores is measured."""

    NATS = auto()  # as it is, for log-probabilities and the like
    RELATIVE = auto()  # as ‖a − b‖ / (1 + ‖b‖), for values whose size depends on the model


def sample(answers: dict[Query, Score], blocks: int, seed: int, least_move: float = MOVES) -> tuple[Job, bool]:
    """Choose queries to score again: a patched one with the baselines of its prompts, or else three unpatched ones.

    The patched one is drawn from those most likely to show a fault. The second result says whether it moves its score,
    by more than `least_move` nats.
    """
    baselines: dict[Prompt, Query] = {query.prompt: query for query in answers if not query.edits}

    def baseline_of(query: Query) -> Query | None:
        return query.unpatched if query.unpatched in answers else baselines.get(query.prompt)

    def moves(query: Query) -> bool:
        baseline = baseline_of(query)
        return query.can_move and baseline is not None and difference(answers[query], answers[baseline]) > least_move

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
        pool = [query for query in pool if answers[query].readings] or pool
        return Job(tuple(rng.sample(pool, min(3, len(pool))))), False
    if own := baseline_of(chosen):
        baselines[chosen.prompt] = own
    unpatched = [baselines[prompt] for prompt in dict.fromkeys(chosen.prompts) if prompt in baselines]
    return Job((*unpatched, chosen)), moves(chosen)


def thinned(query: Query, score: Score | None = None) -> Query:
    """The query with only two of each set's longer members, since the literal engine gives each a forward.

    They are the likeliest by `score`, or else the first, and a seeded one. Members of one token cost nothing, and stay.
    """

    def thin(read: Read) -> Read:
        if not isinstance(read, AnyOf) or len(read.longer) <= 2:
            return read
        longer = [candidate.tokens for candidate in read.longer]
        logp = dict(zip(read.members, score.members[read.name], strict=True)) if score else {}
        likeliest = max(longer, key=lambda member: logp.get(member, 0))
        drawn = random.Random(repr(query.prompt)).choice([member for member in longer if member != likeliest])
        return AnyOf(read.name, tuple(each for each in read.members if len(each) == 1 or each in (likeliest, drawn)))

    return replace(query, reads=tuple(map(thin, query.reads)))


def restricted(score: Score, query: Query, thin: Query) -> Score:
    """What a query's score says of its `thinned` form.

    A set's total loses the share of the members that were left out, and so keeps any error of its own.
    """
    candidates, members, leads = dict(score.candidates), dict(score.members), dict(score.leads)
    for whole, part in zip(query.reads, thin.reads, strict=True):
        if isinstance(whole, AnyOf) and isinstance(part, AnyOf):
            logp = dict(zip(whole.members, score.members[whole.name], strict=True))
            members[whole.name] = [logp[member] for member in part.members]
            log_share = np.logaddexp.reduce(members[whole.name]) - np.logaddexp.reduce(score.members[whole.name])
            candidates[whole.name] = [score.totals[whole.name] + float(log_share)]
            if leads:
                lead = dict(zip(whole.members, score.leads[whole.name], strict=True))
                leads[whole.name] = [lead[member] for member in part.members]
    return replace(score, candidates=candidates, members=members, leads=leads)


def difference(one: Score, other: Score) -> float:
    """The largest difference in the log-probabilities, entropies and KL that both scores have, in nats."""
    return largest_gap(Scale.NATS, one, other)


def has_values(score: Score, scale: Scale) -> bool:
    """Whether a score holds anything that is compared on this scale."""
    return any(getattr(score, name) for name in _FIELDS if scale in COMPARISONS[name])


def largest_gap(scale: Scale, one: Score, other: Score) -> float:
    """The largest difference between two scores, over all the fields that are compared on this scale."""
    gaps = [0.0]
    for name in _FIELDS:
        if compare := COMPARISONS[name].get(scale):
            gaps += compare(getattr(one, name), getattr(other, name))
    return float(np.abs(gaps).max())


def _candidate_gaps(one: dict[str, list[float]], other: dict[str, list[float]]) -> Iterator[float]:
    """In the total, and in each token, of every candidate that both have."""
    for name in one.keys() & other.keys():
        yield sum(one[name]) - sum(other[name])
        yield from (a - b for a, b in zip(one[name], other[name], strict=False))


def _named_gaps(one: dict[str, Any], other: dict[str, Any]) -> Iterator[float]:
    for name in one.keys() & other.keys():
        yield from (a - b for a, b in zip(np.ravel(one[name]), np.ravel(other[name]), strict=True))


def _likeliest_gaps(one: tuple[int, float, float] | None, other: tuple[int, float, float] | None) -> Iterator[float]:
    if one and other:
        (token, logp, lead), (other_token, other_logp, _) = one, other
        yield logp - other_logp
        if token != other_token:  # which only a tie excuses
            yield lead


def _lens_token_gaps(one: list[tuple[int, float, float]], other: list[tuple[int, float, float]]) -> Iterator[float]:
    for ours, theirs in zip(one, other, strict=False):
        yield from _likeliest_gaps(ours, theirs)


def _reading_gaps(one: list[list[list[float]]], other: list[list[list[float]]]) -> Iterator[float]:
    for ours, theirs in zip(one, other, strict=False):  # a prompt's other queries have none
        yield from (np.concatenate(ours) - np.concatenate(theirs)).tolist()


def _divergence_gaps(one: float | None, other: float | None) -> Iterator[float]:
    if one is not None and other is not None:
        yield one - other


def _measured_gaps(one: float | None, other: float | None) -> Iterator[float]:
    if one is not None and other is not None:
        yield _relative(one, other)


def _survey_gaps(one: list[list[float]], other: list[list[float]]) -> Iterator[float]:
    if one and other:
        yield from np.subtract(one, other).ravel().tolist()


def _distribution_gaps(one: Summary | None, other: Summary | None) -> Iterator[float]:
    if one and other:
        yield one.kl - other.kl
        yield from np.subtract(one.top_logp, other.top_logp)
        if one.top_tokens[0] != other.top_tokens[0]:  # which only a tie excuses
            yield one.top_logp[0] - one.top_logp[1]


def _logit_change_gaps(one: Summary | None, other: Summary | None) -> Iterator[float]:
    if one and other:
        yield _relative(one.logit_change, other.logit_change)


def _state_gaps(one: dict[Site, np.ndarray], other: dict[Site, np.ndarray]) -> Iterator[float]:
    for site, state in other.items():
        yield _relative(one[site], state)


def _norm_gaps(one: list[float], other: list[float]) -> Iterator[float]:
    for a, b in zip(one, other, strict=True):
        yield _relative(a, b)


def _relative(a: Any, b: Any) -> float:
    return float(np.linalg.norm(np.subtract(a, b)) / (1 + np.linalg.norm(b)))


# How each field of a Score is compared: on each scale, a function from its two values to their differences.
# Every field must have a row, or no comparison runs.
COMPARISONS: dict[str, dict[Scale, Callable[[Any, Any], Iterator[float]]]] = {
    "candidates": {Scale.NATS: _candidate_gaps},
    "members": {Scale.NATS: _named_gaps},
    "probes": {Scale.NATS: _named_gaps},
    "leads": {Scale.NATS: _named_gaps},
    "likeliest": {Scale.NATS: _likeliest_gaps},
    "divergence": {Scale.NATS: _divergence_gaps},
    "measured": {Scale.RELATIVE: _measured_gaps},
    "readings": {Scale.NATS: _reading_gaps},
    "lens_tokens": {Scale.NATS: _lens_token_gaps},
    "summary": {Scale.NATS: _distribution_gaps, Scale.RELATIVE: _logit_change_gaps},
    "states": {Scale.RELATIVE: _state_gaps},
    "survey": {Scale.NATS: _survey_gaps},
    "norms": {Scale.RELATIVE: _norm_gaps},
    "prefix_error": {},  # only the literal engine has it, and it has a check to itself
}
_FIELDS = [field.name for field in fields(Score)]
