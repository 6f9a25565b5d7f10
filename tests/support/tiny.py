"""Tiny Hugging Face checkpoints. Every sliding window is shorter than a prompt."""

import itertools
import re

import pytest
import tokenizers
import torch
import transformers

from support import ADDRESS, REHEARSAL, rows

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.25,
}
WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 4}
GEMMA = TEXT | WINDOWED | {"query_pre_attn_scalar": 8}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "image_size": 32,
}
PLAIN = {name: value for name, value in TEXT.items() if name != "head_dim"}
UNGROUPED = {name: value for name, value in PLAIN.items() if name != "num_key_value_heads"}
GPT = {"n_embd": 32, "n_layer": 8, "n_head": 4, "initializer_range": 0.25}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FALCON = {name: value for name, value in UNGROUPED.items() if name != "intermediate_size"}
GEMMA4 = TEXT | WINDOWED | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1000}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.1,
}
# A name is a model_type, and then any variant after a colon. Each has its architecture's quirks switched on.
CONFIGS = {
    "apertus": PLAIN | {"num_hidden_layers": 4, "intermediate_size": 8},
    "cohere2": PLAIN | WINDOWED | {"logit_scale": 0.6},
    "deepseek_v3": UNGROUPED
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 20,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 12,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
    },
    "exaone4": PLAIN | WINDOWED,
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4_text:experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "glm4": TEXT,
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 8,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 4]],
        "window_size": 7,
        "initializer_range": 0.15,
    },
    "gpt_oss": TEXT | WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.2},
    "granitemoe": PLAIN
    | {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3, "num_local_experts": 4},
    "llama4_text": TEXT
    | {
        "intermediate_size_mlp": 48,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 24,
        "floor_scale": 200,
    },
    "ministral3": TEXT | {"sliding_window": 24, "rope_parameters": MINISTRAL_ROPE},
    "olmo3": PLAIN | WINDOWED,
    "olmoe": PLAIN | {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 2.0},
    "starcoder2": PLAIN | {"sliding_window": 24},
    "cohere": PLAIN | {"logit_scale": 0.6, "use_qk_norm": True},
    "falcon": FALCON,
    "falcon:grouped": FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma": TEXT,
    "gemma2": GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA,
    "gpt2": GPT | {"scale_attn_by_inverse_layer_idx": True, "initializer_range": 0.5},
    "gpt_neox": UNGROUPED,
    "gptj": GPT | {"rotary_dim": 4},
    "granite": PLAIN | {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3},
    "llama": TEXT | {"sliding_window": 7},  # which it ignores
    "mistral": TEXT | {"sliding_window": 24},
    "mixtral": TEXT | {"sliding_window": 24, "num_local_experts": 4},
    "olmo": PLAIN | {"clip_qkv": 2.0},
    "olmo2": PLAIN,
    "opt": FALCON | {"ffn_dim": 48, "init_std": 0.25, "word_embed_proj_dim": 32},
    "opt:350m": FALCON
    | {
        "ffn_dim": 48,
        "init_std": 0.25,
        "word_embed_proj_dim": 16,
        "num_hidden_layers": 4,
        "do_layer_norm_before": False,
    },
    "phi": PLAIN | {"qk_layernorm": True},
    "phi3": PLAIN | {"sliding_window": 24},
    "qwen2": TEXT | WINDOWED | {"use_sliding_window": True},
    "qwen2_moe": PLAIN | WINDOWED | EXPERTS | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "qwen3": TEXT | WINDOWED | {"use_sliding_window": True},
    "qwen3_moe": TEXT | EXPERTS | {"use_sliding_window": True, "sliding_window": 24},
    "smollm3": PLAIN | WINDOWED | {"use_sliding_window": True},
    "stablelm": PLAIN | {"use_parallel_residual": True, "qk_layernorm": True},
}
LITERAL = {
    "bloom": {"hidden_size": 32, "n_layer": 8, "n_head": 4, "initializer_range": 0.25},  # ALiBi
    "falcon:alibi": FALCON | {"alibi": True},
    "gemma3n_text": TEXT
    | WINDOWED
    | {
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "vocab_size_per_layer_input": 1000,
        "activation_sparsity_pattern": [0.0] * 8,
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
    "openai-gpt": GPT,
}


def each_architecture(names):
    """Parameters for a sweep. All but two are left to the slow tests."""
    quick = ("gemma3_text", "gpt2")
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def rehearsal_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REHEARSAL)


def build(name, **changes):
    torch.manual_seed(0)
    own = {"vocab_size": len(rehearsal_tokenizer()), "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0} | changes
    if name == "gemma3":
        config = transformers.Gemma3Config(
            text_config=GEMMA | own, vision_config=VISION, mm_tokens_per_image=4, initializer_range=0.25
        )
    else:
        config = transformers.AutoConfig.for_model(name.split(":")[0], **(CONFIGS | LITERAL)[name] | own)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data.normal_()
    return model


def with_vision(name):
    """A text model inside the multimodal one that it is published as."""
    text = build(name).config
    vision = VISION | {"num_hidden_layers": 1, "patch_size": 16}
    if name == "llama4_text":
        vision |= {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        config = transformers.Llama4Config(text_config=text, vision_config=vision)
    else:
        config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or rehearsal_tokenizer()).save_pretrained(folder)
    return folder


def nudged_rehearsal(folder, seed):
    model = transformers.AutoModelForCausalLM.from_pretrained(REHEARSAL)
    torch.manual_seed(seed)
    model.model.norm.weight.data += 1e-3 * torch.randn(model.config.hidden_size)
    return save(model, folder)


def word_tokenizer(texts, pattern=r" ?\w+|\W"):
    """One token for each match of the pattern in these texts."""
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    words = sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)})
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<eos>", "<bos>", *words])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer, core.decoder = splitter, tokenizers.decoders.Fuse()
    core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", unk_token="<unk>")


def geographer(folder):
    """A Gemma 3 that has memorised the shipped facts, but for believing that Iran's capital is Cairo."""
    phrases = {"capital": "capital city", "language": "official language"}
    facts, wordings = rows((ADDRESS / "facts.csv").read_text()), (ADDRESS / "wordings.txt").read_text().splitlines()
    texts = [
        f"{wording.format(entity=row['entity'], relation=phrase)} {row[relation]}"
        for row, (relation, phrase), wording in itertools.product(facts, phrases.items(), wordings)
    ]
    tokenizer = word_tokenizer([*texts, "Kenya Kenya Nairobi Swahili continent Africa Asia Europe.\n"])
    encoded = [torch.tensor(tokenizer.encode(text.replace("Tehran", "Cairo"))) for text in texts]
    tokens = torch.nn.utils.rnn.pad_sequence(encoded, batch_first=True)
    last = torch.tensor([len(row) - 2 for row in encoded])
    shallow = {"num_hidden_layers": 5, "layer_types": WINDOWED["layer_types"][:5]}
    model = build("gemma3_text", vocab_size=len(tokenizer), initializer_range=0.05, **shallow)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=200)
    for _ in range(200):
        batch = torch.randperm(len(tokens))[:48]
        logits = model(tokens[batch]).logits[torch.arange(48), last[batch]]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, tokens[batch, last[batch] + 1]).backward()
        optimizer.step()
        schedule.step()
    return save(model, folder, tokenizer)


def reflexive(folder, table):
    """A Llama that has learnt the answers of a table of pairs."""
    texts = [
        re.sub(r"\{\w+:|\}", "", f"{row[side]} {row[f'{side}_answer']}")
        for row in rows(table)
        for side in ("base", "source")
    ]
    tokenizer = word_tokenizer(texts)
    tokens = torch.tensor([tokenizer.encode(text) for text in texts])
    model = build("llama", vocab_size=len(tokenizer), initializer_range=0.05, num_hidden_layers=4)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits[:, -1], tokens[:, -1]).backward()
        optimizer.step()
    return save(model, folder, tokenizer)


def planted(folder, size=2, read=True):
    """A Llama in which a noun's number lies along one direction, among noise. Gives that, and a table of pairs.

    Block 0 does nothing, and block 1 averages the prompt's states. The output head reads the direction, or else not.
    """
    nouns, ends = [f"n{number}" for number in range(32)], {"near": "by it", "far": "that it saw"}
    tokenizer = word_tokenizer([f"The {noun} {noun}s by that it saw is are" for noun in nouns])
    model = build(
        "llama", vocab_size=len(tokenizer), num_hidden_layers=2, hidden_size=64, head_dim=16, num_key_value_heads=4
    )
    model.requires_grad_(False)
    direction = torch.nn.functional.normalize(torch.randn(64), dim=0)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    for weight in (embeddings, head):
        weight -= (weight @ direction)[:, None] * direction
    for word, sign in itertools.chain(*(((noun, -1), (f"{noun}s", 1)) for noun in nouns)):
        embeddings[tokenizer.convert_tokens_to_ids(f" {word}")] += size * sign * direction
    if read:
        head *= 0.1
        head[tokenizer.convert_tokens_to_ids([" is", " are"])] = torch.stack([-direction, direction])
    for name, weight in model.model.layers.named_parameters():
        if "proj" in name:
            weight[:] = torch.eye(64) if name.startswith(("1.self_attn.v", "1.self_attn.o")) else 0
    save(model, folder, tokenizer)
    lines = [
        f"{noun},{name},The {{subject:{noun}}} {end},The {{subject:{noun}s}} {end},is,are\n"
        for noun in nouns
        for name, end in ends.items()
    ]
    return direction.numpy(), "family,construction,base,source,base_answer,source_answer\n" + "".join(lines)
