"""The outcomes that a patch can be measured by. `patchstudy --help` reads this file, so it imports no library.

An outcome gives a value to a pass over the recipient. An effect is the value with the edit, less the value without.
"""

from __future__ import annotations

import math
import re
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from .code import Code


class Reading(Enum):
    """What an outcome needs of a pass. `study/pairs/passes/readings.py` asks the model for each."""

    ODDS = auto()  # each answer's log probability, but for a constant. A map can then skip the softmax.
    LOGP = auto()  # each answer's log probability
    LEADS = auto()  # for each answer, a number that is positive if greedy decoding would give it
    KL_FROM_UNEDITED = auto()
    KL_FROM_DONOR = auto()
    FUNCTION = auto()  # what the user's function gives


class Outcome(str):
    """An outcome is its name, as users type it. Its class holds its units, its wording and its arithmetic."""

    units: ClassVar[str]
    quantity: ClassVar[str]  # the value's name in a sentence, as in "changed the log odds of the donor's answer"
    formula: ClassVar[str]  # the value, as a methods section defines it
    reads: ClassVar[Reading]

    has_a_sign: ClassVar[bool] = True  # that we know, so that its two directions can be averaged
    has_a_share: ClassVar[bool] = True
    is_a_distance: ClassVar[bool] = False  # from the unedited pass, so that any edit of that raises it

    def value(self, read: Any, donor: str, recipient: str) -> Any:
        """A pass's value, from what was `read`. `donor` and `recipient` are "base" and "source", either way round."""
        return read

    @property
    def name(self) -> str:
        """That of the variable which holds each patch's effect."""
        return str(self)

    @property
    def label(self) -> str:
        """What a heading or an axis calls it."""
        return self.quantity

    @property
    def long_name(self) -> str:
        return f"change in {self.quantity}"

    @property
    def is_of_logp(self) -> bool:
        """Whether the answers' log probabilities give its value, so that a result need store no more."""
        return self.reads in (Reading.ODDS, Reading.LOGP)

    @property
    def needs_only_odds(self) -> bool:
        return self.reads is Reading.ODDS

    @property
    def with_one_answer(self) -> Outcome:
        """The outcome that it stands for in a table whose prompts have one answer, and no rival."""
        return self

    def variable(self, prefix: str) -> str:
        """The name of the variable that holds the effects of other patches, such as `whole_log_odds`."""
        return f"{prefix}_{self.name}"


class OfAnswers(Outcome):
    """The donor's answer's `score`, less the recipient's. A lone answer's is reversed where the base is the donor."""

    of_an_answer: ClassVar[str]  # `score` in a formula, with {} for the answer

    def score(self, read: Any) -> Any:
        """From what was read of one answer: a float, a DataArray or a tensor."""
        return read

    def value(self, read: Any, donor: str, recipient: str) -> Any:
        if "answer" in read:
            return self.score(read["answer"]) * (1 if donor == "source" else -1)
        return self.score(read[donor]) - self.score(read[recipient])

    @property
    def long_name(self) -> str:
        return f"change in the {self.quantity} of the donor's answer, less the recipient's, or of the one answer"


class LogOdds(OfAnswers):
    units = "nats"
    quantity = "log odds"
    of_an_answer = "log p({})"
    reads = Reading.ODDS
    long_name = "change in the log odds of the donor's answer"

    @property
    def with_one_answer(self) -> Outcome:
        return LogpChange("logp_change")


class LogpChange(OfAnswers):
    units = "nats"
    quantity = "log probability"
    of_an_answer = "log p({})"
    reads = Reading.LOGP
    long_name = "change in the log probability of the answer, reversed for base_to_source"


class Probability(OfAnswers):
    units = "probability"
    quantity = "probability"
    of_an_answer = "p({})"
    reads = Reading.LOGP

    def score(self, read: Any) -> Any:
        return math.e**read


class Top1(OfAnswers):
    units = "top-1 rate"
    quantity = "top-1 rate"
    of_an_answer = "[greedy decoding gives the {}]"
    reads = Reading.LEADS

    def score(self, read: Any) -> Any:
        return 1.0 * (read > 0)


class KL(Outcome):
    units = "nats"
    quantity = "the KL divergence from the unedited pass"
    label = "KL"
    formula = "KL(the pass with no edit at all ‖ this pass), over the next token"
    reads = Reading.KL_FROM_UNEDITED
    has_a_share = False
    is_a_distance = True


class KLToDonor(Outcome):
    units = "nats"
    quantity = "the negative KL divergence from the donor's pass"
    label = "−KL from the donor"
    formula = "−KL(the donor's own pass ‖ this pass), over the next token"
    reads = Reading.KL_FROM_DONOR

    def value(self, read: Any, donor: str, recipient: str) -> Any:
        return -read


class OwnOutcome(Outcome):
    """The user's function `name(logp, pair)`."""

    code: Code
    reads = Reading.FUNCTION
    has_a_sign = False

    @classmethod
    def of(cls, code: Code) -> OwnOutcome:
        outcome = cls(str(code))
        outcome.code = code
        vars(outcome).update(
            units=f"units of {code.function}",
            quantity=code.function,
            formula=f"what {code.described} gives for the next token's log probabilities",
        )
        return outcome

    @property
    def name(self) -> str:
        """The function's, after `own_` if a result may have that name already."""
        return f"own_{self.code.function}" if _OURS.fullmatch(self.code.function) else self.code.function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnOutcome) and self.code == other.code

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.code)


LOG_ODDS = LogOdds("log_odds")
OUTCOMES: dict[str, Outcome] = {
    str(outcome): outcome
    for outcome in (LOG_ODDS, Probability("probability"), Top1("top1"), KL("kl"), KLToDonor("kl_to_donor"))
}
# The names of results' variables, coordinates and dimensions, and of the columns beside them in a table.
_OURS = re.compile(
    r"""
      (?: answer|arbitrary|baseline|circuit|column|contrast|control|direction|edge|effect|estimated?|faithfulness
        | direct|family|fit|fitted|given|hypothesis|interchange|kl|lens|mean|necessity|own|patch|patched|placebo
        | random|read|reference|share|site|state|test|token|transfer|unedited|verdict|whole ) (?:_\w+)?
    | activation|attention|carried|key|pattern|query
    | answers|axis|basis|candidate|condition|construction|deviations|dose|edit|evidence|families|fold|foregone|generated
    | head|kind|layer|log_odds|logp_change|loss|margin|measured|model|on_a_path|pair|part|predicted_direction
    | probability|projection|prompt|protocol|region|smallest_effect|step|stratum|top1|turned|unit
    """,
    re.VERBOSE,
)
