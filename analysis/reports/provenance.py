"""A run's study in its own terms, and its record: for the report, the methods and the preregistration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from .. import deviations
from ..runs.history import Disclosed
from ..runs.registration import Registration
from ..runs.run import PREREGISTRATION, Run
from ..wording.parts import Bullets, Heading, Part, Table


def _within(settings: dict[str, Any], table: str) -> dict[str, Any]:
    return {key.removeprefix(f"{table}."): value for key, value in settings.items() if key.startswith(f"{table}.")}


def _weights(settings: dict[str, Any], table: str) -> pd.DataFrame:
    rows: dict[str, list[str]] = {}
    for key, weight in _within(settings, table).items():
        name, _, term = key.rpartition(".")
        rows.setdefault(name, []).append(f"{weight:+g} {term}".replace("-", "−", weight < 0))
    return pd.DataFrame({table.removesuffix("s"): [*rows], "weights": [", ".join(own) for own in rows.values()]})


def design(frozen: Registration) -> Iterator[Part]:
    """Those of these tables that its study file has."""
    settings = frozen.study
    if questions := _within(settings, "questions"):
        own, rows = _within(settings, "constructions"), []
        for name in (key.removesuffix(".sentence") for key in own if key.endswith(".sentence")):
            answers = ", ".join(f"{asked}: {own[f'{name}.answers.{asked}']}" for asked in questions)
            rows.append((name, own[f"{name}.sentence"], answers))
        caption = "The constructions. The gap condition removes the text in brackets."
        yield Table("constructions", caption, pd.DataFrame(rows, columns=["construction", "sentence", "right answers"]))
        yield Table("questions", "The questions", pd.DataFrame(questions.items(), columns=["question", "wording"]))
        yield Table("components", "Components weight the effect over questions", _weights(settings, "components"))
    if _within(settings, "contrasts"):
        caption = "Contrasts weight the constructions, and are scaled so that the weights' absolute values sum to 1"
        if frozen.kind == "pairs" and frozen.format_version >= 3:
            caption = "A contrast is the sum of its constructions' effects, each times its weight"
        yield Table("weights", caption, _weights(settings, "contrasts"))


def hypotheses(frozen: Registration) -> Iterator[Part]:
    stated, lines = _within(frozen.study, "hypotheses"), []
    for name in (key.removesuffix(".direction") for key in stated if key.endswith(".direction")):
        own = _within(stated, name)
        predicted = f"The {own['estimate']} estimate of the contrast {own['contrast']} will be {own['direction']}."
        smallest = own["smallest_effect"] and f"The smallest effect of interest is {own['smallest_effect']:g} nats."
        lines.append(" ".join(filter(None, [f"{name}:", own["statement"], predicted, smallest])))
    yield from [Bullets("The hypotheses, as they were frozen:", lines)] * bool(lines)


def study(frozen: Registration) -> list[Part]:
    """With its heading, unless its study file has neither hypotheses nor such tables."""
    parts = [*hypotheses(frozen), *design(frozen)]
    return [Heading("The study"), *parts] if parts else []


def amendments(frozen: Registration) -> Iterator[Part]:
    if lineage := frozen.lineage:
        yield f"This study amends {lineage.parent}. Reason given: {lineage.reason}"
        yield Table("amendment", "Changes from its parent", pd.DataFrame({"change": lineage.difference}))
        yield f"Families seen by its ancestors: {', '.join(lineage.seen) or 'none'}."


def hashes(run: Run) -> Table:
    frozen = run.registration
    rows = [("record.json", run.id), *frozen.files.items(), ("patchstudy's source", frozen.source)]
    rows += [(model.name, model.revision) for model in frozen.models]
    rows += [(PREREGISTRATION, run.preregistration.sha256)] if run.preregistration else []
    caption = f"Frozen on {frozen.created}: the SHA256 of each file, and each model's revision"
    return Table("frozen", caption, pd.DataFrame(rows, columns=["what", "hash"]))


def record(run: Run) -> Iterator[Part]:
    """Every deviation, amendment and attempt, and the hashes."""
    if run.preregistration:
        yield f"The preregistration was written on {run.preregistration.time}, before this run used any model."
    else:
        yield "The study was frozen before this run used any model. No preregistration was written for it."
    stamped = [line for name in run.results for line in deviations.of(run[name].attrs)]
    if lines := [*dict.fromkeys([*run.registration.disclosed, *stamped])]:
        yield Bullets("Deviations and disclosures, in full:", [text for line in lines for text in line.in_full])
    else:
        yield "There were no deviations."
    for event in run.events.of(Disclosed):
        yield f"patchstudy's source changed on {event.time}. Reason given: {event.reason}"
    yield from amendments(run.registration)
    yield Table("history", "Every attempt", run.history, digits=1)
    yield hashes(run)
