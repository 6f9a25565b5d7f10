"""A subspace that is to be fitted."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from ..errors import Refusal
from .values import IN_ANY_CASE, Section

METHODS = ("mean", "das", "none")  # the last asks for the whole state
ALL = "overall"  # what a subspace is fitted on, if not one construction. None beside others may have this name.
RECIPE = ("seed", "steps", "batch", "learning_rate")  # the keys that only DAS uses


class Subspace(Section):
    """How a subspace is to be fitted. The defaults of DAS are CausalGym's (Arora, Jurafsky and Potts 2024)."""

    method: Annotated[Literal["mean", "das"], IN_ANY_CASE]
    rank: int = Field(default=1, ge=1, le=65_536)
    fit_on: str = ""  # a construction, or else all
    seed: int = Field(default=0, ge=0, lt=2**31)
    steps: int = Field(default=100, ge=1, le=10_000)
    batch: int = Field(default=4, ge=1, le=256)
    learning_rate: float = Field(default=5e-3, gt=0, le=1)

    @pydantic.model_validator(mode="after")
    def _a_mean_is_one_direction(self) -> Self:
        if self.method == "mean" and self.rank > 1:
            raise ValueError("a mean is one direction, so its rank is 1: for more, use das")
        return self

    @property
    def request(self) -> dict[str, Any]:
        """Its settings as the history keeps them."""
        return self.model_dump(exclude=set() if self.method == "das" else set(RECIPE))

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that describe it, for each result that is made with it."""
        recipe = {f"das_{key}": value for key, value in self.request.items() if key in RECIPE}
        return {"subspace": self.method, "rank": self.rank, "fit_on": self.fit_on or ALL} | recipe

    def with_fit_on_resolved(self, constructions: Collection[str]) -> Subspace:
        """Give a copy with `fit_on` spelt as the materials spell it. Refuses a construction that they lack."""
        known = {name.casefold(): name for name in constructions} | {"": ""}
        if self.fit_on.strip().casefold() not in known:
            raise Refusal(
                f"There is no construction {self.fit_on!r:.80} to fit on. Choose from: {', '.join(constructions)}."
            )
        return self.model_copy(update={"fit_on": known[self.fit_on.strip().casefold()]})

    def __str__(self) -> str:
        fitted_on = "" if self.fit_on in ("", ALL) else f" fitted on “{self.fit_on}”"
        if self.method == "mean":
            return f"the mean-difference direction{fitted_on}"
        shape = "direction" if self.rank == 1 else f"subspace of rank {self.rank}"
        return f"a DAS {shape}{fitted_on}" + (f" (seed {self.seed})" if self.seed else "")
