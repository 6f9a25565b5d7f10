"""The parts of an audit that need the frozen study."""

from __future__ import annotations

import xarray as xr

from patchstudy.analysis import gate
from patchstudy.analysis.cells import disagreements

from ..folder import RunFolder
from .design import V4


def cells(folder: RunFolder) -> list[str]:
    design, problems = V4.parse(folder.frozen), []
    for name in folder.results:
        dataset = folder[name].reset_coords()
        families = design.confirmation if name == "confirmation" else design.development
        expected, found = ({family["event"] for family in families}, set(dataset["family"].values))
        if found != expected:
            problems.append(
                f"{name}.nc: missing or unknown cells, in the families {', '.join(sorted(found ^ expected))}"
            )
        frozen = xr.Dataset({"answer_sign": design.study.answer_sign()})
        if name != "development":
            frozen["contrast_weight"] = design.study.weights()
        problems += [f"{name}.nc: {problem}" for problem in disagreements(dataset, frozen, "the frozen study")]
        if dataset["answer_sign"].attrs["gate_fraction"] != design.study.gate.fraction:
            problems.append(f"{name}.nc: the gate's fraction is not the frozen study's")
    return problems


def order(folder: RunFolder) -> list[str]:
    problems, passer = [], None
    for event in folder._events:
        if event["event"] == "result" and event["stage"] == "development" and event["passed"]:
            passer = event["model"]
        elif event["event"] == "started" and event["stage"] == "confirmation" and event["model"] != passer:
            problems.append(f"confirmation inference on {event['model']} started before that model had passed the gate")
    if "development" in folder.results:
        passed = gate(folder["development"]["baseline_logp"])["passed"]
        for event in folder._log("result", "development"):
            if bool(passed.sel(model=event["model"])) != event["passed"]:
                problems.append(f"the history's gate outcome for {event['model']} is not what its scores give")
    if (folder.path / "confirmation.nc").exists() and not folder._log("started", "confirmation"):
        problems.append("confirmation.nc is there, but the history has no confirmation stage")
    return problems
