"""The protocol to the letter: one right-padded forward for each candidate of each query."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..job.edits import Edit
from ..job.prompts import Prompt, Span
from ..job.queries import Job, Query
from ..job.reads import Candidate, Capture, Distribution, Survey
from ..job.sites import Site
from . import patterns
from .answers import Location, scores_of
from .plan import Answer, Output, Plan, Step, Width, inputs
from .wire import Prefix, Slot


class _Planner:
    def __init__(self, width: Width) -> None:
        self.width = width
        self.steps: list[Step] = []
        self.answers: dict[Query, Answer] = {}
        self.first: dict[Query, Step] = {}  # each query's first forward
        self.unpatched: dict[Prompt, Step] = {}  # where a prompt's states are captured

    def answer(self, query: Query) -> Answer:
        """Plan a query's forwards, after any that it depends on. A query that comes twice is planned once."""
        if query in self.answers:
            return self.answers[query]
        self._plan_prerequisites(query)
        steps = self._add_forwards(query)
        self.first[query] = steps[0]
        if not query.edits:
            self.unpatched.setdefault(query.prompt, steps[0])

        answer = self._add_reads(query, steps)
        answer.prefix_errors = [(step.number, "prefix_error") for step in steps]
        for step, fed in zip(steps, _fed(query), strict=True):  # each makes the same edits, so any one gives the norms
            answer.norms = [norm for edit in query.edits for norm in self._write(step, edit, step.write)]
            for edit in _later(query, fed):
                self._write(step, edit, step.write)
            for edit in fed.given_in_parts:
                self._write(step, edit, step.give)
        self.answers[query] = answer
        return answer

    def _write(self, step: Step, edit: Edit, of_a_state: Callable[..., Any]) -> list[Output]:
        """Make an edit, and give its norm if it has one."""
        if edit.site.component != "pattern":
            return [of_a_state(edit, list(edit.site.at), self._keep, self.width)]
        patterns.write(edit, _attending(step), self._keep)
        return []

    def _plan_prerequisites(self, query: Query) -> None:
        """Plan the unpatched forwards that a query's reads compare with, and that its edits take states from."""
        if query.edits and any(isinstance(read, Distribution | Capture) for read in query.reads):
            self.answer(query.unpatched)
        for span in (span for edit in query.edits for span in edit.sources):
            if span.prompt not in self.unpatched:
                self.answer(Query(span.prompt, tuple(query.candidates[:1])))
        needed = [prompt for prompt in query.references if query.edits or prompt != query.prompt]
        for fed in _fed(query):
            needed += [span.prompt for edit in (*fed.given_in_parts, *_later(query, fed)) for span in edit.sources]
        for prompt in needed:
            if prompt not in self.unpatched:
                # With any candidates that its own baseline will have, so that an identity patch rounds as that does.
                self.answer(Query(prompt, tuple(query.candidates)))

    def _add_forwards(self, query: Query) -> list[Step]:
        """Add a forward for each candidate, or one for the prompt alone.

        All are padded to one length, since float32 logits move by about 1e-5 with tensor shape.
        """
        candidates = [candidate.tokens for candidate in query.candidates] or [()]
        longest = max(map(len, candidates))
        for index, tokens in enumerate(candidates):
            padding = (0,) * (longest - len(tokens))
            whole = query.prompt.followed_by(tokens + padding)
            real = (1,) * (len(whole.tokens) - len(padding)) + padding
            prefix = Prefix(length=len(query.prompt.tokens), first=index == 0) if len(candidates) > 1 else None
            self.steps.append(Step(len(self.steps), inputs([whole.tokens], [whole.positions], [real]), prefix))
        return self.steps[-len(candidates) :]

    def _add_reads(self, query: Query, steps: list[Step]) -> Answer:
        """Read each candidate from its forward, and all else from the first."""
        first = steps[0]
        last = query.prompt.last
        forward_of = dict(zip(query.candidates, steps, strict=False))

        def predicting(candidate: Candidate) -> list[Location]:
            step = forward_of.get(candidate, first)  # a set's member of one token has no forward of its own
            return [(step, last + count) for count in range(len(candidate.tokens))]

        answer = scores_of(query, lambda index: (first, index), predicting, self._last_unpatched)
        for read in query.reads:
            match read:
                case Distribution():
                    answer.summary = first.summary(last, self.first[query.unpatched])
                case Survey(start):
                    following = [*query.prompt.tokens[start + 1 :], None]
                    answer.survey = [first.survey(index, token) for index, token in enumerate(following, start)]
                case Capture(site):
                    answer.states[site] = [self.first[query.unpatched].send(site, index) for index in site.at]
        patterns.add_reads(query, answer, _attending(first))
        return answer

    def _last_unpatched(self, prompt: Prompt) -> Location:
        return self.unpatched[prompt], prompt.last

    def _keep(self, site: Site, span: Span) -> list[Slot]:
        if site.component == "pattern":
            return [patterns.keep(site, _attending(self.unpatched[span.prompt]), index) for index in span.at]
        return [self.unpatched[span.prompt].keep(site, index) for index in span.at]


def _attending(step: Step) -> patterns.Attending:
    return lambda index: (step, index, list(range(index + 1)))


def _fed(query: Query) -> list[Prompt]:
    """For each of a query's forwards, the tokens whose states are read from."""
    return [query.prompt.followed_by(candidate.tokens[:-1]) for candidate in query.candidates] or [query.prompt]


def _later(query: Query, fed: Prompt) -> list[Edit]:
    return [part for edit in query.edits for part in edit.later(fed)]


def plan(job: Job, width: Width) -> Plan:
    planner = _Planner(width)
    # Baselines come first, so that donors are captured in their complete question-answer forwards.
    for query in job.queries:
        if not query.edits:
            planner.answer(query)
    return Plan(planner.steps, [planner.answer(query) for query in job.queries])
