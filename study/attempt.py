"""One attempt at a stage: its entry in the history, its time limit, and the stamp on its result."""

from __future__ import annotations

import errno
import math
import os
import platform
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import xarray as xr

from patchstudy.analysis.results import result_kind
from patchstudy.analysis.runs import FORMAT_VERSION
from patchstudy.traces.job import EngineError

from . import models, terminal
from .errors import Refusal, TimeLimit, refuse_any
from .folder import now
from .models import Model
from .scoring import Scorer
from .start import Opened

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

GRACE_SECONDS = 60  # work in hand at the time limit gets this long to finish and be saved
_LIBRARIES = ("patchstudy", "nnsight", "torch", "transformers", "numpy", "xarray", "scipy", "scikit-learn")
# Under --allow-reduced-precision. bfloat16 keeps 8 bits; float16 and TF32 keep 11.
_BFLOAT16 = {"identity": 0.05, "causal_prefix": 0.05, "engines": 1.0, "norm": 0.05}
_ELEVEN_BITS = {name: limit / 8 for name, limit in _BFLOAT16.items()}


@contextmanager
def attempt(run: Opened[Any], stage: str, model: Model, request: Any = None) -> Iterator[Scorer]:
    """Load the model and verify its numerics; free it and record the outcome, whatever that is."""
    folder, options, study = run.folder, run.options, run.design.study
    folder.require_source(options.disclose)
    checkpoint = run.checkpoint(model)
    models.fetch(checkpoint, options)
    machine = {"system": platform.system(), "processor": platform.machine(), "cores": os.cpu_count()}
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    context = {"options": options.settings, "versions": versions, "machine": machine}
    folder.append("started", stage=stage, model=model.name, request=request, **context)
    started, engine, outcome = time.monotonic(), None, "finished"
    try:
        with _time_limit(study.time_limit_minutes) as between_batches:
            terminal.note(f"{'Connecting to' if options.remote else 'Loading'} {model.name}")
            engine = models.connect(checkpoint, options)
            tolerances = _observe(run, stage, engine)
            yield Scorer(engine, folder, stage, options, tolerances, between_batches)
    except BaseException as error:
        outcome = _outcome(error)
        raise
    finally:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        usage = {"seconds": round(time.monotonic() - started, 2), "peak_bytes": peak}
        with suppress(OSError):  # on a full disk, the next attempt records that this one did not end
            folder.append(
                "ended", stage=stage, outcome=outcome, **usage, **(engine.backend.hardware() if engine else {})
            )
        if engine:
            engine.backend.close()


def _outcome(error: BaseException) -> str:
    """Other libraries' messages are left out, since they may hold a host or a key."""
    if isinstance(error, EngineError):
        return error.outcome
    if isinstance(error, Refusal):
        return "refused: " + str(error).split(". ")[0]
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk full"
    names = {KeyboardInterrupt: "interrupted", TimeLimit: "time limit", MemoryError: "out of memory"}
    return names.get(type(error), f"error: {type(error).__name__}")


@contextmanager
def _time_limit(minutes: float) -> Iterator[Callable[[], None]]:
    deadline = time.monotonic() + 60 * minutes

    def stop_if_late(*_: Any) -> None:
        if time.monotonic() >= deadline:
            raise TimeLimit(f"The study's time limit of {minutes:g} minutes was reached.")

    handlers = {signal.SIGALRM: stop_if_late, signal.SIGTERM: signal.default_int_handler}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes + GRACE_SECONDS)
    try:
        yield stop_if_late
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _observe(run: Opened[Any], stage: str, engine: Engine) -> dict[str, float]:
    """Record the numerics, refuse those that break the protocol, and give the tolerances that apply."""
    numerics, source, remote = engine.numerics, engine.checkpoint.source, bool(run.options.remote)
    faults = []
    if numerics.dtype != "float32":
        faults.append(f"runs in {numerics.dtype}, not float32")
    elif not numerics.true_float32:
        faults.append("rounds its matrix products below float32, as TF32 does")
    if not numerics.eager_attention:
        faults.append("does not use eager attention")
    allowed = bool(faults and run.options.allow_reduced_precision)
    deviations = [f"Reduced precision: the model {fault}" for fault in faults if allowed]
    if len(devices := engine.backend.hardware().get("devices", [])) > 1 or "disk" in devices:
        deviations.append(f"The model was spread by a device map over {', '.join(devices)}, not held on one GPU")
    if remote and (source.is_folder or numerics.commit is None):
        deviations.append("The server's copy of the weights could not be verified against the frozen revision")
    if not engine.checkpoint.takes_positions:
        deviations.append("The model takes no position ids, so removing tokens leaves no gap")
    run.folder.append("observed", stage=stage, **asdict(numerics), reduced=allowed, deviations=deviations)
    if remote and not source.is_folder and numerics.commit not in (None, source.revision):
        raise Refusal(
            f"The server has {source.location} at revision {numerics.commit}, not the frozen {source.revision}. "
            f"Deploy the frozen one, or start a new run with --model {source.location}@{numerics.commit}."
        )
    if faults and not allowed:
        fix = (
            "Deploy it with NDIF_DEFAULT_DTYPE=float32 and NVIDIA_TF32_OVERRIDE=0 (docs/remote.md)"
            if remote
            else "Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
        )
        raise Refusal(
            f"The model {' and '.join(faults)}, which breaks the protocol. Nothing was scored. {fix}, "
            "or add --allow-reduced-precision for results stamped exploratory."
        )
    if numerics.dtype == "bfloat16":
        return _BFLOAT16
    return {**run.design.study.tolerances.model_dump(), "norm": 1e-4} if numerics.true_float32 else _ELEVEN_BITS


def stamp(
    dataset: xr.Dataset, scorer: Scorer, model: Model, evidence: str, deviations: Sequence[str] = ()
) -> xr.Dataset:
    """Add provenance. Whatever departed from the protocol, here or in the gate before, is listed."""
    folder, numerics, checkpoint = scorer.folder, scorer.engine.numerics, scorer.engine.checkpoint
    stages = (scorer.stage, "development")
    observed = [event for event in folder._log("observed") if event["stage"] in stages]
    deviations = [
        *folder.record["deviations"],
        *deviations,
        *(line for event in observed for line in event["deviations"]),
        *(f"patchstudy's source changed after freezing: {event['reason']}" for event in folder._log("disclosed")),
    ]
    ended = [event for event in folder._log("ended") if event["stage"] in stages and event["outcome"] != "finished"]
    note = "none"
    if not checkpoint.runs_as_tree:
        note = f"The tree engine does not support the {checkpoint.architecture} architecture, so this ran literally."
    return dataset.assign_attrs(
        format_version=FORMAT_VERSION,
        created=now(),
        protocol=folder.record["protocol"],
        model=model.name,
        revision=model.source.revision,
        evidence="exploratory" if any(event["reduced"] for event in observed) else evidence,
        deviations="\n".join(dict.fromkeys(deviations)) or "none",
        reruns="; ".join(f"{event['stage']}, {event['outcome']}" for event in ended) or "none",
        software=", ".join(f"{name} {version(name)}" for name in _LIBRARIES[:4]),
        engine=scorer.method,
        engine_note=note,
        numerics=(
            f"{numerics.dtype}, {'no TF32' if numerics.true_float32 else 'reduced-precision products'}, "
            f"{'eager' if numerics.eager_attention else 'non-eager'} attention, "
            f"on {'an NDIF server' if scorer.options.remote else numerics.device}"
        ),
        identity_error=scorer.largest.get("identity", math.nan),
        causal_prefix_error=scorer.largest.get("causal_prefix", math.nan),
        engine_difference=scorer.largest.get("engines", math.nan),
        **{f"tolerance_{name}": limit for name, limit in scorer.tolerances.items()},
    )


def verified(dataset: xr.Dataset) -> xr.Dataset:
    """Nothing is published that `audit` would reject."""
    refuse_any("The scores failed their checks, so no result was written:", result_kind(dataset).verify(dataset))
    return dataset
