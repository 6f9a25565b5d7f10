"""A model's weights on this machine."""

from __future__ import annotations

import gc
import hashlib
import tempfile
from typing import Any

import nnsight
import psutil
import torch
import transformers
from huggingface_hub import snapshot_download, try_to_load_from_cache

from .checkpoint import Checkpoint
from .job import EngineError


def choose_device(requested: str | None) -> str:
    name = requested or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    count = torch.cuda.device_count()
    if name == "cpu" or (kind == "cuda" and (index or "0").isdigit() and int(index or 0) < count):
        return name
    choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
    raise EngineError(f"There is no device {name!r} to run on. Choose from: {choices}.")


def free_memory(device: str) -> int:
    return psutil.virtual_memory().available if device == "cpu" else torch.cuda.mem_get_info(device)[0]


def download(checkpoint: Checkpoint) -> None:
    """Fetch the weights ahead of loading, so that the wait is not charged to a run's time limit."""
    source = checkpoint.source
    if source.is_folder:
        return
    if not isinstance(try_to_load_from_cache(source.location, "model.safetensors", revision=source.commit), str):
        try:
            snapshot_download(source.location, revision=source.commit, allow_patterns=["model*.safetensors*"])
        except OSError as error:
            raise EngineError(f"The weights of {source.location} could not be downloaded: {error}") from error


def checksum(module: Any) -> str | None:
    """The same for the same weights, on any device. None if some are offloaded.

    It hashes the exact sums of each row's and column's bits, so no weight has to leave a GPU.
    """
    digest = hashlib.sha256()
    for weight in module.parameters():
        if weight.is_meta:
            return None
        bits = torch.atleast_2d(weight.detach().float()).flatten(0, -2).contiguous().view(torch.int32)
        # Wider than a weight, so that changed signs or exponents cannot cancel.
        wide = (
            bits.long()
            if bits.shape[1] % 2
            else (bits.clone() if bits.storage_offset() % 2 else bits).view(torch.int64)
        )
        digest.update(torch.cat([wide.sum(0), wide.sum(1)]).cpu().numpy().tobytes())
    return digest.hexdigest()


class _Model(nnsight.NNsight):
    @property
    def device(self) -> torch.device:
        """Where nnsight puts inputs. Weights offloaded to disk say "meta", which would discard them."""
        device = self._module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device


class Local:
    """Runs kernel functions in this process."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.model: Any = _Model(module.eval().requires_grad_(False))
        placement = getattr(module, "hf_device_map", None) or {"": module.device}
        self.devices = sorted({f"cuda:{at}" if isinstance(at, int) else str(at) for at in placement.values()})
        self.stems: dict[Any, Any] = {}

    @classmethod
    def load(cls, checkpoint: Checkpoint, device_map: Any, max_memory: dict[Any, str] | None = None) -> Local:
        """`device_map` is a device's name, or whatever accelerate takes."""
        source = checkpoint.source
        transformers.logging.disable_progress_bar()
        offload = tempfile.TemporaryDirectory(prefix="patchstudy-offload-")
        try:
            # Loaded as float32: casting a bfloat16 load afterwards gives other numbers.
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                source.location,
                revision=source.commit,
                dtype=torch.float32,
                attn_implementation="eager",
                device_map=device_map,
                max_memory=max_memory,
                offload_folder=offload.name,
                output_loading_info=True,
            )
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # safetensors, transformers and accelerate each have their own types
            raise EngineError(f"The weights of {source.location} could not be loaded: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise EngineError(
                f"{source.location} lacks {len(missing)} weights, such as {missing[0]}, which would be left "
                "random. Download the checkpoint again, or correct its config.json."
            )
        module.offload_folder = offload  # removed with the model
        return cls(module)

    def call(self, function: Any, *arguments: Any) -> Any:
        torch.set_float32_matmul_precision("highest")  # process-wide, and verified by the kernel's probe
        try:
            return function(self.model, *arguments)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise MemoryError from error
            raise

    def hardware(self) -> dict[str, Any]:
        gpus = [device for device in self.devices if device.startswith("cuda")]
        return {
            "devices": self.devices,
            "threads": torch.get_num_threads(),
            "gpus": [torch.cuda.get_device_name(device) for device in gpus],
            "peak_gpu_bytes": sum(torch.cuda.max_memory_allocated(device) for device in gpus),
        }

    def checksum(self) -> str | None:
        return checksum(self.module)

    def close(self) -> None:
        self.model = self.module = None
        self.stems.clear()
        gc.collect()  # nnsight's wrappers hold the weights in reference cycles
        torch.cuda.empty_cache()
