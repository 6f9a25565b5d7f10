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
    numerics, faults = engine.numerics, []
    if numerics.dtype != "float32":
        faults.append(f"runs in {numerics.dtype}, not float32")
    elif not numerics.true_float32:
        faults.append("rounds its matrix products below float32, as TF32 does")
    if not numerics.eager_attention:
        faults.append("does not use eager attention")
    return faults


def is_reduced(engine: Engine, options: Options) -> bool:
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


def tolerances(engine: Engine, options: Options, own: Tolerances) -> dict[str, float]:
    """Those that apply to this engine. Refuses one that breaks the protocol."""
    numerics, source = engine.numerics, engine.checkpoint.source
    if options.remote and numerics.commit not in (None, source.revision):
        raise Refusal(
            f"The server has {source.location} at revision {numerics.commit}, not the frozen {source.revision}. "
            f"Deploy the frozen one, or start a new run with --model {source.location}@{numerics.commit}."
        )
    if (faults := _faults(engine)) and not options.allow_reduced_precision:
        fix = "Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
        if options.remote:
            fix = "Deploy it with NDIF_DEFAULT_DTYPE=float32 and NVIDIA_TF32_OVERRIDE=0 (docs/remote.md)"
        elif source.in_memory and numerics.dtype != "float32":
            fix = "Load it with dtype=torch.float32"
        raise Refusal(
            f"The model {' and '.join(faults)}, which breaks the protocol. Nothing was scored. {fix}, "
            "or add --allow-reduced-precision for results stamped exploratory."
        )
    if numerics.dtype == "bfloat16":
        return _BFLOAT16
    return {**own.model_dump(), "norm": 1e-4} if numerics.true_float32 else _ELEVEN_BITS
