"""V4's labels, signs and weights. The last two are for bare arrays: stored results carry their own."""

from __future__ import annotations

from typing import Any

import xarray as xr
from pydantic import BaseModel

from .. import deviations
from ..cells import ResultError, disagreements

REVERSALS = [0, 1]
CANDIDATES = ["first", "second"]
KINDS = ["cross", "identity", "lexical", "random"]

_CONSTRUCTIONS = ["active", "passive", "object_relative", "passive_relative"]


def _by_construction(*signs: int) -> xr.DataArray:
    return xr.DataArray(list(signs), {"construction": _CONSTRUCTIONS}) / 4


_C = xr.DataArray([0.5, 0.5], {"question": ["agent", "patient"]})  # what is common to the two questions
_D = xr.DataArray([0.5, -0.5], {"question": ["agent", "patient"]})  # how they differ
_CONTRASTS = {
    "first_mention": _by_construction(+1, +1, +1, +1) * _C,
    "event_subject": _by_construction(+1, +1, -1, -1) * _C,
    "semantic_agent": _by_construction(+1, -1, -1, +1) * _C,
    "construction_interaction": _by_construction(+1, -1, +1, -1) * _C,
    "role_selective": _by_construction(+1, -1, -1, +1) * _D,
}
_V4 = xr.Dataset(
    {
        "answer_sign": 8 * _CONTRASTS["role_selective"],  # +1 where the first participant is right, and else −1
        "component_weight": xr.Dataset({"C": _C, "D": _D}).to_dataarray("component"),
        "contrast_weight": xr.Dataset(_CONTRASTS).to_dataarray("contrast"),
    }
)


class Marks(BaseModel):
    """What V4-style data say of their study. The defaults are for bare arrays, and for files that lack a mark."""

    result: str = ""
    subspace: str = ""  # how it was fitted, if the patches were confined to one
    gate_fraction: float = 0.75
    strata: int | None = None  # how many the study has
    weights: str | None = None  # "V4", or "the study's own"

    @classmethod
    def of(cls, data: xr.DataArray | xr.Dataset) -> Marks:
        return cls(**attributes(data))


def attributes(data: xr.DataArray | xr.Dataset) -> dict[str, Any]:
    """The data's attributes, with those of `answer_sign`: as a coordinate's, they stay with any of the variables."""
    sign = _carried(data, "answer_sign")
    return data.attrs if sign is None else sign.attrs | data.attrs


def _carried(data: xr.DataArray | xr.Dataset, name: str) -> xr.DataArray | None:
    is_there = name in data.coords or (isinstance(data, xr.Dataset) and name in data)
    return data[name].reset_coords(drop=True) if is_there else None


def sign_or_weights(data: xr.DataArray | xr.Dataset, name: str) -> xr.DataArray:
    """The signs or weights that travel with the data, or V4's where the labels are exactly V4's."""
    if (own := _carried(data, name)) is not None:
        return own
    if name != "answer_sign" and _is_from_another_study(data):
        raise ResultError(f"These variables are from a study with weights of its own. Keep its {name} among them.")
    if any(set(data[dim].values) != set(_V4[dim].values) for dim in ("construction", "question")):
        raise ResultError(
            f"These are not V4's constructions and questions, so V4's {name} does not apply. "
            f"Attach your own as the coordinate {name}, or use a result file's variables."
        )
    return _V4[name].sel({dim: data[dim].values for dim in ("construction", "question") if dim in _V4[name].dims})


def are_v4s(**weights: xr.DataArray) -> bool:
    """Whether these signs or weights, each given by its variable's name, are V4's."""
    return not disagreements(xr.Dataset(weights), _V4[list(weights)], "V4")


def _is_from_another_study(data: xr.DataArray | xr.Dataset) -> bool:
    """Whether the data come from a study with other weights than V4's.

    A mark that travels with each variable says so. In a file that lacks it, the stamp's deviations do.
    """
    if weights := Marks.of(data).weights:
        return weights != "V4"
    other_studies = [each for each in deviations.of(data.attrs) if each.code is deviations.Code.OTHER_STUDY]
    return any({"contrasts", "components"} & set(each.about) for each in other_studies)


def log_odds(logp: xr.DataArray) -> xr.DataArray:
    """First-participant versus second-participant answer log probability."""
    return logp.sel(candidate="first", drop=True) - logp.sel(candidate="second", drop=True)
