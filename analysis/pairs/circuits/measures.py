"""Faithfulness and necessity, from a circuit's margins. A margin, m, is that of the recipient's own answer."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from ...cells import ROUNDING_MARGIN, beyond, complete, disagreements, labelled
from ...spec.units import EDGES
from ...stats.intervals import Rule
from ...stored import circuit_of
from .. import effects, families, values
from ..effects import OVERALL
from ..tasks import ONE_ANSWER, ROLES, Task, directions_of, outcome_of, task_of
from .graph import Graph, largest

PER_MILLE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)  # of the edges: the sizes on the curve, as in MIB
RANKINGS = ["absolute", "signed"]
PARTS = ["full", "empty", "circuit", "complement"]
RANDOM_CIRCUITS = 20
MOST_DRAWN = 350  # edges
_FAITHFUL = 0.9
_CARRIED = "(m(full) − m(empty)) over the whole difference between the prompts"
CONTROL = "necessity_control"
RATIO_NAMES = {"faithfulness": "faithfulness", "necessity": "necessity", CONTROL: "necessity's control"}
_RATIOS = {  # each one's numerator, as one part's margin less another's
    "faithfulness": ("circuit", "empty"),
    "necessity": ("full", "complement"),
    CONTROL: ("full", "control"),
}
_RECOMPUTED = "the value recomputed from the raw scores"


def dim_of(result: xr.Dataset) -> str:
    """The dimension of a circuit's members."""
    return "unit" if "unit_score" in result else "edge"


def kind_of(result: xr.Dataset) -> str:
    """What its members are, as in "neurons"."""
    return result.attrs["of"] if dim_of(result) == "unit" else EDGES


def scores_of(result: xr.Dataset) -> xr.DataArray:
    return result[f"{dim_of(result)}_score"]


def sizes_of(count: int) -> list[int]:
    """How many of so many edges or units each share is, rounded down. Of a few, some are the same."""
    return [count * share // 1000 for share in PER_MILLE]


def size_to_show(found: xr.Dataset) -> int:
    """A tested circuit's size, or one of a curve's.

    Of edges it is the largest that can be drawn whole, or else the smallest. Of units it is the smallest with a
    faithfulness of 0.9, or else the largest.
    """
    if circuit_of(found):
        return found.sizes[dim_of(found)]
    sizes = [int(size) for size in found["size"].values if size > 0]
    if dim_of(found) == "unit":
        return next((size for size in sizes if found["faithfulness"].sel(size=size) >= _FAITHFUL), max(sizes))
    return max((size for size in sizes if size <= MOST_DRAWN), default=min(sizes))


def has_scores(result: xr.Dataset) -> bool:
    """Whether its members can be ranked. A circuit's file may have no scores, or only zeros."""
    return not circuit_of(result) or bool(scores_of(result).fillna(0).any())


def ranked(scores: np.ndarray, ranking: str) -> np.ndarray:
    return abs(scores) if ranking == "absolute" else scores


def _by_pair(result: xr.Dataset, margins: xr.DataArray) -> xr.DataArray:
    """The mean of these margins over each pair's recipients."""
    recipients = [ROLES[direction][1] for direction in directions_of(result.attrs)]
    return complete(margins.sel(condition=recipients)).mean("condition").transpose("pair", ...)


def _ratio(result: xr.Dataset, gains: xr.DataArray, wholes: xr.DataArray, contrast: str) -> np.ndarray:
    """The mean of `gains` over that of `wholes`, and its interval over families, as (3, *the other dimensions)."""
    by_family = families.in_contrast(result, gains, contrast).to_numpy().T
    summary = families.no_summary(len(by_family))
    if not (result["contrast_weight"].sel(contrast=contrast) < 0).any():  # a difference is no share of anything
        divisors = families.in_contrast(result, wholes, contrast)[0].to_numpy()
        summary = families.share_recovered(by_family, divisors, Rule.of(result.attrs))
    return summary.reshape(3, *gains.shape[1:])


def _with_ends(name: str, summary: np.ndarray, dim: str, long_name: str) -> dict[str, xr.Variable]:
    return effects.with_ends((name, f"{name}_low", f"{name}_high"), summary, {dim: summary.shape[1]}, long_name, "1")


def curve(found: xr.Dataset) -> xr.Dataset:
    """From the result of `circuit`: faithfulness by size, MIB's two areas, and how far the two halves agree."""
    dim, kind, sizes = dim_of(found), kind_of(found), found["size"].values.tolist()
    gains = _by_pair(found, found["curve_margin"] - found["empty_margin"]).transpose("pair", "ranking", "size")
    wholes = gains.sel(ranking=RANKINGS[0], size=found.sizes[dim])
    absolute, signed = _ratio(found, gains.sel(ranking=RANKINGS), wholes, OVERALL).swapaxes(0, 1)
    shares, at_shares = np.array(PER_MILLE) / 1000, [sizes.index(size) for size in sizes_of(found.sizes[dim])]

    scores, halves = abs(scores_of(found).values), abs(found["half_score"].transpose("half", dim).values)
    if dim == "edge":
        graph = Graph.of(found.attrs)
        on_a_path = [graph.pruned(largest(scores, size)).sum() for size in sizes]
        further = {"edges_on_a_path": labelled(xr.DataArray(on_a_path, dims="size"), "edges left by pruning")}
    else:
        further = {"carried": labelled(xr.DataArray(_carried(found, wholes, OVERALL)), _CARRIED)}
    overlap = [(largest(halves[0], size) & largest(halves[1], size)).sum() / size if size else np.nan for size in sizes]
    described = "(m(circuit) − m(empty)) / (m(full) − m(empty))"
    return xr.Dataset(
        {
            **_with_ends("faithfulness", absolute, "size", f"{described}, for the {kind} of largest absolute score"),
            **_with_ends("signed_faithfulness", signed, "size", f"{described}, for the {kind} of largest signed score"),
            "cpr": labelled(xr.DataArray(np.trapezoid(signed[0, at_shares], shares)), "area under signed_faithfulness"),
            "cmd": labelled(
                xr.DataArray(np.trapezoid(abs(1 - absolute[0, at_shares]), shares)), "area under |1 − faithfulness|"
            ),
            **further,
            "overlap": labelled(xr.DataArray(overlap, dims="size"), f"share of the {kind} that both halves choose"),
        },
        {"size": sizes},
    )


def _carried(result: xr.Dataset, wholes: xr.DataArray, contrast: str) -> float:
    """The share of the difference between the prompts that all the units carry. A divergence has none."""
    if not outcome_of(result).is_of_logp:
        return np.nan
    logp = values.unpatched_logp(result)
    between = values.of_prompts(result, logp, of_donor=True) - values.of_prompts(result, logp)
    return float(_ratio(result, wholes.reset_coords(drop=True), between.mean("direction"), contrast)[0])


def family_values(tested: xr.Dataset, measure: str, contrast: str) -> tuple[pd.Series, pd.Series]:
    """Each family's numerator of one of a tested circuit's ratios, and its denominator."""
    gains, wholes = _differences(tested, measure)
    return families.in_contrast(tested, gains, contrast)[0], families.in_contrast(tested, wholes, contrast)[0]


def ratios_of(tested: xr.Dataset) -> list[str]:
    """The ratios that a tested circuit has. Only that of edges has a control of necessity, and not in format 3."""
    return [name for name in _RATIOS if name != CONTROL or "control_margin" in tested]


def _differences(tested: xr.Dataset, measure: str) -> tuple[xr.DataArray, xr.DataArray]:
    def margin(part: str) -> xr.DataArray:
        found = tested["control_margin"] if part == "control" else tested["circuit_margin"].sel(part=part, drop=True)
        return _by_pair(tested, found)

    one, other = _RATIOS[measure]
    return margin(one) - margin(other), margin("full") - margin("empty")


def accuracy(result: xr.Dataset, margins: xr.DataArray) -> xr.DataArray:
    """The share of prompts that these margins get right, counted as the gate counts them.

    With one answer it is the share of pairs, which is NaN unless both prompts were run. A divergence has none.
    """
    if outcome_of(result).is_a_distance:
        margins = margins * np.nan
    prompts = ["pair", "condition"]
    if task_of(result) is ONE_ANSWER:
        margins, prompts = margins.sum("condition", skipna=False), ["pair"]
    return (margins > 0).where(margins.notnull()).mean(prompts)


def leaves_no_path(tested: xr.Dataset) -> bool:
    """Whether every path from the input to the logits has an edge of the circuit, so that its necessity must be 1."""
    graph = Graph.of(tested.attrs)
    return not graph.pruned(~graph.chosen(tested["edge"].values)).any()


def of_a_test(tested: xr.Dataset) -> xr.Dataset:
    """A tested circuit's ratios by contrast, and each random circuit's faithfulness."""
    contrasts = tested["contrast"].values.tolist()
    variables: dict[str, xr.Variable] = {}
    for measure in ratios_of(tested):
        one, other = _RATIOS[measure]
        summary = np.stack([_ratio(tested, *_differences(tested, measure), each) for each in contrasts], axis=-1)
        long_name = f"(m({one}) − m({other})) / (m(full) − m(empty))"
        variables |= _with_ends(measure, summary, "contrast", long_name)
    _, wholes = _differences(tested, "faithfulness")
    gains = _by_pair(tested, tested["random_margin"] - tested["circuit_margin"].sel(part="empty", drop=True))
    random = np.stack([_ratio(tested, gains, wholes, each)[0] for each in contrasts], axis=-1)
    counts = [len(families.in_contrast(tested, wholes, each)) for each in contrasts]
    if dim_of(tested) == "unit":
        carried = [_carried(tested, wholes, each) for each in contrasts]
        variables["carried"] = labelled(xr.DataArray(carried, dims="contrast"), _CARRIED).variable
    return xr.Dataset(variables, {"contrast": contrasts}).assign(
        random_faithfulness=labelled(
            xr.DataArray(random, dims=("random", "contrast")), "faithfulness of a random circuit"
        ),
        families=labelled(xr.DataArray(counts, dims="contrast"), "families that have the contrast"),
    )


def verify_curve(found: xr.Dataset) -> list[str]:
    """Recompute the curve, and hold its two ends to the unpatched prompts."""
    if dim_of(found) == "edge" and found["edge"].values.tolist() != Graph.of(found.attrs).edges:
        return ["its edges are not those of its graph"]
    full = found["curve_margin"].sel(size=found.sizes[dim_of(found)], ranking=RANKINGS[0], drop=True)
    return disagreements(found, curve(found), _RECOMPUTED) + _end_problems(found, full, found["empty_margin"])


def verify_test(tested: xr.Dataset) -> list[str]:
    """Recompute a tested circuit's measures, and hold its full and empty margins to the unpatched prompts."""
    recomputed = of_a_test(tested).assign(margin=values.margin(tested))
    circuit = circuit_of(tested)
    if dim_of(tested) == "edge":
        graph = Graph.of(tested.attrs)
        inside = graph.chosen(tested["edge"].values)
        is_on_a_path = pd.Series(graph.pruned(inside), graph.edges)[tested["edge"].values].to_numpy()
        recomputed["on_a_path"] = tested["on_a_path"].copy(data=is_on_a_path)
    elif circuit and circuit.circuit not in (tested.sizes["unit"], tuple(tested["unit"].values)):
        return ["its units are not those of its test"]
    full, empty = (tested["circuit_margin"].sel(part=part, drop=True) for part in PARTS[:2])
    return disagreements(tested, recomputed, _RECOMPUTED) + _end_problems(tested, full, empty)


def signs(task: Task) -> dict[str, float]:
    """Each answer's sign in the base's margin. The source's margin has the opposite ones."""
    return {"answer": -1.0} if task is ONE_ANSWER else {"base": 1.0, "source": -1.0}


def _end_problems(result: xr.Dataset, full: xr.DataArray, empty: xr.DataArray) -> list[str]:
    """With all edges the model must give each recipient's own margin, and with none, what it gives on the donor.

    Units are not all of the model, so with none of them its margin is not known.
    """
    of_edges = dim_of(result) == "edge"
    keys = ("tolerance_graph", "graph_error") if of_edges else ("tolerance_engines", "engine_difference")
    limit = ROUNDING_MARGIN * np.nanmax([result.attrs[key] for key in keys])
    logp = values.unpatched_logp(result)
    problems = []
    for direction in directions_of(result.attrs):
        donor, recipient = ROLES[direction]
        ends = [(full, recipient, f"all {kind_of(result)}"), *([(empty, donor, "no edges")] if of_edges else [])]
        for margins, condition, what in ends:
            error = margins.sel(condition=recipient, drop=True)  # a divergence from the recipient itself is 0
            if outcome_of(result).is_of_logp:
                error = error + values.of_prompts(result, logp, condition == donor).sel(direction=direction, drop=True)
            elif condition == donor:
                continue
            problems += beyond(error, limit, f"with {what}, the {recipient} does not give the {condition}'s scores")
    return problems
