"""What to ask the model about each pair, how to group that into jobs, and how to read the scores that come back.

Every query is labelled with its pair. An unpatched one also has its `condition`. A patched one has its `direction`, any
`dose`, and one label that says which patch it is: a `kind`, a subspace's `control`, or what one was `fitted_on`.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from patchstudy.analysis.pairs.effects import CONDITIONS, ROLES
from patchstudy.analysis.pairs.outcomes import Outcome
from patchstudy.analysis.spec import edits
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.edits import Change, Edit, Replace, Steer, Swap, Zero
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Odds, Probe, Read
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.screening import Screen

from ..measure import controls
from ..measure.cells import Cells, Labels
from ..measure.fits.fitted import Subspaces
from ..measure.fits.means import Means
from .design import Design
from .prompts import Item
from .table.rows import Pair

# The most in one job. More tokens make larger products, which are faster, but attention grows as their square.
PROMPT_TOKENS = 256
PATCHED_TOKENS = 384

# The names of the `Odds` reads: of the recipient's answer against the donor's, and of the two arbitrary answers.
_ANSWER_ODDS = "own"
_ARBITRARY_ODDS = "arbitrary"
_OTHER = {"base": "source", "source": "base"}


def labels_of(pair: Pair) -> Labels:
    return {"pair": pair.number, "family": pair.family}


def baselines(item: Item) -> Cells[Query]:
    """Queries for the answers after each of the pair's prompts, unpatched."""
    return Cells(
        (labels_of(item.pair) | {"condition": condition}, Query(tokens.prompt, tokens.candidates))
        for condition, tokens in item.tokens.items()
    )


def answer_reads(item: Item, recipient: str, only_odds: bool) -> tuple[Read, ...]:
    """Reads of the answers' log probabilities or, more cheaply, of their odds alone. See `answer_logp`."""
    tokens = item.tokens[recipient]
    if not only_odds:
        return tokens.candidates
    return (Odds(_ANSWER_ODDS, tokens.answer(recipient)[0], tokens.answer(_OTHER[recipient])[0]),)


@dataclass(frozen=True)
class Patches:
    """Makes a pair's queries: in each direction, the unpatched recipient and then each variant of the patch."""

    design: Design
    test: Patch
    variants: Sequence[Labels]  # such as {"kind": "cross"} or {"control": "whole", "dose": 2.0}
    subspaces: Subspaces | None = None  # if patches stay within them
    means: Means | None = None  # if the edit needs them
    turned: set[int] = field(default_factory=set)  # the pairs whose source is like the others' base

    @property
    def has_identity(self) -> bool:
        """Whether any variant writes back the state that is there."""
        return any(variant.get("kind") == "identity" or variant.get("dose") == 0 for variant in self.variants)

    def together(self, item: Item) -> Cells[Query]:
        """Queries that patch all the test's sites at once."""
        return Cells(self._queries(item, [({}, self.test.named_sites)], only_odds=False))

    def one_by_one(self, item: Item, sites: Cells[list[NamedSite]]) -> Cells[Query]:
        """Queries that patch each of a map's sites by itself. A site has a place in each block of its window."""
        return Cells(self._queries(item, list(sites), self._needs_only_odds(item)))

    def screens(self, item: Item, sites: Sequence[NamedSite]) -> Cells[Screen]:
        """In each direction and at each dose, a screen of the cross patch at these sites, which must not overlap."""
        found = []
        for direction, dose in itertools.product(self.design.directions, self.test.dose or [None]):
            _, recipient = ROLES[direction]
            labels = labels_of(item.pair) | {"direction": direction} | ({} if dose is None else {"dose": dose})
            at_sites = tuple(self._edit(item, labels, site, seed=0) for site in sites)
            query = Query(
                item.tokens[recipient].prompt, answer_reads(item, recipient, self._needs_only_odds(item)), at_sites
            )
            found.append((labels, Screen(query, partial(_value, self.design.outcome, direction))))
        return Cells(found)

    def _needs_only_odds(self, item: Item) -> bool:
        return item.has_one_token_answers and self.design.outcome.needs_only_odds

    def _queries(
        self, item: Item, groups: Sequence[tuple[Labels, list[NamedSite]]], only_odds: bool
    ) -> Iterator[tuple[Labels, Query]]:
        """The pair's labelled queries. Each of `groups` has its labels, and the sites that one query patches."""
        for direction, (_, recipient) in ROLES.items():
            if recipient not in item.tokens:
                continue
            prompt = item.tokens[recipient].prompt
            reads = answer_reads(item, recipient, only_odds) + self._arbitrary_reads(item, recipient)
            yield labels_of(item.pair) | {"condition": recipient}, Query(prompt, reads)
            if direction not in self.design.directions:
                continue
            # A site's random control is seeded by these. After the first, its name joins them, so that no two match.
            parts = self.design.study.seeds.random, item.pair.family, direction
            first_seed = controls.random_seed(*parts)
            for variant in self.variants:
                patch = labels_of(item.pair) | {"direction": direction} | variant
                for where, (first, *later) in groups:
                    together = [self._edit(item, patch, first, first_seed)]
                    together += [self._edit(item, patch, site, controls.random_seed(*parts, site)) for site in later]
                    yield patch | where, Query(prompt, reads, tuple(together))

    def _edit(self, item: Item, patch: Labels, site: NamedSite, seed: int) -> Edit:
        """The edit at one site that the labels `patch` describe."""
        _, recipient = ROLES[patch["direction"]]
        span = item.tokens[recipient].span(site.region)
        change = self._change(item, patch, site)
        kind = patch.get("kind") or patch.get("control", "cross")
        if not self.subspaces:
            edit = controls.edit(kind, site.place, span, change, seed)
        else:
            fitted_on = patch.get("fitted_on", "")
            edit = self.subspaces.edit(kind, site, item.pair.family, span, change, seed, fitted_on=fitted_on)
        # A patch that changes nothing has no path. Made in place, it rounds as its baseline does.
        is_a_path = self.test.to and kind != "identity" and patch.get("dose") != 0
        return replace(edit, to=self.test.receivers) if is_a_path else edit

    def _change(self, item: Item, patch: Labels, site: NamedSite) -> Change:
        """What the test's edit makes of the recipient's state."""
        donor, recipient = ROLES[patch["direction"]]
        family = item.pair.family
        match self.test.edit:
            case edits.Swap():
                return Swap(item.tokens[donor].span(site.region))
            case edits.Zero():
                return Zero()
            case edits.Mean() if self.means:
                return Replace(self.means.state(family, site, len(item.tokens[recipient].at(site.region))))
            case edits.Steer() if self.means:
                toward_donor = 1 if recipient == self._oriented(item)[0] else -1
                return Steer(self.means.difference(family, site), toward_donor * patch["dose"])
        raise ValueError(f"there is no {self.test.edit} edit here")

    def _oriented(self, item: Item) -> list[str]:
        """The pair's conditions, in the order in which a fitted direction leads from one to the other."""
        return CONDITIONS[::-1] if item.pair.number in self.turned else CONDITIONS

    def _arbitrary_reads(self, item: Item, recipient: str) -> tuple[Read, ...]:
        """Reads of a subspace's two arbitrary answers, if there is a subspace. See `_arbitrary_logp`."""
        if not self.subspaces:
            return ()
        names = self._oriented(item) if self.design.candidates == CONDITIONS else self.design.candidates
        answers = dict(zip(names, self.subspaces.arbitrary, strict=False))
        if self.design.outcome.needs_only_odds:
            return (Odds(_ARBITRARY_ODDS, answers[recipient], answers[_OTHER[recipient]]),)
        last = item.tokens[recipient].prompt.last
        return tuple(Probe(f"arbitrary {name}", last, token) for name, token in answers.items())


def answer_logp(score: Score, recipient: str) -> Mapping[str, float]:
    """Each answer's log probability. If only their odds were read, both are off by one constant."""
    return _by_answer(score.totals | score.probes, recipient)


def _by_answer(reads: Mapping[str, Any], recipient: str) -> Mapping[str, Any]:
    return {recipient: reads[_ANSWER_ODDS], _OTHER[recipient]: 0.0} if _ANSWER_ODDS in reads else reads


def _value(outcome: Outcome, direction: str, reads: Mapping[str, Any]) -> Any:
    """The outcome's value, from what `answer_reads` read."""
    donor, recipient = ROLES[direction]
    return outcome.value(_by_answer(reads, recipient), donor, recipient)


def _arbitrary_logp(score: Score, recipient: str) -> Mapping[str, float]:
    """As `answer_logp`, for a subspace's two arbitrary answers."""
    if _ARBITRARY_ODDS in score.probes:
        return {recipient: score.probes[_ARBITRARY_ODDS], _OTHER[recipient]: 0.0}
    return {name.removeprefix("arbitrary "): logp for name, logp in score.probes.items()}


def margins(scores: Cells[Score]) -> Cells[float]:
    """Each unpatched prompt's log odds of its own answer."""
    found = []
    for labels, score in scores.having("condition"):
        condition = labels["condition"]
        logp = answer_logp(score, condition)
        found.append((labels, logp[condition] - logp[_OTHER[condition]]))
    return Cells(found)


def between_prompts(scores: Cells[Score]) -> Cells[float]:
    """For each unpatched prompt, how much likelier its pair's source makes the one answer than its base does."""
    logp = {(labels["pair"], labels["condition"]): sum(score.totals.values()) for labels, score in scores}
    return Cells((labels, logp[labels["pair"], "source"] - logp[labels["pair"], "base"]) for labels, _ in scores)


def by_answer(scores: Cells[Score]) -> Cells[float]:
    """Each score's log probability of each answer, along `candidate`."""
    return scores.spread("candidate", lambda score: score.totals)


def changes(scores: Cells[Score], outcome: Outcome) -> Cells[float]:
    """Each patch's effect: the outcome's value with the patch, less its value on the unpatched recipient."""
    unpatched = {(labels["pair"], labels["condition"]): score for labels, score in scores.having("condition")}
    found = []
    for labels, patched in scores.having("direction"):
        donor, recipient = ROLES[labels["direction"]]
        logp_of = _arbitrary_logp if labels.get("control") == "arbitrary" else answer_logp
        before = outcome.value(logp_of(unpatched[labels["pair"], recipient], recipient), donor, recipient)
        after = outcome.value(logp_of(patched, recipient), donor, recipient)
        found.append((labels, after - before))
    return Cells(found)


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
