"""A run's study in its own terms, and its record: for the report, the methods and the preregistration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from .. import deviations
from ..runs.history import Disclosed
from ..runs.registration import Registration
from ..runs.run import PREREGISTRATION, Run
from ..spec.hypothesis import Hypothesis
from ..wording.parts import Bullets, Heading, Part, Table


def _within(settings: dict[str, Any], table: str) -> dict[str, Any]:
    """One table of a flattened study file: the keys that begin with "`table`.", without that prefix."""
    return {key.removeprefix(f"{table}."): value for key, value in settings.items() if key.startswith(f"{table}.")}


def _weights(settings: dict[str, Any], table: str) -> pd.DataFrame:
    """Tabulate the study file's "components" or "contrasts", with a row for each and its weights in words."""
    terms: dict[str, list[str]] = {}
    for key, weight in _within(settings, table).items():
        name, _, term = key.rpartition(".")
        text = f"{weight:+g} {term}"
        terms.setdefault(name, []).append(text.replace("-", "−", 1) if weight < 0 else text)
    weights = [", ".join(row) for row in terms.values()]
    return pd.DataFrame({table.removesuffix("s"): list(terms), "weights": weights})


def _names_with(settings: dict[str, Any], field: str) -> list[str]:
    """Each name for which there is a key "name.`field`"."""
    return [key.removesuffix(f".{field}") for key in settings if key.endswith(f".{field}")]


def design(frozen: Registration) -> Iterator[Part]:
    """Tabulate the study file's constructions, questions, components and contrasts, where it has them."""
    settings = frozen.study
    if questions := _within(settings, "questions"):
        constructions = _within(settings, "constructions")
        rows = []
        for name in _names_with(constructions, "sentence"):
            construction = _within(constructions, name)
            answers = ", ".join(f"{question}: {construction[f'answers.{question}']}" for question in questions)
            rows.append((name, construction["sentence"], answers))
        caption = "The constructions. The gap condition removes the text in brackets."
        yield Table("constructions", caption, pd.DataFrame(rows, columns=["construction", "sentence", "right answers"]))
        yield Table("questions", "The questions", pd.DataFrame(questions.items(), columns=["question", "wording"]))
        yield Table("components", "Components weight the effect over questions", _weights(settings, "components"))
    if _within(settings, "contrasts"):
        caption = "Contrasts weight the constructions, and are scaled so that the weights' absolute values sum to 1"
        if frozen.kind == "pairs" and frozen.rules.keeps_weights:
            caption = "A contrast is the sum of its constructions' effects, each times its weight"
        yield Table("weights", caption, _weights(settings, "contrasts"))


def hypotheses(frozen: Registration) -> Iterator[Part]:
    """List the frozen hypotheses in words, if there are any."""
    stated = _within(frozen.study, "hypotheses")
    lines = [
        f"{name}: {Hypothesis.model_construct(**_within(stated, name))}" for name in _names_with(stated, "direction")
    ]
    if lines:
        yield Bullets("The hypotheses, as they were frozen:", lines)


def study(frozen: Registration) -> list[Part]:
    """The chapter on the study: its hypotheses and design under a heading, or nothing if it has neither."""
    parts = [*hypotheses(frozen), *design(frozen)]
    return [Heading("The study"), *parts] if parts else []


def amendments(frozen: Registration) -> Iterator[Part]:
    """Say which study this one amends, if any, and why, and what changed."""
    if lineage := frozen.lineage:
        yield f"This study amends {lineage.parent}. Reason given: {lineage.reason}"
        yield Table("amendment", "Changes from its parent", pd.DataFrame({"change": lineage.difference}))
        yield f"Families seen by its ancestors: {', '.join(lineage.seen) or 'none'}."


def hashes(run: Run) -> Table:
    """Tabulate the hash of everything that was frozen."""
    frozen = run.registration
    rows = [("record.json", run.id), *frozen.files.items(), ("patchstudy's source", frozen.source)]
    rows += [(model.name, model.revision) for model in frozen.models]
    if run.preregistration:
        rows.append((PREREGISTRATION, run.preregistration.sha256))
    caption = f"Frozen on {frozen.created}: the SHA256 of each file, and each model's revision"
    return Table("frozen", caption, pd.DataFrame(rows, columns=["what", "hash"]))


def record(run: Run) -> Iterator[Part]:
    """Every deviation, amendment and attempt, and the hashes."""
    if run.preregistration:
        yield f"The preregistration was written on {run.preregistration.time}, before this run used any model."
    else:
        yield "The study was frozen before this run used any model. No preregistration was written for it."
    disclosed = list(run.registration.disclosed)
    for name in run.results:
        disclosed += deviations.of(run[name].attrs)
    if disclosed:
        lines = [line for deviation in dict.fromkeys(disclosed) for line in deviation.in_full]
        yield Bullets("Deviations and disclosures, in full:", lines)
    else:
        yield "There were no deviations."
    for event in run.events.of(Disclosed):
        yield f"patchstudy's source changed on {event.time}. Reason given: {event.reason}"
    yield from amendments(run.registration)
    yield Table("history", "Every attempt", run.history, digits=1)
    yield hashes(run)
