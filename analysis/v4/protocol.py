"""V4's labels, signs and weights. The last two are for bare arrays: stored results carry their own."""

from __future__ import annotations

import xarray as xr

from .. import deviations
from ..cells import ResultError, disagreements

REVERSALS = [0, 1]
CANDIDATES = ["first", "second"]
KINDS = ["cross", "identity", "lexical", "random"]
GATE_FRACTION = 0.75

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


def sign_or_weights(data: xr.DataArray | xr.Dataset, name: str) -> xr.DataArray:
    """The signs or weights that travel with the data, or V4's where the labels are exactly V4's."""
    if name in data.coords or (isinstance(data, xr.Dataset) and name in data):
        return data[name].reset_coords(drop=True)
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
    if "answer_sign" in data.coords and "weights" in data["answer_sign"].attrs:
        return bool(data["answer_sign"].attrs["weights"] != "V4")
    other_studies = [each for each in deviations.of(data.attrs) if each.code is deviations.Code.OTHER_STUDY]
    return any({"contrasts", "components"} & set(each.about) for each in other_studies)


def log_odds(logp: xr.DataArray) -> xr.DataArray:
    """First-participant versus second-participant answer log probability."""
    return logp.sel(candidate="first", drop=True) - logp.sel(candidate="second", drop=True)
