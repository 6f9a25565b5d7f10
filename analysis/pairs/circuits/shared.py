"""The sentences and tables that circuits of edges and of units have in common."""

from __future__ import annotations

import pandas as pd
import xarray as xr

from ... import stamps
from ...spec.outcomes import Outcome, Probability
from ...stored import circuit_of
from ...wording.parts import Plot, Table, frame
from .. import words
from .measures import RANKINGS, RATIO_NAMES, accuracy, dim_of, kind_of, ratios_of, scores_of

TOP = 15
MOST_ROWS = 2_000  # in a folded table
FAITHFULNESS = (
    "With m the margin of the recipient's own answer, faithfulness is "
    "(m(circuit) − m(empty)) / (m(full) − m(empty)), a ratio of means over families."
)
NECESSITY = "Necessity is (m(full) − m(complement)) over the same."
OVERSTATED = "These are the families that chose the circuit, so they overstate its faithfulness."


def limits(result: xr.Dataset) -> str:
    kind = kind_of(result)
    share = (
        f"what all the {kind} carry that the circuit gives back"
        if dim_of(result) == "unit"
        else "the mean difference between the prompts of these pairs that the edges give back, with all else taken "
        "from the other prompt"
    )
    is_an_ablation = result.attrs.get("replacement", "swap") != "swap"
    left_out = "" if is_an_ablation else "Whatever both prompts need alike is left out of it. "
    return (
        f"Faithfulness is the share of {share}. A high one does not show that the circuit is the only one or the "
        f"smallest, that it holds for single prompts, or what its parts compute. {left_out}"
        f"A circuit that omits {kind} which work against the answer can exceed 1."
    )


def method(attrs: stamps.Attributes) -> str:
    steps = attrs["steps"]
    return "EAP" if steps == 1 else f"EAP-IG over the inputs, in {steps} steps"


def what_m_is(outcome: Outcome) -> list[str]:
    """A sentence on a circuit's margin, unless that is the default."""
    if outcome.is_a_distance:
        return ["Here m is −KL(the full model ‖ this pass), over the next token."]
    return ["Here that margin is in probability, and not in its log."] if isinstance(outcome, Probability) else []


def curve(found: xr.Dataset) -> Plot:
    return Plot("faithfulness_curve", "Faithfulness by the circuit's size, with 95% intervals over families.", found)


def curve_table(found: xr.Dataset, first: dict[str, str]) -> Table:
    """Faithfulness by size, after any further columns."""
    columns = first | {"faithfulness": "faithfulness", "faithfulness_low": "low", "faithfulness_high": "high"}
    columns |= {"signed_faithfulness": "by signed score", "overlap": "halves' overlap"}
    found = found.assign(accuracy=accuracy(found, found["curve_margin"].sel(ranking=RANKINGS[0], drop=True)))
    if found["accuracy"].notnull().all():
        columns["accuracy"] = "accuracy"
    caption = f"Faithfulness of the {kind_of(found)} of largest absolute score, with 95% intervals over families"
    return Table("curve", caption, words.table(found, columns, "size").rename(columns={"size": kind_of(found)}))


def largest(result: xr.Dataset, most: int, name: str, folded: bool = False) -> Table:
    """The edges or units of largest absolute score."""
    rows = frame(scores_of(result).rename("estimated score"), dim_of(result))
    if rows["estimated score"].isna().all() and dim_of(result) == "unit":
        return Table(name, f"The circuit's {kind_of(result)}", rows[["unit"]].head(most), folded)
    rows = rows.sort_values("estimated score", key=abs, ascending=False, kind="stable").head(most)
    caption = f"The {len(rows):,} largest {kind_of(result)}. A score is an estimate, not a measured effect"
    return Table(name, caption, rows, folded)


def ratios_table(result: xr.Dataset) -> Table:
    tables = []
    for measure in ratios_of(result):
        columns = {"families": "families", measure: "mean", f"{measure}_low": "low", f"{measure}_high": "high"}
        tables.append(words.table(result, columns, "contrast").assign(measure=RATIO_NAMES[measure]))
    table = pd.concat(tables, ignore_index=True).dropna(subset="mean")
    return Table("circuit", "The circuit, with 95% intervals over families", table[["measure", *table.columns[:-1]]])


def ratios_plot(result: xr.Dataset) -> Plot:
    caption = "The circuit, with 95% intervals. Dots are random circuits. A contrast that has no ratio is left out."
    return Plot("circuit_measures", caption, result)


def what_was_run(result: xr.Dataset) -> str:
    attrs, circuit = result.attrs, circuit_of(result)
    saved = ""
    if circuit and circuit.is_found:
        saved = f" Its scores are in {attrs['circuit_result']}.nc, whose SHA256 was recorded before this scoring began."
    return f"We ran {circuit} on {words.size(result)} ({attrs['split']}), {words.directions(attrs)}.{saved}"
