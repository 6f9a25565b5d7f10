"""The subspace that a patch is confined to, as a study file or the flags give it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from ..errors import Refusal
from .settings import IN_ANY_CASE, Section

_FLAGS = {"method": "--subspace", "rank": "--rank", "fit_on": "--fit-on", "seed": "--seed"}
Flags = Mapping[str, Any]  # some of a Subspace's keys. The method "none" asks for the whole state.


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

    def with_fit_on_resolved(self, constructions: Collection[str]) -> Subspace:
        """Give a copy with `fit_on` spelt as the materials spell it. Refuses a construction that they lack."""
        known = {name.casefold(): name for name in constructions} | {"": ""}
        if self.fit_on.strip().casefold() not in known:
            raise Refusal(
                f"There is no construction {self.fit_on!r:.80} to fit on. Choose from: {', '.join(constructions)}."
            )
        return self.model_copy(update={"fit_on": known[self.fit_on.strip().casefold()]})


def overridden(planned: Subspace | None, flags: Flags) -> Subspace | None:
    """Lay the flags over the study file's subspace. None means the whole state."""
    method = flags.get("method") or (planned.method if planned else "none")
    if method == "none":
        if others := [_FLAGS[key] for key in flags if key != "method"]:
            raise Refusal(f"{others[0]} is for a subspace. Add --subspace mean or --subspace das.")
        return None
    try:
        return Subspace.model_validate({**(planned.model_dump() if planned else {}), **flags})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        flag = _FLAGS[str(problem["loc"][0])] if problem["loc"] else "--rank"
        raise Refusal(f"{flag}: {problem['msg'].removeprefix('Value error, ')}.") from None
