"""What to read from a pass for each outcome, and the outcome's value from the score that comes back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from patchstudy.analysis.pairs.tasks import FACT, ROLES, Task
from patchstudy.analysis.spec.outcomes import Outcome, OwnOutcome, Reading
from patchstudy.traces.job.functions import Function
from patchstudy.traces.job.reads import Divergence, Leads, Measure, Odds, Read
from patchstudy.traces.job.scores import Score

from ...measure import code
from ..prompts import Item
from .editor import OTHER, Passes

_ANSWER_ODDS = "own"  # the read of the odds of a prompt's own answer against the other's


def of_answers(item: Item, condition: str, only_odds: bool = False) -> tuple[Read, ...]:
    """Reads of the answers' log probabilities after one prompt or, more cheaply, of their odds alone."""
    tokens = item.tokens[condition]
    if not (only_odds and item.has_one_token_answers):
        return tokens.candidates
    return (Odds(_ANSWER_ODDS, tokens.answer(condition)[0], tokens.answer(OTHER[condition])[0]),)


def of_margin(task: Task, item: Item, condition: str, only_odds: bool = False) -> tuple[Read, ...]:
    """As `of_answers`, with all else that the task's margin needs."""
    return of_answers(item, condition, only_odds) + ((Leads(first_only=True),) if task is FACT else ())


def of_outcome(outcome: Outcome, passes: Passes, recipient: str) -> tuple[Read, ...]:
    """What an outcome reads for this recipient, besides the answers."""
    match outcome.reads:
        case Reading.LEADS:
            return (Leads(),)
        case Reading.KL_FROM_UNEDITED:
            return (Divergence(passes.item.tokens[recipient].prompt),)
        case Reading.KL_FROM_DONOR:
            return (Divergence(passes.donors[OTHER[recipient]]),)
        case Reading.FUNCTION if isinstance(outcome, OwnOutcome):
            return (Measure(function_of(outcome, passes.item, recipient)),)
    return ()


def function_of(outcome: OwnOutcome, item: Item, recipient: str) -> Function:
    """The user's function, with the row that it is given."""
    pair, tokens = item.pair, item.tokens[recipient]
    members = {name: [list(member) for member in tokens.members(name)] for name in pair.answers}
    row: dict[str, Any] = {"member_tokens": members}
    if all(len(each) == 1 for each in members.values()):  # or else a function might take a set's first member for it
        row["answer_tokens"] = {name: each for name, [each] in members.items()}
    row |= {**pair.cells, "recipient": recipient}
    return code.outcome(outcome.code, row, f"{pair.number} {recipient}", f"the {recipient} of {pair.name}")


def value(outcome: Outcome, score: Score, direction: str, condition: str = "") -> float:
    """The outcome's value in one direction. The score is of the recipient's prompt, or else of `condition`'s."""
    donor, recipient = ROLES[direction]
    read: Any
    match outcome.reads:
        case Reading.ODDS | Reading.LOGP:
            read = answer_logp(score, condition or recipient)
        case Reading.LEADS:
            read = {name: max(leads) for name, leads in score.leads.items()}
        case Reading.KL_FROM_UNEDITED | Reading.KL_FROM_DONOR:
            read = score.divergence
        case Reading.FUNCTION:
            read = score.measured
    return float(outcome.value(read, donor, recipient))


def answer_logp(score: Score, condition: str) -> Mapping[str, float]:
    """Each answer's log probability after a prompt. If only their odds were read, both are off by one constant."""
    return by_answer(score.totals | score.probes, condition)


def by_answer(reads: Mapping[str, Any], condition: str) -> Mapping[str, Any]:
    """As `answer_logp`, from a query's candidates, sets and odds by name."""
    return {condition: reads[_ANSWER_ODDS], OTHER[condition]: 0.0} if _ANSWER_ODDS in reads else reads


def margin(score: Score, condition: str) -> float:
    """A prompt's margin, from `of_margin`, in a task that does not take it between two prompts."""
    if "answer" in score.leads:
        return max(score.leads["answer"])
    logp = answer_logp(score, condition)
    return logp[condition] - logp[OTHER[condition]]
