"""Train the rehearsal model: python -m patchstudy.study.v4.rehearsal.train FOLDER

A model this small would learn the task while ignoring the patch site, which would make every patching
test vacuous. So an effect is planted by interchange training: half the time the site's state is swapped
between a clean prompt and its gap twin, and the target follows the state. The first participant's log
odds are PLANTED nats higher with a clean state than with a gap one, whatever the construction or question.
That is a first_mention effect of PLANTED, and zero for the other four contrasts.
"""

from __future__ import annotations

import itertools
import random
import sys
from typing import Any

import tokenizers
import torch
import transformers

from ..design import Design
from ..kind import V4
from ..prompts import REVERSALS, word

PLANTED = 1.0
MARGIN = 3.0  # log odds of the right answer, midway between the conditions
STEPS = 1800
PAIRS = 16  # in each step


def make_tokenizer(design: Design) -> Any:
    """Train a byte-level tokenizer, which reads any text, with one token for each word of the shipped materials."""
    cells = itertools.product(design.families, design.study.constructions, design.study.questions, REVERSALS)
    corpus = [word(design, *cell).text for cell in cells] + [
        " " + family["lexical_actor"] for family in design.families
    ]
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000, special_tokens=["<pad>", "<eos>", "<bos>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>"
    )


def draw_pair(design: Design, tokenizer: Any, rng: random.Random) -> list[dict[str, Any]]:
    """Draw a clean item and its gap twin. Words are mixed across families, so the rule has to be learnt.

    Each has its `tokens` with an answer after them, their `positions`, and the indices of the `site` and of the
    prompt's `last` token. Both have the right answer's `sign`, a `cell` that numbers the construction and question,
    and the candidates' first tokens as `names`.
    """
    family = {column: rng.choice(design.families)[column] for column in design.study.columns}
    names = [shipped[column] for shipped in design.families for column in ("participant_a", "participant_b")]
    family["participant_a"], family["participant_b"] = rng.sample(names, 2)
    family["actor"] = family[rng.choice(["actor", "lexical_actor"])]
    construction = rng.choice(list(design.study.constructions))
    question = rng.choice(list(design.study.questions))
    wording = word(design, family, construction, question, 0)
    tokens = tokenizer.encode(wording.text[len(design.demonstrations) + 2 :], add_special_tokens=False)
    answers = [tokenizer.encode(text, add_special_tokens=False) for text in wording.candidates.values()]
    sign = 1 if design.study.constructions[construction].answers[question] == "first" else -1
    comma = tokens.index(*tokenizer.encode(",")[1:])
    site = tokens.index(answers[0][0])  # the first participant's name
    last = len(tokens) - 1
    tokens += rng.choice(answers)
    cell = 2 * list(design.study.constructions).index(construction) + (question == "patient")
    shared = {"sign": sign, "cell": cell, "names": [answer[0] for answer in answers]}
    kept = [i for i in range(len(tokens)) if i != comma]
    return [
        {"tokens": tokens, "positions": list(range(len(tokens))), "site": site, "last": last, **shared},
        {"tokens": [tokens[i] for i in kept], "positions": kept, "site": site - 1, "last": last - 1, **shared},
    ]


def loss_on(model: Any, hints: Any, layer: int, lead: list[int], rows: list[dict[str, Any]]) -> torch.Tensor:
    """Compute one step's loss, with about half of the rows given their twin's state at the site of block `layer`.

    `rows` are from `draw_pair`, so even ones are clean and odd ones gap. Each follows the tokens of `lead`.
    `hints` are five linear readers, which are trained with the model and then thrown away.
    """

    def stacked(key: str) -> torch.Tensor:
        return torch.tensor([row[key] for row in rows])

    def padded(key: str) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True)

    site = stacked("site")
    last = stacked("last")
    names = stacked("names")
    recipient = torch.arange(len(rows))
    twin = recipient ^ 1
    donor = torch.where(torch.rand(len(rows)) < 0.5, twin, recipient)
    midway: list[torch.Tensor] = []  # the block's unpatched output, at the last token and at the site

    def interchange(_module: Any, _inputs: Any, hidden: torch.Tensor) -> torch.Tensor:
        midway.extend(torch.nn.functional.rms_norm(hidden[recipient, at], hidden.shape[-1:]) for at in (last, site))
        return hidden.index_put((recipient, site), hidden[donor, site[donor]])

    cache = model.model(torch.tensor([lead]), cache=transformers.DynamicCache()).cache
    cache.batch_repeat_interleave(len(rows))
    tokens = padded("tokens")
    with model.model.layers[layer].register_forward_hook(interchange):
        mask = torch.ones(len(rows), len(lead) + tokens.shape[1])
        hidden = model.model(tokens, mask, padded("positions") + len(lead), cache=cache).last_hidden_state
    name_logp = model.lm_head(hidden[recipient, last]).log_softmax(-1)
    period_logp = model.lm_head(hidden[recipient, last + 1]).log_softmax(-1)
    first, second = name_logp.gather(1, names).T
    odds = MARGIN * stacked("sign") + PLANTED * (0.5 - donor % 2)
    answer = -(odds.sigmoid() * first + (-odds).sigmoid() * second).mean()
    period = -period_logp[recipient, tokens[recipient, last + 2]].mean()
    # Training stalls on the rule, an exclusive or, and on the swap, a faint signal. Linear readers of each step's
    # ingredients get both going.
    at_answer, at_site = midway
    states_and_labels = [
        (at_answer, stacked("cell")),
        (at_answer, names[:, 0]),
        (at_answer, names[:, 1]),
        (at_site, recipient % 2),
        (hidden[recipient, last], donor % 2),
    ]
    hint = sum(
        torch.nn.functional.cross_entropy(reader(state), label)
        for reader, (state, label) in zip(hints, states_and_labels, strict=True)
    )
    return answer + period + 0.4 * hint + 0.3 * torch.nn.functional.huber_loss(first - second, odds)


def main(folder: str) -> None:
    """Train the model and its tokenizer, and save both in a folder."""
    torch.manual_seed(0)
    rng = random.Random(0)
    design = V4.built_in()
    tokenizer = make_tokenizer(design)
    config = transformers.Gemma3TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        query_pre_attn_scalar=16,
        max_position_embeddings=4096,
        sliding_window=48,
        layer_types=["sliding_attention", "full_attention"] * 3,
    )
    model = transformers.Gemma3ForCausalLM(config)
    hints = torch.nn.ModuleList(torch.nn.Linear(config.hidden_size, len(tokenizer)) for _ in range(5))
    optimizer = torch.optim.AdamW([*model.parameters(), *hints.parameters()], lr=2e-3, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS, pct_start=0.1)
    examples = design.demonstrations.split("\n\n")
    for step in range(STEPS):
        shown = rng.sample(examples, rng.choice([1, 2, 4, 4]))
        lead = tokenizer.encode("\n\n".join([*shown, "S"]))[:-1]  # the line breaks as they are before "Sentence"
        rows = [row for _ in range(PAIRS) for row in draw_pair(design, tokenizer, rng)]
        loss = loss_on(model, hints, design.study.site.block(config.num_hidden_layers), lead, rows)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
