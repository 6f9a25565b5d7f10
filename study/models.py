"""From a model's name to a loaded engine, refusing early where that cannot work."""

from __future__ import annotations

import functools
import gc
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchstudy.traces.job import EngineError
from patchstudy.traces.source import Source, resolve

from .errors import Refusal
from .options import Options

if TYPE_CHECKING:
    from patchstudy.traces.checkpoint import Checkpoint
    from patchstudy.traces.engine import Engine

REHEARSAL = Path(__file__).parent / "v4" / "rehearsal"
DRY_RUN = "Another model: the rehearsal. This is a dry run, and no evidence about language models"


@dataclass(frozen=True)
class Model:
    name: str
    source: Source

    @classmethod
    def named(cls, text: str) -> Model:
        """`rehearsal`, a folder, or a hub id with an optional @revision."""
        if text == "rehearsal":
            return cls(text, resolve(str(REHEARSAL)))
        name, _, revision = (text, "", "") if Path(text).expanduser().exists() else text.partition("@")
        return cls(name, resolve(name, revision or None))

    def to_record(self) -> dict[str, Any]:
        location = None if self.name == "rehearsal" else self.source.location  # it moves with the install
        return {"name": self.name, **asdict(self.source), "location": location}

    @classmethod
    def from_record(cls, entry: dict[str, Any]) -> Model:
        return cls(entry["name"], Source(entry["location"] or str(REHEARSAL), entry["revision"], entry["requested"]))

    @property
    def is_rehearsal(self) -> bool:
        return self.source.is_folder and self.source.revision == _resolve_folder(str(REHEARSAL)).revision


_resolve_folder = functools.cache(resolve)


@functools.lru_cache(maxsize=4)
def describe(model: Model) -> Checkpoint:
    """The tokenizer and config. This is where torch is first imported."""
    # The collector would rescan the million objects that these imports make, again and again.
    gc.disable()
    try:
        from patchstudy.traces import checkpoint

        return checkpoint.describe(model.source)
    finally:
        gc.enable()


def memory(checkpoint: Checkpoint, options: Options) -> tuple[bool, str]:
    """Whether the model fits where it is to run, and a sentence that says so."""
    from patchstudy.traces import local

    need = f"{checkpoint.source.location} needs about {checkpoint.memory / 1e9:.1f} GB in float32"
    placements = [options.remote, options.device, options.device_map]
    if sum(map(bool, placements)) > 1:
        raise Refusal("Give only one of --remote, --device and --device-map.")
    if options.max_memory and not options.device_map:
        raise Refusal("--max-memory limits a device map: add --device-map auto.")
    if options.remote or options.device_map:
        _limits(options)
        return True, f"{need}, {'on the server' if options.remote else 'to be spread by the device map'}."
    device = local.choose_device(options.device)
    free = local.free_memory(device)
    return checkpoint.memory <= free, f"{need}, and {device} has {free / 1e9:.1f} GB free."


def require_memory(checkpoint: Checkpoint, options: Options) -> None:
    fits, sentence = memory(checkpoint, options)
    if not fits:
        raise EngineError(f"{sentence} Use a larger machine, --remote, --device-map auto or a smaller model.")


def _limits(options: Options) -> dict[Any, str] | None:
    limits: dict[Any, str] = {}
    for text in options.max_memory or ():
        if not (parts := re.fullmatch(r"(cpu|\d+)=(\d+(?:\.\d+)?[KMG]i?B)", text)):
            raise Refusal(f"--max-memory {text} is not understood. Write it as cpu=30GB, or 0=70GiB for a GPU.")
        limits[int(parts[1]) if parts[1].isdigit() else parts[1]] = parts[2]
    return limits or None


def fetch(checkpoint: Checkpoint, options: Options) -> None:
    from patchstudy.traces import local

    require_memory(checkpoint, options)
    if not options.remote:
        local.download(checkpoint)


def connect(checkpoint: Checkpoint, options: Options) -> Engine:
    from patchstudy.traces import engine, local

    if options.remote:
        from patchstudy.traces.remote import Remote

        return engine.Engine(checkpoint, Remote(checkpoint))
    placement = options.device_map or local.choose_device(options.device)
    return engine.Engine(checkpoint, local.Local.load(checkpoint, placement, _limits(options)))
