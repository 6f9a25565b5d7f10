"""Hold a stage's workers to the first process, whose model, source and libraries the record describes."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from patchstudy.study.errors import refuse_any
from patchstudy.study.measure.processes.team import Team, Work

from ..folder import source
from ..folder.attempt import version

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine


def require_alike(team: Team, loading: list[Work], engine: Engine, products: str | None) -> None:
    """Wait until each worker has the model, and refuse one that would not give this process's scores."""
    if team.size == 1:
        return
    asked = team.ask_each(partial(_setting, products=products))
    ours = _setting(engine, products)
    team.answers(loading)
    problems = []
    for rank, theirs in enumerate(team.answers(asked), 1):
        problems += [f"process {rank} has {what}" for what in ours if theirs[what] != ours[what]]
    refuse_any("The processes differ, so nothing was scored. Give every node the same environment and model:", problems)


def _setting(engine: Engine, products: str | None) -> dict[str, Any]:
    """Settle how a process multiplies matrices, and give all else that decides its scores, by what a difference is."""
    from patchstudy.traces.backends.local import Local
    from patchstudy.traces.models import borrowed

    backend, numerics = engine.backend, engine.numerics
    assert isinstance(backend, Local)
    return {
        "another version of patchstudy": source.current(),
        **{f"another version of {name}": version(name) for name in ("nnsight", "torch", "transformers")},
        "another model": borrowed.identify(backend.module, engine.checkpoint.tokenizer).revision,
        "another precision": (numerics.dtype, numerics.true_float32, numerics.float32_head),
        "another kind of device": numerics.device.partition(":")[0],
        "other matrix products": products and backend.products(products),
        "other kernels": (numerics.eager_attention, numerics.swapped_kernels),
    }
