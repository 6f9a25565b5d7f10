"""A model's weights on this machine."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import nnsight
import torch

from .. import devices
from ..models import weights
from ..models.checkpoint import Checkpoint
from . import gpt_neo, widening
from .shortcuts import Shortcuts


class _Model(nnsight.NNsight):
    @property
    def device(self) -> torch.device:
        """Where nnsight puts inputs."""
        return devices.input_device(self._module)


class Local:
    """Runs kernel functions in this process. `Remote` has the same methods."""

    is_remote = False
    revision: str | None = None  # the hub revision by which this machine knows the model

    def __init__(self, module: Any, checkpoint: Checkpoint) -> None:
        self.module = module.eval().requires_grad_(False)
        self.precision = str(module.dtype).removeprefix("torch.")
        if module.dtype.itemsize < 4:
            widening.end_in_float32(module, module.get_submodule(checkpoint.layout["blocks"])[-1])
        if checkpoint.layout["window_is_built_in"]:
            gpt_neo.obey_masks(module)
        self.shortcuts: Any = Shortcuts(module)
        self.model: Any = _Model(module)
        devices.keep_freed_memory()
        placement = getattr(module, "hf_device_map", None) or {"": module.device}
        self.devices = sorted({f"cuda:{at}" if isinstance(at, int) else str(at) for at in placement.values()})
        self.holds_weights = not any(weight.is_meta for weight in module.parameters())
        self.stems: dict[Any, Any] = {}  # where `kernel.run_tree` keeps a stem's keys and values between calls

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        device_map: Any,
        max_memory: dict[Any, str] | None = None,
        precision: str = "float32",
    ) -> Local:
        loaded = cls(weights.load(checkpoint.source, device_map, max_memory, precision), checkpoint)
        loaded.revision = checkpoint.source.commit
        return loaded

    def call(self, function: Any, *arguments: Any) -> Any:
        torch.set_float32_matmul_precision("highest")  # process-wide, and verified by the kernel's probe
        try:
            return function(self.model, *arguments)
        except RuntimeError as error:
            if weights.is_out_of_memory(error):
                raise MemoryError from error
            raise

    def in_float64(self) -> AbstractContextManager[None]:
        return widening.in_float64(self.module)

    @contextmanager
    def with_shortcuts(self) -> Iterator[dict[str, Any]]:
        """Switch on the faster arithmetic of `shortcuts.py`. Gives what that adds to the kernel's layout."""
        with self.shortcuts.taken():
            yield {"linear": self.shortcuts.linear}

    def products(self, earlier: str | None = None) -> str:
        """Settles how the tree multiplies matrices, given how an earlier attempt did, and names it."""
        return self.shortcuts.choose(earlier)

    def hardware(self) -> dict[str, Any]:
        gpus = [device for device in self.devices if device.startswith("cuda")]
        return {
            "devices": self.devices,
            "threads": torch.get_num_threads(),
            "gpus": [torch.cuda.get_device_name(device) for device in gpus],
            "peak_gpu_bytes": sum(torch.cuda.max_memory_allocated(device) for device in gpus),
        }

    def free_memory(self) -> int:
        """Bytes, on the device that has least."""
        torch.cuda.empty_cache()
        gpus = [device for device in self.devices if device.startswith("cuda")]
        return min(map(devices.free_memory, gpus or ["cpu"]))

    def fingerprint(self) -> str | None:
        return weights.fingerprint(self.module)

    def close(self) -> None:
        self.model = self.module = self.shortcuts = None
        self.stems.clear()
        gc.collect()  # nnsight's wrappers hold the weights in reference cycles
        devices.release_memory()
