"""What the observed numerics mean for a protocol: its deviations, its refusals and its tolerances."""

from __future__ import annotations

from typing import TYPE_CHECKING

from patchstudy.analysis.deviations import Code, Deviation, note
from patchstudy.analysis.runs.registration import FLOAT32

from ..errors import Refusal
from ..inputs.settings import Tolerances
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

# Under --allow-reduced-precision. bfloat16 keeps 8 bits; float16 and TF32 keep 11.
_BFLOAT16 = {"identity": 0.05, "causal_prefix": 0.05, "engines": 1.0, "norm": 0.05}
_ELEVEN_BITS = {name: limit / 8 for name, limit in _BFLOAT16.items()}


def _faults(engine: Engine, precision: str) -> list[str]:
    """Say how the engine departs from that precision, eager attention and the model's own code.

    The phrases follow "the model".
    """
    numerics = engine.numerics
    faults = []
    if numerics.dtype != precision:
        faults.append(f"runs in {numerics.dtype}, not {precision}")
    elif precision == FLOAT32 and not numerics.true_float32:
        faults.append("rounds its matrix products below float32, as TF32 does")
    if not numerics.eager_attention:
        faults.append("does not use eager attention")
    if numerics.swapped_kernels:
        faults.append(f"has kernels swapped in for its own {', '.join(numerics.swapped_kernels)}")
    return faults


def is_reduced(engine: Engine, options: Options, precision: str) -> bool:
    """Whether the engine runs below the frozen precision, with the user's leave."""
    return bool(_faults(engine, precision) and options.allow_reduced_precision)


def in_words(engine: Engine, options: Options) -> str:
    """Describe how and where the model computes, for a result's stamp."""
    numerics = engine.numerics
    if numerics.dtype == FLOAT32:
        products = "no TF32" if numerics.true_float32 else "reduced-precision products"
    elif numerics.float32_head:
        products = "final norm, head and softmax in float32"
    else:
        products = "only the softmax in float32"
    if numerics.swapped_kernels is None:
        kernels = "kernels not observable"
    else:
        kernels = "swapped kernels" if numerics.swapped_kernels else "no Hub kernels"
    attention = "eager attention" if numerics.eager_attention else "non-eager attention"
    place = "an NDIF server" if options.remote else numerics.device
    return f"{numerics.dtype}, {products}, {attention}, {kernels}, on {place}"


def deviations(engine: Engine, options: Options, precision: str) -> list[Deviation]:
    """What a result must disclose about where, and how, this engine runs its model."""
    found = []
    if options.allow_reduced_precision:
        found += [
            Deviation(Code.REDUCED_PRECISION, f"Reduced precision: the model {fault}")
            for fault in _faults(engine, precision)
        ]
    devices = engine.backend.hardware().get("devices", engine.numerics.device.split(", "))
    if len(devices) > 1 or "disk" in devices:
        found.append(note(f"The model was spread by a device map over {', '.join(devices)}, not held on one GPU"))
    if options.remote and engine.numerics.commit is None:
        found.append(note("The server's copy of the weights could not be verified against the frozen revision"))
    if engine.numerics.swapped_kernels is None and engine.numerics.device != "cpu":  # a CPU is given none
        found.append(note("The server's sandbox hides the model's modules, so Hub kernels could not be ruled out"))
    if precision != FLOAT32 and not engine.numerics.float32_head:
        found.append(note(f"The final norm and the output head ran in {precision} too, which adds to rounding's noise"))
    if not engine.numerics.takes_positions:
        found.append(note("The model takes no position ids, so removing tokens leaves no gap"))
    return found


def tolerances(engine: Engine, options: Options, precision: str, stated: Tolerances) -> dict[str, float]:
    """The tolerances that the study states, or wider ones below its precision. `noise.py` widens bfloat16's own.

    Refuses an engine that breaks the protocol.
    """
    _require_frozen_revision(engine, options)
    _require_precision(engine, options, precision)
    if precision != FLOAT32 or engine.numerics.true_float32:
        return {**stated.model_dump(), "norm": 1e-4}
    return _BFLOAT16 if engine.numerics.dtype == "bfloat16" else _ELEVEN_BITS


def _require_frozen_revision(engine: Engine, options: Options) -> None:
    """Refuse a server that has another revision of the model than the run's."""
    commit = engine.numerics.commit
    source = engine.checkpoint.source
    if options.remote and commit not in (None, source.revision):
        raise Refusal(
            f"The server has {source.location} at revision {commit}, not the frozen {source.revision}. "
            f"Deploy the frozen one, or start a new run with --model {source.location}@{commit}."
        )


def _require_precision(engine: Engine, options: Options, precision: str) -> None:
    """Refuse an engine that is not in the frozen precision. A float32 study may go on below it, if the user allows."""
    faults = _faults(engine, precision)
    can_be_allowed = precision in (FLOAT32, engine.numerics.dtype)
    if not faults or (options.allow_reduced_precision and can_be_allowed):
        return
    remedies = [_remedy(engine, options, precision)]
    if precision == FLOAT32 and engine.numerics.dtype == "bfloat16":
        remedies.append("freeze a study of minimal pairs with --precision bfloat16")
    if can_be_allowed:
        remedies.append("add --allow-reduced-precision for results stamped exploratory")
    raise Refusal(
        f"The model {' and '.join(faults)}, which breaks the protocol. Nothing was scored. {', or '.join(remedies)}."
    )


def _remedy(engine: Engine, options: Options, precision: str) -> str:
    """How to get an engine with no fault."""
    numerics = engine.numerics
    if options.remote:
        settings = f"NDIF_DEFAULT_DTYPE={precision}, NVIDIA_TF32_OVERRIDE=0 and USE_HUB_KERNELS=0"
        return f"Deploy it with {settings} (docs/remote.md)"
    if numerics.dtype != precision or numerics.swapped_kernels:
        return f"Load it with dtype=torch.{precision} and use_kernels=False"
    return "Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
