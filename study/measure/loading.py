"""From a model to an engine, refusing early where that cannot work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from patchstudy.traces.errors import EngineError

from .. import progress
from ..errors import Refusal
from .models import LoadedModel, Model
from .options import Options
from .processes import teams

if TYPE_CHECKING:
    from patchstudy.traces.backends.local import Local
    from patchstudy.traces.backends.remote import Remote
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint

_NO_MPS = "Apple's MPS lacks the float64 that the scores and their checks need, so the CPU is used"


@dataclass
class _Kept:
    """The weights that the latest stage loaded, and what it asked for."""

    asked: object = None
    backend: Local | None = None


_KEPT: ContextVar[_Kept | None] = ContextVar("kept", default=None)


@contextmanager
def keeping() -> Iterator[None]:
    """Within this block, a stage leaves its model loaded, and its workers running, until one needs others."""
    if _KEPT.get():
        yield
        return
    token = _KEPT.set(_Kept())
    try:
        with teams.keeping():
            yield
    finally:
        _release_weights()
        _KEPT.reset(token)


def release() -> None:
    """Free any model that is being kept, with the workers that have copies of it."""
    teams.release()
    _release_weights()


def _release_weights() -> None:
    if (kept := _KEPT.get()) and kept.backend:
        teams.unload()
        kept.backend.close()
        kept.backend = None


def _kept(model: Model, options: Options, precision: str) -> _Kept:
    """Where this model is kept, or is to be. Any other is freed first, so that two are never in memory."""
    kept = _KEPT.get() or _Kept()
    asked = model.source, precision, options.remote, options.device, options.device_map, options.max_memory
    if kept.asked != asked:
        _release_weights()
        kept.asked = asked
    return kept


def memory(model: Model, options: Options, precision: str) -> tuple[bool, str]:
    """Whether the model fits where it is to run, and a sentence that says so."""
    checkpoint = model.checkpoint()
    from patchstudy.traces import devices

    options.limits()  # which refuses placements that contradict one another
    teams.require_possible(model, options)
    is_loaded = bool(_kept(model, options, precision).backend or LoadedModel.find(model, options, precision))
    if not teams.are_yet_to_load(options) and is_loaded:
        return True, f"{model.name} is already loaded."
    need = f"{checkpoint.source.location} needs about {checkpoint.memory(precision) / 1e9:.1f} GB in {precision}"
    if options.remote or options.device_map:
        return True, f"{need}, {'on the server' if options.remote else 'to be spread by the device map'}."
    device = devices.choose_device(options.device)
    free = devices.free_memory(device)
    processes = teams.on_this_machine(options) if device == "cpu" else 1
    if processes > 1:
        need += f" in each of {processes} processes"
    fits = (processes - is_loaded) * checkpoint.memory(precision) <= free
    return fits, f"{need}, and {device} has {free / 1e9:.1f} GB free."


def require_memory(model: Model, options: Options, precision: str) -> None:
    """Refuse a model that does not fit where it is to run."""
    fits, sentence = memory(model, options, precision)
    if not fits:
        fewer = "fewer processes, " if teams.on_this_machine(options) > 1 else ""
        raise EngineError(f"{sentence} Use {fewer}a larger machine, --remote, --device-map auto or a smaller model.")


def fetch(model: Model, options: Options, precision: str) -> None:
    """Download a model's weights, if it is to be loaded here and would fit."""
    require_memory(model, options, precision)
    from patchstudy.traces.models import weights

    if not (options.remote or LoadedModel.find(model, options, precision)):
        weights.download(model.source, progress.note)


@contextmanager
def connect(model: Model, options: Options, precision: str, set_waiting: Callable[[bool], None]) -> Iterator[Engine]:
    """Give an engine for the model: on a copy that a notebook holds, on a server, or loaded here.

    What this loads, it frees afterwards, unless within `keeping`. `set_waiting` is told when a job enters or leaves a
    server's queue.
    """
    from patchstudy.traces.engine import Engine

    if loaded := LoadedModel.find(model, options, precision):
        with loaded.lock:
            _require_unchanged(loaded)
            yield Engine(loaded.checkpoint, loaded.backend)
        return
    if options.remote:
        with closing(_remote(model, set_waiting)) as backend:
            yield Engine(model.checkpoint(), backend)
        return
    with keeping():
        kept = _kept(model, options, precision)
        kept.backend = kept.backend or _local(model, options, precision)
        yield Engine(model.checkpoint(), kept.backend)


def _remote(model: Model, set_waiting: Callable[[bool], None]) -> Remote:
    """Connect to the model on an NDIF server."""
    from patchstudy.traces.backends.remote import Remote

    def waiting(status: str | None) -> None:
        set_waiting(status is not None)
        if status:
            progress.note(f"NDIF: {status}")

    progress.note(f"Connecting to {model.name}")
    return Remote(model.checkpoint(), waiting)


def _local(model: Model, options: Options, precision: str) -> Local:
    """Load the model's weights on this machine."""
    from patchstudy.traces import devices
    from patchstudy.traces.backends import local

    if (options.device or "").startswith("mps"):
        progress.note(_NO_MPS)
    progress.note(f"Loading {model.name}")
    placement = options.device_map or devices.choose_device(options.device)
    return local.Local.load(model.checkpoint(), placement, options.limits(), precision)


def load(name: str, options: Options, precision: str) -> LoadedModel:
    """Load a model for a notebook to keep, unless it is loaded already."""
    model = Model.named(name)
    loaded = LoadedModel.find(model, options, precision)
    if loaded and loaded.model == model:
        return loaded
    fetch(model, options, precision)
    return _probed(model, model.checkpoint(), _local(model, options, precision))


def borrow(module: Any, tokenizer: Any) -> LoadedModel:
    """Take a model that the user has loaded, sharing its weights."""
    from patchstudy.traces.backends import local
    from patchstudy.traces.models import borrowed, checkpoint

    twin = borrowed.borrow(module, tokenizer)
    if module.device.type == "mps":
        progress.note(_NO_MPS)
    source = borrowed.identify(twin, tokenizer)
    described = checkpoint.of_module(source, twin, tokenizer)
    return _probed(Model(source.location, source), described, local.Local(twin, described))


def _probed(model: Model, checkpoint: Checkpoint, backend: Local) -> LoadedModel:
    """Check that an engine can run on these weights, and keep them as a loaded model."""
    from patchstudy.traces.engine import Engine

    Engine(checkpoint, backend)  # which refuses a model that is not causal
    return LoadedModel(model, checkpoint, backend)


def _require_unchanged(loaded: LoadedModel) -> None:
    """Refuse a borrowed model whose weights have changed, since the user may go on training them."""
    from patchstudy.traces.models import borrowed

    source = loaded.model.source
    if source.in_memory and borrowed.identify(loaded.backend.module, loaded.checkpoint.tokenizer) != source:
        raise Refusal(f"{loaded.model.name} has changed since load_model. Load it again, and start a new run.")
