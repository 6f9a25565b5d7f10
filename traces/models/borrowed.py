"""A transformers model that the user has loaded. It has no files, so it is known by its content."""

from __future__ import annotations

import copy
import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import EngineError
from .checkpoint import require_plain_causal
from .source import Source, adapter_refusal
from .weights import checksum, has_adapter


def borrow(module: Any, tokenizer: Any) -> Any:
    """A copy that shares the weights, so that tracing leaves the user's own model as it was."""
    if has_adapter(module):
        raise adapter_refusal("The model")
    if not (isinstance(module, transformers.PreTrainedModel) and module.get_output_embeddings() is not None):
        raise EngineError("Give a model's name, or a model from transformers' AutoModelForCausalLM and its tokenizer.")
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise EngineError("A loaded model needs its tokenizer: load_model(model, tokenizer).")
    require_plain_causal("The model", module.config)
    for path, child in module.named_modules():
        hooks = [*child._forward_hooks.values(), *child._forward_pre_hooks.values()]  # noqa: SLF001
        if any(not str(hook.__module__).startswith("transformers.") for hook in hooks):
            raise EngineError(f"The model has a hook at {path or 'its top'}, which no record would show. Remove it.")
    shared = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in module.parameters()}
    twin = copy.deepcopy(module, shared)
    twin.set_attn_implementation("eager")
    return twin.to("cpu") if twin.device.type == "mps" else twin


def identify(module: Any, tokenizer: Any) -> Source:
    """A Source for a loaded model, from its weights, its config and its vocabulary."""
    if not (weights := checksum(module)):
        raise EngineError("Some of the model's weights are offloaded. Give its name to load_model, with device_map=.")
    content = weights + module.config.to_json_string() + repr(sorted(tokenizer.get_vocab().items()))
    name = module.name_or_path or module.config.model_type
    name = Path(name).name if Path(name).is_dir() else name
    return Source(f"{name} (in memory)", f"memory:{hashlib.sha256(content.encode()).hexdigest()}")
