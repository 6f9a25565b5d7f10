"""Tiny Hugging Face checkpoints. Every sliding window is shorter than a prompt."""

import itertools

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
CONFIGS = {
    "llama": TEXT,
    "mistral": TEXT | {"sliding_window": 24},
    "qwen2": TEXT | WINDOWED | {"use_sliding_window": True},
    "qwen3": TEXT | WINDOWED | {"use_sliding_window": True},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gpt2": {"n_embd": 32, "n_layer": 8, "n_head": 4, "initializer_range": 0.25},
    "bloom": {"hidden_size": 32, "n_layer": 8, "n_head": 4, "initializer_range": 0.25},  # ALiBi
}


def rehearsal_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REHEARSAL)


def build(name, **changes):
    torch.manual_seed(0)
    own = {"vocab_size": len(rehearsal_tokenizer()), "bos_token_id": 2, "eos_token_id": 1} | changes
    if name == "gemma3":
        config = transformers.Gemma3Config(
            text_config=GEMMA | own, vision_config=VISION, mm_tokens_per_image=4, initializer_range=0.25
        )
    else:
        config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | own)
    return transformers.AutoModelForCausalLM.from_config(config)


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
    core.pre_tokenizer = splitter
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
