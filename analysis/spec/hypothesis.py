"""A hypothesis: what a study predicts of one estimate."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from .subspace import ALL
from .values import IN_ANY_CASE, Value

BASELINE = "baseline"  # the estimate that is about the unpatched prompts
OF_CIRCUITS = ("faithfulness", "necessity")
SHARES = ("share_recovered", *OF_CIRCUITS)  # the estimates that have no units
_IN_WORDS = {
    "cross": "The estimate",
    "cross_minus_random": "The effect beyond its random control",
    "cross_minus_lexical": "The effect beyond its lexical control",
    "share_recovered": "The share",
    BASELINE: "The unpatched margin",
}


class Hypothesis(Value):
    """A prediction that `confirm` gives a verdict on, such as `Hypothesis(test="early", direction="positive")`.

    direction        "positive", toward the donor's answer, or "negative"
    above            a value to test against in place of zero. The direction is then positive by default.
    test, minus      the test that it is about, if there are several, and one to subtract within each family
    estimate         cross, cross_minus_random, selectivity, share_recovered, baseline, faithfulness or necessity
    contrast         overall, a construction, or one of the study's contrasts
    dose             which, of a test that has several
    condition        which prompts are patched, or give the baseline: base, source or both
    smallest_effect  of interest. An interval within ± this is equivalent to zero.
    statement        the hypothesis in your own words
    """

    optional = ("test", "minus", "dose", "condition", "above")  # which only a study of minimal pairs has

    statement: str = Field(default="", max_length=500)
    contrast: str = ALL
    estimate: Annotated[str, IN_ANY_CASE] = "cross"
    direction: Annotated[Literal["positive", "negative"], IN_ANY_CASE]
    smallest_effect: float | None = Field(default=None, gt=0)
    test: str = ""
    minus: str = ""
    dose: float | None = None
    condition: Annotated[Literal["base", "source", "both"], IN_ANY_CASE] = "both"
    above: float = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _above_is_positive(cls, keys: Any) -> Any:
        return {"direction": "positive"} | keys if isinstance(keys, dict) and "above" in keys else keys

    def problems(self) -> list[str]:
        if self.estimate == BASELINE and (self.test or self.minus or self.dose is not None):
            return [f'estimate = "{BASELINE}" is about the unpatched prompts, so it takes no test, minus or dose']
        if self.estimate in OF_CIRCUITS and self.condition != "both":
            return ["condition is for a baseline or a patch, and not for a circuit"]
        return []

    @property
    def predicted(self) -> str:
        """Where it puts its estimate: "positive", "negative", or as in "above 0.8"."""
        if not self.above:
            return self.direction
        return f"{'above' if self.direction == 'positive' else 'below'} {self.above:g}"

    def __str__(self) -> str:
        subject = _IN_WORDS.get(self.estimate, f"The {self.estimate}")
        if self.test:
            subject += f" in the test “{self.test}”"
        if self.dose is not None:
            subject += f" at the dose {self.dose:g}"
        if self.condition != "both":
            subject += f" for the {self.condition} prompts"
        if self.contrast != ALL:
            subject += f" in the contrast “{self.contrast}”"
        if self.minus:
            subject += f", less that in the test “{self.minus}”,"
        sentences = [self.statement, f"{subject} will be {self.predicted}."]
        if self.smallest_effect:
            units = "" if self.estimate in SHARES else ", in the estimate's units"
            sentences.append(f"The smallest effect of interest is {self.smallest_effect:g}{units}.")
        return " ".join(filter(None, sentences))
