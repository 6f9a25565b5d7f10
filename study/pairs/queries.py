"""Pairs as labelled queries, in jobs. A patch's labels say what it is: a `kind`, a `control`, or a `fitted_on`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from patchstudy.analysis.pairs.effects import CONDITIONS, DIRECTIONS
from patchstudy.traces.job.edits import Edit
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Odds, Read
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import Site

from ..measure import controls
from ..measure.cells import Cells, Labels
from ..measure.fitted import Fitted
from ..measure.sites import NamedSite
from .design import Design
from .prompts import Item, Tokens
from .table.rows import Pair

# In one job. More tokens make larger products, which are faster, but attention over the trunk grows as their square.
PROMPT_TOKENS, PATCHED_TOKENS = 256, 384


def labels_of(pair: Pair) -> Labels:
    return {"pair": pair.number, "family": pair.family}


def _roles(direction: str) -> list[str]:
    """The donor's condition, and the recipient's."""
    return direction.split("_to_")


def baselines(item: Item) -> Cells[Query]:
    return Cells(
        (labels_of(item.pair) | {"condition": condition}, Query(own.prompt, own.candidates))
        for condition, own in item.tokens.items()
    )


@dataclass(frozen=True)
class Patches:
    design: Design
    variants: Sequence[Labels]  # the patches to make at each site, in each direction
    fitted: Fitted | None = None
    turned: set[int] = field(default_factory=set)  # the pairs whose source has the first arbitrary answer

    def together(self, item: Item) -> Cells[Query]:
        """All the sites at once. After the first, a site's name joins its seed, so no two share a random direction."""
        return Cells(self._cells(item, [({}, self.design.sites)], only_odds=False))

    def one_by_one(self, item: Item, region: str, places: Cells[Site]) -> Cells[Query]:
        groups = [({"region": region} | where, [NamedSite(region, place)]) for where, place in places]
        return Cells(self._cells(item, groups, only_odds=item.has_one_token_answers))

    def _cells(
        self, item: Item, groups: Sequence[tuple[Labels, list[NamedSite]]], only_odds: bool
    ) -> Iterator[tuple[Labels, Query]]:
        for direction in DIRECTIONS:
            _, condition = _roles(direction)
            prompt, reads = item.tokens[condition].prompt, self._reads(item, condition, only_odds)
            yield labels_of(item.pair) | {"condition": condition}, Query(prompt, reads)
            named = self.design.study.seeds.random, item.pair.family, direction
            seeds = [controls.random_seed(*named), *(controls.random_seed(*named, site) for site in groups[0][1][1:])]
            for variant in self.variants:
                patch = labels_of(item.pair) | {"direction": direction} | variant
                for where, sites in groups:
                    edits = (self._edit(item, patch, site, seed) for site, seed in zip(sites, seeds, strict=True))
                    yield patch | where, Query(prompt, reads, tuple(edits))

    def _edit(self, item: Item, patch: Labels, site: NamedSite, seed: int) -> Edit:
        donor, own = (item.tokens[condition].span(site.region) for condition in _roles(patch["direction"]))
        kind = patch.get("kind") or patch.get("control", "cross")
        if not self.fitted:
            return controls.edit(kind, site.place, own, donor, seed)
        return self.fitted.edit(kind, site, item.pair.family, own, donor, seed, fitted_on=patch.get("fitted_on", ""))

    def _reads(self, item: Item, condition: str, only_odds: bool) -> tuple[Read, ...]:
        candidates = item.tokens[condition].candidates
        own, rival = sorted(candidates, key=lambda each: each.name != condition)
        reads = (Odds("own", own.tokens[0], rival.tokens[0]),) if only_odds else candidates
        if not self.fitted:
            return reads
        side = CONDITIONS.index(condition) ^ (item.pair.number in self.turned)
        return (*reads, Odds("arbitrary", self.fitted.arbitrary[side], self.fitted.arbitrary[1 - side]))


def margin(score: Score, condition: str) -> float:
    """The log odds of the prompt's own answer."""
    if "own" in score.probes:
        return score.probes["own"]
    own, rival = sorted(CONDITIONS, key=lambda each: each != condition)
    return score.totals[own] - score.totals[rival]


def log_odds(scores: Cells[Score]) -> Cells[float]:
    """What each patch adds to the log odds of the donor's answer."""
    unpatched = {(labels["pair"], labels["condition"]): score for labels, score in scores.having("condition")}

    def change(labels: Labels, after: Score) -> float:
        _, condition = _roles(labels["direction"])
        before = unpatched[labels["pair"], condition]
        if labels.get("control") == "arbitrary":
            return before.probes["arbitrary"] - after.probes["arbitrary"]
        return margin(before, condition) - margin(after, condition)

    return Cells((labels, change(labels, score)) for labels, score in scores.having("direction"))


def reach_of(item: Item, regions: Sequence[str]) -> int:
    """How many tokens of its two prompts, and of their answers, a patch can change."""

    def count(own: Tokens) -> int:
        start = min(own.sites[region] for region in regions)
        return len(own.prompt.tokens) - start + sum(len(each.tokens) - 1 for each in own.candidates)

    return sum(map(count, item.tokens.values()))


def in_jobs(items: list[Item], regions: Sequence[str], abreast: int = 1) -> list[list[Item]]:
    """Like with like, since a forward pads its rows to the longest, and needs the softmax if any row does."""
    jobs: list[list[Item]] = []
    stem, prompt_tokens, patched_tokens = stem_of(items, regions), PROMPT_TOKENS, 0
    for item in sorted(items, key=lambda item: (item.has_one_token_answers, reach_of(item, regions))):
        own = sum(len(each.prompt.tokens) - stem for each in item.tokens.values())
        reach = reach_of(item, regions) * abreast
        if prompt_tokens + own > PROMPT_TOKENS or patched_tokens + reach > PATCHED_TOKENS:
            jobs.append([])
            prompt_tokens = patched_tokens = 0
        jobs[-1].append(item)
        prompt_tokens, patched_tokens = prompt_tokens + own, patched_tokens + reach
    return jobs


def stem_of(items: list[Item], regions: Sequence[str]) -> int:
    """The tokens that all prompts share before their sites."""
    before = [own.prompt.tokens[: min(own.sites[r] for r in regions)] for item in items for own in item.tokens.values()]
    return len(os.path.commonprefix(before))  # noqa: RUF071
