"""Say how long a map will take, before it starts."""

from __future__ import annotations

import time
from collections.abc import Sequence

from patchstudy.traces.job.prompts import Prompt
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Odds

from .scorer import Scorer

LONG = 60  # seconds
_QUICK = 6e12  # operations, which a laptop takes less long over, so nothing is timed
_PROMPT_TOKENS = 16  # in each timed prompt


def announce(scorer: Scorer, sample: Sequence[Query], times: float, advice: str = "") -> None:
    """Note the expected time, if it is long, of a map that has so many `times` the patches of this sample.

    A server's time is mostly its queue's, and is not forecast.
    """
    if scorer.options.remote or not any(query.edits for query in sample):
        return
    tokens = times * (_patched_tokens(scorer, sample) + _head_in_tokens(scorer, sample))
    if 2 * tokens * scorer.checkpoint.parameters < _QUICK:
        return
    seconds = tokens * _seconds_per_token(scorer)
    if seconds >= LONG:
        about = "at least" if any(query.is_on_graph for query in sample) else "about"
        scorer.note(f"The whole map should take {about} {_in_words(seconds)} here. {advice}".strip())


def _patched_tokens(scorer: Scorer, queries: Sequence[Query]) -> float:
    """The tokens of these queries' patched forwards. Each counts by the share of the blocks that it passes."""
    tokens = 0.0
    for step in scorer.engine.plan(Job(tuple(queries), packed=True), scorer.method).steps:
        if any(tap["writes"] for tap in step.forward["taps"].values()):
            resumes = step.how["resumes"] if scorer.method == "tree" else None
            skipped = 0 if resumes is None else resumes + 1
            tokens += step.forward["inputs"]["input_ids"].numel() * (1 - skipped / scorer.checkpoint.blocks)
    return tokens


def _head_in_tokens(scorer: Scorer, queries: Sequence[Query]) -> float:
    """The output head's work for these patches, as so many tokens through the blocks. Odds need next to none."""
    checkpoint = scorer.checkpoint
    head = checkpoint.vocabulary * checkpoint.hidden_size
    readers = [query for query in queries if query.edits and not all(isinstance(read, Odds) for read in query.reads)]
    return len(readers) * head / (checkpoint.parameters - head)


def _seconds_per_token(scorer: Scorer) -> float:
    """Timed on as many arbitrary tokens as a pass has. The first of two runs warms the machine up."""
    count = scorer.engine.pass_tokens // _PROMPT_TOKENS
    prompts = [Prompt.of((first,) * _PROMPT_TOKENS) for first in range(1, count + 1)]
    job = Job(tuple(Query(prompt, (Odds("", 1, 2),)) for prompt in prompts))
    for _ in range(2):
        started = time.perf_counter()
        scorer.engine.score([job], scorer.method)
    return (time.perf_counter() - started) / (count * _PROMPT_TOKENS)


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
