"""What can be known about a model without its weights, and the models that this rules out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file

from ..errors import EngineError
from ..job.graph import Shape
from ..job.sites import BY_HEAD, Site, Window
from ..plans.limits import Limits
from ..plans.wire import Layout
from . import places, wiring
from .architectures import Architecture, architecture_of, block_windows, logit_scale, windows
from .source import Source, adapter_refusal, quiet_hub
from .weights import auto_class


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    tokenizer: Any
    architecture: str
    runs_as_tree: bool
    blocks: int
    heads: int  # in a block; 0 if the architecture has no row, and so no components but `residual`
    has_mlp: bool  # one module's output is the MLP's
    hidden_size: int
    embedding_width: int  # 0 if tokens also enter by a second table, so that no one module is the embeddings
    head_widths: tuple[int, ...]  # in each block
    neurons: tuple[int, ...]  # in each block's MLP, or 0 where that has routed experts
    key_width: int  # of a token's keys in one block, at most
    last_mixing_block: int  # later blocks, if there are any, reuse earlier ones' keys and values
    vocabulary: int
    context: int | None  # the most positions that it was built for
    parameters: int
    windows: dict[str, int | None]
    block_windows: tuple[Window, ...]
    values_are_projected: bool  # a head mixes just what the `v` site holds, so that its pattern can be swapped
    limits: Limits
    why_no_graph: str  # empty if it can run paths and circuits
    layout: Layout

    def width(self, site: Site) -> int:
        """How many units the state at a site has."""
        if site.units:
            return len(site.units)
        if site.dictionary:
            return site.dictionary.size
        if site.component == "neuron":
            return self.neurons[site.layer]
        if site.component in (*BY_HEAD, "heads"):
            return self.head_widths[site.layer] * (self.heads if site.component == "heads" else 1)
        return self.embedding_width if site.component == "embedding" else self.hidden_size

    def heads_at(self, site: Site) -> int:
        """How many heads a site's block has of its component: 1 if that has none, and 0 if the block lacks it."""
        if site.component not in BY_HEAD:
            return 1
        place = self.layout["places"].get(site.point)
        return place["heads"] if place else 0

    def reaches_later_tokens(self, site: Site) -> bool:
        """Whether any attention can carry the state at a site to a later token."""
        is_before_attention = site.component in ("embedding", "k", "v")
        return site.layer < self.last_mixing_block + is_before_attention

    @property
    def graph(self) -> Shape:
        """The shape of its graph. Refuses a model that has none."""
        if self.why_no_graph:
            raise EngineError(
                f"{self.source.location} ({self.architecture}) has no paths or circuits, since {self.why_no_graph}. "
                "Use an architecture that docs/circuits.md allows."
            )
        return Shape(self.blocks, self.heads, self.layout["wiring"]["is_parallel"])

    def memory(self, precision: str = "float32") -> float:
        """Bytes for the weights, and an allowance for activations and the runtime."""
        weights = getattr(torch, precision).itemsize * self.parameters
        if precision != "float32":  # the output head is widened for each product
            weights += 4 * self.vocabulary * self.hidden_size
        return weights * 1.05 + 1e9

    @cached_property
    def token_classes(self) -> torch.Tensor:
        """A boolean (token, class) table. The classes are: starts a word, does not, and ends the text."""
        tokens = torch.arange(self.vocabulary)
        marked = [token for piece, token in self.tokenizer.get_vocab().items() if piece.startswith(("Ġ", "▁", " "))]
        starts = torch.isin(tokens, torch.tensor(marked, dtype=torch.long))
        end = self.tokenizer.eos_token_id
        return torch.stack([starts, ~starts, tokens == (-1 if end is None else end)], dim=1)


@quiet_hub()
def read_checkpoint(source: Source) -> Checkpoint:
    """Read a model's config and tokenizer, and find its modules, without loading a weight."""
    transformers.logging.set_verbosity_error()
    where = {"revision": source.commit, "trust_remote_code": False}  # left unset, transformers would ask
    try:
        if find_adapter_config_file(source.location, revision=source.commit):
            raise adapter_refusal(source.location)
        config = transformers.AutoConfig.from_pretrained(source.location, **where)
        require_plain_causal(source.location, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, **where)
        with torch.device("meta"):
            module = auto_class(config).from_config(config, trust_remote_code=False)
        return of_module(source, module, tokenizer)
    except EngineError:
        raise
    except Exception as error:  # transformers raises many types for a damaged or unsupported checkpoint
        if "trust_remote_code" in str(error):
            raise EngineError(
                f"{source.location} needs code of its own, which patchstudy never runs. "
                "Use a version of it that transformers supports, or upgrade transformers."
            ) from error
        reason = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
        raise EngineError(
            f"{source.location} cannot be read as a causal language model with a tokenizer: {reason:.300}"
        ) from error


def require_plain_causal(name: str, config: Any) -> None:
    """Refuse encoder-decoder, masked and quantised models, which transformers would load with a warning at most."""
    if getattr(config, "is_encoder_decoder", False):
        raise EngineError(f"{name} is an encoder-decoder model. Use a causal one, such as GPT-2 or Pythia.")
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        raise EngineError(
            f"{name} is a masked language model: each token sees those after it, so its scores are not "
            "next-word probabilities. Use a causal model, such as GPT-2 or Pythia."
        )
    configs = config, config.get_text_config()
    if any(getattr(each, key, None) for each in configs for key in ("quantization_config", "quantization")):
        raise EngineError(
            f"{name} is a quantised checkpoint, whose scores can be several nats from the float32 model's. "
            "Use the unquantised one."
        )


def of_module(source: Source, module: Any, tokenizer: Any) -> Checkpoint:
    """Describe a transformers model, which need not have its weights."""
    if not getattr(tokenizer, "is_fast", False):
        raise EngineError(
            f"{source.location} has only a slow tokenizer, which cannot say which characters each token covers. "
            "Save a fast one (a tokenizer.json) with the model, or use another model."
        )
    text = module.config.get_text_config()
    row = architecture_of(text)
    layout = _layout(module, text, row)
    blocks = module.get_submodule(layout["blocks"])
    head_widths = tuple(places.head_width(block, row, layout["heads"]) for block in blocks) if row else ()
    if row and not wiring.why_no_graph(row, text):
        layout["wiring"] = wiring.find(blocks[0], row, text)
    key_heads = int(text.to_dict().get("num_key_value_heads") or layout["heads"])  # Gemma 4 has it only in its dict
    has_mlp = row is not None and not getattr(text, row.no_mlp_if or "", False)
    has_second_table = getattr(text, "hidden_size_per_layer_input", 0)
    return Checkpoint(
        source=source,
        tokenizer=tokenizer,
        architecture=text.model_type,
        runs_as_tree=row is not None,
        blocks=text.num_hidden_layers,
        heads=layout["heads"],
        has_mlp=has_mlp,
        hidden_size=text.hidden_size,
        embedding_width=0 if has_second_table else module.get_input_embeddings().weight.shape[1],
        head_widths=head_widths,
        neurons=tuple(places.neurons(block, row) if row and has_mlp else 0 for block in blocks),
        key_width=max(head_widths, default=0) * key_heads,
        last_mixing_block=text.num_hidden_layers - getattr(text, "num_kv_shared_layers", 0) - 1,
        vocabulary=text.vocab_size,
        context=getattr(text, "max_position_embeddings", None),
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        windows=windows(row, text),
        block_windows=block_windows(row, text),
        values_are_projected=bool(row and row.qkv and row.plain_values and not getattr(text, "clip_qkv", None)),
        limits=Limits.of(text),
        why_no_graph=wiring.why_no_graph(row, text),
        layout=layout,
    )


def _skippable_blocks(text: Any) -> int:
    """How many blocks a patched pass may skip: those before the first whose keys and values a later block reuses."""
    modes = list(getattr(text, "kv_sharing_modes", None) or ())
    return modes.index("store") if "store" in modes else text.num_hidden_layers


def _final_norm(decoder: Any, blocks: Any) -> Any:
    """The norm after the last block, or None unless that is all that lies before the head."""
    parent = next(module for module in decoder.modules() if any(child is blocks for child in module.children()))
    norms = [child for child in parent.children() if "norm" in type(child).__name__.lower()]
    return norms[0] if len(norms) == 1 and getattr(parent, "project_out", None) is None else None


def _layout(module: Any, text: Any, row: Architecture | None) -> Layout:
    """What the kernel must know of a model: the paths of its modules, and which shortcuts hold for it."""
    paths = {child: path for path, child in module.named_modules()}
    decoder = module.get_decoder()  # in a multimodal model, the language model and not the vision tower
    if decoder is module:  # Llama 4's text model does not name its decoder
        decoder = getattr(module, "model", module)
    stacks = [child for child in decoder.modules() if isinstance(child, torch.nn.ModuleList)]
    blocks = next((stack for stack in stacks if len(stack) == text.num_hidden_layers), None)
    if blocks is None:
        raise ValueError("it has no stack of decoder blocks")
    heads = text.num_attention_heads if row else 0
    points = {Site(0, (), "embedding").point: places.whole(paths[module.get_input_embeddings()])}
    for layer, block in enumerate(blocks):
        for component, place in places.of_block(block, f"{paths[blocks]}.{layer}", row, heads).items():
            points[Site(layer, (), component).point] = place
    return Layout(
        decoder=paths[decoder],
        blocks=paths[blocks],
        head=paths[module.get_output_embeddings()],
        places=points,
        attention=row.attention if row else "",
        mlp=row.mlp if row else "",
        heads=heads,
        embeds_first=text is not module.config,
        tuples=bool(row and row.tuples),
        mask_by_type=bool(row and row.window == "by type"),
        window_is_built_in=bool(row and row.window == "built in"),
        skippable=_skippable_blocks(text),
        trim=bool(row and row.plain_mlp),
        final_norm=paths.get(_final_norm(decoder, blocks), ""),
        logit_scale=logit_scale(row, text),
        head_is_last=bool(row and getattr(text, row.after_head or "", None) is None),
    )
