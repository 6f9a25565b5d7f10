"""The protocol to the letter: one right-padded forward for each candidate of each query."""

from __future__ import annotations

import torch

from .job import Job, Prompt, Query, Span
from .plan import Answer, Plan, Slot, Step


def plan(job: Job, width: int) -> Plan:
    steps: list[Step] = []
    forwards: dict[Query, list[Step]] = {}
    unpatched: dict[Prompt, Step] = {}  # where a prompt's states are captured

    def add(query: Query) -> list[Step]:
        if query not in forwards:
            forwards[query] = _forwards(query, len(steps))
            steps.extend(forwards[query])
            if query.patch is None:
                unpatched.setdefault(query.prompt, forwards[query][0])
        return forwards[query]

    def answer(query: Query) -> Answer:
        patch, last = query.patch, len(query.prompt.tokens) - 1
        baseline = add(query.unpatched)[0] if query.distribution or query.capture else None
        for span in patch.sources if patch else ():
            if span.prompt not in unpatched:
                add(Query(span.prompt, query.candidates[:1]))
        own = add(query)
        found = Answer(probes=[own[0].target(*probe) for probe in query.probes])
        for step, tokens in zip(own, query.candidates, strict=False):
            found.candidates.append([step.target(last + i, token) for i, token in enumerate(tokens)])
        found.prefixes = [step for step in own if step.prefix]
        if patch:

            def slots(span: Span) -> list[Slot]:
                return [unpatched[span.prompt].keep(patch.layer, index) for index in span.at]

            for step in own:
                if not step.edits:
                    step.edit(patch, list(patch.at), slots, width)
            found.edit = own[0], 0
        if baseline:
            found.summary = own[0].summary(last, baseline) if query.distribution else None
            found.states = [baseline.send(layer, last) for layer in query.capture]
        return found

    # Baselines come first, so that donors are captured in their complete question-answer forwards.
    for query in job.queries:
        if query.patch is None:
            add(query)
    return Plan(steps, [answer(query) for query in job.queries])


def _forwards(query: Query, number: int) -> list[Step]:
    """All padded to one length, since float32 logits move by about 1e-5 with tensor shape."""
    candidates = query.candidates or ((),)
    longest = max(map(len, candidates))
    steps = []
    for index, tokens in enumerate(candidates):
        padding = (0,) * (longest - len(tokens))
        whole = query.prompt.followed_by(tokens + padding)
        steps.append(
            Step(
                number + index,
                tokens=torch.tensor([whole.tokens]),
                positions=torch.tensor([whole.positions]),
                real=torch.tensor([(1,) * (len(whole.tokens) - len(padding)) + padding]),
                prefix=len(query.prompt.tokens) if len(candidates) > 1 else 0,
                first_candidate=index == 0,
            )
        )
    return steps
