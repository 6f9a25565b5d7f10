"""Pairs as a fit takes them, and their unpatched states."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Capture
from patchstudy.traces.job.sites import Site

from ..cells import Cells, Labels
from ..scorer import Scorer

_JOB_TOKENS = 256
Answers = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Oriented:
    """A pair of prompts, or a prompt with no source. A direction leads from the first to the second."""

    labels: Labels  # with its family
    construction: str
    conditions: tuple[str, ...]
    spans: dict[str, tuple[Span, ...]]  # by region
    answers: Answers = ()


def states(
    scorer: Scorer, pairs: Sequence[Oriented], sites: Sequence[NamedSite], title: str
) -> Iterator[tuple[Oriented, dict[NamedSite, np.ndarray]]]:
    """Each pair's unpatched states, as (prompt, unit), at those of the sites whose regions it has.

    Where a site has several tokens, it is their mean.
    """
    for pair, by_site in token_states(scorer, pairs, sites, title):
        yield pair, {site: over_tokens(by_prompt) for site, by_prompt in by_site.items()}


def over_tokens(by_prompt: list[np.ndarray]) -> np.ndarray:
    """Each prompt's mean state over the site's tokens, as (prompt, unit)."""
    return np.stack([by_token.mean(axis=0) for by_token in by_prompt])


def token_states(
    scorer: Scorer, pairs: Sequence[Oriented], sites: Sequence[NamedSite], title: str
) -> Iterator[tuple[Oriented, dict[NamedSite, list[np.ndarray]]]]:
    """As `states`, with an array of (token, unit) for each prompt."""
    regions = {site.region for site in sites}
    pairs = [pair for pair in pairs if regions & pair.spans.keys()]
    spans: list[Span] = []
    for pair in pairs:
        for region in regions & pair.spans.keys():
            spans += pair.spans[region]
    stem = len(os.path.commonprefix([span.prompt.tokens[: span.at[0]] for span in spans]))  # noqa: RUF071
    longest = max(len(span.prompt.tokens) - stem for span in spans)
    pairs_per_job = max(1, _JOB_TOKENS // (2 * longest))
    jobs = [pairs[start : start + pairs_per_job] for start in range(0, len(pairs), pairs_per_job)]

    def in_prompt(pair: Oriented, side: int) -> dict[NamedSite, Site]:
        present = [site for site in sites if site.region in pair.spans]
        return {site: replace(site.place, at=pair.spans[site.region][side].at) for site in present}

    def queries(job: Sequence[Oriented]) -> Cells[Query]:
        cells = []
        for pair in job:
            for side, span in enumerate(next(iter(pair.spans.values()))):
                captures = tuple(map(Capture, in_prompt(pair, side).values()))
                cells.append((pair.labels | {"side": side}, Query(span.prompt, captures)))
        return Cells(cells)

    for scores, job in zip(scorer.stream(map(queries, jobs), len(jobs), title, stem), jobs, strict=True):
        in_order = iter(scores.values)
        for pair in job:
            found: dict[NamedSite, list[np.ndarray]] = {}
            for side in range(len(pair.conditions)):
                score = next(in_order)
                for site, captured in in_prompt(pair, side).items():
                    found.setdefault(site, []).append(score.states[captured])
            yield pair, found
