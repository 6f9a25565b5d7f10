"""A run's answer: its question, its stamp and why, what it found, and what changes how to read that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import xarray as xr

from .. import deviations, stamps
from ..deviations import Deviation, Severity
from ..results import result_type
from ..runs.registration import Registration
from ..runs.run import Run
from ..wording.parts import Finding, Notice

_PROTOCOLS = {
    "V4": "Does a garden-path comma, patched in at the first participant, move answers by first mention, by subject "
    "or by semantic agent?"
}
_KINDS = {
    "v4": "How do answers move when a prompt gets the state that it would have had with, or without, the marked text?",
    "pairs": "Does one prompt's state, patched into its minimal pair, move the answer?",
    "address": "At what depth do two phrasings of a fact become interchangeable?",
    "surprisal": "How surprising are these sentences to the model, word by word?",
}
_AFTER_A_FAILED_GATE = [
    "`patchstudy dev-gate --model ID` tries another model.",
    "`patchstudy amend` changes the study, and keeps its lineage.",
    "`patchstudy explore` and `patchstudy map` patch the development families, as exploratory.",
]


@dataclass(frozen=True)
class Answer:
    question: str
    subject: str  # the study, the model and the site
    stamp: str
    why: str
    finding: Finding
    warnings: list[str]
    disclosures: list[str]  # the other deviations, in brief
    next_steps: list[str] = field(default_factory=list)


def question(frozen: Registration) -> str:
    return frozen.study.get("question") or _PROTOCOLS.get(frozen.protocol) or _KINDS.get(frozen.kind, frozen.protocol)


def main_result(run: Run) -> str | None:
    """The confirmation, or else the newest result on the last model gated."""
    current = [name for name in run.results if name not in run.superseded()]
    return "confirmation" if "confirmation" in current else next(reversed(current), None)


def main_first(run: Run) -> list[str]:
    main = main_result(run)
    return sorted(run.results, key=lambda name: name != main)


def answer(run: Run, damage: Sequence[str] = (), outdated: Sequence[Deviation] = ()) -> Answer:
    """`damage` is what the run's hashes show to have changed. `outdated` warns of rules that have changed since."""
    frozen, name = run.registration, main_result(run)
    warnings = [f"{problem}. Trust nothing here until `patchstudy audit` passes." for problem in damage]
    if "unfinished" in run.state:
        warnings.append("A stage is unfinished. Its saved work is kept, and the same command continues it.")
    if name is None:
        subject = f"{frozen.protocol} on {', '.join(model.name for model in frozen.models)}"
        stamp, why = "registered" if run.preregistration else "frozen", f"It was frozen on {frozen.created[:10]}."
        finding, lines = Finding(["There is no result yet."]), frozen.disclosed
    else:
        dataset = run[name]
        site, lines = stamps.site(dataset.attrs), deviations.of(dataset.attrs)
        subject = f"{frozen.protocol} on {dataset.attrs['model']}{f', at {site}' * bool(site)}"
        subject += f", with {within}" if (within := stamps.subspace(dataset.attrs)) else ""
        stamp, why, finding = *_stamp(run, name), result_type(dataset).finding(dataset)
        warnings += [*_of_the_gate(run, name), *_notices(dataset), *finding.warnings]
        if dataset.attrs["reruns"] != "none":
            lines.append(deviations.note(f"Rerun after unfinished attempts: {dataset.attrs['reruns']}"))
    lines = [*lines, *outdated]
    if deviations.REHEARSAL in lines:
        stamp, why = f"{stamp} (a rehearsal)", f"A rehearsal is a dry run, and no evidence about language models. {why}"
    if damage:
        stamp, why = "unverified", "The run is not as it was written."
    lines = [line for line in lines if line != deviations.REHEARSAL and line.text not in why]
    warnings += [f"{line.brief.removeprefix('Warning: ')}." for line in lines if line.is_warning]
    disclosures = [line.brief for line in lines if not line.is_warning]
    warnings = [*dict.fromkeys(line[0].upper() + line[1:] if line.split()[0].isalpha() else line for line in warnings)]
    return Answer(question(frozen), subject, stamp, why, finding, warnings, disclosures, _next_steps(run))


def _stamp(run: Run, name: str) -> tuple[str, str]:
    attrs = run[name].attrs
    if name == "development":
        outcome = "gate passed" if run[name]["passed"][-1] else "gate failed"
        unseen = " This run has not scored the confirmation families." * ("confirmation" not in run.state)
        return (
            outcome,
            f"The gate asks whether the model can do the task, and its outcome is a result to report.{unseen}",
        )
    if attrs["evidence"] == "confirmatory":
        why = "The study and its site were frozen, and the gate had passed, "
        why += "before this run scored its confirmation families."
        why += " So was the subspace, which was fitted on other families." * ("subspace" in attrs)
        if run.preregistration:
            why += f" It was registered on {run.preregistration.time[:10]}, before this run used any model."
    elif name == "confirmation":
        why = " ".join(f"{each.text}." for each in deviations.of(attrs) if each.severity is Severity.SPOILS)
    elif attrs["result"] == "subspace":
        why = "A fit uses no confirmation family."
    elif "split" in attrs:
        why = "It uses the development families, which may be looked at freely, so it tests nothing."
    else:
        why = "This kind of result has no gate, and no test on unseen families."
    return attrs["evidence"], why


def _notices(dataset: xr.Dataset) -> Iterator[str]:
    latest = dataset.isel(model=[-1]) if result_type(dataset).is_gate else dataset  # of a ladder, only the last gate
    parts = result_type(dataset).sections(latest, False)
    return (part.text.removeprefix("Warning: ") for part in parts if isinstance(part, Notice))


def _of_the_gate(run: Run, name: str) -> Iterator[str]:
    if name == "development" or "development" not in run.results:
        return
    gate = run["development"]
    if not gate["passed"].all():
        failed = gate.isel(model=~gate["passed"].values)
        yield from result_type(gate).finding(failed).sentences[: failed.sizes["model"]]
    yield from _notices(gate)


def _next_steps(run: Run) -> list[str]:
    if "gate failed" in run.state:
        return _AFTER_A_FAILED_GATE
    if "gate passed" in run.state and "confirmation" not in run.results:
        return ["`patchstudy confirm` tests the site on the confirmation families, once."]
    return ["`patchstudy dev-gate --run FOLDER` runs the gate."] if run.preregistration and not run.results else []
