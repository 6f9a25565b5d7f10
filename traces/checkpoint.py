"""What can be known about a model without its weights."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from .architectures import ARCHITECTURES
from .job import EngineError
from .source import Source


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    tokenizer: Any
    architecture: str
    blocks: int
    width: int
    vocabulary: int
    context: int | None  # the most positions that it was built for
    parameters: int
    takes_positions: bool  # false for recurrent and ALiBi models, where a gap simply closes
    windows: dict[str, int | None]
    layout: dict[str, Any]  # module paths for the kernel

    @property
    def runs_as_tree(self) -> bool:
        return self.architecture in ARCHITECTURES

    @property
    def memory(self) -> float:
        """Bytes for the float32 weights, and an allowance for activations and the runtime."""
        return 4 * self.parameters * 1.05 + 1e9


def read_checkpoint(source: Source) -> Checkpoint:
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(source.location, revision=source.commit)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, revision=source.commit)
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(config)
        return of_module(source, module, tokenizer)
    except Exception as error:  # transformers raises many types for a damaged or unsupported checkpoint
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        raise EngineError(
            f"{source.location} cannot be read as a causal language model with a tokenizer: {reason}"
        ) from error


def of_module(source: Source, module: Any, tokenizer: Any) -> Checkpoint:
    text = module.config.get_text_config()
    layout = _layout(module, text)
    window = getattr(text, "sliding_window", None)
    windows = {"full_attention": window}
    if layout["mask_by_type"]:
        windows = {kind: window if kind == "sliding_attention" else None for kind in text.layer_types}
    return Checkpoint(
        source=source,
        tokenizer=tokenizer,
        architecture=text.model_type,
        blocks=text.num_hidden_layers,
        width=text.hidden_size,
        vocabulary=text.vocab_size,
        context=getattr(text, "max_position_embeddings", None),
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        takes_positions="position_ids" in inspect.signature(module.forward).parameters
        and not getattr(text, "alibi", False),
        windows=windows,
        layout=layout,
    )


def _layout(module: Any, text: Any) -> dict[str, Any]:
    paths = {child: path for path, child in module.named_modules()}
    decoder = module.get_decoder()  # in a multimodal model, the language model and not the vision tower
    stacks = [child for child in decoder.modules() if isinstance(child, torch.nn.ModuleList)]
    blocks = next((stack for stack in stacks if len(stack) == text.num_hidden_layers), None)
    if blocks is None:
        raise ValueError("it has no stack of decoder blocks")
    known = ARCHITECTURES.get(text.model_type)
    return {
        "decoder": paths[decoder],
        "blocks": paths[blocks],
        "head": paths[module.get_output_embeddings()],
        "attention": f"{paths[blocks]}.0.{known.attention}" if known else None,
        "head_is_last": bool(known) and not getattr(text, "final_logit_softcapping", None),
        "mask_by_type": bool(known and known.mask_by_type),
    }
