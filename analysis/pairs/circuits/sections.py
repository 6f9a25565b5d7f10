"""Edge scores, and a tested circuit, in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ... import stamps
from ...stats.intervals import Rule
from ...stored import circuit_of
from ...wording.parts import Finding, Methods, Notice, Part, Plot, methods_opening, numerical_checks
from ...wording.phrases import numbers, of_unknown_origin
from .. import words
from ..effects import OVERALL
from ..tasks import outcome_of, task_of
from . import shared, unit_sections
from .graph import AFTER_NORMS, Graph
from .measures import (
    CONTROL,
    MOST_DRAWN,
    RANDOM_CIRCUITS,
    RANKINGS,
    accuracy,
    dim_of,
    has_scores,
    kind_of,
    size_to_show,
)

_OVERSHOOTS, _NEGLIGIBLE = 1.05, 0.05  # of faithfulness
GRAPH = (
    "The graph has the nodes and edges of MIB (Mueller et al. 2025). To run a circuit, each edge outside it carries "
    f"its sender's value on the pair's other prompt. {shared.FAITHFULNESS}"
)
NOT_MIBS = (
    "For a model that normalises its attention's output, as Gemma does, the graph is not MIB's, and their figures "
    "cannot be compared: a head's value is its share after that norm, and MIB takes it before."
)
RANDOM = f"{RANDOM_CIRCUITS} seeded random circuits of whole paths, each with as many edges as lie on the circuit's"
OF_THE_INPUT = (
    "Necessity's control is the necessity of just the circuit's edges from the input. Where that would be found "
    "necessary too, a hypothesis of necessity is inconclusive."
)


def ratio_in_words(cell: xr.Dataset, name: str, first: bool = False) -> str:
    """A ratio with its interval, as in "0.77 (0.70 to 0.83)". The `first` also says what the interval is."""
    mean, low, high = numbers(*(cell[name + end].item() for end in ("", "_low", "_high")))
    if mean == "nan":
        return "undefined, since the full model's mean margin is not above the empty one's"
    return f"{mean} (no interval)" if low == "nan" else f"{mean} ({'95% interval ' if first else ''}{low} to {high})"


def finding(found: xr.Dataset) -> Finding:
    """The faithfulness of the circuit that is drawn, and how far two halves of the families agree on it."""
    at = found.sel(size=size_to_show(found))
    count, kind = found.sizes[dim_of(found)], kind_of(found)
    full = found["curve_margin"].sel(ranking=RANKINGS[0], size=count)
    sentences = [
        f"Of {count:,} {kind}, the {at['size'].item():,} of largest score by {shared.method(found.attrs)} had a "
        f"faithfulness of {ratio_in_words(at, 'faithfulness', first=True)}, on the families that chose them.",
        _what_it_gives_back(at, at["curve_margin"].sel(ranking=RANKINGS[0]), full),
        f"Two halves of those families chose {at['overlap'].item():.0%} of the same {kind}.",
    ]
    warning = (
        "Faithfulness on the families that chose a circuit overstates it. `confirm --circuit` tests one on others."
    )
    return Finding([*filter(None, sentences)], shared.curve(found), [warning])


def _what_it_gives_back(
    cell: xr.Dataset, with_the_circuit: xr.DataArray, with_all: xr.DataArray, briefly: bool = False
) -> str:
    """Word a circuit's faithfulness by its value, and give its accuracy beside the model's, from these margins.

    `briefly` leaves out a faithfulness that neither overshoots nor is negligible.
    """
    faithfulness = cell["faithfulness"].item()
    of_units = dim_of(cell) == "unit"
    whole = f"what all the {kind_of(cell)} carry" if of_units else "the mean difference between the prompts"
    clauses = []
    if faithfulness > _OVERSHOOTS:
        clauses.append(
            f"overshoots the model by {faithfulness - 1:.0%}, so it omits {kind_of(cell)} that work against the answer"
        )
    elif faithfulness >= _NEGLIGIBLE and not briefly:
        clauses.append(f"gives back {faithfulness:.0%} of {whole}")
    elif faithfulness < _NEGLIGIBLE:
        clauses.append(f"gives back next to none of {whole}")
    own, models = (accuracy(cell, margins).item() for margins in (with_the_circuit, with_all))
    if np.isfinite(own):
        clauses.append(f"is right on {own:.0%} of the {task_of(cell).unit}, where the model is on {models:.0%}")
    said = f"The circuit {'. It '.join(clauses)}." if clauses else ""
    return f"{said} {unit_sections.what_all_carry(cell)}".strip() if of_units else said


def _not_mibs(attrs: stamps.Attributes) -> list[str]:
    return [NOT_MIBS] if AFTER_NORMS in attrs else []


def _graph(result: xr.Dataset) -> str:
    return " ".join([GRAPH, *shared.what_m_is(outcome_of(result)), *_not_mibs(result.attrs)])


def can_be_drawn(tested: xr.Dataset) -> bool:
    """Whether a circuit is small enough to draw whole, or has scores by which to choose among its edges."""
    return dim_of(tested) == "unit" or has_scores(tested) or tested["on_a_path"].sum().item() <= MOST_DRAWN


def picture(result: xr.Dataset) -> Plot:
    """The plot of a tested circuit, or of the one that stands for a result of `circuit`."""
    if dim_of(result) == "unit":
        return unit_sections.picture(result)
    size = size_to_show(result)
    is_scored = has_scores(result)
    is_cut = is_scored and size > MOST_DRAWN
    which = f"The {MOST_DRAWN} largest of the circuit's {size:,} edges" if is_cut else f"The circuit of {size:,} edges"
    caption = f"{which}, without any that lie on no whole path."
    if is_scored:
        caption += " A line's colour and width show its estimated score, summed over any query, key and value."
    return Plot("circuit_graph", caption, result)


def scored(found: xr.Dataset, full: bool) -> Iterator[Part]:
    """The result of `circuit`: the curve, the areas and the top edges and, in full, the pictures and the methods."""
    if dim_of(found) == "unit":
        yield from unit_sections.scored(found, full)
        return
    yield " ".join([f"{words.size(found)}, run {words.directions(found.attrs)}.", *shared.what_m_is(outcome_of(found))])
    yield shared.curve_table(found, {"edges_on_a_path": "on a path"})
    yield from map(Notice, _not_mibs(found.attrs))
    cpr, cmd = numbers(found["cpr"].item(), found["cmd"].item())
    yield (
        f"MIB's areas are CPR {cpr} and CMD {cmd}. They put 85% of their weight on circuits of a fifth of the edges or "
        "more, so read them with the curve." + ("" if outcome_of(found).is_of_logp else " MIB's own are not by KL.")
    )
    yield shared.largest(found, shared.TOP, "top-edges")
    if full:
        yield shared.curve(found)
        yield picture(found)
        yield shared.largest(found, shared.MOST_ROWS, "edges", folded=True)
    yield numerical_checks(found)
    if full:
        yield Methods(
            "Methods: finding the circuit",
            f"On {words.size(found)} (development) we scored every edge by {shared.method(found.attrs)} (Hanna, "
            "Pezzelle and Belinkov 2024): the sender's value less its value on the other prompt, times the gradient "
            f"of the margin at the receiver, summed over tokens and averaged over prompts. {_graph(found)} "
            "The analysis is exploratory.",
            (methods_opening(found), words.SCORING),
        )
        yield Methods("Limits of a circuit", shared.limits(found))


def sentences(name: str, result: xr.Dataset) -> list[str]:
    """A tested circuit's overall faithfulness and necessity, beside their controls. `name` is its test's."""
    overall = result.sel(contrast=OVERALL)
    circuit = str(circuit_of(result))
    subject = f"In “{name}”, {circuit}" if name else circuit[0].upper() + circuit[1:]
    faithfulness = ratio_in_words(overall, "faithfulness", first=True)
    found = [f"{subject} had a faithfulness of {faithfulness}, over {overall['families'].item()} families."]
    margins = result["circuit_margin"]
    found.append(_what_it_gives_back(overall, margins.sel(part="circuit"), margins.sel(part="full")))
    random = overall["random_faithfulness"].values
    if np.isfinite(random).all():
        low, high = numbers(random.min(), random.max())
        found.append(f"{len(random)} random circuits had faithfulness from {low} to {high}.")
        necessity = f"Its necessity was {ratio_in_words(overall, 'necessity')}"
        if CONTROL in result:
            necessity += f", and that of its edges from the input alone {ratio_in_words(overall, CONTROL)}"
        found.append(f"{necessity}.")
    return [*filter(None, found)]


def accuracy_in_words(name: str, result: xr.Dataset) -> str:
    """How far a tested circuit does the task, beside the model. `name` is its test's."""
    margins = result["circuit_margin"]
    own, full = margins.sel(part="circuit"), margins.sel(part="full")
    said = _what_it_gives_back(result.sel(contrast=OVERALL), own, full, briefly=True)
    return said.replace("The circuit", f"The circuit “{name}”", 1) if name else said


def tested(result: xr.Dataset, full: bool) -> Iterator[Part]:
    """A tested circuit: its measures by contrast and, in full, its pictures, its edges and the methods."""
    if dim_of(result) == "unit":
        yield from unit_sections.tested(result, full)
        return
    attrs, circuit = result.attrs, circuit_of(result)
    assert circuit
    on_a_path = int(result["on_a_path"].sum())
    yield (
        f"The circuit has {result.sizes['edge']:,} of the model's {Graph.of(attrs).size:,} edges, of which "
        f"{on_a_path:,} lie on a path from the input to the logits. Each random circuit has {on_a_path:,}."
    )
    if attrs["split"] == "development" and not circuit.file:
        yield Notice(shared.OVERSTATED)
    unknown = [of_unknown_origin(str(circuit))] if circuit.file else []
    yield from map(Notice, unknown)
    yield from map(Notice, _not_mibs(attrs))
    yield shared.ratios_table(result)
    if not full:
        return
    yield shared.ratios_plot(result)
    if can_be_drawn(result):
        yield picture(result)
    else:
        yield "The circuit is too large to draw, and has no scores to choose by."
    yield shared.largest(result, shared.MOST_ROWS, "edges", folded=True)
    method = [
        shared.what_was_run(result),
        *unknown,
        f"{_graph(result)} {shared.NECESSITY} The control of faithfulness was {RANDOM}.",
        *([OF_THE_INPUT] if CONTROL in result else []),
        f"{Rule.of(attrs).in_words()} A ratio's is by the delta method. No pair was excluded.",
        f"The analysis is {stamps.evidence(attrs)}.",
    ]
    yield Methods(
        f"Methods: the {attrs['title'].lower()} of a circuit",
        " ".join(method),
        (methods_opening(result), words.SCORING),
    )
    yield Methods("Limits of a circuit", shared.limits(result))
