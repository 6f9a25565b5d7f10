"""Group pairs into jobs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial

from ..prompts import Item

# The most in one job. More tokens make larger products, which are faster, but attention grows as their square.
PROMPT_TOKENS = 256
PATCHED_TOKENS = 384


def reach_of(item: Item, regions: Sequence[str]) -> int:
    """How many tokens of a pair's two prompts, and of their answers, a patch at these regions can change."""
    reach = 0
    for tokens in item.tokens.values():
        reach += len(tokens.prompt.tokens) - tokens.first_site(regions)
        reach += sum(len(member) - 1 for member in tokens.every_member)  # an answer's last token is not fed in
    return reach


def in_jobs(items: list[Item], regions: Sequence[str]) -> list[list[Item]]:
    """Group similar pairs into jobs, each within `PROMPT_TOKENS` and `PATCHED_TOKENS` unless one pair exceeds them.

    Pairs are sorted by whether their answers are single tokens and then by length, since a forward pads its rows to
    the longest, and needs the softmax if any row does.
    """
    return _grouped(items, stem_of(items, regions), partial(reach_of, regions=regions))


def in_packed_jobs(items: list[Item], stem: int) -> list[list[Item]]:
    """Group pairs into packed jobs, which only `PROMPT_TOKENS` limits, since they have no padding."""
    return _grouped(items, stem, reach=lambda _: 0)


def _grouped(items: list[Item], stem: int, reach: Callable[[Item], int]) -> list[list[Item]]:
    jobs: list[list[Item]] = []
    prompt_tokens = patched_tokens = 0  # in the last job so far
    for item in sorted(items, key=lambda item: (item.has_one_token_answers, reach(item))):
        length = sum(len(tokens.prompt.tokens) - stem for tokens in item.tokens.values())
        if not jobs or prompt_tokens + length > PROMPT_TOKENS or patched_tokens + reach(item) > PATCHED_TOKENS:
            jobs.append([])
            prompt_tokens = patched_tokens = 0
        jobs[-1].append(item)
        prompt_tokens += length
        patched_tokens += reach(item)
    return jobs


def stem_of(items: list[Item], regions: Sequence[str]) -> int:
    """How many opening tokens all the prompts share, before their sites."""
    openings = []
    for item in items:
        for tokens in item.tokens.values():
            openings.append(tokens.prompt.tokens[: tokens.first_site([*filter(item.has_region, regions)])])
    return len(os.path.commonprefix(openings))  # noqa: RUF071
