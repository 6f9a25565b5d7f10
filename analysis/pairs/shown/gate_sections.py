"""The gate, and a table's examples, in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from ...wording.parts import Methods, Part, Table, methods_opening, numerical_checks
from ...wording.phrases import SPACES, with_spaces_shown
from .. import words
from ..gate import gated_conditions
from ..tasks import FACT, ONE_ANSWER, task_of
from ..words import SCORING
from .findings import margins_plot

_MOST_ROWS = 2_000  # in a folded table
_MOST_EXAMPLES = 6  # pairs
_LONGEST_EXAMPLE = 400  # characters


def development(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The gate: each model's counts and, in full, examples, the margins and the methods."""
    for number, model in enumerate(dataset["model"].values, 1):
        yield from _gate_of_model(dataset.sel(model=model, drop=True), model, number, full)
    if full:
        task = task_of(dataset)
        yield examples(dataset)
        yield margins_plot(dataset)
        yield numerical_checks(dataset)
        yield Methods(
            "Methods: the gate",
            f"The gate used {words.size(dataset)} set aside for development, and required "
            f"{dataset.attrs['gate_fraction']:.0%} of each construction's {words.gated(task, dataset.attrs)} to "
            f"{task.succeed}; ties failed.",
            (methods_opening(dataset), SCORING),
        )


def _gate_of_model(scores: xr.Dataset, model: str, number: int, full: bool) -> Iterator[Part]:
    """One model's counts by construction and, in full, the prompts that it got wrong. `number` names its tables."""
    task = task_of(scores)
    counts = {"prompts": task.unit, "prompts_correct": "right", "prompts_required": "needed"}
    table = words.table(scores, counts, "stratum").rename(columns={"stratum": "construction"})
    table["gate"] = np.where(scores["stratum_passed"], "pass", "FAIL")
    verdict = "PASSED" if scores["passed"] else "FAILED"
    counted = f"{words.gated(task, scores.attrs).capitalize()} that {task.succeed}"
    yield Table(f"gate-{number}", f"Gate {verdict} for {model}. {counted}.", table)
    if task is ONE_ANSWER:
        yield f"After the source, the answer was likelier by a mean of {scores['margin'].mean().item():.2f} nats."
    elif task is FACT:
        yield f"The answer had a median probability of {np.exp(scores['baseline_logp'].median().item()):.1%}."
    else:
        mass = xr.apply_ufunc(np.exp, scores["baseline_logp"]).sum("candidate").median().item()
        right = (scores["margin"] > 0).mean("pair").to_series()
        shares = " and ".join(f"{share:.0%} of {condition} prompts" for condition, share in right.items())
        yield f"{shares} were answered rightly. The two answers held a median {mass:.1%} of the probability."
    gated = scores.sel(condition=gated_conditions(scores))
    wrong = words.table(gated, {"prompt": "prompt", "margin": "margin"}, "pair", "condition").query("margin <= 0")
    if full and len(wrong):
        caption = f"The {min(len(wrong), _MOST_ROWS)} {task.unit} that {model} got most wrong (nats)"
        yield Table(f"wrong-{number}", caption, wrong.nsmallest(_MOST_ROWS, "margin"), folded=True)


def examples(dataset: xr.Dataset) -> Table:
    """A table of the first pair of each construction, and of the pairs after them if that makes fewer than three."""
    constructions = pd.Series(dataset["construction"].values)
    place_in_construction = constructions.groupby(constructions).cumcount()
    count = min(max(constructions.nunique(), 3), _MOST_EXAMPLES)
    shown = place_in_construction.sort_values(kind="stable").index[:count]
    rows = []
    for index in sorted(shown):
        pair = dataset.isel(pair=index)
        for condition in dataset["condition"].values:
            prompt = pair["prompt"].sel(condition=condition).item()
            answer = pair["answer"].sel(candidate=condition if condition in pair["candidate"] else "answer").item()
            rows.append((pair["pair"].item(), condition, _shortened(prompt), _shortened(answer)))
    table = pd.DataFrame(rows, columns=["pair", "condition", "prompt", "answer"])
    return Table("examples", f"Some pairs, as the model read them. {SPACES}", table)


def _shortened(text: str) -> str:
    """A text with its spaces shown, and without its middle if it is long."""
    if len(text) > _LONGEST_EXAMPLE:
        text = f"{text[: _LONGEST_EXAMPLE // 2]}…{text[-_LONGEST_EXAMPLE // 2 :]}"
    return with_spaces_shown(text)
