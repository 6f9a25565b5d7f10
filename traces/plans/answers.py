"""Ask the forwards for a query's scores, however an engine has laid its tokens out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..job.prompts import Prompt
from ..job.queries import Query
from ..job.reads import AnyOf, Candidate, Divergence, Leads, Likeliest, Measure, Odds, Probe
from .plan import Answer, Output, Step

Location = tuple[Step, int]  # a forward, and one of its nodes


def scores_of(
    query: Query,
    at_index: Callable[[int], Location],
    predicting: Callable[[Candidate], Sequence[Location]],
    reference: Callable[[Prompt], Location] | None = None,
) -> Answer:
    """Ask for all that a query reads from the logits, but for summaries and surveys.

    `at_index` finds a token of its prompt, `predicting` those that predict a candidate's tokens, and `reference` the
    last of another prompt, unpatched and in no later forward.
    """
    answer = Answer()
    step, last = at_index(query.prompt.last)

    def each_token(ask: Callable[[Step, int, int], Output], name: str, tokens: tuple[int, ...]) -> list[Output]:
        places = predicting(Candidate(name, tokens))
        return [ask(*place, token) for place, token in zip(places, tokens, strict=True)]

    for read in query.reads:
        match read:
            case Candidate(name, tokens):
                answer.candidates[name] = each_token(Step.target, name, tokens)
            case AnyOf(name, members):
                answer.sets[name] = [each_token(Step.target, name, tokens) for tokens in members]
            case Probe(name, index, token):
                answer.probes[name] = Step.target(*at_index(index), token)
            case Odds(name, token, rival):
                answer.odds[name] = step.target(last, token, False), step.target(last, rival, False)
            case Leads(first_only):
                for each in query.reads:
                    if isinstance(each, Candidate | AnyOf):
                        counted = [tokens[:1] if first_only else tokens for tokens in each.members]
                        answer.leads[each.name] = [each_token(Step.lead, each.name, tokens) for tokens in counted]
            case Likeliest():
                answer.likeliest = step.likeliest(last)
            case Divergence(other):
                assert reference
                answer.divergence = step.divergence(last, Step.reference(*reference(other)))
            case Measure(function):
                answer.measured = step.measure(last, function)
    return answer
