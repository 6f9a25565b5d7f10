"""What to ask the model about each pair, and how to read the scores that come back.

Every query is labelled with its pair. A baseline also has its `condition`. A patched one has its `direction`, any
`dose`, and one label that says which patch it is: a `kind`, a subspace's `control`, or what one was `fitted_on`.
Some tests also need a prompt that is `unedited`, and a recipient's `reference`: the pass whose share is 1.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from patchstudy.analysis.pairs.tasks import CONDITIONS, FACT, ROLES, Task
from patchstudy.analysis.spec.edits import Whole
from patchstudy.analysis.spec.outcomes import Outcome
from patchstudy.analysis.spec.patch import OTHERS
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.traces.job.edits import Edit
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Odds, Probe, Read
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.screening import Screen

from ...measure import controls
from ...measure.cells import Cells, Labels
from ...measure.fits.fitted import Subspaces
from ..design import Design
from ..prompts import Item
from ..table.rows import Pair
from . import others, patterns, readings
from .editor import OTHER, Editor, Passes, passes_of

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_ARBITRARY_ODDS = "arbitrary"  # the read of the odds of a subspace's two arbitrary answers


def labels_of(pair: Pair) -> Labels:
    return {"pair": pair.number, "family": pair.family}


def baselines(task: Task, item: Item) -> Cells[Query]:
    """Queries for the answers after each of the pair's prompts, with no edit."""
    return Cells(
        (
            labels_of(item.pair) | {"condition": condition},
            Query(tokens.prompt, readings.of_margin(task, item, condition)),
        )
        for condition, tokens in item.tokens.items()
    )


@dataclass(frozen=True)
class Patches:
    """Makes a pair's queries: in each direction, the recipient's baseline and then each variant of the patch."""

    editor: Editor
    given: list[Editor]
    variants: Sequence[Labels]  # such as {"kind": "cross"} or {"control": "whole", "dose": 2.0}
    checkpoint: Checkpoint
    subspaces: Subspaces | None = None  # if patches stay within them

    @property
    def design(self) -> Design:
        return self.editor.design

    @property
    def test(self) -> Patch:
        return self.editor.patch

    @cached_property
    def outcome(self) -> Outcome:
        return self.design.task.outcome(self.test.outcome)

    @property
    def has_identity(self) -> bool:
        """Whether any variant writes back the state that is there."""
        return any(variant.get("kind") == "identity" or variant.get("dose") == 0 for variant in self.variants)

    @property
    def stores_values(self) -> bool:
        """Whether its result needs more than the unedited prompts' log probabilities to give baselines and shares."""
        return bool(self.test.given) or not self.outcome.is_of_logp

    @property
    def has_unedited_queries(self) -> bool:
        """Whether its baselines cannot give the task's margins."""
        return bool(self.test.given) or self.design.task is FACT

    @cached_property
    def has_reference_queries(self) -> bool:
        is_of_a_pass = self.design.share_of(self.test) is not Whole.MARGIN
        return self.stores_values and is_of_a_pass and self.design.has_a_share(self.test)

    def reference_condition(self, recipient: str) -> str:
        """Whose prompt a recipient's reference is."""
        return recipient if self.test.edit.needs_given else OTHER[recipient]

    def together(self, item: Item) -> Cells[Query]:
        """Queries that patch all the test's sites at once."""
        return Cells(self._queries(item, [({}, self.test.named_sites)], only_odds=False))

    def one_by_one(self, item: Item, sites: Cells[list[NamedSite]]) -> Cells[Query]:
        """Queries that patch each of a map's sites by itself. A site has a place in each block of its window."""
        return Cells(self._queries(item, list(sites), self.outcome.needs_only_odds))

    def screens(self, item: Item, sites: Sequence[NamedSite]) -> Cells[Screen]:
        """In each direction and at each dose, a screen of the cross patch at these sites, which must not overlap."""
        passes = passes_of(item, self.given)
        found = []
        for direction, dose in itertools.product(self.design.directions, self.test.dose or [None]):
            _, recipient = ROLES[direction]
            labels = labels_of(item.pair) | {"direction": direction} | ({} if dose is None else {"dose": dose})
            at_sites = tuple(self._edit(passes, labels, site, seed=0) for site in sites)
            reads = readings.of_answers(item, recipient, self.outcome.needs_only_odds)
            query = Query(passes.recipients[recipient], reads, at_sites)
            found.append((labels, Screen(query, partial(_value, self.outcome, direction))))
        return Cells(found)

    def _queries(
        self, item: Item, groups: Sequence[tuple[Labels, list[NamedSite]]], only_odds: bool
    ) -> Iterator[tuple[Labels, Query]]:
        """The pair's labelled queries. Each of `groups` has its labels, and the sites that one query patches."""
        passes, of_pair = passes_of(item, self.given), labels_of(item.pair)
        for direction, (_, recipient) in ROLES.items():
            if recipient not in item.tokens:
                continue
            prompt, reads = passes.recipients[recipient], readings.of_answers(item, recipient, only_odds)
            reads += self._arbitrary_reads(item, recipient)
            if self.has_unedited_queries:
                of_margin = readings.of_margin(self.design.task, item, recipient, only_odds)
                yield of_pair | {"unedited": recipient}, Query(item.tokens[recipient].prompt, of_margin)
            if direction not in self.design.directions:
                yield of_pair | {"condition": recipient}, Query(prompt, reads)
                continue
            of_outcome = readings.of_outcome(self.outcome, passes, recipient)
            if self.has_reference_queries:
                condition = self.reference_condition(recipient)
                reference = item.tokens[recipient].prompt if condition == recipient else passes.donors[condition]
                answers = readings.of_answers(item, condition, only_odds)
                yield of_pair | {"reference": recipient}, Query(reference, answers + of_outcome)
            reads += of_outcome
            yield of_pair | {"condition": recipient}, Query(prompt, reads)
            for variant in self.variants:
                patch = of_pair | {"direction": direction} | variant
                for where, sites in groups:
                    yield patch | where, Query(prompt, reads, self._edits(passes, patch, sites))

    def _edits(self, passes: Passes, patch: Labels, sites: list[NamedSite]) -> tuple[Edit, ...]:
        """The edits, at these sites together, that the labels `patch` describe."""
        seed, family = self.design.study.seeds.random, patch["family"]
        if patch.get("kind") == "random" and self.test.control == OTHERS:
            sites = others.drawn(self.test, sites, self.checkpoint, seed, family)
            patch = patch | {"kind": "cross"}
        # A site's random control is seeded by these. After the first, its name joins them, so that no two match.
        parts = seed, family, patch["direction"]
        seeds = [controls.random_seed(*parts), *(controls.random_seed(*parts, site) for site in sites[1:])]
        if self.test.keys:  # a knockout has the same keys at all its sites, and so has its control
            seeds = seeds[:1] * len(sites)
        return tuple(self._edit(passes, patch, site, each) for site, each in zip(sites, seeds, strict=True))

    def _edit(self, passes: Passes, patch: Labels, site: NamedSite, seed: int) -> Edit:
        _, recipient = ROLES[patch["direction"]]
        span = passes.recipient(recipient, site.region)
        change = self.editor.change(passes, recipient, site, patch.get("dose", 0))
        kind = patch.get("kind") or patch.get("control", "cross")
        if site.place.component == "pattern":
            if kind == "identity":
                change = patterns.identity(change, span)
            elif kind == "random":
                change = patterns.control(self.test, change, passes.item.tokens[recipient], site, seed, self.checkpoint)
            edit = controls.edit("cross", site.place, span, change, seed)
        elif not self.subspaces:
            edit = controls.edit(kind, site.place, span, change, seed)
        else:
            fitted_on = patch.get("fitted_on", "")
            edit = self.subspaces.edit(kind, site, patch["family"], span, change, seed, fitted_on=fitted_on)
        if kind == "identity" or patch.get("dose") == 0:  # made in place, it rounds as its baseline does
            return edit
        onward = passes.item.tokens[recipient].is_onward(site.region)
        return replace(edit, to=self.test.receivers, onward=onward) if self.test.to or onward else edit

    def _arbitrary_reads(self, item: Item, recipient: str) -> tuple[Read, ...]:
        """Reads of a subspace's two arbitrary answers, if it has that control."""
        if not (self.subspaces and self.outcome.is_of_logp):
            return ()
        # In the order in which a fitted direction leads from one to the other.
        oriented = CONDITIONS[::-1] if item.pair.number in self.editor.turned else CONDITIONS
        names = oriented if self.design.candidates == CONDITIONS else self.design.candidates
        answers = dict(zip(names, self.subspaces.arbitrary, strict=False))
        if self.outcome.needs_only_odds:
            return (Odds(_ARBITRARY_ODDS, answers[recipient], answers[OTHER[recipient]]),)
        last = item.tokens[recipient].prompt.last
        return tuple(Probe(f"arbitrary {name}", last, token) for name, token in answers.items())


def _value(outcome: Outcome, direction: str, reads: Mapping[str, Any]) -> Any:
    """The outcome's value, from what `readings.of_answers` read."""
    donor, recipient = ROLES[direction]
    return outcome.value(readings.by_answer(reads, recipient), donor, recipient)


def _arbitrary_value(outcome: Outcome, score: Score, direction: str) -> float:
    """The outcome's value, for a subspace's two arbitrary answers."""
    donor, recipient = ROLES[direction]
    logp = {name.removeprefix("arbitrary "): each for name, each in score.probes.items()}
    if _ARBITRARY_ODDS in score.probes:
        logp = {recipient: score.probes[_ARBITRARY_ODDS], donor: 0.0}
    return float(outcome.value(logp, donor, recipient))


def margins(scores: Cells[Score]) -> Cells[float]:
    """Each of these prompts' margins, where that is not taken between two."""
    return Cells((labels, readings.margin(score, labels["condition"])) for labels, score in scores.having("condition"))


def between_prompts(scores: Cells[Score]) -> Cells[float]:
    """For each unpatched prompt, how much likelier its pair's source makes the one answer than its base does."""
    logp = {(labels["pair"], labels["condition"]): sum(score.totals.values()) for labels, score in scores}
    return Cells((labels, logp[labels["pair"], "source"] - logp[labels["pair"], "base"]) for labels, _ in scores)


def by_answer(scores: Cells[Score]) -> Cells[float]:
    """Each score's log probability of each answer, along `candidate`."""
    return scores.spread("candidate", lambda score: score.totals)


def patched_values(scores: Cells[Score], outcome: Outcome) -> Cells[float]:
    """The outcome's value in each patched pass."""
    patched = scores.having("direction")
    return Cells((labels, readings.value(outcome, score, labels["direction"])) for labels, score in patched)


def changes(scores: Cells[Score], outcome: Outcome) -> Cells[float]:
    """Each patch's effect: the outcome's value with the patch, less its value on the recipient's baseline."""
    unpatched = {(labels["pair"], labels["condition"]): score for labels, score in scores.having("condition")}
    found = []
    for labels, patched in scores.having("direction"):
        direction = labels["direction"]
        value = _arbitrary_value if labels.get("control") == "arbitrary" else readings.value
        baseline = unpatched[labels["pair"], ROLES[direction][1]]
        found.append((labels, value(outcome, patched, direction) - value(outcome, baseline, direction)))
    return Cells(found)
