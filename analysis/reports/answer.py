"""A run's answer: its question, its stamp and why, what it found, and what changes how to read that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import xarray as xr

from .. import deviations, stamps
from ..deviations import Deviation, Severity
from ..pairs.gate import GATE_FRACTION
from ..results import result_type
from ..runs.registration import Registration
from ..runs.run import Run
from ..stored import circuit_of, patch_of, test_of, tests_of
from ..wording.parts import Finding, Notice

_PROTOCOLS = {
    "V4": "Does a garden-path comma, patched in at the first participant, move answers by first mention, by subject "
    "or by semantic agent?"
}
_KINDS = {
    "v4": "How do answers move when a prompt gets the state that it would have had with, or without, the marked text?",
    "pairs": "Does editing the model's state move its answers?",
    "address": "At what depth do two phrasings of a fact become interchangeable?",
    "surprisal": "How surprising are these sentences to the model, word by word?",
}
_OF_A_CIRCUIT = "Which parts of the model carry the difference between the prompts of a pair?"
_AFTER_A_FAILED_GATE = [
    "`patchstudy dev-gate --model ID` tries another model.",
    "`patchstudy amend` changes the study, and keeps its lineage.",
    "`patchstudy explore` and `patchstudy map` patch the development families, as exploratory.",
]


@dataclass(frozen=True)
class Answer:
    """What the first screen of a report says."""

    question: str
    subject: str  # the study, the model and the site
    stamp: str
    why: str  # it has that stamp
    finding: Finding
    warnings: list[str]
    disclosures: list[str]  # the other deviations, in brief
    next_steps: list[str] = field(default_factory=list)


def question(frozen: Registration) -> str:
    """The study's question: as its file states it, or else that of its protocol or of its kind."""
    return frozen.study.get("question") or _PROTOCOLS.get(frozen.protocol) or _KINDS.get(frozen.kind, frozen.protocol)


def main_first(run: Run) -> list[str]:
    """The names of the run's results, with the main one first."""
    main = run.main
    return sorted(run.results, key=lambda name: name != main)


def answer(run: Run, damage: Sequence[str] = (), outdated: Sequence[Deviation] = ()) -> Answer:
    """Sum up a run by its main result.

    `damage` is what the run's hashes show to have changed. `outdated` warns of rules that have changed since.
    """
    frozen = run.registration
    name = run.main
    warnings = [f"{problem}. Trust nothing here until `patchstudy audit` passes." for problem in damage]
    if "unfinished" in run.state:
        warnings.append("A stage is unfinished. Its saved work is kept, and the same command continues it.")

    if name is None:
        subject = f"{frozen.protocol} on {', '.join(model.name for model in frozen.models)}"
        stamp = "registered" if run.preregistration else "frozen"
        why = f"It was frozen on {frozen.created[:10]}."
        finding = Finding(["There is no result yet."])
        disclosed = [*frozen.disclosed, *outdated]
    else:
        dataset = run[name]
        stamp, why = _stamp(run, name)
        finding = result_type(dataset).finding(dataset)
        subject = f"{frozen.protocol} on {dataset.attrs['model']}"
        if not finding.estimates:  # whose rows say where
            subject += test_of(dataset).how
        warnings += [*_gate_warnings(run, name), *_notices(dataset), *finding.warnings]
        disclosed = [*_deviations_and_reruns(dataset.attrs), *outdated]

    if deviations.REHEARSAL in disclosed:
        stamp = f"{stamp} (a rehearsal)"
        why = f"A rehearsal is a dry run, and no evidence about language models. {why}"
    if damage:
        stamp = "unverified"
        why = "The run's files have changed since they were written."

    disclosures = []
    for deviation in disclosed:
        if deviation == deviations.REHEARSAL or deviation.text in why:
            continue  # it is said beside the stamp
        if deviation.is_warning:
            warnings.append(f"{deviation.brief.removeprefix('Warning: ')}.")
        else:
            disclosures.append(deviation.brief)
    warnings = list(dict.fromkeys(map(_capitalised, warnings)))
    asked = question(frozen)
    # A study file that names sites asks about those, and a circuit does not answer that.
    if (
        name
        and run[name].attrs["result"] in ("circuit", "pair_circuit")
        and (frozen.study.get("sites") or not frozen.study.get("question"))
    ):
        asked = _OF_A_CIRCUIT
    elif name and run[name].attrs["result"] == "pair_baseline":
        asked = frozen.study.get("question") or "Does the model prefer the expected answers?"
    return Answer(asked, subject, stamp, why, finding, warnings, disclosures, _next_steps(run))


def _deviations_and_reruns(attrs: stamps.Attributes) -> list[Deviation]:
    """A result's deviations, and a note of any unfinished attempts before it."""
    found = deviations.of(attrs)
    if attrs["reruns"] != "none":
        found.append(deviations.note(f"Rerun after unfinished attempts: {attrs['reruns']}"))
    return found


def _capitalised(sentence: str) -> str:
    """Give a sentence a capital, unless its first word has more than letters, as a file's or a model's name may."""
    if sentence.split()[0].isalpha():
        return sentence[0].upper() + sentence[1:]
    return sentence


def _stamp(run: Run, name: str) -> tuple[str, str]:
    """The stamp of the result `name`, and the reason for it."""
    attrs = run[name].attrs
    if name == "development":
        outcome = "gate passed" if run[name]["passed"][-1] else "gate failed"
        why = "The gate asks whether the model can do the task, and its outcome is a result to report."
        if "confirmation" not in run.state:
            why += " This run has not scored the confirmation families."
        return outcome, why
    if attrs["evidence"] == "confirmatory":
        fraction = run.registration.study["gate.fraction"]
        check = "a task check" if fraction >= GATE_FRACTION else f"a task check (lowered to {fraction:.0%} right)"
        why = f"The study and its {_what_was_tested(run[name])} were fixed, and the model had passed {check}, "
        why += "before the held-out items were scored."
        if patch_of(run[name]).fitted_subspace:
            why += " The subspace was fitted on other items."
        elif "fold" in run[name].data_vars:
            why += " Any means or subspaces came from other items."
        if run.preregistration:
            why += f" It was preregistered on {run.preregistration.time[:10]}."
    elif name == "confirmation":
        why = " ".join(f"{each.text}." for each in deviations.of(attrs) if each.severity is Severity.SPOILS)
    elif attrs["result"] in stamps.FITS:
        why = "A fit uses no confirmation family."
    elif "split" in attrs:
        why = "It uses the development items, which may be searched freely, so it tests nothing."
    else:
        why = "This kind of result describes its items, and confirms no hypothesis."
    return attrs["evidence"], why


def _what_was_tested(confirmation: xr.Dataset) -> str:
    if "" not in tests_of(confirmation):
        return "tests"
    if circuit_of(confirmation):
        return "circuit"
    return "site" if stamps.site(confirmation.attrs) else "hypotheses"


def _notices(dataset: xr.Dataset) -> Iterator[str]:
    """The text of each notice in a result's sections."""
    latest = dataset.isel(model=[-1]) if result_type(dataset).is_gate else dataset  # of a ladder, only the last gate
    parts = result_type(dataset).sections(latest, False)
    return (part.text.removeprefix("Warning: ") for part in parts if isinstance(part, Notice))


def _gate_warnings(run: Run, name: str) -> Iterator[str]:
    """What a reader of the later result `name` must know of the gate: each model that failed it, and its notices."""
    if name == "development" or "development" not in run.results:
        return
    gate = run["development"]
    if not gate["passed"].all():
        failed = gate.isel(model=~gate["passed"].values)
        # A gate's finding begins with one sentence for each model.
        yield from result_type(gate).finding(failed).sentences[: failed.sizes["model"]]
    yield from _notices(gate)


def _next_steps(run: Run) -> list[str]:
    """The commands that would take the run further, each in a sentence."""
    if "gate failed" in run.state:
        return _AFTER_A_FAILED_GATE
    if "gate passed" in run.state and "confirmation" not in run.results:
        if str(run.main).startswith("circuit"):
            return ["`patchstudy confirm --circuit SIZE` tests a circuit on the confirmation families, once."]
        return ["`patchstudy confirm` tests the site on the confirmation families, once."]
    if run.preregistration and not run.results:
        return ["`patchstudy dev-gate --run FOLDER` runs the gate."]
    return []
