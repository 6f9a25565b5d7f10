"""Download and load a checkpoint's weights, refusing any that are not what its config says."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from .. import devices
from ..errors import OUT_OF_MEMORY, EngineError
from .source import Source, adapter_refusal, quiet_hub

_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# Buffers that older versions saved, heads for other tasks, and Llama 4's vision tower.
_HARMLESS = (
    r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|inv_freq$"
    r"|^(v_head|score|multiple_choice_head|vision_model|multi_modal_projector)\."
)
_AT_ONCE = 2**24  # numbers of a weight in one step of a checksum, which copies them


def download(source: Source, say: Callable[[str], None]) -> None:
    """Fetch a hub model's weights. This comes before loading, so that the wait is not charged to a run's time limit."""
    if source.is_folder:
        return
    name, commit = source.location, source.commit
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    cached = [file for file in _FILES if cached_file(name, file, revision=commit, **lenient, local_files_only=True)]
    if not cached:
        say(f"Downloading {name}")
    try:
        with quiet_hub():
            for file in cached or _FILES:
                try:
                    path = hf_hub_download(name, file, revision=commit)
                except RemoteEntryNotFoundError:
                    continue
                if file.endswith(".json"):
                    get_checkpoint_shard_files(name, path, revision=commit)
                return
    except Exception as error:  # the hub's HTTP client has types of its own
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise EngineError(
            f"The download of {name} was cut short or refused ({type(error).__name__}: {error!s:.200}). "
            "Check the connection, and run the same command again.",
            "download failed",
        ) from error
    raise EngineError(f"{name} has no weights in safetensors or PyTorch form. Use a repository that has.")


def is_out_of_memory(error: BaseException) -> bool:
    said = re.search(OUT_OF_MEMORY, str(error), re.IGNORECASE)
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def auto_class(config: Any) -> Any:
    """The transformers class that builds a model. Mistral 3 is published only with its vision tower."""
    is_with_vision = config.model_type == "mistral3"
    return transformers.AutoModelForImageTextToText if is_with_vision else transformers.AutoModelForCausalLM


def load(source: Source, placement: Any, limits: dict[Any, str] | None = None, precision: str = "float32") -> Any:
    """Load a model with eager attention and its own code. `placement` is a device's name, or accelerate's map."""
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or .bin weights start a request to the hub
    offload = tempfile.TemporaryDirectory(prefix="patchstudy-offload-")
    is_map = isinstance(placement, str) and not placement.startswith(("cpu", "cuda"))
    budget = devices.budget(limits) if is_map else None
    try:
        config = transformers.AutoConfig.from_pretrained(
            source.location, revision=source.commit, trust_remote_code=False
        )
        # Loaded in its precision: casting afterwards would round the rotation's frequencies too.
        module, report = auto_class(config).from_pretrained(
            source.location,
            revision=source.commit,
            trust_remote_code=False,
            dtype=getattr(torch, precision),
            attn_implementation="eager",
            use_kernels=False,  # or else, on CUDA, norms, rotation and activations would be fetched from the Hub
            device_map=placement,
            max_memory=budget,
            offload_folder=offload.name,
            output_loading_info=True,
        )
    except Exception as error:  # safetensors, transformers and accelerate each have their own types
        if is_out_of_memory(error):
            raise EngineError(
                f"Memory ran out while {source.location} was loading. "
                "Free some, or use --device-map auto, --remote or a larger machine.",
                "out of memory",
            ) from error
        raise EngineError(
            f"The weights of {source.location} could not be loaded: {error}. If a file is damaged, download it again."
        ) from error
    _require_whole(source.location, module, report)
    if placement == "cpu":
        _lay_as_linear(module)
    module.offload_folder = offload  # removed with the model
    return module


def _lay_as_linear(module: Any) -> None:
    """Lay GPT-2's transposed weights out in memory as a Linear's are, which a CPU multiplies faster."""
    for weight in (child.weight for child in module.modules() if isinstance(child, Conv1D)):
        # In place, since the file's pages would stay in memory beside a copy.
        weight.data = weight.data.view(weight.shape[::-1]).copy_(weight.data.clone().T).T


def _require_whole(name: str, module: Any, report: dict[str, Any]) -> None:
    """Refuse a model that has an adapter, lacks a weight, or left one unused."""
    fix = "Download the checkpoint again, or correct its config.json."
    if has_adapter(module):
        raise adapter_refusal(name)
    if missing := sorted(report["missing_keys"]):
        raise EngineError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be left random. {fix}"
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not re.search(_HARMLESS, key)):
        raise EngineError(
            f"{name} has {len(unused)} weights that its config leaves unused, such as {unused[0]}, "
            f"so this would not be the model that was trained. {fix}"
        )


def has_adapter(module: Any) -> bool:
    return bool(getattr(module, "peft_config", None))


def fingerprint(module: Any) -> str | None:
    """Two checksums with a space between: of the weights, and of them in bfloat16. None if some are offloaded.

    By the second, a model is known in either precision.
    """
    return checksum(module, (torch.float32, torch.bfloat16))


def checksum(module: Any, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> str | None:
    """A hash of the weights as each of `dtypes` holds them, the same on any device. None if some are offloaded.

    It hashes the exact sums of each row's and column's bits, so no weight has to leave a GPU. Each is read once.
    """
    digests = {dtype: hashlib.sha256() for dtype in dtypes}
    for weight in module.parameters():
        if weight.is_meta:
            return None
        rows = torch.atleast_2d(weight.detach()).flatten(0, -2)
        sums: dict[torch.dtype, list[Any]] = {dtype: [] for dtype in dtypes}
        for part in rows.split(max(1, _AT_ONCE // rows.shape[1])):
            for dtype in dtypes:
                bits = _bits(part.to(dtype))
                sums[dtype].append((bits.sum(0), bits.sum(1)))
        for dtype, digest in digests.items():
            by_column, by_row = zip(*sums[dtype], strict=True)
            digest.update(torch.cat([sum(by_column), *by_row]).cpu().numpy().tobytes())
    return " ".join(digest.hexdigest() for digest in digests.values())


def _bits(rows: torch.Tensor) -> torch.Tensor:
    """The rows' float32 bits as 64-bit integers: wider than a weight, so that signs or exponents cannot cancel."""
    bits = rows.float().contiguous().view(torch.int32)
    if bits.shape[1] % 2:
        return bits.long()
    return (bits.clone() if bits.storage_offset() % 2 else bits).view(torch.int64)
