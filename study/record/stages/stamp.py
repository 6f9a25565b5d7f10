"""The provenance that every result carries as attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import columns, deviations
from patchstudy.analysis.cells import CHECKS, GRAPH_CHECKS, NOISE
from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.formats import RESULT_FORMAT_VERSION
from patchstudy.analysis.runs.history import Attempt, Disclosed, now
from patchstudy.study.measure.numerics import in_words
from patchstudy.study.measure.scorer import Scorer

from ..folder.attempt import LIBRARIES, version
from ..folder.run_folder import RunFolder


def stamp(
    dataset: xr.Dataset, folder: RunFolder, stage: str, scorer: Scorer, evidence: str, disclosed: Sequence[Deviation]
) -> xr.Dataset:
    """Add to a stage's scores their provenance, and the evidence that they count as.

    Whatever departed from the protocol in scoring this model is listed, whether here or in the gate before.
    """
    attempts = _attempts(folder, stage, scorer.model.name)
    # An earlier attempt that saved nothing has no part in these scores.
    contributing = [attempt for attempt in attempts if attempt.saved or attempt is attempts[-1]]
    observed = [attempt.observed for attempt in contributing if attempt.observed]
    disclosed = [*folder.registration.disclosed, *disclosed]
    for event in observed:
        disclosed += event.findings
    stamped = with_provenance(dataset, scorer, folder.registration.protocol, evidence, disclosed)
    if deviations.spoil(disclosed):
        stamped.attrs["evidence"] = "exploratory"
    products = (event.products or "plain" for event in observed if event.stage == stage)
    stamped.attrs["products"] = "; ".join(dict.fromkeys(products))
    if folder.preregistration:
        stamped.attrs["preregistration"] = folder.preregistration.sha256
    return stamped


def with_history(dataset: xr.Dataset, folder: RunFolder, stage: str, model: str) -> xr.Dataset:
    """Add what can still change in a stamp once the scores are in: changes of source, and unfinished attempts."""
    changes = [
        deviations.note(f"patchstudy's source changed after freezing: {event.reason}")
        for event in folder.events.of(Disclosed)
    ]
    ended = [each.ended for each in _attempts(folder, stage, model) if each.ended and each.ended.outcome != "finished"]
    return dataset.assign_attrs(
        **deviations.as_attrs([*deviations.of(dataset.attrs), *changes]),
        reruns="; ".join(f"{event.stage}, {event.outcome}" for event in ended) or "none",
    )


def _attempts(folder: RunFolder, stage: str, model: str) -> list[Attempt]:
    """The attempts at this stage, and at this model's gate."""
    attempts = folder.events.attempts()
    return [each for each in attempts if each.stage == stage or (each.stage, each.model) == ("development", model)]


def with_provenance(
    dataset: xr.Dataset, scorer: Scorer, protocol: str, evidence: str, disclosed: Sequence[Deviation]
) -> xr.Dataset:
    """Add the part of a stamp that needs no run folder. Any deviations that the measurement noted are kept."""
    numerics = scorer.engine.numerics
    checks = scorer.checks
    is_checked = "engines" in checks.largest or "states" in checks.largest  # so some query ran on the tree
    names = CHECKS | {check: name for check, name in GRAPH_CHECKS.items() if check in checks.largest}
    rounded = [
        f"Rounding alone takes {names[check]} to {checks.largest[check]:.2g} on {scorer.model.name}, past its "
        f"tolerance of {checks.tolerances[check]:g}: in float64 it is {error:.2g}"
        for check, error in checks.in_float64.items()
    ]
    return dataset.assign_attrs(
        format_version=dataset.attrs.get("format_version", RESULT_FORMAT_VERSION),
        created=now(),
        protocol=protocol,
        model=scorer.model.name,
        revision=scorer.model.source.revision,
        evidence=evidence,
        **deviations.as_attrs([*disclosed, *deviations.of(dataset.attrs), *map(deviations.note, rounded)]),
        reruns="none",
        software=", ".join(f"{name} {version(name)}" for name in LIBRARIES[:4]),
        engine=scorer.method if is_checked or not scorer.past_limits else "literal",
        products=scorer.engine.backend.products() if scorer.method == "tree" else "plain",
        engine_note=_engine_note(scorer),
        batch_size=scorer.largest_batch,
        precision=numerics.dtype,
        numerics=in_words(scorer.engine, scorer.options),
        probe_future=numerics.future_effect,
        probe_inputs=numerics.input_effect,
        tolerance_probe=scorer.engine.probe_limit,
        **{name: checks.largest.get(check, math.nan) for check, name in names.items()},
        **{f"{names[check]}_float64": error for check, error in checks.in_float64.items()},
        **({"rounding": checks.rounding} if checks.rounding else {}),
        **({NOISE: checks.noise.effect} if checks.noise else {}),
        **{f"tolerance_{check}": limit for check, limit in checks.tolerances.items()},
    )


def _engine_note(scorer: Scorer) -> str:
    """Why some or all of a stage ran literally unasked, or "none"."""
    architecture = scorer.checkpoint.architecture
    if not scorer.engine.runs_as_tree:
        where = " on a server" if scorer.checkpoint.runs_as_tree else ""
        return f"The tree engine does not support this {architecture} model{where}, so this ran literally."
    if scorer.past_limits:
        return (
            f"Some prompts are so long that in a tree this {architecture} model would score them by their neighbours' "
            "lengths, so those ran literally."
        )
    return "none"


def after_earlier_models(earlier: xr.Dataset, latest: xr.Dataset) -> xr.Dataset:
    """Join the latest model's result to the earlier models', along `model`, with a stamp that covers them all."""
    # A kill may have left the latest model in the file but not in the history.
    earlier = earlier.drop_sel(model=latest["model"].values, errors="ignore")[[*latest.data_vars]]
    earlier = earlier.drop_vars(columns.users(earlier))
    # Tokenizers differ in how many tokens a text takes.
    padding = {name: -1 for name, values in latest.data_vars.items() if values.dtype.kind == "i"}
    both = xr.concat([earlier, latest], "model", data_vars="minimal", join="outer", fill_value=padding)
    models = {name: ", ".join(both[name].values) for name in ("model", "revision")}
    return both.drop_attrs(deep=False).assign_attrs(_joint_stamp(earlier.attrs, latest.attrs) | models)


def _joint_stamp(earlier: dict[str, Any], latest: dict[str, Any]) -> dict[str, Any]:
    """Merge two stamps: the larger of each error and tolerance, every deviation, and both accounts of the engine."""
    attrs = earlier | latest
    for name in attrs:
        if name.startswith((*CHECKS.values(), "tolerance_", "probe_", "rounding", "batch_size")):
            attrs[name] = np.fmax(earlier.get(name, math.nan), latest.get(name, math.nan))
    attrs |= deviations.as_attrs([*deviations.of(earlier), *deviations.of(latest)])
    for name in ("engine", "engine_note", "numerics", "bos"):
        if name in latest:
            said = [text for text in (earlier[name], latest[name]) if text != "none"]
            attrs[name] = "; ".join(dict.fromkeys(said)) or "none"
    return attrs
