"""What the observed numerics mean for a protocol: its deviations, its refusals and its tolerances."""

from __future__ import annotations

from typing import TYPE_CHECKING

from patchstudy.analysis.deviations import Code, Deviation, note

from ..errors import Refusal
from ..inputs.settings import Tolerances
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

# Under --allow-reduced-precision. bfloat16 keeps 8 bits; float16 and TF32 keep 11.
_BFLOAT16 = {"identity": 0.05, "causal_prefix": 0.05, "engines": 1.0, "norm": 0.05}
_ELEVEN_BITS = {name: limit / 8 for name, limit in _BFLOAT16.items()}


def _faults(engine: Engine) -> list[str]:
    """Say how the engine departs from true float32 with eager attention, in phrases that follow "the model"."""
    numerics = engine.numerics
    faults = []
    if numerics.dtype != "float32":
        faults.append(f"runs in {numerics.dtype}, not float32")
    elif not numerics.true_float32:
        faults.append("rounds its matrix products below float32, as TF32 does")
    if not numerics.eager_attention:
        faults.append("does not use eager attention")
    return faults


def is_reduced(engine: Engine, options: Options) -> bool:
    """Whether the engine runs below the protocol's precision, with the user's leave."""
    return bool(_faults(engine) and options.allow_reduced_precision)


def deviations(engine: Engine, options: Options) -> list[Deviation]:
    """What a result must disclose about where, and how, this engine runs its model."""
    found = []
    if options.allow_reduced_precision:
        found += [
            Deviation(Code.REDUCED_PRECISION, f"Reduced precision: the model {fault}") for fault in _faults(engine)
        ]
    devices = engine.backend.hardware().get("devices", engine.numerics.device.split(", "))
    if len(devices) > 1 or "disk" in devices:
        found.append(note(f"The model was spread by a device map over {', '.join(devices)}, not held on one GPU"))
    if options.remote and engine.numerics.commit is None:
        found.append(note("The server's copy of the weights could not be verified against the frozen revision"))
    if not engine.numerics.takes_positions:
        found.append(note("The model takes no position ids, so removing tokens leaves no gap"))
    return found


def tolerances(engine: Engine, options: Options, stated: Tolerances) -> dict[str, float]:
    """The tolerances for this engine: those that the study states, or wider ones below float32.

    Refuses an engine that breaks the protocol.
    """
    _require_frozen_revision(engine, options)
    _require_precision(engine, options)
    if engine.numerics.dtype == "bfloat16":
        return _BFLOAT16
    if not engine.numerics.true_float32:
        return _ELEVEN_BITS
    return {**stated.model_dump(), "norm": 1e-4}


def _require_frozen_revision(engine: Engine, options: Options) -> None:
    """Refuse a server that has another revision of the model than the run's."""
    commit = engine.numerics.commit
    source = engine.checkpoint.source
    if options.remote and commit not in (None, source.revision):
        raise Refusal(
            f"The server has {source.location} at revision {commit}, not the frozen {source.revision}. "
            f"Deploy the frozen one, or start a new run with --model {source.location}@{commit}."
        )


def _require_precision(engine: Engine, options: Options) -> None:
    """Refuse an engine below the protocol's precision, unless the user allows that."""
    faults = _faults(engine)
    if not faults or options.allow_reduced_precision:
        return
    if options.remote:
        fix = "Deploy it with NDIF_DEFAULT_DTYPE=float32 and NVIDIA_TF32_OVERRIDE=0 (docs/remote.md)"
    elif engine.checkpoint.source.in_memory and engine.numerics.dtype != "float32":
        fix = "Load it with dtype=torch.float32"
    else:
        fix = "Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    raise Refusal(
        f"The model {' and '.join(faults)}, which breaks the protocol. Nothing was scored. {fix}, "
        "or add --allow-reduced-precision for results stamped exploratory."
    )
