"""Which model a name means, and the models that a notebook keeps loaded."""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from patchstudy.traces.models.source import Source, resolve

from ..errors import Refusal
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.backends.local import Local
    from patchstudy.traces.models.checkpoint import Checkpoint

REHEARSAL = Path(__file__).parents[1] / "v4" / "rehearsal"


@dataclass(frozen=True)
class Model:
    """A model's name in results, and where its files come from. It holds no weights."""

    name: str
    source: Source

    @classmethod
    def named(cls, given: str | LoadedModel) -> Model:
        """Resolve `rehearsal`, a folder, a hub id with an optional @revision, or a loaded model."""
        if isinstance(given, LoadedModel):
            return given.model
        if given == "rehearsal":
            return cls(given, _rehearsal())
        if Path(given).expanduser().exists():  # a folder's name may hold an @
            return cls(given, resolve(given, None))
        name, _, revision = given.partition("@")
        return cls(name, resolve(name, revision or None))

    @property
    def is_rehearsal(self) -> bool:
        return self.source.revision == _rehearsal().revision or self.name == "rehearsal (in memory)"

    def checkpoint(self) -> Checkpoint:
        """The tokenizer and config, with no weights."""
        if loaded := LoadedModel.find(self, Options(), None):
            return loaded.checkpoint
        return _checkpoint(self.source)


@functools.cache
def _rehearsal() -> Source:
    return resolve(str(REHEARSAL))


@functools.lru_cache(maxsize=4)
def _checkpoint(source: Source) -> Checkpoint:
    """Read a model's tokenizer and config."""
    with importing():
        from patchstudy.traces.models.checkpoint import read_checkpoint

        return read_checkpoint(source)


@contextmanager
def importing() -> Iterator[None]:
    """Spare the collector the million objects that torch and transformers make as they load, now and from then on."""
    is_first = "transformers.modeling_utils" not in sys.modules  # so the user can hold no model that this would pin
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


class LoadedModel:
    """A model's weights in memory, from `load_model`. While you hold it, every stage on that model uses it."""

    def __init__(self, model: Model, checkpoint: Checkpoint, backend: Local) -> None:
        self.model, self.checkpoint, self.backend = model, checkpoint, backend
        self.lock = threading.Lock()  # a model serves one trace at a time
        _LOADED.add(self)

    def __repr__(self) -> str:
        return f"{self.model.name} ({self.model.source.revision:.19}), loaded on {', '.join(self.backend.devices)}"

    @staticmethod
    def find(model: Model, options: Options, precision: str | None) -> LoadedModel | None:
        """Find a loaded copy of this model that lies where the options ask and, if one is given, has this precision.

        A model with no files to be loaded from is taken in any precision, and refused if it is not found.
        """
        for loaded in [*_LOADED]:
            placed = all(device.startswith(options.device or "") for device in loaded.backend.devices)
            is_as_precise = precision in (None, loaded.backend.precision) or model.source.in_memory
            if (
                loaded.model.source.revision == model.source.revision
                and placed
                and is_as_precise
                and not options.remote
            ):
                return loaded
        if model.source.in_memory:
            raise Refusal(
                f"{model.name} was given as a loaded model, so it runs only in Python, where it lies. "
                "Pass model=study.load_model(model, tokenizer), with the same weights and no remote= or device=."
            )
        return None


_LOADED: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
