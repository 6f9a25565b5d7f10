"""The subspace that a patch is confined to, as a study file or the flags give it."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import Field

from patchstudy.analysis.runs.run import sha256
from patchstudy.analysis.stamps import ALL

from ..errors import Refusal
from .files import TextFile
from .settings import IN_ANY_CASE, Section

_FLAGS = {"method": "--subspace", "rank": "--rank", "fit_on": "--fit-on", "seed": "--seed"}
METHODS = ("mean", "das", "none")  # the last asks for the whole state
ARRAYS = (".npy", ".safetensors")
Flags = Mapping[str, Any]  # some of a Subspace's keys. In place of a method there may be `Directions`.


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
        """Its settings as the history keeps them. A mean has no seed and no recipe, so those are left out."""
        return self.model_dump(include=None if self.method == "das" else {"method", "rank", "fit_on"})

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that describe it, for each result that is made with it."""
        found = {"subspace": self.method, "rank": self.rank, "fit_on": self.fit_on or ALL}
        if self.method == "das":
            recipe = self.model_dump(include={"seed", "steps", "batch", "learning_rate"})
            found |= {f"das_{key}": value for key, value in recipe.items()}
        return found

    def with_fit_on_resolved(self, constructions: Collection[str]) -> Subspace:
        """Give a copy with `fit_on` spelt as the materials spell it. Refuses a construction that they lack."""
        known = {name.casefold(): name for name in constructions} | {"": ""}
        if self.fit_on.strip().casefold() not in known:
            raise Refusal(
                f"There is no construction {self.fit_on!r:.80} to fit on. Choose from: {', '.join(constructions)}."
            )
        return self.model_copy(update={"fit_on": known[self.fit_on.strip().casefold()]})


@dataclass(frozen=True)
class Directions:
    """The user's own directions, from a file. Two are equal if their files have the same bytes."""

    sha256: str
    name: str = field(compare=False)
    data: bytes = field(compare=False, repr=False)
    columns: np.ndarray = field(compare=False, repr=False)  # orthonormal, as (unit, axis)

    @classmethod
    def of(cls, file: TextFile, name: str = "") -> Directions:
        """Read the rows of a .npy or .safetensors array, and orthonormalise them. `name` is by default the file's."""
        name = name or file.path.name
        rows = np.atleast_2d(_array(file, name))
        if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "fiu" or not np.isfinite(rows).all():
            raise Refusal(f"{file.path} must hold finite numbers, with one direction in each row.")
        if len(rows) > rows.shape[1]:
            raise Refusal(
                f"{file.path} has {len(rows):,} rows of {rows.shape[1]:,} units, and a subspace has no more directions "
                "than units. If it is a dictionary, save only the rows of the features to patch together. If its "
                "directions are its columns, transpose it."
            )
        lengths = np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
        columns, upper = np.linalg.qr((rows / np.where(lengths, lengths, 1)).T)
        if (spanned := np.flatnonzero(abs(upper.diagonal()) < 1e-5)).size:
            raise Refusal(
                f"{file.path}: row {spanned[0]} (from 0) is zero, or lies in the span of those above. Delete it."
            )
        return cls(sha256(file.data), name, file.data, columns * np.sign(upper.diagonal()))

    @property
    def request(self) -> dict[str, Any]:
        return {"method": "file", "rank": self.columns.shape[1], "file": self.name, "sha256": self.sha256}

    @property
    def attrs(self) -> dict[str, Any]:
        rank = self.columns.shape[1]
        return {"subspace": "file", "rank": rank, "directions_file": self.name, "directions_sha256": self.sha256}


def _array(file: TextFile, name: str) -> np.ndarray:
    """The one array in a file. Nothing in it is run."""
    import safetensors.numpy

    try:
        if name.lower().endswith(".npy"):
            return np.lib.format.read_array(io.BytesIO(file.data), allow_pickle=False)
        arrays = safetensors.numpy.load(file.data)
    except Exception as error:  # each library raises several types for a damaged file
        raise Refusal(f"{file.path} cannot be read as an array ({error!s:.100}). Save it again, in float32.") from None
    if len(arrays) != 1:
        raise Refusal(f"{file.path} holds {len(arrays)} arrays. Save only the directions, as the rows of one.")
    return next(iter(arrays.values()))


def overridden(planned: Subspace | Directions | None, flags: Flags) -> Subspace | Directions | None:
    """Lay the flags over the study file's subspace. None means the whole state."""
    method = flags.get("method") or (planned.method if isinstance(planned, Subspace) else planned or "none")
    if method == "none" or isinstance(method, Directions):
        if others := [_FLAGS[key] for key in flags if key != "method"]:
            raise Refusal(f"{others[0]} is for a subspace that is fitted. Add --subspace mean or --subspace das.")
        return None if method == "none" else method
    try:
        return Subspace.model_validate({**(planned.model_dump() if isinstance(planned, Subspace) else {}), **flags})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        flag = _FLAGS[str(problem["loc"][0])] if problem["loc"] else "--rank"
        raise Refusal(f"{flag}: {problem['msg'].removeprefix('Value error, ')}.") from None
